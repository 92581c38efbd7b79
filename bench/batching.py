"""Measures a server's shared passes against their floor, on the slice: python3 tools/batch_target.py SLICE_DIR"""

import argparse
import json
import re
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

REPOSITORY = Path(__file__).resolve().parent.parent
CLIENTS = 8
PROMPT_TOKENS, REPLY_TOKENS = 4, 20
TARGET_SHARE = 0.75
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def complete(url: str, seed: int) -> None:
    # No stop token, so that all run to the end.
    body = {"prompt": Random(seed).sample(range(256), PROMPT_TOKENS), "max_tokens": REPLY_TOKENS, "seed": seed}
    body |= {"temperature": 1, "logit_bias": dict.fromkeys(range(256, 512), -100)}
    LOOPBACK.open(f"{url}/v1/completions", json.dumps(body).encode()).read()


def figures_after(url: str, passes: int) -> dict[str, float]:
    """Just as that pass has ended."""
    while True:
        text = LOOPBACK.open(f"{url}/metrics").read().decode()
        figures = {name: float(value) for name, value in re.findall(r"^millrace_(\w+) (\S+)$", text, re.M)}
        if figures["passes_total"] >= passes:
            return figures | {"clock": time.monotonic()}
        time.sleep(0.02)


def measure(serve: list[str]) -> dict[str, float]:
    """What the passes in which all clients decode have added to each figure."""
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(CLIENTS) as pool:
        try:
            assert server.stderr
            url = next(found[0] for line in server.stderr if (found := re.findall(r"listening on (\S+)", line)))
            replies = [pool.submit(complete, url, seed) for seed in range(CLIENTS)]
            first, last = figures_after(url, 3), figures_after(url, REPLY_TOKENS - 1)
            for reply in replies:
                reply.result()
        finally:
            server.terminate()
    return {name: last[name] - first[name] for name in last}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slice", help="from: millrace synth --layers 4 --experts 192 --vocab 512")
    parser.add_argument("--millrace", default=str(REPOSITORY / "build" / "millrace"))
    options = parser.parse_args()
    model = ["--model-root", options.slice, "--cache", "0", "--device", "cpu"]
    work = measure([options.millrace, "serve", *model, "--port", "0", "--parallel", str(CLIENTS), "--state-limit", "0"])

    benchmark = [
        options.millrace,
        "benchmark",
        *model,
        "--prompt-tokens",
        "1",
        "--max-new",
        "1",
        "--reps",
        "1",
        "--json",
    ]
    one_row = json.loads(subprocess.run(benchmark, stdout=subprocess.PIPE, check=True).stdout)["arms"][0]["decode"]
    read_seconds = work["expert_bytes_read_total"] / one_row["drive_bytes_per_second"]
    arithmetic_seconds = work["pass_rows_total"] * one_row["floor_arithmetic_seconds"]
    share = max(read_seconds, arithmetic_seconds) / work["clock"]
    rows, seconds = work["pass_rows_total"], work["clock"]
    print(f"Random weights; {CLIENTS} clients, {rows / work['passes_total']:.1f} rows a pass")
    print(f"  {rows / seconds:.2f} tokens/s, and {one_row['tokens_per_second']:.2f} for one alone")
    print(f"  {seconds:.1f} s, of which {work['read_wait_seconds_total']:.1f} s waiting for the disk")
    print(f"  reads need {read_seconds:.1f} s at {one_row['drive_bytes_per_second'] / 1e9:.2f} GB/s")
    print(f"  arithmetic needs {arithmetic_seconds:.1f} s")
    print(f"  {share:.1%} of the floor (target {TARGET_SHARE:.0%}: {'met' if share >= TARGET_SHARE else 'MISSED'})")


if __name__ == "__main__":
    main()
