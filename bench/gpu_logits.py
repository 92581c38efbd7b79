"""Holds a GPU's logits on the slice to the CPU's, and to its own bytes under other settings.

It needs only the standard library, and writes the slice to a temporary folder.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from array import array
from pathlib import Path

BUILD = Path(__file__).resolve().parent.parent / "build"
LOGIT_TOLERANCE = 1e-3
SLICE = ["--layers", "4", "--experts", "192", "--vocab", "512"]
# Past one page of the latent cache, and enough rows for the largest blocks of a product.
PROMPT_IDS = ",".join(str(position * 37 % 256) for position in range(140))
SETTINGS = [
    ["--pass-rows", "35", "--cache", "0"],
    ["--pass-rows", "7", "--gpu-memory", "12G", "--cache", "2G"],
    ["--gpu-memory", "4G"],
]
PINNABLE_SIZES = ["1G", "0"]


def logits_of(millrace: Path, model: Path, *options: str, **variables: str) -> bytes:
    path = model.with_name("logits.f32")
    command = [str(millrace), "run", "--model-root", str(model), "--prompt-ids", PROMPT_IDS, "--max-new", "4"]
    command += ["--logits-out", str(path), *options]
    subprocess.run(command, stdout=subprocess.DEVNULL, env=os.environ | variables, check=True)
    return path.read_bytes()


def report(what: str, holds: bool) -> bool:
    print(f"{what}: {'yes' if holds else 'NO'}", flush=True)
    return holds


def compare(millrace: Path, with_pinning_limit: Path, model: Path, device: str) -> bool:
    subprocess.run([str(millrace), "synth", "--out", str(model), *SLICE], check=True)
    on_gpu = logits_of(millrace, model, "--device", device)
    on_cpu = logits_of(millrace, model, "--device", "cpu")
    largest = max(abs(left - right) for left, right in zip(array("f", on_gpu), array("f", on_cpu), strict=True))
    results = [report(f"Within {LOGIT_TOLERANCE} of the CPU (at most {largest:.1e})", largest <= LOGIT_TOLERANCE)]
    for form, all_settings in [("shipped", SETTINGS), ("packed", [[], SETTINGS[-1]])]:
        if form == "packed":
            subprocess.run([str(millrace), "pack", "--model-root", str(model)], check=True)
        for settings in all_settings:
            is_same = logits_of(millrace, model, "--device", device, *settings) == on_gpu
            results.append(report(" ".join(["The same bytes,", form, *settings]), is_same))
            for size in PINNABLE_SIZES:
                logits = logits_of(
                    with_pinning_limit, model, "--device", device, *settings, MILLRACE_TEST_PINNABLE_BYTES=size
                )
                results.append(report(f"  and with at most {size} pinned", logits == on_gpu))
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--millrace", type=Path, default=BUILD / "millrace")
    parser.add_argument(
        "--with-pinning-limit", type=Path, default=BUILD / "tests/compute/cuda/millrace-with-pinning-limit"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            holds = compare(options.millrace, options.with_pinning_limit, Path(folder, "slice"), options.device)
            return 0 if holds else 1
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"compare_devices: {error}", file=sys.stderr)
            return 1


if __name__ == "__main__":
    sys.exit(main())
