"""The tool behind scripts/rehearse, at the tiny checkpoint's sizes."""

import gzip
import subprocess
import sys

import pytest
from harness import BINARY, PATIENCE_SECONDS, REPOSITORY, TINY, environment, millrace

from watched_command import longest_gap_seconds

INDEX = "model.safetensors.index.json"


@pytest.fixture
def files(tmp_path):
    millrace("synth", "--out", tmp_path, "--widths-from", TINY, "--layers", 4, "--experts", 8, "--sparse")
    (tmp_path / f"{INDEX}.gz").write_bytes(gzip.compress((tmp_path / INDEX).read_bytes()))
    for path in [tmp_path / INDEX, *tmp_path.glob("*.safetensors")]:
        path.unlink()
    return tmp_path


def rehearse(*arguments, status, files=""):
    words = [sys.executable, REPOSITORY / "tools" / "rehearse.py", "--millrace", BINARY, *arguments]
    env = environment(MILLRACE_K3_FILES=str(files))
    process = subprocess.run(list(map(str, words)), capture_output=True, text=True, env=env, timeout=PATIENCE_SECONDS)
    assert process.returncode == status, process.stderr
    return process


def steps_in(process):
    return [line.split(" | ")[0][2:] for line in process.stdout.splitlines()[4:]]


def test_every_step_gets_a_labelled_row(files):
    process = rehearse("--silence-seconds", PATIENCE_SECONDS, files=files, status=0)
    assert "SPARSE STAND-IN" in process.stdout
    assert steps_in(process) == ["`plan`", "`doctor`", "`run`", "`chat`, two turns", "`serve`", "Its `openai` client"]


def test_a_silence_too_much_memory_and_a_failure_are_each_reported(files):
    process = rehearse(files, "--step=run", "--step=doctor", "--silence-seconds=0", "--memory-gb=0.001", status=1)
    assert steps_in(process) == ["`doctor`"]
    for miss in ["`run` failed: it ended with status 1", "`doctor` was silent", "`doctor` took more than 0.001 GB"]:
        assert miss in process.stderr


def test_files_that_are_missing_or_of_two_releases_are_refused(files):
    assert "set MILLRACE_K3_FILES" in rehearse(status=2).stderr
    (files / INDEX).write_bytes((TINY / INDEX).read_bytes())
    assert "take both from one release" in rehearse(files, status=1).stderr
    (files / "tiktoken.model").unlink()
    assert "lacks tiktoken.model" in rehearse(files, status=2).stderr


@pytest.mark.parametrize(("moments", "gap"), [([], 10), ([17, 18], 7), ([11, 19], 8), ([1, 11, 12, 99], 8)])
def test_a_silence_counts_before_between_and_after_outputs(moments, gap):
    assert longest_gap_seconds(10, moments, 20) == gap
