"""How much of the drives' summed rate delivers bytes that a pass needs."""

import json
import os
from argparse import Namespace
from pathlib import Path
from statistics import median

from common import GB, indexed, measure_arms, output_of, ready_slice, scratch_folder, synth_narrow

PARTS = ["ladder", "prompt", "slowed", "disk"]
RATES = [13.6, 7.1, 7.1, 5.7]
EMULATION = ["--emulate-drives", ",".join(map(str, RATES)), "--emulate-scale=auto", "--generated-routes"]
FIO_SIZES_AND_DEPTHS = [("512k", 48), ("1m", 16), ("4m", 16)]


def measure_decode(what: str, model: Path, *names: str) -> list[float]:
    arms = measure_arms(model, 1, 24, *EMULATION, *(f"--arm={name}" for name in names))
    for arm in arms:
        print(f"  {what}, {arm['name']}: {arm['decode']['share_of_drives']:.1%}")
    return [arm["decode"]["share_of_drives"] for arm in arms]


def fio_bytes_per_second(model: Path, size: str, depth: int) -> float:
    shards = [shard.name for shard in model.glob("*.safetensors") if shard.stat().st_size > GB]
    command = ["fio", "--name=ceiling", "--readonly", f"--filename={':'.join(shards)}", "--output-format=json"]
    command += ["--rw=randread", "--direct=1", "--ioengine=io_uring", f"--bs={size}", f"--iodepth={depth}"]
    # Millrace reads into huge pages. Without them, fio would be several times slower on some drives.
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    output = output_of(*command, "--runtime=4", "--time_based", cwd=model, env=environment)
    return float(json.loads(output)["jobs"][0]["read"]["bw_bytes"])


def measure_real_disk(source: Path) -> None:
    ours, theirs = [], []
    with scratch_folder(beside=source) as folder:
        # Experts of the real size behind a narrow trunk, so that a pass is little but reads.
        widths = dict(hidden_size=256, intermediate_size=256)
        model = indexed(synth_narrow(source, folder, 2, widths, "--layers=7", "--experts=64"))
        for _ in range(3):
            ours.append(measure_arms(model, 1, 10)[0]["decode"]["useful_bytes_per_second"])
            theirs.append([fio_bytes_per_second(model, *pattern) for pattern in FIO_SIZES_AND_DEPTHS])
    rate, best = median(ours), max(map(median, zip(*theirs, strict=True)))
    print(f"  the real disk, {rate / GB:.2f} GB/s of fio's best {best / GB:.2f} GB/s: {rate / best:.1%}")


def measure(options: Namespace) -> None:
    model, parts = ready_slice(options.slice), options.only or PARTS
    print("Useful bytes over the drives' rate. Weights are random. But for the real disk, drives are emulated and")
    print("routes are injected.")
    if "ladder" in parts:
        counts = [f"drives={count}" for count in range(1, len(RATES) + 1)]
        shares = measure_decode("decode", model, *counts, "read-ahead=off")
        if options.chart:
            from charts import draw_ladder

            draw_ladder(RATES, shares[: len(RATES)], options.chart)
    if "prompt" in parts:
        [arm] = measure_arms(model, 512, 1, *EMULATION)
        print(f"  a 512-token prompt: {arm['prompt']['share_of_drives']:.1%}")
    if "slowed" in parts:
        measure_decode("decode after the slowdown", model, "copies=2,slow=1", "copies=2,slow=4")
    if "disk" in parts:
        measure_real_disk(model)
