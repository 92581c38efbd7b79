"""Measures the memory plan against its targets: .venv/bin/python tools/memory_targets.py SLICE_DIR"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parent.parent
PARTS = ["slice", "long", "full", "disk", "emulated"]
GB = 10**9
# The ratio of tools/drive_targets.py, at a sum that one real disk can stand behind.
EMULATED_RATES = "0.812,0.424,0.424,0.340"


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def random_ids(count: int) -> str:
    draws = random.Random(count)
    return ",".join(str(draws.randrange(256)) for _ in range(count))


@dataclass
class Targets:
    millrace: Path
    slice_root: Path
    folder: Path

    def json_of(self, command: str, model: Path, *arguments: str) -> tuple[Any, int]:
        """The command's result, and its peak resident bytes."""
        words = [str(self.millrace), command, "--model-root", str(model), "--device", "cpu", "--json", *arguments]
        environment = os.environ | {"XDG_STATE_HOME": str(self.folder)}
        with subprocess.Popen(words, stdout=subprocess.PIPE, env=environment) as process:
            assert process.stdout is not None
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != 0:
            raise subprocess.CalledProcessError(process.returncode, words)
        return json.loads(output), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def run_within(self, what: str, model: Path, budget_bytes: int, tokens: int, *arguments: str) -> None:
        prompt = ["--prompt-ids", random_ids(tokens)]
        reply, peak_bytes = self.json_of("run", model, "--memory", str(budget_bytes), *prompt, *arguments)
        stats = reply["stats"]
        print(
            f"  {what}, --memory {budget_bytes / GB:.3g}G: peak {peak_bytes / GB:.3f} GB"
            f" ({verdict(peak_bytes <= budget_bytes)}); {tokens} tokens in {stats['prefill']['passes']} passes,"
            f" then {stats['decode_seconds'] / stats['decode']['passes']:.2f} s a token",
            flush=True,
        )

    def synth(self, name: str, *arguments: str) -> Path:
        subprocess.run([str(self.millrace), "synth", "--out", str(self.folder / name), *arguments], check=True)
        return self.folder / name

    def measure_slice(self) -> None:
        logits = set()
        for gigabytes in [2, 4, 8]:
            path = self.folder / "logits"
            self.run_within("the slice", self.slice_root, gigabytes * GB, 32, "--max-new=8", f"--logits-out={path}")
            logits.add(path.read_bytes())
        print(f"  the slice's logits are the same bytes at each budget: {verdict(len(logits) == 1)}", flush=True)

    def measure_long(self) -> None:
        """The trunk and the experts each fill the budget's spare part, so the prompt has to displace both."""
        config = json.loads((self.slice_root / "config.json").read_text())
        text = config["text_config"]
        text.update(hidden_size=1024, intermediate_size=4096, num_attention_heads=4, num_key_value_heads=4)
        text.update(routed_expert_hidden_size=512, moe_intermediate_size=256)
        text["linear_attn_config"]["num_heads"] = 4
        (self.folder / "config.json").write_text(json.dumps(config))
        sizes = ["--layers", "5", "--experts", "896", "--vocab", "65536", "--widths-from", str(self.folder)]
        model = self.synth("narrow", *sizes)
        for tokens in [2000, 20000]:
            self.run_within("a narrow checkpoint", model, GB, tokens, "--max-new=8")

    def measure_full(self) -> None:
        model = self.synth("sparse", "--layers", "93", "--experts", "896", "--sparse")
        self.run_within("the sparse full-size checkpoint", model, 8 * GB, 2, "--max-new=2")

    def budget_that_streams_half(self) -> int:
        budget_bytes = 4 * GB
        rates = ["--drive-rates=1", "--memory-rate=1", "--arithmetic-rate=1", "--context=16", "--cache=0"]
        for _ in range(4):
            trunk = self.json_of("plan", self.slice_root, "--memory", str(budget_bytes), *rates)[0]["trunk"]
            budget_bytes += trunk["disk_bytes"] - trunk["bytes"] // 2
        return budget_bytes

    def measure_disk(self) -> None:
        self.compare_speeds("the real disk", None)

    def measure_emulated(self) -> None:
        self.compare_speeds(f"emulated drives of {EMULATED_RATES} GB/s", EMULATED_RATES)

    def compare_speeds(self, what: str, rates: str | None) -> None:
        budget = ["--memory", str(self.budget_that_streams_half()), "--cache=0"]
        described = ["--drive-rates", rates] if rates else []
        plan, _ = self.json_of("plan", self.slice_root, *budget, "--context=16", *described)
        emulated = ["--emulate-drives", rates, "--generated-routes"] if rates else []
        lengths = ["--prompt-tokens=1", "--max-new=6", "--reps=1"]
        [arm] = self.json_of("benchmark", self.slice_root, *budget, *lengths, *emulated)[0]["arms"]
        share = arm["decode"]["share_of_floor"]
        measured = arm["decode"]["tokens"] / arm["decode"]["seconds"]
        error = plan["decode"]["tokens_per_second"] / measured - 1
        print(
            f"  {what}, {plan['trunk']['disk_bytes'] / plan['trunk']['bytes']:.0%} of the trunk streaming:"
            f" {measured:.3f} tokens/s, {share:.1%} of the floor (target 85%: {verdict(share >= 0.85)});"
            f" plan is off by {error:+.1%} (target 20%: {verdict(abs(error) <= 0.2)})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slice", type=Path, help="from: millrace synth --layers 4 --experts 192 --vocab 512")
    parser.add_argument("--only", choices=PARTS, action="append", help="measure this part alone (repeatable)")
    parser.add_argument("--millrace", type=Path, default=REPOSITORY / "build" / "millrace")
    options = parser.parse_args()
    print("Peak resident memory, and speed while the trunk streams. Weights are random or zero.", flush=True)
    try:
        with tempfile.TemporaryDirectory(dir=options.slice.absolute().parent) as folder:
            targets = Targets(options.millrace, options.slice, Path(folder))
            for part in options.only or PARTS:
                getattr(targets, f"measure_{part}")()
    except FileNotFoundError as error:
        sys.exit(f"memory_targets: {error.filename} is missing; build millrace, and check the slice's path")
    except subprocess.CalledProcessError as error:
        sys.exit(f"memory_targets: millrace {error.cmd[1]} failed; see its message above")


if __name__ == "__main__":
    main()
