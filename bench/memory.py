"""Peak resident memory under small budgets, and the speed of decoding while the trunk streams."""

import json
import os
import random
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

from common import GB, MILLRACE, BenchmarkError, json_of, measure_arms, ready_slice, scratch_folder, synth, synth_narrow

PARTS = ["slice", "long", "full", "disk", "emulated"]
# In the ratio of drives.py's rates, but so slow that one real disk can supply them all.
EMULATED_RATES = "0.812,0.424,0.424,0.340"


def run_within(what: str, model: Path, budget_bytes: int, tokens: int, *arguments: str) -> None:
    draws = random.Random(tokens)
    ids = ",".join(str(draws.randrange(256)) for _ in range(tokens))
    words = [str(MILLRACE), "run", f"--model-root={model}", "--device=cpu", "--json", f"--memory={budget_bytes}"]
    with subprocess.Popen([*words, "--prompt-ids", ids, *arguments], stdout=subprocess.PIPE) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, words)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    stats = json.loads(output)["stats"]
    print(
        f"  {what}, --memory {budget_bytes / GB:.3g}G: peak {peak_bytes / GB:.3f} GB;"
        f" {tokens} tokens in {stats['prefill']['passes']} passes,"
        f" then {stats['decode_seconds'] / stats['decode']['passes']:.2f} s a token"
    )
    if peak_bytes > budget_bytes:
        raise BenchmarkError("millrace took more memory than its budget; this is a bug")


def measure_budgets(model: Path, logits_path: Path) -> None:
    logits = set()
    for gigabytes in [2, 4, 8]:
        run_within("the slice", model, gigabytes * GB, 32, "--max-new=8", f"--logits-out={logits_path}")
        logits.add(logits_path.read_bytes())
    if len(logits) > 1:
        raise BenchmarkError("the logits depend on the budget; this is a bug")
    print("  the slice's logits are the same bytes at each budget")


def measure_long_prompts(source: Path, folder: Path) -> None:
    """The trunk alone could fill the budget, and so could the experts. A long prompt must take memory from both."""
    widths = dict(hidden_size=1024, intermediate_size=4096, routed_expert_hidden_size=512, moe_intermediate_size=256)
    model = synth_narrow(source, folder, 4, widths, "--layers=5", "--experts=896", "--vocab=65536")
    for tokens in [2000, 20000]:
        run_within("a narrow checkpoint", model, GB, tokens, "--max-new=8")


def budget_that_streams_half(model: Path) -> int:
    budget_bytes = 4 * GB
    # Only the division of memory matters here, and given rates save `plan` from measuring them.
    settings = [
        "--device=cpu",
        "--context=16",
        "--cache=0",
        "--drive-rates=1",
        "--memory-rate=1",
        "--arithmetic-rate=1",
    ]
    for _ in range(4):
        trunk = json_of("plan", model, "--memory", budget_bytes, *settings)["trunk"]
        budget_bytes += trunk["disk_bytes"] - trunk["bytes"] // 2
    return budget_bytes


def compare_with_plan(what: str, model: Path, emulated_rates: str | None = None) -> None:
    settings = ["--device=cpu", f"--memory={budget_that_streams_half(model)}", "--cache=0"]
    described = ["--drive-rates", emulated_rates] if emulated_rates else []
    emulated = ["--emulate-drives", emulated_rates, "--generated-routes"] if emulated_rates else []
    plan = json_of("plan", model, *settings, "--context=16", *described)
    decode = measure_arms(model, 1, 6, *settings, *emulated)[0]["decode"]
    speed = decode["tokens_per_second"]
    print(
        f"  {what}, {plan['trunk']['disk_bytes'] / plan['trunk']['bytes']:.0%} of the trunk streaming:"
        f" {speed:.3f} tokens/s, {decode['share_of_floor']:.1%} of the floor;"
        f" plan is off by {plan['decode']['tokens_per_second'] / speed - 1:+.1%}"
    )


def measure(options: Namespace) -> None:
    model, parts = ready_slice(options.slice), options.only or PARTS
    print("Peak resident memory, and speed while the trunk streams. Weights are random or zero.")
    with scratch_folder(beside=model) as folder:
        if "slice" in parts:
            measure_budgets(model, folder / "logits")
        if "long" in parts:
            measure_long_prompts(model, folder)
        if "full" in parts:
            sparse = synth(folder / "sparse", "--layers=93", "--experts=896", "--sparse")
            run_within("the sparse full-size checkpoint", sparse, 8 * GB, 2, "--max-new=2")
    if "disk" in parts:
        compare_with_plan("the real disk", model)
    if "emulated" in parts:
        compare_with_plan(f"emulated drives of {EMULATED_RATES} GB/s", model, EMULATED_RATES)
