"""The logits that `run` writes: against Moonshot's code, the float64 reference, and each other."""

import json
import shutil

import numpy as np
import pytest
from harness import BINARY, GOLDEN, TINY, VOCAB, edit_config, expected, id_list, millrace, run_json

from compare_logits import compare

goldens = pytest.mark.parametrize("name", ["tiny", "odd"])


@goldens
def test_logits_and_routes_match_at_every_position(name, tmp_path):
    ids, logits, trace = expected(name, "ids"), tmp_path / "logits", tmp_path / "trace"
    run_json(
        GOLDEN / name, "--prompt-ids", id_list(ids), "--max-new", 1, "--logits-out", logits, "--router-trace", trace
    )
    np.testing.assert_allclose(np.fromfile(logits, "<f4").reshape(-1, VOCAB), expected(name, "logits"), 0, 1e-3)

    layers = json.loads((GOLDEN / name / "config.json").read_text())["text_config"]["num_hidden_layers"]
    assert [json.loads(line) for line in trace.read_text().splitlines()] == [
        {"pos": position, "layer": layer, "experts": experts}
        for layer in range(1, layers)
        for position, experts in enumerate(expected(name, f"layers.{layer}.experts").tolist())
    ]


@goldens
def test_greedy_ids_match(name):
    greedy = expected(name, "greedy").tolist()
    reply = run_json(GOLDEN / name, "--prompt-ids", id_list(greedy[:8]), "--max-new", len(greedy) - 8)
    assert reply["prompt_ids"] + reply["ids"] == greedy


@goldens
def test_logits_are_the_same_bytes_for_any_threads_and_pass_rows(name, tmp_path):
    ids, path = expected(name, "ids")[:70], tmp_path / "logits"
    results = set()
    for threads, rows, prompt_passes in [(1, 0, 1), (2, 0, 1), (5, 0, 1), (1, 1, 70), (3, 3, 24)]:
        options = ["--threads", threads, "--pass-rows", rows, "--logits-out", path]
        reply = run_json(GOLDEN / name, "--prompt-ids", id_list(ids), "--max-new", 3, *options)
        assert reply["stats"]["passes"] == prompt_passes + 2
        assert path.stat().st_size == 72 * VOCAB * 4
        results.add(path.read_bytes())
    assert len(results) == 1


def test_decoded_rows_are_the_same_bytes_as_prompt_rows(tmp_path):
    first = run_json(TINY, "--prompt-ids", "1,2,3", "--max-new", 6, "--logits-out", tmp_path / "decoded")
    whole = id_list([1, 2, 3, *first["ids"][:-1]])
    run_json(TINY, "--prompt-ids", whole, "--max-new", 0, "--logits-out", tmp_path / "prompted")
    assert (tmp_path / "decoded").read_bytes() == (tmp_path / "prompted").read_bytes()
    assert np.fromfile(tmp_path / "decoded", "<f4").reshape(-1, VOCAB)[2:].argmax(axis=1).tolist() == first["ids"]


@pytest.fixture
def narrow(tmp_path):
    """All of the release's layers, experts and residual blocks, at the smallest widths."""
    shutil.copyfile(TINY / "config.json", tmp_path / "config.json")
    widths = {"hidden_size": 64, "moe_intermediate_size": 32, "routed_expert_hidden_size": 32}
    edit_config(tmp_path, num_experts_per_token=16, attn_res_block_size=12, **widths)
    folder = tmp_path / "narrow"
    millrace("synth", "--out", folder, "--widths-from", tmp_path, "--layers", 93, "--experts", 896)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.slow
def test_all_93_layers_and_896_experts_match_the_float64_reference(narrow):
    config = json.loads((narrow / "config.json").read_text())["text_config"]
    assert (config["num_hidden_layers"], config["num_experts"], config["num_experts_per_token"]) == (93, 896, 16)
    result = compare(narrow, BINARY, positions=5)
    assert result.passed, result
    assert result.largest_logit > 1
