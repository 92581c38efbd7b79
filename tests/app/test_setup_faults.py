"""Set-up under faults of the Hub, kills, full disks and rivals. MILLRACE_FAULT_SEEDS changes the number of seeds."""

import json
import os
import random
import resource
import signal
import subprocess
import time
from contextlib import ExitStack

import pytest
from harness import GOLDEN, PATIENCE_SECONDS, TINY, millrace, started
from installs import (
    OFFLINE,
    RELEASE,
    as_deltafin,
    contents,
    folder_bytes,
    golden_logits,
    logits_of,
    make_drives,
    serving,
    set_up,
    setup_words,
)
from loopback_hub import Faults

SEEDS = range(int(os.environ.get("MILLRACE_FAULT_SEEDS", 2)))
KINDS = ["full", "stream", "placed", "placed stream", "deltafin"]
SHARD = "model-00003-of-000010.safetensors"


def prepare(kind, folder, model=TINY):
    """The root, and the options of that kind of set-up."""
    root = folder / "root"
    if kind == "deltafin":
        for path in as_deltafin(model, root).glob("k3-experts/*[1357].bin"):
            path.unlink()
    return root, ["--stream" if "stream" in kind else "--full", *(make_drives(folder) if "placed" in kind else [])]


def assert_whole(hub, root, kind, name="tiny"):
    assert logits_of(root, hub=hub if "stream" in kind else None) == golden_logits(name)
    if "stream" in kind:
        set_up(hub, root, "--full")
    set_up(hub, root, "--full", "--check")
    assert not list(root.rglob("*.download"))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_faulty_hub(kind, seed, tmp_path):
    name = ["tiny", "odd"][seed % 2]
    root, options = prepare(kind, tmp_path, GOLDEN / name)
    with serving(GOLDEN / name, seed=seed) as hub:
        hub.faults = Faults(rate_limit=0.05, server_error=0.05, drop=0.3, ignore_range=0.1, most_in_a_row=2)
        for count in random.Random(seed).sample(range(folder_bytes(GOLDEN / name)), 4):
            hub.after_bytes(count, hub.expire_urls)
        set_up(hub, root, *options)
        assert_whole(hub, root, kind, name)


@pytest.mark.parametrize("offset", [3, 20, 30_000, -1])
@pytest.mark.parametrize("kind", ["full", "placed"])
def test_wrong_bytes_are_fetched_again(hub, kind, offset, tmp_path):
    root, options = prepare(kind, tmp_path)
    hub.corrupt(SHARD, offset % (TINY / SHARD).stat().st_size)
    hub.corrupt("config.json", 10)
    hub.corrupt("tiktoken.model", 10, times=2)
    set_up(hub, root, *options)
    assert_whole(hub, root, kind)


@pytest.mark.parametrize("kind", ["stream", "placed stream"])
def test_wrong_bytes_in_a_range_are_found_once_the_shard_is_whole(hub, kind, tmp_path):
    root, options = prepare(kind, tmp_path)
    hub.corrupt(SHARD, 30_001)
    hub.corrupt("model-00001-of-000010.safetensors", 30_001)
    assert b"model-00001" in set_up(hub, root, *options).stderr
    assert f"{SHARD}' fails the Hub's checksum".encode() in set_up(hub, root, "--full").stderr
    assert_whole(hub, root, "full")


@pytest.mark.parametrize("kind", ["full", "placed", "deltafin"])
def test_bytes_that_stay_wrong_are_never_used(hub, kind, tmp_path):
    root, options = prepare(kind, tmp_path)
    before = contents(root / "k3-experts")
    hub.corrupt(SHARD, (TINY / SHARD).stat().st_size - 1, times=3)
    (root / "k3-experts/L2-E9.bin").unlink(missing_ok=True)
    before.pop("L2-E9.bin", None)
    assert b"failed the Hub's checksum 3 times" in set_up(hub, root, *options, status=1).stderr
    assert not (root / SHARD).exists() and not (root / "k3-experts/L2-E9.bin").exists()
    assert before.items() <= contents(root / "k3-experts").items()
    set_up(hub, root, *options)
    assert_whole(hub, root, kind)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", KINDS)
def test_kills_at_random_moments(hub, kind, seed, tmp_path):
    root, options = prepare(kind, tmp_path)
    chance = random.Random(f"{kind} {seed}")
    hub.faults.bytes_per_second = 20e6
    for _ in range(5):
        with started(*setup_words(root, *options), env=hub.environment()) as process:
            reached = hub.after_bytes(chance.randrange(folder_bytes(TINY) // 4))
            while not reached.wait(0.005) and process.poll() is None:
                pass
            time.sleep(chance.choice([0, 0.003, 0.03]))
            process.send_signal(chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGINT]))
            assert process.wait(PATIENCE_SECONDS) in (0, 130, -signal.SIGKILL, -signal.SIGINT), process.stderr.read()
    set_up(hub, root, *options)
    assert_whole(hub, root, kind)


@pytest.mark.parametrize("kind", ["full", "placed"])
def test_a_killed_download_goes_on_where_it_was(hub, kind, tmp_path):
    root, options = prepare(kind, tmp_path)
    with started(*setup_words(root, *options, "--workers", 1), env=hub.environment()) as process:
        killed = hub.after_bytes(1_234_567, lambda: (time.sleep(1), process.kill()))
        assert killed.wait(PATIENCE_SECONDS)
    cut = hub.requests[-1]
    hub.requests.clear()
    set_up(hub, root, *options)
    first_byte = int(
        next(each.range for each in hub.requests if each.file == cut.file and each.range)[6:].split("-")[0]
    )
    assert first_byte > int(cut.range[6:].split("-")[0])
    assert_whole(hub, root, kind)


@pytest.mark.parametrize("kind", ["full", "placed", "stream"])
def test_a_full_disk(hub, kind, tmp_path):
    root, options = prepare(kind, tmp_path)
    limit = 300_001
    failed = set_up(
        hub, root, *options, status=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    )
    assert b"cannot " in failed.stderr.splitlines()[-1]
    kept_bytes = folder_bytes(root, "*.download")
    hub.requests.clear()
    set_up(hub, root, *options)
    assert kept_bytes > 0 and hub.sent_bytes() <= folder_bytes(TINY) - kept_bytes
    assert_whole(hub, root, kind)


@pytest.fixture
def small_disks(tmp_path):
    """Mounts file systems of given sizes."""
    with ExitStack() as mounts:

        def mount(name, size):
            (tmp_path / name).mkdir()
            command = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", tmp_path / name]
            if subprocess.run(command, capture_output=True).returncode != 0:
                pytest.skip("needs the right to mount a tmpfs")
            mounts.callback(subprocess.run, ["umount", tmp_path / name])
            return tmp_path / name

        yield mount


def test_space_is_checked_first_and_decides_the_mode(small_disks):
    root = small_disks("root", "6M")
    with serving(GOLDEN / "odd") as hub:
        assert b"--stream" in set_up(hub, root, "--full", status=1).stderr
        assert not list(root.glob("model*"))
        assert set_up(hub, root).stdout.startswith(b"stream")
        assert logits_of(root, hub=hub) == golden_logits("odd")


def test_small_drives_do_with_no_large_one(small_disks):
    drives = [word for number in range(4) for word in ("--drive", f"{small_disks(f'drive{number}', '4500k')}=1")]
    root = small_disks("root", "2M")
    with serving(GOLDEN / "odd") as hub:
        assert set_up(hub, root, *drives).stdout.startswith(b"full")
    assert logits_of(root) == golden_logits("odd")


@pytest.mark.parametrize("kind", ["full", "stream", "placed"])
def test_two_setups_at_once(hub, kind, tmp_path):
    root, options = prepare(kind, tmp_path)
    hub.faults.bytes_per_second = 10e6
    words = setup_words(root, *options)
    with started(*words, env=hub.environment()) as first, started(*words, env=hub.environment()) as second:
        assert [process.wait(PATIENCE_SECONDS) for process in (first, second)] == [0, 0]
    assert hub.sent_bytes() <= folder_bytes(TINY)
    assert_whole(hub, root, kind)


def test_a_run_of_an_unfinished_installation_says_so(hub, tmp_path):
    set_up(hub, tmp_path, "--stream")
    os.truncate(tmp_path / f"{SHARD}.download", 30_000)
    process = millrace("run", "--model-root", tmp_path, "--prompt-ids", 1, status=1, env=OFFLINE)
    assert b"run millrace setup" in process.stderr
    assert json.loads((tmp_path / "millrace.origin").read_text())["repository"] == RELEASE
