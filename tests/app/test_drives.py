import json
import os
import resource
import shlex
import signal
import tempfile
from pathlib import Path

import pytest
from harness import PATIENCE_SECONDS, millrace, refusal, started

BRIEFLY = ["--seconds", 0.01, "--trial-mb", 8]
MEMORY = Path("/dev/shm")


def survey(*paths, **options):
    return json.loads(millrace("drives", *paths, *BRIEFLY, "--json", **options).stdout)


def forbid_large_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))


def test_measures_a_folder_and_leaves_nothing(tmp_path):
    folder = tmp_path / "it's a $drive"
    folder.mkdir()
    result = survey(folder)
    assert not list(folder.iterdir())
    [drive] = result["drives"]
    assert (drive["path"], drive["existing_files"], drive["sample_bytes"]) == (str(folder), 0, 8 << 20)
    rates = {(row["read_bytes"] >> 10, row["queue_depth"]): row["bytes_per_second"] for row in drive["patterns"]}
    assert list(rates) == [(kib, depth) for kib in (64, 512, 4096) for depth in (1, 4, 16, 32)]
    assert min(rates.values()) > 0
    rate = rates[512, 32]
    assert drive["alone_bytes_per_second"] == result["together_bytes_per_second"] == rate
    assert result["calculated_limits"]["tokens_per_second"] == pytest.approx(rate / 25.83e9, rel=1e-3)
    *words, last = shlex.split(result["place_command"])
    assert words == ["millrace", "place", "--model-root", "DIR", "--drive"]
    path, gigabytes = last.rsplit("=", 1)
    assert (path, float(gigabytes)) == (str(folder), pytest.approx(rate / 1e9, rel=0.006))


@pytest.mark.parametrize("size_bytes, limit", [(8 << 20, None), (5 << 20, forbid_large_files)])
def test_reads_existing_files_if_they_suffice_or_nothing_can_be_written(tmp_path, size_bytes, limit):
    shard = tmp_path / "shard"
    content = os.urandom(size_bytes)
    shard.write_bytes(content)
    modified_ns = shard.stat().st_mtime_ns
    [drive] = survey(tmp_path, preexec_fn=limit)["drives"]
    assert (drive["existing_files"], drive["sample_bytes"]) == (1, size_bytes)
    assert list(tmp_path.iterdir()) == [shard]
    assert shard.read_bytes() == content
    assert shard.stat().st_mtime_ns == modified_ns


def test_two_paths_on_one_device_count_once(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    text = millrace("drives", "a", "b", *BRIEFLY, cwd=tmp_path).stdout.decode()
    assert "'b' shares the file system with 'a'" in text
    assert "not a run" in text
    assert text.count("--drive ") == text.count("512 KiB reads") == 1


def test_a_second_device_is_read_alongside_and_memory_is_called_memory(tmp_path):
    if not os.access(MEMORY, os.W_OK) or MEMORY.stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("needs a tmpfs besides the temporary folder")
    with tempfile.TemporaryDirectory(dir=MEMORY) as memory:
        result = survey(tmp_path, tmp_path, memory, memory)
        assert not os.listdir(memory)
    disk, tmpfs = result["drives"]
    assert [repeated["drive"] for repeated in result["repeated_paths"]] == [0, 1]
    assert tmpfs["cache"] == "memory_only" and "tmpfs" in tmpfs["cautions"][0]
    assert result["together_bytes_per_second"] == disk["together_bytes_per_second"] + tmpfs["together_bytes_per_second"]


@pytest.mark.parametrize("sent, status", [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_stop_in_a_long_trial_leaves_nothing(tmp_path, sent, status):
    with started("drives", tmp_path, "--seconds", 600, "--trial-mb", 8) as process:
        assert process.stderr.readline().endswith(b" left\n")
        process.send_signal(sent)
        assert process.wait(PATIENCE_SECONDS) == status
        assert not process.stdout.read()
    assert not list(tmp_path.iterdir())


def test_refuses_bad_paths_and_options(tmp_path):
    (tmp_path / "file").touch()
    assert "missing': No such file" in refusal("drives", tmp_path, tmp_path / "missing")
    assert "is not a folder" in refusal("drives", tmp_path / "file")
    assert "cannot be written" in refusal("drives", tmp_path, *BRIEFLY, preexec_fn=forbid_large_files)
    assert "PATH is required" in refusal("drives", status=2)
    assert "limit of 32" in refusal("drives", *[tmp_path] * 33, status=2)
    assert "--seconds" in refusal("drives", tmp_path, "--seconds", 0, status=2)
    assert os.listdir(tmp_path) == ["file"]
