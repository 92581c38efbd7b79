"""Compares the GPU's logits on the slice with the CPU's, and with its own under other settings.

It packs the slice, so it writes one of its own under TMPDIR, which takes 21 GB.
"""

import os
import sys
from argparse import Namespace
from pathlib import Path

from common import BUILD, MILLRACE, SLICE_SIZES, BenchmarkError, output_of, run, scratch_folder, synth

WITH_PINNING_LIMIT = BUILD / "tests/compute/cuda/millrace-with-pinning-limit"
# Past one page of the latent cache, and enough rows for the largest blocks of a product.
PROMPT_IDS = ",".join(str(position * 37 % 256) for position in range(140))
SETTINGS = [
    ["--pass-rows", "35", "--cache", "0"],
    ["--pass-rows", "7", "--gpu-memory", "12G", "--cache", "2G"],
    ["--gpu-memory", "4G"],
]
PINNABLE_SIZES = ["1G", "0"]


def logits_of(program: Path, model: Path, device: str, *settings: str, **variables: str) -> bytes:
    path = model.with_name("logits.f32")
    words = ["run", "--model-root", model, "--prompt-ids", PROMPT_IDS, "--max-new=4", "--logits-out", path]
    output_of(program, *words, "--device", device, *settings, env=os.environ | variables)
    return path.read_bytes()


def report(what: str, holds: bool) -> bool:
    print(f"{what}: {'yes' if holds else 'NO'}")
    return holds


def measure(options: Namespace) -> None:
    with scratch_folder() as folder:
        model, gpu = synth(folder / "slice", *SLICE_SIZES), options.device
        on_gpu, on_cpu = logits_of(MILLRACE, model, gpu), logits_of(MILLRACE, model, "cpu")
        checks = [report("The same bytes as on the CPU", on_gpu == on_cpu)]
        for form, all_settings in [("shipped", SETTINGS), ("packed", [[], SETTINGS[-1]])]:
            if form == "packed":
                run(MILLRACE, "pack", "--model-root", model, stdout=sys.stderr)
            for settings in all_settings:
                logits = logits_of(MILLRACE, model, gpu, *settings)
                checks.append(report(" ".join(["The same bytes,", form, *settings]), logits == on_gpu))
                for devices in [f"cpu,{gpu}", f"cpu,{gpu},{gpu}"]:
                    checks.append(
                        report(f"  and on {devices}", logits_of(MILLRACE, model, devices, *settings) == on_gpu)
                    )
                for size in PINNABLE_SIZES:
                    logits = logits_of(WITH_PINNING_LIMIT, model, gpu, *settings, MILLRACE_TEST_PINNABLE_BYTES=size)
                    checks.append(report(f"  and with at most {size} pinned", logits == on_gpu))
    if not all(checks):
        raise BenchmarkError("the logits differ where a line above says NO; this is a bug")
