"""The float64 reference against the outputs of Moonshot's code, and the comparison that is built on it."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import shards
from compare_logits import ComparisonError, EngineRun, RouteChecker, compare_run, main
from reference import Reference, largest
from shards import CheckpointError, Shards

GOLDEN = Path(__file__).resolve().parent.parent / "data" / "golden"


def golden_run(name):
    expected = Shards([GOLDEN / f"{name}.expected.safetensors"])
    routes = {
        (position, int(tensor.split(".")[1])): experts
        for tensor in expected.tensors
        if tensor.endswith(".experts")
        for position, experts in enumerate(expected.stored(tensor).tolist())
    }
    return EngineRun(expected.stored("ids").tolist(), expected.stored("logits").copy(), routes)


@pytest.fixture(scope="module")
def odd():
    return Reference(GOLDEN / "odd")


@pytest.mark.parametrize("name", ["tiny", "odd"])
def test_matches_the_golden_logits_and_experts(name, monkeypatch):
    # Small blocks, so that these matrices are cut as the real ones are.
    monkeypatch.setattr(shards, "BLOCK_ELEMENTS", 5000)
    golden = golden_run(name)
    evaluation = Reference(GOLDEN / name).evaluate(golden.ids)
    assert evaluation.routes == golden.routes
    np.testing.assert_allclose(evaluation.logits, golden.logits, rtol=0, atol=1e-3)


def test_a_tie_goes_to_the_lower_expert():
    assert largest(np.array([0.0, 1.0] * 50 + [2.0]), 4) == [1, 3, 5, 100]


def test_rerouting_changes_that_position_and_no_earlier_one(odd):
    def worst_at_position_2(position, layer, scores, experts):
        return largest(-scores, len(experts)) if position == 2 else experts

    change = np.abs(odd.evaluate([5, 6, 7], worst_at_position_2).logits - odd.evaluate([5, 6, 7]).logits).max(axis=1)
    assert change[:2].max() < 1e-9
    assert change[2] > 0.1


def test_a_short_shard_is_named(tmp_path):
    shutil.copyfile(GOLDEN / "odd" / "config.json", tmp_path / "config.json")
    shard = "model-00001-of-000007.safetensors"
    (tmp_path / shard).write_bytes((GOLDEN / "odd" / shard).read_bytes()[:-1])
    with pytest.raises(CheckpointError, match=f"{shard}.*runs past the end"):
        Reference(tmp_path)


@pytest.mark.parametrize(("error", "passes"), [(0, True), (-2e-3, False), (np.nan, False)])
def test_comparison_judges_by_the_worst_logit(odd, error, passes):
    run = golden_run("odd")
    run.logits[-1, -1] += error
    result = compare_run(odd, run)
    assert (result.passed, result.near_ties) == (passes, [])


def test_comparison_refuses_missing_logits_and_routes(odd):
    run = golden_run("odd")
    with pytest.raises(ComparisonError, match="not 70 rows of 512"):
        compare_run(odd, replace(run, logits=run.logits[:-1]))
    del run.routes[69, 1]
    with pytest.raises(ComparisonError, match="position 69, layer 1"):
        compare_run(odd, run)


SCORES = np.array([0.9, 0.5, 0.5 - 9e-6, 0.5 - 11e-6])


def test_a_near_tie_is_followed_and_counted():
    checker = RouteChecker({(3, 1): [0, 2]})
    assert checker(3, 1, SCORES, [0, 1]) == [0, 2]
    assert [(tie.position, tie.layer, tie.gap) for tie in checker.near_ties] == [(3, 1, pytest.approx(9e-6))]


@pytest.mark.parametrize("experts", [[0, 3], [1, 2], [2, 0], [0, 0], [0, 4], [-2, 0], [0], [0, 1, 2]])
def test_any_other_route_fails(experts):
    with pytest.raises(ComparisonError, match="position 3, layer 1"):
        RouteChecker({(3, 1): experts})(3, 1, SCORES, [0, 1])


def test_a_missing_binary_gives_one_line(tmp_path, capsys):
    assert main(["--model-root", str(GOLDEN / "odd"), "--millrace", str(tmp_path / "absent")]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "run scripts/build" in line
