"""Installing from a loopback Hub."""

import json
import os
import shutil
import subprocess

import pytest
from harness import GOLDEN, TINY, copy_model, edit_config, millrace, refusal
from installs import (
    OFFLINE,
    RELEASE,
    contents,
    flip_byte,
    folder_bytes,
    golden_logits,
    logits_of,
    make_drives,
    run_for_logits,
    serving,
    set_up,
    setup_words,
    snapshot,
)

SHARD = "model-00003-of-000010.safetensors"
DSPARK = ("Inferact/Kimi-K3-DSpark", "cf6b8244620e7ea4b0651d214f28e89eac75bed6", "k3-draft-dspark")
SMALL_QWEN = ("Qwen/Qwen3-0.6B-Base", "da87bfb608c14b7cf20ba1ce41287e8de496c0cd", "k3-draft-qwen3-0.6b")
LARGE_QWEN = ("Qwen/Qwen3-1.7B-Base", "ea980cb0a6c2ae4b936e82123acc929f1cec04c1", "k3-draft-qwen3-1.7b")


def last_error(hub, root, *options):
    return set_up(hub, root, *options, status=1).stderr.decode().splitlines()[-1]


@pytest.mark.parametrize("name", ["tiny", "odd"])
def test_a_full_installation_is_the_repository_checked_and_packed(name, tmp_path):
    root = tmp_path / "it's here"
    with serving(GOLDEN / name) as hub:
        output = set_up(hub, root).stdout.decode()
        assert hub.sent_bytes() == folder_bytes(GOLDEN / name)
    assert contents(GOLDEN / name).items() <= contents(root).items()
    printed = output.splitlines()[-1].removeprefix("ready; run: ")
    assert subprocess.check_output(["sh", "-c", f"printf '%s\\n' {printed}"]).decode().splitlines()[-1] == str(root)
    logits, errors = run_for_logits(root, "--stats")
    assert logits == golden_logits(name)
    assert "unchecked" not in errors
    assert "packed trunk" in errors


def test_the_checksums_are_those_that_index_makes(hub, tmp_path, model):
    set_up(hub, tmp_path / "root", "--no-pack")
    millrace("index", "--model-root", model)
    assert (tmp_path / "root/millrace.checksums").read_bytes() == (model / "millrace.checksums").read_bytes()
    assert not (tmp_path / "root/millrace.packs").exists()


def test_a_finished_setup_needs_no_network(hub, tmp_path):
    set_up(hub, tmp_path)
    assert b"nothing to download" in millrace(*setup_words(tmp_path), env=OFFLINE).stdout
    assert b"in order" in millrace(*setup_words(tmp_path, "--check", "--full"), env=OFFLINE).stdout


@pytest.mark.parametrize("mode", ["--full", "--stream"])
def test_a_dry_run_gives_the_size_and_writes_nothing(hub, tmp_path, mode):
    output = set_up(hub, tmp_path / "root", mode, "--dry-run", *make_drives(tmp_path)).stdout.decode()
    assert RELEASE in output and "to download" in output and "needed" in output
    assert not (tmp_path / "root").exists() and not snapshot(tmp_path)


def test_files_from_another_downloader_are_adopted(hub, model):
    (model / "model-00005-of-000010.safetensors").unlink()
    os.truncate(model / SHARD, 300_000)
    set_up(hub, model)
    header_bytes = 8 + int.from_bytes((TINY / SHARD).read_bytes()[:8], "little")
    assert hub.sent_bytes() == 2 * (TINY / SHARD).stat().st_size - 300_000 + header_bytes
    assert contents(TINY).items() <= contents(model).items()


def test_files_of_another_model_are_never_overwritten(hub, model):
    flip_byte(model / SHARD, -1)
    before = contents(model)
    for _ in range(2):
        assert "was there before set-up" in last_error(hub, model)
    edit_config(model, hidden_size=32)
    (model / "millrace.origin").unlink()
    assert "another model" in last_error(hub, model)
    assert contents(model)[SHARD] == before[SHARD]


def test_another_revision_goes_on_only_with_the_same_weights(hub, tmp_path, model):
    root = tmp_path / "root"
    set_up(hub, root)
    (model / "generation_config.json").write_text('{"eos_token_id": 257}')
    commit = hub.add(RELEASE, model, branch="later")
    hub.requests.clear()
    set_up(hub, root, "--revision", "later")
    assert hub.sent_bytes() == (model / "generation_config.json").stat().st_size
    assert json.loads((root / "millrace.origin").read_text())["commit"] == commit

    other = copy_model(TINY, tmp_path / "other")
    flip_byte(other / SHARD, -1)
    hub.add(RELEASE, other, branch="other")
    assert "holds other weights" in last_error(hub, root, "--revision", "other")


def test_check_names_what_is_missing_or_wrong_and_changes_nothing(hub, tmp_path):
    set_up(hub, tmp_path)
    flip_byte(tmp_path / SHARD, -1)
    (tmp_path / "tiktoken.model").unlink()
    before = snapshot(tmp_path)
    lines = set_up(hub, tmp_path, "--check", status=1).stdout.decode().splitlines()
    assert len(lines) == 2 and "tiktoken.model' lacks" in lines[0] and f"{SHARD}' fails" in lines[1]
    assert snapshot(tmp_path) == before
    (tmp_path / SHARD).unlink()
    set_up(hub, tmp_path)
    assert logits_of(tmp_path) == golden_logits()


@pytest.mark.parametrize("name", ["../escape", "/tmp/escape", "a/../../model.safetensors", "millrace.placement"])
def test_no_name_from_the_hub_leaves_the_root_or_takes_one_of_ours(hub, tmp_path, name):
    hub.extra_entries = [{"type": "file", "path": name, "size": 1, "oid": "0" * 40}]
    set_up(hub, tmp_path / "root", status=0 if name == "millrace.placement" else 1)
    assert [path.name for path in tmp_path.iterdir()] == ["root"]
    assert not (tmp_path / "root/millrace.placement").exists()


def test_a_repository_that_is_no_k3_is_refused_before_its_weights(hub, tmp_path, model):
    (model / "config.json").write_text('{"model_type": "llama"}')
    hub.add("some/llama", model)
    assert "model_type" in last_error(hub, tmp_path / "root", "--repo", "some/llama")
    assert hub.sent_bytes() == (model / "config.json").stat().st_size


def test_the_token_is_sent_to_the_hub_alone_and_kept_nowhere(tmp_path):
    with serving(TINY, token="hf_secret") as hub:
        process = millrace(*setup_words(tmp_path), env=hub.environment() | {"HF_TOKEN": "hf_secret"})
    assert {request.origin for request in hub.requests if request.authorized} == {"hub"}
    assert all(b"hf_secret" not in data for data in [process.stdout, process.stderr, *snapshot(tmp_path).values()])


def test_drafters_come_from_their_pinned_revisions(hub, tmp_path):
    for name, commit, folder in (DSPARK, SMALL_QWEN, LARGE_QWEN):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "config.json").write_text("{}")
        (tmp_path / folder / "model.safetensors").write_text(name)
        hub.add(name, tmp_path / folder, commit)
    root = tmp_path / "root"

    def installed():
        return {path.parent.name: path.read_text() for path in root.glob("*/model.safetensors")}

    millrace("setup", "--model-root", root, env=hub.environment())
    assert installed() == {DSPARK[2]: DSPARK[0]}
    millrace("setup-qwen", "--model-root", root, "--check", env=hub.environment(), status=1)
    millrace("setup", "--model-root", root, "--include-qwen", env=hub.environment())
    assert installed() == {folder: name for name, _, folder in (DSPARK, SMALL_QWEN, LARGE_QWEN)}
    for command, (_, _, folder) in [("setup-dspark", DSPARK), ("setup-qwen", LARGE_QWEN)]:
        shutil.rmtree(root / folder)
        millrace(command, "--model-root", root, env=hub.environment())
        millrace(command, "--model-root", root, "--check", env=OFFLINE)
    assert len(installed()) == 3


def test_the_model_is_installed_even_if_dspark_cannot_be_had(hub, tmp_path):
    assert b"DSpark is left out" in millrace("setup", "--model-root", tmp_path, env=hub.environment()).stderr
    assert logits_of(tmp_path) == golden_logits()


def test_with_drives_the_weights_go_straight_into_a_placement(hub, tmp_path):
    root, drives = tmp_path / "root", make_drives(tmp_path)
    largest = []
    for share in (0.3, 0.6, 0.9):
        hub.after_bytes(int(share * folder_bytes(TINY)), lambda: largest.append(folder_bytes(root, "*.safetensors*")))
    set_up(hub, root, *drives, "--workers", 1)
    assert len(largest) == 3 and max(largest) < folder_bytes(TINY) / 8
    assert hub.sent_bytes() == folder_bytes(TINY)
    assert not list(root.glob("*.safetensors")) and not list(root.glob("*.download"))
    sizes = [folder_bytes(tmp_path, f"drive{number}/*/extents") for number in range(3)]
    assert [size / sum(sizes) for size in sizes] == pytest.approx([3 / 6, 2 / 6, 1 / 6], abs=0.02)
    logits, errors = run_for_logits(root)
    assert (logits, errors) == (golden_logits(), "")
    assert b"nothing to write" in millrace("place", "--model-root", root, *drives).stdout
    millrace(*setup_words(root, "--check", "--full"), env=OFFLINE)
    millrace("place", "--model-root", root, "--restore")
    assert contents(TINY).items() <= contents(root).items()


def test_a_placement_that_was_made_by_hand_is_verified_and_not_fetched(hub, tmp_path, model):
    millrace("place", "--model-root", model, *make_drives(tmp_path), "--move")
    set_up(hub, model, "--full")
    assert hub.sent_bytes() == 0
    assert {file["state"] for file in json.loads((model / "millrace.origin").read_text())["files"]} == {"verified"}


@pytest.mark.parametrize(
    ("text", "remedy"), [("{", "delete it"), ('{"millrace_origin_version": 2}', "upgrade Millrace")]
)
def test_a_damaged_or_later_record_is_named(hub, tmp_path, text, remedy):
    set_up(hub, tmp_path)
    (tmp_path / "millrace.origin").write_text(text)
    assert remedy in last_error(hub, tmp_path)
    assert logits_of(tmp_path) == golden_logits()


@pytest.mark.parametrize("options", [["--full", "--stream"], ["--check", "--dry-run"], ["--workers", 17]])
def test_options_that_do_not_go_together(tmp_path, options):
    refusal(*setup_words(tmp_path, *options), status=2, env=OFFLINE)


def test_a_wrong_shard_that_is_moved_away_is_fetched_onto_the_drives(hub, model, tmp_path):
    flip_byte(model / SHARD, -1)
    drives = make_drives(tmp_path)
    assert "move it away" in last_error(hub, model, *drives)
    (model / SHARD).unlink()
    set_up(hub, model, *drives)
    assert logits_of(model) == golden_logits()


def test_a_half_copied_drive_is_not_taken_for_a_download_to_come(hub, tmp_path):
    root, drives = tmp_path / "root", make_drives(tmp_path)
    set_up(hub, root, *drives)
    [data] = (tmp_path / "drive0").rglob("extents")
    os.truncate(data, data.stat().st_size // 2)
    before = snapshot(tmp_path)
    assert b"was lost from its drive" in millrace("place", "--model-root", root, *drives, status=1).stderr
    assert snapshot(tmp_path) == before
    set_up(hub, root)
    assert logits_of(root) == golden_logits()
