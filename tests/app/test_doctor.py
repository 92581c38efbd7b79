"""Finding what is wrong with an installation, and mending only that."""

import json
import os

import pytest
from harness import TINY, millrace
from installs import (
    OFFLINE,
    as_deltafin,
    contents,
    flip_byte,
    golden_logits,
    logits_of,
    make_drives,
    run_for_logits,
    set_up,
    snapshot,
)

SHARD = "model-00003-of-000010.safetensors"
EXTENT_BYTES = 4096


def doctor(root, *options, hub=None, status=0):
    """The findings that are not ok."""
    arguments = ["doctor", "--model-root", root, "--json", *options]
    result = json.loads(millrace(*arguments, env=hub.environment() if hub else OFFLINE, status=status).stdout)
    assert result["ok"] == (status == 0)
    findings = [each for each in result["findings"] if each["status"] != "ok"]
    assert all(bool(each["remedy"]) == (each["status"] != "repaired") for each in findings), findings
    # These depend on the machine.
    return [each for each in findings if each["subject"] not in ("memory", "drives")]


def verdicts(findings):
    return [(each["status"], each["subject"]) for each in findings]


@pytest.fixture
def root(hub, tmp_path):
    set_up(hub, tmp_path / "root")
    hub.requests.clear()
    return tmp_path / "root"


def test_the_runtime_needs_no_model(tmp_path):
    lines = millrace("doctor", "--runtime-only", "--model-root", tmp_path / "none").stdout.decode().splitlines()
    assert {"cpu:", "kernels:", "gpu:", "memory:", "reads:"} <= {line.split()[1] for line in lines}
    [finding] = doctor(tmp_path / "none", status=1)
    assert "millrace setup" in finding["remedy"]


def test_a_sound_installation_has_no_findings(hub, root):
    assert doctor(root) == doctor(root, "--deep") == doctor(root, "--repair", hub=hub) == []
    assert not hub.requests


def test_a_plain_download_is_told_to_index_and_pack(model):
    assert [each["remedy"].split()[2] for each in doctor(model, "--deep")] == ["index", "pack"]


def test_without_repair_it_is_read_only_and_offline(hub, root):
    flip_byte(root / SHARD, -1)
    flip_byte(root / "tokenizer_config.json", 5)
    before = snapshot(root)
    assert ("problem", "weights") not in verdicts(doctor(root, hub=hub, status=1))
    assert any(SHARD in each["detail"] for each in doctor(root, "--deep", hub=hub, status=1))
    assert snapshot(root) == before and not hub.requests


def test_only_the_damaged_ranges_are_fetched(hub, root):
    flip_byte(root / SHARD, -1)
    flip_byte(root / SHARD, 100_000)
    hub.corrupt(SHARD, 100_000)
    assert ("repaired", "weights") in verdicts(doctor(root, "--repair", hub=hub))
    assert 0 < hub.sent_bytes() <= 3 * EXTENT_BYTES
    assert contents(TINY).items() <= contents(root).items()
    assert doctor(root, "--deep") == []


def test_offline_a_mirror_will_do(root, model):
    flip_byte(root / SHARD, -1)
    assert doctor(root, "--repair", status=1)
    doctor(root, "--repair", "--mirror", model)
    assert contents(TINY).items() <= contents(root).items()


@pytest.mark.parametrize("damage", ["header", "length", "cut", "gone", "small", "table", "pack", "no pack"])
def test_each_part_is_mended(hub, root, damage):
    pack = next(root.glob("millrace.packs/*head*"))
    {
        "header": lambda: flip_byte(root / SHARD, 200),
        "length": lambda: flip_byte(root / SHARD, 0),
        "cut": lambda: os.truncate(root / SHARD, 400_000),
        "gone": lambda: (root / SHARD).unlink(),
        "small": lambda: flip_byte(root / "config.json", 50),
        "table": lambda: flip_byte(root / "millrace.checksums", 50),
        "pack": lambda: flip_byte(pack, 5000),
        "no pack": pack.unlink,
    }[damage]()
    assert doctor(root, "--deep", status=0 if damage in ("table", "no pack") else 1)
    assert {each["status"] for each in doctor(root, "--repair", hub=hub)} == {"repaired"}
    assert doctor(root, "--deep") == []
    assert contents(TINY).items() <= contents(root).items()
    assert hub.sent_bytes(SHARD) <= (TINY / SHARD).stat().st_size
    assert run_for_logits(root) == (golden_logits(), "")


@pytest.mark.parametrize("copies", [1, 2])
def test_a_placement_is_mended_from_its_other_homes_or_the_hub(hub, tmp_path, copies):
    root, source, drives = tmp_path / "root", tmp_path / "source", make_drives(tmp_path)
    millrace("synth", "--out", source, "--layers", 2, "--experts", 16, "--vocab", 512, "--widths-from", wide(tmp_path))
    hub.add("wide/k3", source)
    set_up(hub, root, "--repo", "wide/k3", *drives, "--no-pack")
    millrace("place", "--model-root", root, *drives, "--copies", copies)
    sizes = json.loads(millrace("pack", "--model-root", root, "--json").stdout)["experts"]
    assert sizes["stored_bytes"] < sizes["shipped_bytes"]
    [data] = tmp_path.glob("drive2/*/extents")
    size = data.stat().st_size
    with data.open("r+b") as file:
        file.write(b"\x55" * size)
    hub.requests.clear()
    assert verdicts(doctor(root, "--repair", hub=hub)) == [("repaired", "weights")]
    assert (hub.sent_bytes() == 0) == (copies == 2) and hub.sent_bytes() < size * 1.1
    assert doctor(root, "--deep") == []
    assert logits_of(root) == logits_of(source)


def wide(folder):
    """A config whose experts are large enough for their scales to be packed."""
    config = json.loads((TINY / "config.json").read_text())
    config["text_config"].update(moe_intermediate_size=1024, routed_expert_hidden_size=1024)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_a_deltafin_file_is_mended_in_place(hub, tmp_path):
    root = as_deltafin(TINY, tmp_path)
    millrace("index", "--model-root", root)
    before = snapshot(root)
    flip_byte(root / "k3-experts/L2-E3.bin", 0)
    assert "L2-E3.bin" in doctor(root, "--deep", status=1)[0]["detail"]
    doctor(root, "--repair", hub=hub)
    assert snapshot(root) == before and hub.sent_bytes() <= EXTENT_BYTES


def test_a_streamed_installation_stays_streamed(hub, tmp_path):
    set_up(hub, tmp_path, "--stream")
    logits_of(tmp_path, hub=hub)
    assert doctor(tmp_path, "--deep") == []
    flip_byte(next(tmp_path.glob("millrace.experts/*.expert")), -1)
    flip_byte(tmp_path / f"{SHARD}.download", 30_000)
    (tmp_path / "model-00004-of-000010.safetensors.download").unlink()
    assert ("repaired", "fetched experts") in verdicts(doctor(tmp_path, "--repair", hub=hub))
    assert not (tmp_path / SHARD).exists()
    assert logits_of(tmp_path) == golden_logits()


def test_a_drafter_is_checked_and_fetched_again(hub, root):
    hub.add("small/drafter", TINY)
    millrace("setup-dspark", "--model-root", root, "--repo", "small/drafter", env=hub.environment())
    flip_byte(root / "k3-draft-dspark" / SHARD, -1)
    assert verdicts(doctor(root, "--deep", status=1)) == [("problem", "drafters")]
    assert verdicts(doctor(root, "--repair", hub=hub)) == [("repaired", "drafters")]
    assert contents(TINY).items() <= contents(root / "k3-draft-dspark").items()


def test_a_repair_that_fails_does_not_hide_the_damage(hub, root):
    (root / "millrace.checksums").unlink()
    flip_byte(root / SHARD, -1)
    assert ("problem", "weights") in verdicts(doctor(root, "--deep", status=1))
    doctor(root, "--deep", "--repair", status=1)
    assert ("problem", "weights") in verdicts(doctor(root, "--deep", status=1))
    doctor(root, "--deep", "--repair", hub=hub)
    assert (root / SHARD).read_bytes() == (TINY / SHARD).read_bytes()
