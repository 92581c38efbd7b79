"""The rate of `setup` beside that of curl and sha256sum, from a Hub on loopback."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

from common import MILLRACE, REPOSITORY, output_of, scratch_folder, synth

NAME = "synthetic/narrow"
ROUNDS = 3
# It syncs each file, because `setup` does too.
BASELINE = 'set -o pipefail; for file; do curl -fsSL "$URL/$file" | tee "$file" | sha256sum && sync "$file"; done'


def seconds_of(command: list[str], folder: Path, environment: dict[str, str]) -> float:
    folder.mkdir()
    start = time.monotonic()
    output_of(*command, cwd=folder, env=environment)
    seconds = time.monotonic() - start
    shutil.rmtree(folder)
    return seconds


def compare(source: Path, scratch: Path, endpoint: str) -> None:
    files = sorted(path.name for path in source.iterdir())
    size_bytes = sum((source / name).stat().st_size for name in files)
    environment = os.environ | {"HF_ENDPOINT": endpoint, "URL": f"{endpoint}/{NAME}/resolve/main", "HF_TOKEN": ""}
    environment |= {"no_proxy": "127.0.0.1", "HF_TOKEN_PATH": os.devnull}
    setup = [str(MILLRACE), "setup", "--model-root", ".", "--repo", NAME, "--full", "--no-dspark", "--no-pack"]
    arms = {
        "curl | tee | sha256sum": ["bash", "-c", BASELINE, "baseline", *files],
        "setup --workers 1": [*setup, "--workers", "1"],
        "setup": setup,
    }
    rounds = [{arm: seconds_of(command, scratch, environment) for arm, command in arms.items()} for _ in range(ROUNDS)]
    rates = {arm: size_bytes / statistics.median(each[arm] for each in rounds) for arm in arms}
    baseline = next(iter(rates.values()))
    print(f"{size_bytes / 1e6:.0f} MB of random weights, median of {ROUNDS} rounds")
    for arm, rate in rates.items():
        print(f"  {arm}: {rate / 1e6:.0f} MB/s, {rate / baseline:.0%}")


def measure(_: Namespace) -> None:
    with scratch_folder() as folder:
        widths = REPOSITORY / "tests/data/golden/odd"
        source = synth(folder / "source", "--widths-from", widths, "--layers=16", "--experts=896")
        server = [sys.executable, str(REPOSITORY / "tests/app/loopback_hub.py"), NAME, str(source)]
        with subprocess.Popen(server, stdout=subprocess.PIPE, text=True) as hub:
            try:
                assert hub.stdout
                compare(source, folder / "target", hub.stdout.readline().strip().removeprefix("HF_ENDPOINT="))
            finally:
                hub.kill()
