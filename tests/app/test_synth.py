"""`synth`."""

import json

import pytest
from harness import TINY, millrace, refusal, run_json

from shards import Shards

SMALL = ["--widths-from", TINY, "--layers", 2, "--experts", 4]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".")}


def test_the_seed_fixes_the_weights_and_earlier_output_is_replaced(tmp_path):
    results = []
    for options in [[], ["--seed", 1], ["--seed", 0]]:
        assert millrace("synth", "--out", tmp_path / "new" / "folder", *SMALL, *options).stdout == b""
        results.append(contents(tmp_path / "new" / "folder"))
    assert results[0] == results[2] != results[1]


def test_its_checkpoint_can_chat(tmp_path):
    millrace("synth", "--out", tmp_path, *SMALL, "--vocab", 1000)
    chat = ["--chat", "--prompt", "hello", "--temperature", 0]
    reply = run_json(tmp_path, *chat, "--max-new", 8, "--logits-out", tmp_path / "logits")
    assert len(set(reply["ids"])) > 1
    assert (tmp_path / "logits").stat().st_size == (len(reply["prompt_ids"]) + 7) * 1000 * 4


def test_sparse_has_the_real_widths_and_costs_no_disk(tmp_path):
    millrace("synth", "--out", tmp_path, "--layers", 2, "--experts", 16, "--sparse")
    config = json.loads((tmp_path / "config.json").read_text())["text_config"]
    assert (config["num_hidden_layers"], config["num_experts"]) == (2, 16)
    shards = list(tmp_path.glob("*.safetensors"))
    assert Shards(shards).tensors["language_model.lm_head.weight"].shape == (163840, 7168)
    assert sum(path.stat().st_blocks for path in shards) * 512 < sum(path.stat().st_size for path in shards) / 100
    for path in shards:
        path.unlink()


def test_it_leaves_other_files_alone(model):
    assert "synth did not write" in refusal("synth", "--out", model, *SMALL)
    assert "config.json" in refusal("synth", "--out", model / "config.json", *SMALL)
    assert contents(model) == contents(TINY)


@pytest.mark.parametrize(
    ("sizes", "named"),
    [
        ("--layers 513 --experts 16", "513 layers"),
        ("--layers 2 --experts 16385", "16385 experts"),
        ("--layers 2 --experts 16 --vocab 511", "511"),
    ],
)
def test_sizes_out_of_range(sizes, named, tmp_path):
    assert named in refusal("synth", "--out", tmp_path / "out", "--sparse", *sizes.split())
    assert not (tmp_path / "out").exists()
