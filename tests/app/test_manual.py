"""The manual's links lead somewhere, and its reference keeps up with the program's help."""

import re

import pytest
from harness import REPOSITORY, millrace

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def help_of(*command):
    return millrace(*command, "--help").stdout.decode()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_relative_links_resolve(page):
    links = [link for link in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in link]
    assert [link for link in links if not resolves(page, link)] == []


def test_reference_has_every_command_and_option():
    reference = REPOSITORY / "docs" / "reference" / "commands.md"
    titles = re.findall(r"^(?:#+ .*|\| `.*?\|)", prose(reference), re.MULTILINE)  # Headings, and rows' first cells.
    commands = re.findall(r"^  ([a-z][\w-]*)", help_of().lower().split("subcommands:")[-1], re.MULTILINE)
    assert {"run", "upgrade", "completions"} <= set(commands)
    assert set(commands) - set(re.findall(r"`([\w-]+)`", " ".join(titles))) == set()
    option = re.compile(r"--[a-z][\w-]*")
    options = {name for text in [help_of(), *map(help_of, commands)] for name in option.findall(text)}
    assert options - set(option.findall(prose(reference))) == set()
