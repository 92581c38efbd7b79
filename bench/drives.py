"""Measures streaming against its targets, on the slice: .venv/bin/python tools/drive_targets.py SLICE_DIR"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from plot_style import BLUE, INK, ORANGE, new_chart, save_chart

REPOSITORY = Path(__file__).resolve().parent.parent
RATES = [13.6, 7.1, 7.1, 5.7]
EMULATION = ["--emulate-drives", ",".join(map(str, RATES)), "--emulate-scale", "auto", "--generated-routes"]
FIO_PATTERNS = [("512k", 48), ("1m", 16), ("4m", 16)]
PARTS = ["ladder", "prompt", "slowed", "disk"]


def benchmark(millrace: Path, model: Path, *arguments: str) -> list[Any]:
    command = [str(millrace), "benchmark", "--model-root", str(model), "--json", *arguments]
    return list(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["arms"])


def report(what: str, share: float, least: float | None = None) -> None:
    verdict = "" if least is None else f" (target {least:.0%}: {'met' if share >= least else 'MISSED'})"
    print(f"  {what}: {share:.1%}{verdict}", flush=True)


def draw_ladder(shares: list[float], chart: Path) -> None:
    sums = [sum(RATES[:count]) for count in range(1, len(RATES) + 1)]
    figure, axes = new_chart("Decode on emulated drives, random weights, generated routes", "", "GB/s, before scaling")
    labels = [f"{count} drive{'s' * (count > 1)}" for count in range(1, len(RATES) + 1)]
    axes.bar(labels, sums, width=0.6, fill=False, edgecolor=ORANGE, label="The drives' summed rate", zorder=3)
    useful = [total * share for total, share in zip(sums, shares, strict=True)]
    axes.bar(labels, useful, width=0.6, color=BLUE, label="Useful bytes")
    for label, total, share in zip(labels, sums, shares, strict=True):
        axes.annotate(f"{share:.0%}", (label, total), (0, 4), textcoords="offset points", ha="center", color=INK)
    axes.margins(y=0.1)
    axes.legend(loc="upper left")
    save_chart(figure, chart)


def measure_ladder(millrace: Path, model: Path, chart: Path) -> None:
    names = [*(f"drives={count}" for count in range(1, len(RATES) + 1)), "read-ahead=off"]
    arms = [word for name in names for word in ["--arm", name]]
    results = benchmark(millrace, model, *EMULATION, "--prompt-tokens", "1", "--max-new", "24", "--reps", "1", *arms)
    shares = [arm["decode"]["share_of_drives"] for arm in results]
    for name, share in zip(names, shares, strict=True):
        report(f"decode, {name}", share, 0.9 if name == f"drives={len(RATES)}" else None)
    draw_ladder(shares[: len(RATES)], chart)


def measure_prompt(millrace: Path, model: Path) -> None:
    [arm] = benchmark(millrace, model, *EMULATION, "--prompt-tokens", "512", "--max-new", "1", "--reps", "1")
    report("a 512-token prompt", arm["prompt"]["share_of_drives"], 0.9)


def measure_slowed(millrace: Path, model: Path) -> None:
    arms = ["--arm", "copies=2,slow=1", "--arm", "copies=2,slow=4"]
    for arm in benchmark(millrace, model, *EMULATION, "--prompt-tokens", "1", "--max-new", "24", "--reps", "1", *arms):
        report(f"decode after the slowdown, {arm['name']}", arm["decode"]["share_of_drives"], 0.85)


def write_read_bound_model(millrace: Path, slice_root: Path, folder: Path) -> Path:
    """The real experts behind a narrow trunk, so that a pass is little but reads."""
    config = json.loads((slice_root / "config.json").read_text())
    text = config["text_config"]
    text.update(hidden_size=256, intermediate_size=256, num_attention_heads=2, num_key_value_heads=2)
    text["linear_attn_config"]["num_heads"] = 2
    (folder / "config.json").write_text(json.dumps(config))
    model = folder / "model"
    sizes = ["--layers", "7", "--experts", "64", "--widths-from", str(folder)]
    subprocess.run([str(millrace), "synth", "--out", str(model), *sizes], check=True)
    subprocess.run([str(millrace), "index", "--model-root", str(model)], stdout=sys.stderr, check=True)
    return model


def fio_bytes_per_second(model: Path, size: str, depth: int) -> float:
    shards = [shard.name for shard in model.glob("*.safetensors") if shard.stat().st_size > 1e9]
    command = ["fio", "--name=ceiling", "--readonly", f"--filename={':'.join(shards)}", "--output-format=json"]
    command += ["--rw=randread", "--direct=1", "--ioengine=io_uring", f"--bs={size}", f"--iodepth={depth}"]
    # With small pages fio's buffers would slow it severalfold on some drives.
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    command += ["--runtime=4", "--time_based"]
    output = subprocess.run(command, cwd=model, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return float(json.loads(output)["jobs"][0]["read"]["bw_bytes"])


def measure_disk(millrace: Path, slice_root: Path) -> None:
    with tempfile.TemporaryDirectory(dir=slice_root.parent) as folder:
        model = write_read_bound_model(millrace, slice_root, Path(folder))
        ours = []
        theirs: dict[tuple[str, int], list[float]] = {pattern: [] for pattern in FIO_PATTERNS}
        for _ in range(3):
            [arm] = benchmark(millrace, model, "--prompt-tokens", "1", "--max-new", "10", "--reps", "1")
            ours.append(arm["decode"]["useful_bytes_per_second"])
            for pattern, rates in theirs.items():
                rates.append(fio_bytes_per_second(model, *pattern))
    rate, best = statistics.median(ours), max(map(statistics.median, theirs.values()))
    report(f"the real disk, {rate / 1e9:.2f} GB/s of fio's best {best / 1e9:.2f} GB/s", rate / best, 0.9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slice", type=Path, help="from: millrace synth --layers 4 --experts 192 --vocab 512")
    parser.add_argument("--only", choices=PARTS, action="append", help="measure this part alone (repeatable)")
    parser.add_argument("--millrace", type=Path, default=REPOSITORY / "build" / "millrace")
    parser.add_argument("--chart", type=Path, default=REPOSITORY / "docs" / "images" / "ladder.svg")
    options = parser.parse_args()
    parts = options.only or PARTS
    print("Useful bytes over the drives' rate. Weights are random. But for the real disk, drives are emulated and")
    print("routes are injected.", flush=True)
    try:
        if "ladder" in parts:
            measure_ladder(options.millrace, options.slice, options.chart)
        if "prompt" in parts:
            measure_prompt(options.millrace, options.slice)
        if "slowed" in parts:
            measure_slowed(options.millrace, options.slice)
        if "disk" in parts:
            measure_disk(options.millrace, options.slice.absolute())
    except FileNotFoundError as error:
        sys.exit(f"drive_targets: {error.filename} is missing; build millrace, install fio, and check the slice's path")
    except subprocess.CalledProcessError as error:
        sys.exit(f"drive_targets: {error.cmd[0]} failed; see its message above")


if __name__ == "__main__":
    main()
