"""Measures set-up against curl and sha256sum, from a Hub on loopback: python3 tools/download_target.py"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
NAME = "synthetic/narrow"
ROUNDS = 3
TARGET_SHARE = 0.8
# One file at a time. Each is synced, as set-up's are.
BASELINE = 'set -o pipefail; for file; do curl -fsSL "$URL/$file" | tee "$file" | sha256sum && sync "$file"; done'


def seconds_of(command: list[str], folder: Path, environment: dict[str, str]) -> float:
    folder.mkdir()
    start = time.monotonic()
    subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, check=True)
    seconds = time.monotonic() - start
    shutil.rmtree(folder)
    return seconds


def compare(millrace: str, source: Path, scratch: Path, endpoint: str) -> None:
    files = sorted(path.name for path in source.iterdir())
    size_bytes = sum((source / name).stat().st_size for name in files)
    environment = os.environ | {"HF_ENDPOINT": endpoint, "URL": f"{endpoint}/{NAME}/resolve/main", "HF_TOKEN": ""}
    environment |= {"no_proxy": "127.0.0.1", "HF_TOKEN_PATH": os.devnull}
    setup = [millrace, "setup", "--model-root", ".", "--repo", NAME, "--full", "--no-dspark", "--no-pack"]
    arms = {
        "curl | tee | sha256sum": ["bash", "-c", BASELINE, "baseline", *files],
        "setup --workers 1": [*setup, "--workers", "1"],
        "setup": setup,
    }
    rounds = [{arm: seconds_of(command, scratch, environment) for arm, command in arms.items()} for _ in range(ROUNDS)]
    rates = {arm: size_bytes / statistics.median(each[arm] for each in rounds) for arm in arms}
    baseline = next(iter(rates.values()))
    print(f"{size_bytes / 1e6:.0f} MB of random weights, median of {ROUNDS} rounds; the target is {TARGET_SHARE:.0%}")
    for arm, rate in rates.items():
        print(f"  {arm}: {rate / 1e6:.0f} MB/s, {rate / baseline:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millrace", type=Path, default=REPOSITORY / "build" / "millrace")
    millrace = str(parser.parse_args().millrace.resolve())
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "source"
        sizes = ["--widths-from", str(REPOSITORY / "tests/data/golden/odd"), "--layers", "16", "--experts", "896"]
        subprocess.run([millrace, "synth", "--out", str(source), *sizes], check=True)
        server = [sys.executable, str(REPOSITORY / "tests" / "cli" / "loopback_hub.py"), NAME, str(source)]
        with subprocess.Popen(server, stdout=subprocess.PIPE, text=True) as hub:
            try:
                assert hub.stdout
                compare(millrace, source, Path(folder) / "target", hub.stdout.readline().strip().partition("=")[2])
            finally:
                hub.kill()


if __name__ == "__main__":
    main()
