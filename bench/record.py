"""Replaces each marked block of docs/reference/performance.md with the output of the benchmark of that name."""

import os
import platform
import re
import sys
from argparse import Namespace
from pathlib import Path

from common import REPOSITORY, BenchmarkError, output_of
from full_depth import LABEL, SUITES

PAGE = REPOSITORY / "docs/reference/performance.md"
BLOCK = re.compile(r"<!-- ([\w-]+) -->\n.*?<!-- end -->", re.DOTALL)


def processor() -> str:
    information = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", information.read_text()) if information.exists() else []
    return f"{os.cpu_count()} cores of {names[0] if names else platform.machine()}"


def suits_this_machine(name: str) -> bool:
    if name == "many-cores":
        return (os.cpu_count() or 1) >= 8
    if name == "grammar":
        return bool(os.environ.get("MILLRACE_K3_FILES"))
    return Path("/dev/nvidiactl").exists() or name not in [*SUITES, "gpu-kernels", "vulkan-kernels"]


def measure_block(name: str, options: Namespace) -> str:
    def figures(*arguments: object) -> str:
        return output_of(sys.executable, Path(__file__).with_name("main.py"), name, *arguments).strip()

    if name in SUITES:
        source = ["--results", options.results] if options.results else []
        return figures(*source).removeprefix(LABEL).strip()  # The page has the label above the block.
    if name == "hosts":
        return f"On {processor()}. {figures()}"
    if name in ("gpu-kernels", "vulkan-kernels"):
        return f"```text\n{figures()}\n```"
    arguments = ["--slice", options.slice] if name in ("slice", "batching", "drives") else []
    arguments += ["--chart", REPOSITORY / "docs/images/ladder.svg"] if name == "drives" else []
    return f"On {processor()}:\n\n```text\n{figures(*arguments)}\n```"


def rewrite(options: Namespace) -> None:
    known = BLOCK.findall(PAGE.read_text())
    if unknown := [name for name in options.blocks if name not in known]:
        raise BenchmarkError(f"{PAGE.name} has no block {unknown[0]!r}; choose from {', '.join(known)}")
    for name in options.blocks or filter(SUITES.__contains__ if options.results else suits_this_machine, known):
        print(f"Recording {name}", file=sys.stderr)
        text = measure_block(name, options)
        # Each block is written at once, so that a later failure loses nothing.
        page = PAGE.read_text()
        old = next(block[0] for block in BLOCK.finditer(page) if block[1] == name)
        PAGE.write_text(page.replace(old, f"<!-- {name} -->\n{text}\n<!-- end -->"))
