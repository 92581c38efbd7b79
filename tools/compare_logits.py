"""Runs millrace on seeded random ids, and compares its logits and experts with the float64 reference.

Run it with .venv/bin/python, which scripts/test makes.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from reference import Reference, Routes
from shards import CheckpointError, Floats

LOGIT_TOLERANCE = 1e-3
# Float32 rounding may order router scores this close either way.
NEAR_TIE_GAP = 1e-5
# Two, so that the last row comes from a decode step.
NEW_TOKENS = 2
DEFAULT_POSITIONS = 8
# The ids travel in one command-line argument, which Linux limits to 128 KiB.
MAX_POSITIONS = 16384
DEFAULT_BINARY = Path(__file__).resolve().parent.parent / "build" / "millrace"


class ComparisonError(Exception):
    """The engine failed, or disagrees with the reference before the logits can be compared."""


@dataclass(frozen=True)
class EngineRun:
    ids: list[int]
    # One row for each of the ids, end to end.
    logits: NDArray[np.float32]
    routes: Routes


@dataclass(frozen=True)
class NearTie:
    position: int
    layer: int
    gap: float


@dataclass(frozen=True)
class Comparison:
    positions: int
    largest_difference: float
    largest_logit: float
    near_ties: list[NearTie]

    @property
    def passed(self) -> bool:
        """False for a NaN too."""
        return self.largest_difference <= LOGIT_TOLERANCE


class RouteChecker:
    """Checks that the engine chose the reference's experts. In a near tie, the reference takes the engine's choice."""

    def __init__(self, engine_routes: Routes) -> None:
        self.engine_routes = engine_routes
        self.near_ties: list[NearTie] = []

    def __call__(self, position: int, layer: int, scores: Floats, expected: list[int]) -> list[int]:
        actual = self.engine_routes.get((position, layer), [])
        if actual == expected:
            return expected
        place = f"position {position}, layer {layer}"
        if len(actual) != len(expected) or actual != sorted(set(actual) & set(range(len(scores)))):
            raise ComparisonError(f"{place}: the trace has {actual}, not {len(expected)} ascending expert numbers")
        taken, left = sorted(set(actual) - set(expected)), sorted(set(expected) - set(actual))
        gap = float(scores[left].max() - scores[taken].min())
        if not gap <= NEAR_TIE_GAP:
            raise ComparisonError(f"{place}: the engine chose experts {taken} over {left}, with scores {gap:.2e} apart")
        self.near_ties.append(NearTie(position, layer, gap))
        return actual


def run_engine(millrace: Path, model_root: Path, prompt_ids: list[int]) -> EngineRun:
    with tempfile.TemporaryDirectory() as folder:
        logits_path, trace_path = Path(folder, "logits.f32"), Path(folder, "routes.jsonl")
        command = [str(millrace), "run", "--model-root", str(model_root), "--json"]
        command += ["--prompt-ids", ",".join(map(str, prompt_ids)), "--max-new", str(NEW_TOKENS)]
        command += ["--logits-out", str(logits_path), "--router-trace", str(trace_path)]
        try:
            process = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=False)
        except OSError as error:
            raise ComparisonError(f"cannot start millrace ({error}); run scripts/build or give --millrace") from error
        if process.returncode != 0:
            raise ComparisonError(f"millrace ended with status {process.returncode}")

        reply = json.loads(process.stdout)
        if reply["prompt_ids"] != prompt_ids:
            raise ComparisonError("millrace reports other prompt ids than it was given")
        trace = [json.loads(line) for line in trace_path.read_text().splitlines()]
        routes = {(entry["pos"], entry["layer"]): entry["experts"] for entry in trace}
        return EngineRun(prompt_ids + reply["ids"][:-1], np.fromfile(logits_path, "<f4"), routes)


def compare_run(reference: Reference, run: EngineRun, show_progress: bool = False) -> Comparison:
    def announce(layer: int) -> None:
        print(f"float64 reference: layer {layer + 1} of {reference.config['num_hidden_layers']}", file=sys.stderr)

    shape = (len(run.ids), reference.config["vocab_size"])
    if run.logits.size != shape[0] * shape[1]:
        raise ComparisonError(f"the engine wrote {run.logits.size} logits, not {shape[0]} rows of {shape[1]}")
    checker = RouteChecker(run.routes)
    expected = reference.evaluate(run.ids, checker, announce if show_progress else None).logits
    difference = np.abs(run.logits.reshape(shape) - expected)
    return Comparison(len(run.ids), float(difference.max()), float(np.abs(expected).max()), checker.near_ties)


def compare(
    model_root: Path,
    millrace: Path = DEFAULT_BINARY,
    positions: int = DEFAULT_POSITIONS,
    seed: int = 0,
    show_progress: bool = False,
) -> Comparison:
    """Compares a random prompt of `positions` ids and one decode step. Other experts raise ComparisonError."""
    reference = Reference(model_root)
    prompt_ids = random.Random(seed).choices(range(reference.config["vocab_size"]), k=positions)
    return compare_run(reference, run_engine(millrace, model_root, prompt_ids), show_progress)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-root", type=Path, required=True, metavar="DIR", help="the checkpoint's folder")
    parser.add_argument("--millrace", type=Path, default=DEFAULT_BINARY, metavar="PATH", help="the binary to check")
    parser.add_argument("--positions", type=int, default=DEFAULT_POSITIONS, metavar="N", help="the prompt's length")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="chooses the prompt's ids")
    options = parser.parse_args(arguments)
    if not 1 <= options.positions <= MAX_POSITIONS:
        parser.error(f"--positions must be from 1 to {MAX_POSITIONS}")

    try:
        # Absolute, or ./millrace would lose its folder and be looked for on the PATH.
        result = compare(options.model_root, options.millrace.absolute(), options.positions, options.seed, True)
    except (CheckpointError, ComparisonError) as error:
        print(f"compare_logits: {error}", file=sys.stderr)
        return 1
    print(f"positions: {result.positions}")
    print(f"near ties: {len(result.near_ties)}")
    for tie in result.near_ties:
        print(f"  position {tie.position}, layer {tie.layer}: scores {tie.gap:.2e} apart")
    print(f"largest logit: {result.largest_logit:.3g}")
    print(f"largest difference: {result.largest_difference:.2e} (limit {LOGIT_TOLERANCE:.0e})")
    print("passed" if result.passed else "FAILED")
    return 0 if result.passed else 1


if __name__ == "__main__":
    sys.exit(main())
