"""Millrace deletes or overwrites only what is its own, and takes no bare mount point for a drive."""

import json
import shlex
import shutil
import subprocess

import pytest
from harness import TINY, copy_model, millrace, writable_tensor
from installs import OFFLINE, contents, flip_byte, golden_logits, logits_of, make_drives, set_up, snapshot
from remedies import copy_shards, fine_tune, follow, in_shell, last_error, place, unmount

SHARD = "model-00003-of-000010.safetensors"


def shards(folder):
    return contents(folder, "*.safetensors")


def copy_tree(source, copy, options="-r"):
    subprocess.run(["cp", options, source, copy], check=True)
    return copy


def forget_owners(folder):
    """As an installation that an earlier release made."""
    for path in folder.rglob("millrace.owner"):
        path.unlink()


@pytest.mark.parametrize("has_owner", [True, False])
@pytest.mark.parametrize("drives_are", ["inside", "beside"])
def test_a_whole_copy_is_an_installation_of_its_own(tmp_path, drives_are, has_owner):
    first = tmp_path / "first"
    model = copy_model(TINY, first / "model")
    place(model, *make_drives(model if drives_are == "inside" else first), "--move")
    if not has_owner:
        forget_owners(first)
    copy = copy_tree(first, tmp_path / "second") / "model"
    before = snapshot(first)

    data = next(copy.parent.rglob("extents"))
    sound = data.read_bytes()
    data.write_bytes(bytes(len(sound)))
    assert str(data).encode() in millrace("doctor", "--deep", "--model-root", copy, status=1).stdout
    data.write_bytes(sound)
    millrace("pack", "--model-root", copy)
    place(copy, "--restore")

    assert snapshot(first) == before and shards(copy) == shards(TINY)
    assert not list(copy.parent.rglob("extents"))
    assert logits_of(model) == logits_of(copy) == golden_logits()


@pytest.mark.parametrize("original_is", ["there", "renamed", "far away", "of an earlier release"])
def test_a_copy_of_the_folder_alone_never_erases_the_drives(model, tmp_path, original_is):
    (tmp_path / "drives").mkdir()
    place(model, *make_drives(tmp_path / "drives"), "--move")
    if original_is == "of an earlier release":
        forget_owners(tmp_path)
    copy = copy_tree(model, tmp_path / "copy", "-a")
    if original_is in ("renamed", "far away"):
        (tmp_path / "far").mkdir()
        model = model.rename(tmp_path / ("renamed" if original_is == "renamed" else "far/away"))
    before = snapshot(tmp_path / "drives")
    place(copy, "--restore")
    assert snapshot(tmp_path / "drives") == before
    assert logits_of(model) == logits_of(copy) == golden_logits()
    place(model, "--restore")
    assert snapshot(tmp_path / "drives") == {}


@pytest.mark.parametrize("command", [["place"], ["pack"], ["pack", "--undo"], ["convert-experts-scale4"], ["setup"]])
def test_a_copy_changes_no_drive_of_the_original_and_can_move_to_its_own(hub, model, tmp_path, command):
    (tmp_path / "drives").mkdir()
    drives = make_drives(tmp_path / "drives")
    place(model, *drives, "--move")
    copy = copy_tree(model, tmp_path / "copy")
    before = snapshot(tmp_path / "drives")
    options = drives[:2] if command == ["place"] else []
    assert f"belongs to '{model}'" in last_error(*command, "--model-root", copy, *options, hub=hub)
    place(copy, *make_drives(copy))
    assert snapshot(tmp_path / "drives") == before
    place(model, "--restore")
    assert logits_of(copy) == golden_logits()


def test_a_snapshot_of_hard_links_is_not_written_through(model, tmp_path):
    drives = make_drives(model)
    place(model, *drives, "--move")
    backup = copy_tree(model, tmp_path / "backup", "-al")
    assert "hard link" in last_error("place", "--model-root", model, *drives[:2])
    place(model, *make_drives(tmp_path))
    assert logits_of(backup) == logits_of(model) == golden_logits()


@pytest.mark.parametrize("is_placed", [False, True])
def test_a_repair_leaves_a_mirror_of_other_weights_alone(model, tmp_path, is_placed):
    other = fine_tune(tmp_path / "other")
    before = snapshot(other)
    place(model, *make_drives(tmp_path)) if is_placed else millrace("index", "--model-root", model)
    process = millrace("doctor", "--repair", "--json", "--model-root", model, "--mirror", other, env=OFFLINE, status=1)
    assert snapshot(other) == before
    [problem] = [each for each in json.loads(process.stdout)["findings"] if each["status"] == "problem"]
    assert "other weights" in problem["detail"]


def test_a_repair_leaves_a_fine_tune_in_the_models_folder_alone(hub, tmp_path):
    root = tmp_path / "root"
    set_up(hub, root)
    copy_shards(fine_tune(tmp_path / "other"), root)
    process = millrace("doctor", "--repair", "--model-root", root, env=hub.environment(), status=1)
    assert b"other weights" in process.stdout and shards(root) == shards(tmp_path / "other")


def test_set_up_keeps_what_it_replaces_unless_that_is_plain_damage(hub, tmp_path):
    root = tmp_path / "root"
    set_up(hub, root)
    other = fine_tune(tmp_path / "other")
    copy_shards(other, root)
    flip_byte(root / "model-00005-of-000010.safetensors", -100)
    (root / "millrace.checksums").unlink()
    assert b"is kept as" in set_up(hub, root).stderr
    [kept] = root.glob("*.replaced")
    assert kept.read_bytes() == (other / kept.stem).read_bytes() and shards(root) == shards(TINY)


def test_set_up_gives_back_a_short_shard_of_other_weights(hub, model):
    flip_byte(model / SHARD, 20_000)
    found = (model / SHARD).read_bytes()[:30_000]
    (model / SHARD).write_bytes(found)
    for _ in range(2):
        assert b"was there before set-up" in set_up(hub, model, status=1).stderr
        assert (model / SHARD).read_bytes() == found


def test_set_up_does_not_fill_a_placed_fine_tune_with_the_hubs_weights(hub, tmp_path):
    model = fine_tune(tmp_path / "model")
    right = logits_of(model)
    drives = make_drives(tmp_path)
    place(model, *drives, "--move")
    mount = unmount(tmp_path / "drive0")
    for _ in range(2):
        set_up(hub, model, *drives[2:], status=1)
    mount()
    assert logits_of(model) == right


@pytest.mark.parametrize("command", [["place"], ["place", "--move"], ["setup", "--no-dspark"]])
def test_a_bare_mount_point_is_not_taken_for_its_drive(hub, model, tmp_path, command):
    drives = make_drives(tmp_path, (1, 1))
    place(model, *drives)
    mount = unmount(tmp_path / "drive1")
    assert "mount it" in last_error(*command, "--model-root", model, *drives, hub=hub)
    mount()
    assert shards(model) == shards(TINY) and logits_of(model) == golden_logits()


def test_a_drive_is_replaced_at_the_users_word(model, tmp_path):
    (tmp_path / "my drives").mkdir()
    drives = make_drives(tmp_path / "my drives")
    place(model, *drives, "--copies", 2, "--move")
    unmount(tmp_path / "my drives/drive1")
    remedy = last_error("place", "--model-root", model, *drives).split(" add ")[-1]
    place(model, *drives, *shlex.split(remedy))
    shutil.rmtree(tmp_path / "my drives/drive0")
    assert logits_of(model) == golden_logits()


@pytest.mark.parametrize("copies", [1, 2])
def test_a_repair_with_a_drive_absent_names_it(hub, tmp_path, copies):
    root = tmp_path / "root"
    drives = make_drives(tmp_path)
    set_up(hub, root, *drives)
    place(root, *drives, "--copies", copies)
    unmount(tmp_path / "drive1")
    process = millrace("doctor", "--repair", "--json", "--model-root", root, env=hub.environment(), status=2 - copies)
    assert not list((tmp_path / "drive1").iterdir())
    finding = next(each for each in json.loads(process.stdout)["findings"] if "drive1' is missing" in each["detail"])
    if copies == 1:
        follow(finding["remedy"] + " --no-dspark", hub)
    assert logits_of(root) == golden_logits()


@pytest.mark.parametrize("then", ["setup", "restore", "restore in a copy"])
def test_a_renamed_folders_old_name_has_no_claim_on_its_drives(hub, model, tmp_path, then):
    (tmp_path / "drives").mkdir()
    place(model, *make_drives(tmp_path / "drives"), "--move")
    renamed = model.rename(tmp_path / "renamed")
    before = snapshot(tmp_path / "drives")
    if then == "setup":
        set_up(hub, model)
    elif then == "restore":
        last_error("place", "--restore", "--model-root", model)
    else:
        place(copy_tree(renamed, model), "--restore")
    assert snapshot(tmp_path / "drives") == before and logits_of(renamed) == golden_logits()


def test_a_new_folder_does_not_adopt_a_model_that_is_unplugged(hub, tmp_path):
    (tmp_path / "disk").mkdir()
    model = fine_tune(tmp_path / "disk/model")
    right = logits_of(model)
    drives = make_drives(tmp_path)
    place(model, *drives, "--move")
    mount = unmount(tmp_path / "disk")
    assert "not to be found" in last_error("setup", "--model-root", tmp_path / "other", *drives, hub=hub)
    for command in (["place", "--restore"], ["place", *drives], ["setup"], ["setup", *drives]):
        assert "mount its drive" in last_error(*command, "--model-root", model, hub=hub)
    millrace("doctor", "--repair", "--model-root", model, env=OFFLINE, status=1)
    mount()
    assert logits_of(model) == right


@pytest.mark.parametrize("command", [["pack"], ["pack", "--undo"], ["convert-experts-scale4"], ["setup"]])
def test_only_named_drives_are_taken_over_from_an_earlier_release(hub, model, tmp_path, command):
    (tmp_path / "drives").mkdir()
    place(model, *make_drives(tmp_path / "drives"), "--move")
    forget_owners(tmp_path)
    copy = copy_tree(model, tmp_path / "copy")
    subprocess.run(["chmod", "-R", "go-w", tmp_path / "drives"], check=True)
    before = snapshot(tmp_path / "drives")
    message = last_error(*command, "--model-root", copy, hub=hub)
    assert snapshot(tmp_path / "drives") == before
    shutil.rmtree(model)
    follow(message)
    place(copy, "--restore")
    assert snapshot(tmp_path / "drives") == {}


def test_a_copy_with_other_weights_is_not_told_to_delete_the_originals(model, tmp_path):
    place(model, *make_drives(tmp_path), "--move")
    copy = copy_tree(model, tmp_path / "copy")
    copy_shards(fine_tune(tmp_path / "other"), copy)
    in_shell(last_error("index", "--model-root", copy).split(", run ")[1])
    millrace("index", "--model-root", copy)
    assert logits_of(model) == golden_logits()


def test_a_repair_keeps_a_shard_whose_change_may_be_meant(hub, model):
    millrace("index", "--model-root", model)
    writable_tensor(model, "model.embed_tokens.weight")[5:9] ^= 0x8000
    edited = shards(model)
    millrace("doctor", "--repair", "--model-root", model, env=hub.environment())
    [kept] = model.glob("*.replaced")
    assert kept.read_bytes() == edited[kept.stem] != shards(model)[kept.stem]


def test_a_backup_of_a_drives_file_still_serves_after_a_repair_that_failed(hub, tmp_path):
    model = fine_tune(tmp_path / "model")
    right = logits_of(model)
    place(model, *make_drives(tmp_path), "--move")
    [data] = tmp_path.glob("drive0/*/extents")
    backup = data.rename(tmp_path / "backup")
    millrace("doctor", "--repair", "--model-root", model, env=hub.environment(), status=1)
    backup.rename(data)
    assert logits_of(model) == right
