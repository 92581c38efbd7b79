"""Several hosts beside one, as MPI ranks on loopback with emulated drives and links.

Both are slowed alike to suit a few cores. A narrowed expert has fewer bytes by the square of the factor and a row by
the factor, so the drives and the links are slowed by those too.
"""

import json
import os
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import MILLRACE, REPOSITORY, indexed, output_of, scratch_folder, synth_narrow, table

RELEASED_ROUTED_LAYERS = 92
MPIRUN = ["mpirun", "--oversubscribe", "--bind-to", "none", "--mca", "pml", "ob1", "--mca", "btl", "self,tcp"]
MPIRUN += ["--mca", "btl_tcp_if_include", "127.0.0.1/8", *(["--allow-run-as-root"] if os.geteuid() == 0 else [])]


def on_ranks(ranks: list[list[object]]) -> str:
    words = [word for rank in ranks for word in ["-n", 1, MILLRACE, *rank, ":"]]
    return output_of(*MPIRUN, *words[:-1], input="")


@dataclass
class Work:
    phase: str
    lengths: tuple[int, int]  # Of the prompt, and of the reply.
    gbits: float
    narrowing: int
    slowing: int
    routed_layers: int
    experts: int

    def make_model(self, folder: Path) -> Path:
        """Its trunk is narrow in any case, as if the first host's GPU held it."""
        widths = {"routed_expert_hidden_size": 3584 // self.narrowing, "moe_intermediate_size": 3072 // self.narrowing}
        sizes = [f"--layers={1 + self.routed_layers}", f"--experts={self.experts}", "--vocab=512"]
        folder.mkdir(exist_ok=True)
        return indexed(
            synth_narrow(REPOSITORY / "tests/data/golden/odd", folder, 2, widths | {"hidden_size": 896}, *sizes)
        )

    def measure(self, roots: list[Path], drives_gb: list[float], *options: object) -> tuple[Any, float]:
        """The timed phase, and the seconds that `plan` predicts for it."""
        gbits, rates = self.gbits / self.narrowing, [rate / self.narrowing**2 for rate in drives_gb]
        timing = ["benchmark", "--json", "--reps=1", "--generated-routes", "--threads=1", f"--emulate-network={gbits}"]
        timing += [
            f"--prompt-tokens={self.lengths[0]}",
            f"--max-new={self.lengths[1]}",
            f"--emulate-scale={1 / self.slowing}",
        ]
        planning = ["plan", "--json", "--cache=0", "--draft=off", f"--context={self.lengths[0]}"]
        planning += [f"--network-rate={gbits / self.slowing}"]
        hosts = [(["--device=cpu", "--model-root", root], rate) for root, rate in zip(roots, rates, strict=True)]
        timed = json.loads(on_ranks([[*timing, *options, *own, "--emulate-drives", rate] for own, rate in hosts]))
        planned = json.loads(on_ranks([[*planning, *own, "--drive-rates", rate / self.slowing] for own, rate in hosts]))
        passes = self.lengths[1] if self.phase == "decode" else 1
        return timed["arms"][0][self.phase], planned.get("group", planned)[self.phase]["seconds"] * passes

    def rows_for(self, cases: dict[str, tuple[list[Path], list[float]]]) -> list[list[str]]:
        """The first case is one host."""
        results = {name: self.measure(*case) for name, case in cases.items()}
        alone_seconds = next(iter(results.values()))[0]["seconds"]
        rows = []
        for name, (phase, planned_seconds) in results.items():
            token_bytes = (phase["hosts"][0]["network_bytes_in"] + phase["hosts"][0]["network_bytes_out"]) / phase[
                "tokens"
            ]
            released_mb = token_bytes * self.narrowing * RELEASED_ROUTED_LAYERS / self.routed_layers / 1e6
            speed = [f"{alone_seconds / phase['seconds']:.2f}x", f"{phase['share_of_drives']:.0%}"]
            rows.append([name, *speed, f"{released_mb:.1f} MB", f"{planned_seconds / phase['seconds'] - 1:+.0%}"])
        return rows


DECODE = Work("decode", (1, 5), gbits=2.5, narrowing=1, slowing=24, routed_layers=3, experts=64)
PROMPT = Work("prompt", (512, 1), gbits=10, narrowing=8, slowing=4, routed_layers=4, experts=896)


def measured_table(folder: Path) -> str:
    wide, narrow = DECODE.make_model(folder / "wide"), PROMPT.make_model(folder / "narrow")
    shares = [wide, *(folder / f"share{rank}" for rank in range(1, 4))]
    # Half for each helper, as among four equal hosts.
    on_ranks([["setup", "--copies=2.5", "--model-root", root] for root in shares])
    rows = DECODE.rows_for(
        {
            "Decode, 1 host": ([wide], [7]),
            "Decode, 2 hosts": ([wide] * 2, [7] * 2),
            "Decode, 4 hosts": ([wide] * 4, [7] * 4),
            "Decode, 4 hosts, three of them with shares": (shares, [7] * 4),
            "Decode, hosts of 10.5, 7 and 3.5 GB/s": ([wide] * 3, [10.5, 7, 3.5]),
        }
    )
    rows += PROMPT.rows_for({"Prompt, 1 host": ([narrow], [7]), "Prompt, 4 hosts": ([narrow] * 4, [7] * 4)})
    headings = ["Work", "Over one host", "Of the drives' summed rate", "Network, a token", "Error of `plan`'s time"]
    return table(headings, rows)


def predicted_table(empty: Path) -> str:
    machine = ["--packed", "--memory=64G", "--drive-rates=7", "--draft=off", "--context=512", "--device=cpu"]
    machine += ["--cpu-memory-rate=70", "--cpu-arithmetic-rate=1.5"]
    variables = os.environ | {"MILLRACE_ROOT": str(empty)}
    rows = []
    for hosts in (1, 2, 4, 8, 16):
        row = [str(hosts)]
        for gpu in ("--gpu-memory=24G", "--gpu-memory=96G"):
            plan = json.loads(output_of(MILLRACE, "plan", "--json", f"--hosts={hosts}", gpu, *machine, env=variables))
            decode = plan.get("group", plan)["decode"]
            row.append(f"{decode['tokens_per_second']:.2f}, by the {decode['limit']}")
        rows.append([*row, f"{decode.get('network_seconds', 0):.2f} s"])
    return table(["Hosts", "Tokens/s with a 24 GB GPU in the first", "With 96 GB", "Its token's network time"], rows)


def measure(_: Namespace) -> None:
    with scratch_folder() as folder:
        print(f"EMULATED:\n\n{measured_table(folder)}\n\nPREDICTED:\n\n{predicted_table(folder / 'none')}")
