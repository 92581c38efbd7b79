"""The benchmarks by name. scripts/benchmark builds what they need, and then runs this.

All but the charts need only Python's standard library, so that they run on a GPU machine with nothing installed.
"""

import os
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import batching
import downloads
import drives
import full_depth
import gpu_logits
import hosts
import memory
import record
from common import BUILD, MILLRACE_BENCH, REPOSITORY, BenchmarkError, output_of, ready_slice, run, scratch_folder

Option = tuple[str, dict[str, Any]]

DEMO_AND_PROMPTS = REPOSITORY / "demo", REPOSITORY / "tests/data/golden/demo.prompts.jsonl"
FILE: Option = "file", dict(type=Path, metavar="FILE", help="a safetensors file")
SLICE: Option = "--slice", dict(type=Path, default=BUILD / "slice", metavar="DIR", help="15.8 GB, written if missing")
CHART: Option = "--chart", dict(type=Path, metavar="FILE", help="draw a chart in this .svg or .png file")
RESULTS: Option = "--results", dict(type=Path, metavar="FILE", help="measure nothing, and use the lines of an --out")
BLOCKS: Option = "blocks", dict(nargs="*", metavar="NAME", help="by default, all that this machine can measure")
CASES: Option = "--case", dict(metavar="NAMES", help="run only these cases, separated by commas")
GPU: Option = "--device", dict(default="cuda", metavar="NAME", help="a GPU, as for millrace")
DEVICE: Option = "--device", dict(default="cpu", metavar="NAME", help="one processor, as for millrace")
STAND_IN: list[Option] = [
    ("--limit", dict(type=float, metavar="SECONDS", help="for each case, in place of its own")),
    ("--total-limit", dict(type=float, default=3600, metavar="SECONDS", help="for all cases together")),
    ("--out", dict(type=Path, metavar="FILE", help="add each case's JSON line to this file")),
    RESULTS,
]


def only(parts: Sequence[str]) -> Option:
    return "--only", dict(choices=parts, action="append", help="measure this part alone (repeatable)")


def run_compiled(options: Namespace) -> None:
    run(MILLRACE_BENCH, options.name)


def run_on_device(options: Namespace) -> None:
    run(MILLRACE_BENCH, options.name, options.device)


def run_kernels(_: Namespace) -> None:
    run(MILLRACE_BENCH, "kernels")
    run(MILLRACE_BENCH, "packed")


def run_sizes(options: Namespace) -> None:
    run(MILLRACE_BENCH, "sizes", options.file)


def run_slice(options: Namespace) -> None:
    run(MILLRACE_BENCH, "slice", ready_slice(options.slice))


def run_demo_drafts(_: Namespace) -> None:
    run(MILLRACE_BENCH, "demo-drafts", *DEMO_AND_PROMPTS)


def run_grammar(_: Namespace) -> None:
    run(MILLRACE_BENCH, "grammar", os.environ.get("MILLRACE_K3_FILES") or REPOSITORY / "demo", *DEMO_AND_PROMPTS)


def run_cache(options: Namespace) -> None:
    report = output_of(MILLRACE_BENCH, "cache")
    print(report, end="")
    if options.chart:
        from charts import draw_hit_rates

        draw_hit_rates(report, options.chart)


@dataclass
class Benchmark:
    summary: str
    measure: Callable[[Namespace], None] = run_compiled
    options: Sequence[Option] = ()


BENCHMARKS = {
    "kernels": Benchmark("The CPU's products beside its ceilings and ggml, and then `packed`", run_kernels),
    "many-cores": Benchmark("The CPU's one-row products beside its memory bandwidth"),
    "packed": Benchmark("The CPU's products on BF16, packed and int8 weights"),
    "sizes": Benchmark("How small packing makes the BF16 matrices of a FILE", run_sizes, [FILE]),
    "scales": Benchmark("How small packed scales make experts, and what expanding them costs"),
    "tower": Benchmark("A screenshot through the vision tower, beside the FMA peak", run_on_device, [DEVICE]),
    "selection": Benchmark("What K3.1's choice of positions costs as the context grows", run_on_device, [DEVICE]),
    "cache": Benchmark("The expert cache's hit rates on generated routes", run_cache, [CHART]),
    "demo-drafts": Benchmark("The toy model with and without drafts, behind emulated drives", run_demo_drafts),
    "grammar": Benchmark("What enforcing a format costs, and the passes that it saves", run_grammar),
    "downloads": Benchmark("`setup` beside curl, from a Hub on loopback", downloads.measure),
    "slice": Benchmark("Decoding and a prompt on four layers of random weights", run_slice, [SLICE]),
    "batching": Benchmark("Eight clients of `serve` on the slice", batching.measure, [SLICE]),
    "drives": Benchmark("How much of the drives' rate is used", drives.measure, [SLICE, only(drives.PARTS), CHART]),
    "hosts": Benchmark("Several hosts beside one, under mpirun with emulated drives and links", hosts.measure),
    "memory": Benchmark("Peak memory and speed under small budgets", memory.measure, [SLICE, only(memory.PARTS)]),
    "gpu-kernels": Benchmark("The GPU's kernels beside its ceilings and cuBLAS"),
    "vulkan-kernels": Benchmark("Vulkan's kernels beside CUDA's on one NVIDIA GPU, and beside ggml's"),
    "gpu-logits": Benchmark("The GPU's logits on the slice beside the CPU's", gpu_logits.measure, [GPU]),
    "full-depth": Benchmark("The main cases of the synthetic stand-in", full_depth.measure, [CASES, *STAND_IN]),
    "gpu-context": Benchmark("The stand-in after long contexts", full_depth.measure, STAND_IN),
    "gpu-sparse": Benchmark("K3.1's stand-in after long contexts", full_depth.measure, STAND_IN),
    "gpu-batching": Benchmark("The stand-in with 1, 8 and 32 clients, and a batch", full_depth.measure, STAND_IN),
    "gpu-drafts": Benchmark("The stand-in with drafts", full_depth.measure, STAND_IN),
    "record": Benchmark("Write new figures to docs/reference/performance.md", record.rewrite, [BLOCKS, SLICE, RESULTS]),
}


def parse_options(name: str, words: list[str]) -> Namespace:
    if name not in BENCHMARKS:
        sys.exit(f"benchmark: there is no benchmark {name!r}; run scripts/benchmark without a name to list them")
    parser = ArgumentParser(f"scripts/benchmark {name}", description=BENCHMARKS[name].summary, allow_abbrev=False)
    for flag, settings in BENCHMARKS[name].options:
        parser.add_argument(flag, **settings)
    options = Namespace(name=name)
    if name not in full_depth.SUITES:
        return parser.parse_args(words, options)
    parser.epilog = "Other options, such as --device cuda, go to millrace."
    options.for_millrace = parser.parse_known_args(words, options)[1]
    return options


def main(words: list[str]) -> None:
    if not words or words[0] in ("-h", "--help"):
        print("Usage: scripts/benchmark [--no-build] NAME [OPTION]...\n")
        print("\n".join(f"  {name:16}{benchmark.summary}" for name, benchmark in BENCHMARKS.items()))
        print("\nscripts/benchmark NAME --help lists that benchmark's options.")
        return
    if words[0] == "--check":  # So that scripts/benchmark can refuse a mistake before it builds.
        parse_options(words[1], words[2:])
        return
    options = parse_options(words[0], words[1:])
    try:
        with scratch_folder() as state:
            # The user's usage counts and saved prefixes must neither affect the figures nor be changed.
            os.environ["XDG_STATE_HOME"] = str(state)
            BENCHMARKS[options.name].measure(options)
    except subprocess.CalledProcessError as error:
        sys.exit(f"benchmark: {Path(error.cmd[0]).name} failed with status {error.returncode}; see its message above")
    except (BenchmarkError, OSError) as error:
        sys.exit(f"benchmark: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
