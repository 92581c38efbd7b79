"""scripts/benchmark lists its benchmarks, and refuses a mistake before it builds anything."""

import re
import subprocess

import pytest
from harness import PATIENCE_SECONDS, REPOSITORY, environment


@pytest.fixture
def benchmark(tmp_path):
    def run(*arguments):
        process = subprocess.run(
            [REPOSITORY / "scripts" / "benchmark", *arguments],
            env=environment(MILLRACE_BUILD_DIR=str(tmp_path / "build")),
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        assert not (tmp_path / "build").exists()
        return process

    return run


@pytest.mark.parametrize("arguments", [[], ["--help"], ["--no-build"]])
def test_the_list_has_every_name_that_the_figures_page_uses(benchmark, arguments):
    process = benchmark(*arguments)
    assert process.returncode == 0, process.stderr
    names = set(re.findall(r"^  ([\w-]+)  +\S", process.stdout, re.MULTILINE))
    page = (REPOSITORY / "docs" / "reference" / "performance.md").read_text()
    blocks, commands = re.findall(r"<!-- ([\w-]+) -->", page), re.findall(r"scripts/benchmark ([a-z][\w-]*)", page)
    assert names == {*blocks, *commands} - {"end"}


def test_an_unknown_name_is_refused_in_one_line(benchmark):
    process = benchmark("fastest")
    [line] = process.stderr.splitlines()
    assert process.returncode == 1 and not process.stdout
    assert "there is no benchmark 'fastest'" in line and "to list them" in line


def test_an_unknown_option_is_refused(benchmark):
    process = benchmark("slice", "--fastest")
    assert process.returncode == 2 and "--fastest" in process.stderr
