"""A golden checkpoint, rearranged as Deltafin keeps the release."""

import json
import os
import shutil

import pytest
from harness import GOLDEN, TINY, millrace, refusal, run_json, tokenize
from installs import (
    OFFLINE,
    PROMPT,
    as_deltafin,
    contents,
    flip_byte,
    folder_bytes,
    golden_logits,
    logits_of,
    make_drives,
    run_for_logits,
    set_up,
    snapshot,
)

INVENTORY = "k3-meta/tensor_inventory_offsets.json"


@pytest.fixture
def root(tmp_path):
    return as_deltafin(TINY, tmp_path / "deltafin")


def take_out(root, pattern, folder):
    folder.mkdir(exist_ok=True)
    for path in root.glob(f"k3-experts/{pattern}"):
        path.rename(folder / path.name)
    return folder


@pytest.mark.parametrize("name", ["tiny", "odd"])
def test_it_opens_in_place(name, tmp_path):
    root = as_deltafin(GOLDEN / name, tmp_path)
    before = snapshot(root)
    assert logits_of(root) == golden_logits(name)
    assert snapshot(root) == before


def test_every_command_finds_its_config_and_tokenizer(root):
    assert tokenize(root, b"Hi") == tokenize(TINY, b"Hi")
    chat = ["--prompt", "Hi", "--chat", "--max-new", 2, "--seed", 1]
    by_variable = json.loads(millrace("run", "--json", *chat, env={"DELTAFIN_ROOT": str(root)}).stdout)
    assert by_variable["ids"] == run_json(TINY, *chat)["ids"]
    millrace("chat", "--model-root", root, "--max-new", 2, input=b"Hi\n")
    plan = json.loads(millrace("plan", "--model-root", root, "--json", "--device", "cpu", "--context", 64).stdout)
    assert plan["rates"]["drives"]["source"] == "measured"


def test_it_is_indexed_and_packed(root):
    millrace("index", "--model-root", root)
    millrace("pack", "--model-root", root)
    assert run_for_logits(root) == (golden_logits(), "")
    assert run_json(root, *PROMPT)["spine"] == "packed"
    for path in root.glob("k3-experts/L1-*"):
        flip_byte(path, -1)
    assert "checksum" in refusal("run", "--model-root", root, *PROMPT)


def test_it_is_placed_and_deltafins_files_stay_unless_moved(root, tmp_path):
    before, drives = snapshot(root), make_drives(tmp_path)
    millrace("place", "--model-root", root, *drives)
    millrace("pack", "--model-root", root)
    assert before.items() <= snapshot(root).items()
    millrace("place", "--model-root", root, *drives, "--move")
    assert not list(root.glob("k3-experts/*")) and not list(root.glob("k3-resident/*/*"))
    assert run_for_logits(root) == (golden_logits(), "")
    millrace("place", "--model-root", root, "--restore")
    assert len(list(root.glob("*.safetensors"))) == 10
    assert logits_of(root) == golden_logits()


def test_a_partial_one_fetches_what_it_lacks_and_can_be_placed(hub, root, tmp_path):
    take_out(root, "*[13579].bin", tmp_path / "away")
    os.truncate(root / "k3-experts/L1-E0.bin", 100)
    before = snapshot(root)
    assert logits_of(root, "--disk-cache", 0, hub=hub) == golden_logits()
    assert snapshot(root) == before
    millrace("place", "--model-root", root, *make_drives(tmp_path))
    millrace("pack", "--model-root", root)
    assert "setup --full" in refusal("place", "--model-root", root, "--restore")
    assert logits_of(root, hub=hub) == golden_logits()
    set_up(hub, root, "--full")
    assert run_for_logits(root) == (golden_logits(), "")


def test_setup_completes_it_in_deltafins_own_layout(hub, root, tmp_path):
    whole = contents(root / "k3-experts")
    away = take_out(root, "*[13579].bin", tmp_path / "away")
    logits_of(root, hub=hub)
    set_up(hub, root, "--full")
    assert contents(root / "k3-experts") == whole
    headers = sum(8 + int.from_bytes(path.read_bytes()[:8], "little") for path in TINY.glob("*.safetensors"))
    assert hub.sent_bytes() == folder_bytes(away) + headers
    assert run_for_logits(root) == (golden_logits(), "")


def test_setup_finds_and_replaces_a_damaged_file(hub, root):
    whole = contents(root / "k3-experts")
    flip_byte(root / "k3-experts/L3-E4.bin", 7)
    assert b"model-00004" in set_up(hub, root, "--check", status=1).stdout
    set_up(hub, root)
    assert contents(root / "k3-experts") == whole


def test_the_forks_folders_are_mirrors(root, tmp_path, model):
    first = take_out(root, "*[01].bin", tmp_path / "first")
    (tmp_path / "second").mkdir()
    second = take_out(root, "*[23].bin", tmp_path / "second/k3-experts").parent
    for path in root.glob("k3-experts/*4.bin"):
        shutil.copy(path, first)
    for folder in (root, model):
        assert logits_of(folder, "--mirror", first, "--mirror", second) == golden_logits()
    assert logits_of(root, "--mirror", model) == golden_logits()
    assert b"is not on disk" in millrace("run", "--model-root", root, *PROMPT, env=OFFLINE, status=1).stderr


def test_a_mirror_of_other_weights_is_refused(root, tmp_path, model):
    other = take_out(root, "*", tmp_path / "other")
    for path in other.iterdir():
        flip_byte(path, 0)
    assert "other weights" in refusal("run", "--model-root", model, *PROMPT, "--mirror", other)


def test_a_missing_trunk_tensor_is_named_and_set_up_again(hub, root):
    (root / "k3-resident/tensors/language_model.lm_head.weight").unlink()
    assert "lm_head.weight" in refusal("run", "--model-root", root, *PROMPT)
    set_up(hub, root, "--stream")
    assert logits_of(root) == golden_logits()


@pytest.mark.parametrize(
    "change", [{"shard": "../model.safetensors"}, {"offsets": [9, 1]}, {"offsets": [0, 1]}, {"hlen": "8"}, {"dtype": 1}]
)
def test_a_damaged_inventory_is_named(root, change):
    inventory = json.loads((root / INVENTORY).read_text())
    inventory["language_model.model.norm.weight"].update(change)
    (root / INVENTORY).write_text(json.dumps(inventory))
    assert "tensor_inventory_offsets.json' is damaged" in refusal("run", "--model-root", root, *PROMPT)


@pytest.mark.parametrize("field", ["hlen", "offsets", "shape"])
def test_a_fraction_in_the_inventory_is_not_rounded(root, field):
    inventory = json.loads((root / INVENTORY).read_text())
    entry = inventory["language_model.model.norm.weight"]
    entry[field] = entry[field] + 0.5 if field == "hlen" else [number + 0.5 for number in entry[field]]
    (root / INVENTORY).write_text(json.dumps(inventory))
    assert "tensor_inventory_offsets.json' is damaged" in refusal("run", "--model-root", root, *PROMPT)


def test_it_is_planned_and_benchmarked_as_itself(root):
    plan = millrace(
        "plan", "--context", 9, "--memory-rate", 9, "--arithmetic-rate", 1, env={"DELTAFIN_ROOT": str(root)}
    )
    assert str(root).encode() in plan.stdout
    assert "not the expected" in refusal(
        "benchmark", "--model-root", root, "--prompt", "Hi", "--max-new", 2, "--expect-text", "?"
    )


def test_output_never_replaces_its_files(root):
    before = snapshot(root)
    for path in [root / "k3-meta" / "config.json", next((root / "k3-experts").iterdir())]:
        assert "would overwrite" in refusal("run", "--model-root", root, "--prompt", "a", "--logits-out", path)
    assert snapshot(root) == before


def test_another_repository_never_replaces_its_weights(hub, root, model):
    flip_byte(model / "model-00003-of-000010.safetensors", -1)
    hub.add("someone/fine-tune", model, "1" * 40)
    before = snapshot(root)
    assert b"was there before set-up" in set_up(hub, root, "--repo", "someone/fine-tune", status=1).stderr
    assert before.items() <= snapshot(root).items()


@pytest.mark.parametrize("move", [[], ["--move"]])
def test_experts_that_come_after_a_placement_are_placed_too(root, tmp_path, move):
    away, drives = take_out(root, "*[13579].bin", tmp_path / "away"), make_drives(tmp_path)
    millrace("place", "--model-root", root, *drives)
    shutil.copytree(away, root / "k3-experts", dirs_exist_ok=True)
    millrace("place", "--model-root", root, *drives, *move)
    shutil.rmtree(root / "k3-experts", ignore_errors=True)
    assert logits_of(root) == golden_logits()
