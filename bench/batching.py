"""The speed of `serve` while several clients share each pass, beside the floor of those passes."""

import json
import re
import subprocess
import time
import urllib.request
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from random import Random

from common import GB, MILLRACE, BenchmarkError, measure_arms, ready_slice

CLIENTS = 8
PROMPT_TOKENS, REPLY_TOKENS = 4, 20
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def complete(url: str, seed: int) -> None:
    # The bias bans the stop tokens, so that every reply runs to its full length.
    body = {"prompt": Random(seed).sample(range(256), PROMPT_TOKENS), "max_tokens": REPLY_TOKENS, "seed": seed}
    body |= {"temperature": 1, "logit_bias": dict.fromkeys(range(256, 512), -100)}
    LOOPBACK.open(f"{url}/v1/completions", json.dumps(body).encode()).read()


def figures_after(url: str, passes: int) -> dict[str, float]:
    """The server's metrics and the time, as soon as it has run that many passes."""
    while True:
        text = LOOPBACK.open(f"{url}/metrics").read().decode()
        figures = {name: float(value) for name, value in re.findall(r"^millrace_(\w+) (\S+)$", text, re.M)}
        if figures["passes_total"] >= passes:
            return figures | {"clock": time.monotonic()}
        time.sleep(0.02)


def measure_shared_passes(serve: list[str]) -> dict[str, float]:
    """How much each metric grows over the passes in which all clients decode."""
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(CLIENTS) as pool:
        try:
            assert server.stderr
            url = next((found[0] for line in server.stderr if (found := re.findall(r"listening on (\S+)", line))), None)
            if not url:
                raise BenchmarkError(f"the server did not start; to see why, run: {' '.join(serve)}")
            replies = [pool.submit(complete, url, seed) for seed in range(CLIENTS)]
            first, last = figures_after(url, 3), figures_after(url, REPLY_TOKENS - 1)
            for reply in replies:
                reply.result()
        finally:
            server.terminate()
    return {name: last[name] - first[name] for name in last}


def measure(options: Namespace) -> None:
    model, settings = ready_slice(options.slice), ["--cache=0", "--device=cpu"]
    serve = [str(MILLRACE), "serve", f"--model-root={model}", "--port=0", f"--parallel={CLIENTS}", "--state-limit=0"]
    work = measure_shared_passes([*serve, *settings])
    one_row = measure_arms(model, 1, 1, *settings)[0]["decode"]
    read_seconds = work["expert_bytes_read_total"] / one_row["drive_bytes_per_second"]
    arithmetic_seconds = work["pass_rows_total"] * one_row["floor_arithmetic_seconds"]
    share = max(read_seconds, arithmetic_seconds) / work["clock"]
    rows, seconds = work["pass_rows_total"], work["clock"]
    print(f"Random weights; {CLIENTS} clients, {rows / work['passes_total']:.1f} rows a pass")
    print(f"  {rows / seconds:.2f} tokens/s, and {one_row['tokens_per_second']:.2f} for one alone")
    print(f"  {seconds:.1f} s, of which {work['read_wait_seconds_total']:.1f} s waiting for the disk")
    print(f"  reads need {read_seconds:.1f} s at {one_row['drive_bytes_per_second'] / GB:.2f} GB/s")
    print(f"  arithmetic needs {arithmetic_seconds:.1f} s")
    print(f"  {share:.1%} of the floor")
