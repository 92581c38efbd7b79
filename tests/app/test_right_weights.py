"""No default gives the logits of other weights than the model's."""

import hashlib
import os
import shutil
from pathlib import Path

import pytest
from harness import TINY, copy_model, millrace, writable_tensor
from installs import as_deltafin, flip_byte, golden_logits, logits_of, make_drives, run_for_logits, set_up
from remedies import copy_shards, fine_tune, follow, in_shell, last_error, named_path, place, run_error

from shards import read_header

SHARD = "model-00003-of-000010.safetensors"


def rot(model, keeps_time=True):
    """Changes a byte of a matrix that every run reads."""
    tensor = next(tensor for name, tensor in read_header(model / SHARD).items() if "o_proj" in name)
    status = (model / SHARD).stat()
    flip_byte(model / SHARD, tensor.offset_bytes + 201)
    if keeps_time:
        os.utime(model / SHARD, ns=(status.st_atime_ns, status.st_mtime_ns))


def unfinished_download(folder):
    copy_model(TINY, folder)
    for shard in folder.glob("*.safetensors"):
        data = shard.read_bytes()
        kept_bytes = len(data) * 2 // 3
        shard.write_bytes(data[:kept_bytes].ljust(len(data), b"\0"))
    return folder


@pytest.mark.parametrize("is_indexed", [False, True])
def test_a_fine_tune_over_a_placed_model_gives_its_own_logits(model, tmp_path, is_indexed):
    other = fine_tune(tmp_path / "other")
    drives = make_drives(tmp_path)
    if is_indexed:
        millrace("index", "--model-root", model)
    place(model, *drives)
    millrace("pack", "--model-root", model)
    copy_shards(other, model)
    for _ in range(2):
        logits, errors = run_for_logits(model)
        assert logits == logits_of(other) != golden_logits() and "stale" in errors

    message = last_error("place", "--model-root", model, *drives, "--move")
    in_shell(message.split(", run ")[1])
    assert not list(tmp_path.glob("drive*/*"))
    place(model, *drives, "--move")
    assert logits_of(model) == logits_of(other)


def test_one_other_shard_beside_a_moved_model_is_an_error(model, tmp_path):
    other = fine_tune(tmp_path / "other")
    place(model, *make_drives(tmp_path), "--move")
    [changed] = [path for path in other.glob("*.safetensors") if path.read_bytes() != (TINY / path.name).read_bytes()]
    shutil.copyfile(changed, model / changed.name)
    Path(named_path(run_error(model), "millrace:")).rename(tmp_path / "moved out")
    assert logits_of(model) == golden_logits()


def test_shards_that_were_touched_or_damaged_leave_the_placement_in_use(model, tmp_path):
    place(model, *make_drives(tmp_path))
    copy_shards(TINY, model)
    assert run_for_logits(model) == (golden_logits(), "")
    rot(model)
    logits, errors = run_for_logits(model)
    assert logits == golden_logits() and "is damaged" in errors


def test_a_streamed_installation_reads_no_unfinished_mirror(hub, tmp_path):
    root = tmp_path / "root"
    set_up(hub, root, "--stream", "--disk-cache", 0)
    mirror = unfinished_download(tmp_path / "mirror")
    assert "HF_HUB_OFFLINE" in run_error(root, "--mirror", mirror)
    logits, errors = run_for_logits(root, "--mirror", mirror, hub=hub)
    assert logits == golden_logits() and "left out of the mirror" in errors

    copy_shards(TINY, mirror)
    assert logits_of(root, "--mirror", mirror) == golden_logits()
    shutil.rmtree(mirror)
    run_error(root, "--mirror", unfinished_download(mirror))


def test_a_plain_folder_reads_no_unfinished_mirror(model, tmp_path):
    assert logits_of(model, "--mirror", unfinished_download(tmp_path / "mirror")) == golden_logits()


def test_a_deltafin_installation_takes_no_zeros_from_a_mirror(tmp_path):
    root = as_deltafin(TINY, tmp_path / "root")
    mirror = (root / "k3-experts").rename(tmp_path / "mirror")
    assert logits_of(root, "--mirror", mirror) == golden_logits()
    for expert in mirror.iterdir():
        expert.write_bytes(bytes(expert.stat().st_size))
    assert "zeros" in run_error(root, "--mirror", mirror)


@pytest.mark.parametrize("keeps_time", [True, False])
def test_a_plain_folders_reads_are_checked_without_index(model, keeps_time):
    names = sorted(os.listdir(model))
    assert run_for_logits(model) == (golden_logits(), "")
    assert sorted(os.listdir(model)) == names
    rot(model, keeps_time)
    message = run_error(model)
    assert "checksum" in message
    millrace("doctor", "--deep", "--model-root", model, status=1)
    os.unlink(named_path(message, "delete"))
    assert logits_of(model) != golden_logits()


def test_a_large_plain_folder_is_checked_as_far_as_it_was_read(tmp_path):
    model = tmp_path / "large"
    millrace("synth", "--out", model, "--widths-from", TINY, "--layers", 2, "--experts", 4, "--sparse")
    with (last := max(model.glob("*.safetensors"))).open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header, data = file.read(header_bytes).rstrip(), file.read()
    padding_bytes = 300 << 20
    padding = f',"vision_tower.pad":{{"dtype":"U8","shape":[{padding_bytes}],'
    padding += f'"data_offsets":[{len(data)},{len(data) + padding_bytes}]}}}}'
    header = header[:-1] + padding.encode()
    header += b" " * (-len(header) % 8)
    last.write_bytes(len(header).to_bytes(8, "little") + header + data)
    os.truncate(last, last.stat().st_size + padding_bytes)

    logits_of(model)
    writable_tensor(model, "lm_head.weight")[7, 7] = 0x3F80
    assert "earlier read" in run_error(model)


def test_a_plain_folder_takes_a_fine_tune_with_a_notice(model, tmp_path):
    logits_of(model)
    other = fine_tune(tmp_path / "other")
    copy_shards(other, model)
    logits, errors = run_for_logits(model)
    assert logits == logits_of(other) and "rewritten" in errors


def test_an_indexed_folder_names_its_table_to_a_fine_tune(model, tmp_path):
    millrace("index", "--model-root", model)
    other = fine_tune(tmp_path / "other")
    copy_shards(other, model)
    os.unlink(named_path(run_error(model), "delete"))
    assert logits_of(model) == logits_of(other)


def published_by(kind, hub, folder):
    if kind == "setup":
        set_up(hub, folder, "--no-pack")
        (folder / "millrace.checksums").unlink()
        return folder
    copy_model(TINY, folder)
    for shard in list(folder.glob("*.safetensors")):
        digest = hashlib.sha256(shard.read_bytes()).hexdigest()
        if kind == "cache":
            (folder.parent / "blobs").mkdir(exist_ok=True)
            shard.rename(folder.parent / "blobs" / digest)
            shard.symlink_to(f"../blobs/{digest}")
        else:
            (folder / ".cache/huggingface/download").mkdir(parents=True, exist_ok=True)
            (folder / f".cache/huggingface/download/{shard.name}.metadata").write_text(f"{'0' * 40}\n{digest}\n1.5\n")
    return folder


@pytest.mark.parametrize("kind", ["setup", "cache", "client"])
def test_nothing_is_made_of_bytes_that_contradict_a_published_digest(hub, tmp_path, kind):
    model = published_by(kind, hub, tmp_path / "model")
    rot(model)
    for words in (["index"], ["pack"], ["place", *make_drives(tmp_path), "--move"]):
        assert "Hub published" in last_error(*words, "--model-root", model)
    assert not {"millrace.checksums", "millrace.placement", "millrace.packs"} & set(os.listdir(model))
    millrace("doctor", "--deep", "--model-root", model, status=1)
    message = run_error(model)
    assert "Hub published" in message

    if kind == "setup":
        (model / SHARD).unlink()
        follow(message + " --no-dspark", hub)
    else:
        rot(model)
    millrace("index", "--model-root", model)
    assert logits_of(model) == golden_logits()


def test_zeros_that_a_power_cut_left_in_a_streamed_trunk_are_fetched_again(hub, tmp_path):
    root = tmp_path / "root"
    set_up(hub, root, "--stream", "--no-pack")
    (root / "millrace.checksums").unlink()
    tensor = next(tensor for name, tensor in read_header(TINY / SHARD).items() if "o_proj" in name)
    with (root / f"{SHARD}.download").open("r+b") as file:
        file.seek(tensor.offset_bytes)
        file.write(bytes(1024))
    assert "before it was checked" in last_error("index", "--model-root", root)
    follow(run_error(root, hub=hub) + " --stream --no-dspark", hub)
    assert logits_of(root, hub=hub) == golden_logits()


def test_zeros_that_begin_in_the_last_bytes_of_a_header_are_fetched_again(hub, tmp_path):
    root = tmp_path / "root"
    set_up(hub, root, "--stream", "--no-pack")
    (root / "millrace.checksums").unlink()
    with (root / f"{SHARD}.download").open("r+b") as file:
        file.seek(int.from_bytes(file.read(8), "little") - 100)
        file.write(bytes(1024))
    set_up(hub, root, *make_drives(tmp_path))
    assert logits_of(root) == golden_logits()


def test_index_takes_a_shard_that_was_edited_as_it_is_now(model):
    logits_of(model)
    writable_tensor(model, "model.embed_tokens.weight")[5:9] ^= 0x8000
    run_error(model)
    millrace("index", "--model-root", model)
    assert logits_of(model) != golden_logits()


def test_a_shard_that_set_up_refused_is_a_problem_for_doctor(hub, model):
    rot(model)
    set_up(hub, model, status=1)
    assert b"Hub published" in millrace("doctor", "--deep", "--model-root", model, status=1).stdout


def test_set_up_is_not_ready_with_weights_that_fail_their_checksums(hub, tmp_path):
    root = tmp_path / "root"
    set_up(hub, root, "--no-pack")
    copy_shards(fine_tune(tmp_path / "other"), root)
    assert b"ready;" not in set_up(hub, root, status=1).stdout


def test_set_up_does_not_put_the_hubs_shard_among_a_fine_tunes(hub, tmp_path):
    model = fine_tune(tmp_path / "model")
    right = logits_of(model)
    millrace("index", "--model-root", model)
    [changed] = [path for path in model.glob("*.safetensors") if path.read_bytes() != (TINY / path.name).read_bytes()]
    away = changed.rename(tmp_path / "away")
    for _ in range(2):
        assert b"other weights" in set_up(hub, model, status=1).stderr
    away.rename(changed)
    assert logits_of(model) == right
