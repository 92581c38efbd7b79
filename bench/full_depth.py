"""Runs cases of `millrace benchmark --full-depth`, each under a time limit, and makes tables of their results."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from common import GB, MILLRACE, BenchmarkError, table

LABEL = "A SYNTHETIC STAND-IN, not the released model: random weights, emulated drives, generated routes."
WORK = {
    "resident": "Every routed expert already on the GPU",
    "uncached": "Four drives, no cache",
    "prompt": "The same drives, a 512-token prompt",
    "long-prompt": "The same drives, an 8,192-token prompt",
    "argodrive": "96 GB of GPU memory, 70 GiB of host memory, 36 GB/s of drives",
    "small-gpu": "24 GB of GPU memory",
    "gaming-pc": "24 GB of GPU memory, a link of 25 GB/s, 58 GB of host memory, 14 GB/s of drives",
}
LIMIT_SECONDS = {
    "resident": 45,
    "uncached": 60,
    "prompt": 75,
    "long-prompt": 110,
    "argodrive": 150,
    "small-gpu": 150,
    "gaming-pc": 150,
}
OTHER_LIMIT_SECONDS = 600
# Added to the limit of a process's first case, which also makes the stand-in and loads its trunk.
START_UP_SECONDS = 90

# The JSON object of each case.
Results = dict[str, Any]


def phase_of(result: Any) -> Any:
    return result.get("prompt") or result["decode"]


def flaw_of(result: Any) -> str | None:
    """Why a result does not show what its case is meant to."""
    case = result["case"]
    if not result["logits_agree"]:
        return "the logits differ"
    if case == "resident" and result["decode"]["floor_uploaded_bytes"] + result["decode"]["floor_read_seconds"] > 0:
        return "weights were moved"
    if case == "uncached" and result["decode"]["cache_hits"] > 0:
        return "a cache had hits"
    return None


def caution_of(result: Any) -> str | None:
    if flaw := flaw_of(result):
        return f"INVALID: {flaw}"
    if not result["stand_in"]["full_size"] or not result["standard"] or result["stand_in"]["spine"] != "packed":
        return "not the standard size or settings"
    return "the host is a limit" if result["host"]["is_limit"] else None


def speed_of(result: Any) -> str:
    phase = phase_of(result)
    speed = f"{phase['seconds']:.1f} s" if "prompt" in result else f"{phase['tokens_per_second']:.2f} tokens/s"
    return f"{speed}, {phase['share_of_floor']:.1%} of the floor"


def profile_of(result: Any) -> str:
    phase, host = phase_of(result), result["host"]
    terms = ["read", "link", "memory", "arithmetic"]
    floor = ", ".join(f"{term} {phase[f'floor_{term}_seconds']:.2f}" for term in terms)
    busy = " ".join(f"{drive['busy_seconds'] / phase['seconds']:.0%}" for drive in phase["drives"])
    set_up = ", ".join(f"{name.removesuffix('_seconds')} {seconds:.1f}" for name, seconds in result["set_up"].items())
    return (
        f"{result['case']} (synthetic stand-in): {speed_of(result)}\n"
        f"  seconds: {phase['seconds']:.2f} for {phase['tokens']} tokens in {phase['passes']} passes, "
        f"{phase['read_wait_seconds']:.2f} waiting for reads; floor: {floor}; set-up: {set_up}\n"
        f"  drives busy {busy}; hit rate {phase['hit_rate']:.1%}; GB: {phase['expert_bytes_read'] / GB:.1f} read, "
        f"{phase['bytes_read_in_vain'] / GB:.1f} in vain, {phase['floor_uploaded_bytes'] / GB:.1f} on no GPU, "
        f"of which the CPU took {(phase['trunk_bytes_on_cpu'] + phase['expert_bytes_on_cpu']) / GB:.1f}\n"
        f"  GB/s: link {result['link_bytes_per_second'] / GB:.1f}, host {host['bytes_per_second'] / GB:.1f}; "
        f"reads {host['drive_lateness_seconds'] * 1e3:.2f} ms late; {host['busy_cores']:.1f} cores busy; "
        f"peak memory {host['peak_resident_bytes'] / GB:.1f} GB\n"
    )


def main_table(results: Results) -> str:
    rows = []
    for case, result in results.items():
        error = phase_of(result)["planned_seconds"] / phase_of(result)["seconds"] - 1
        rows.append([case, WORK[case], speed_of(result), f"{error:+.0%}"])
    text = table(["Case", "Work", "Measured", "Error of `plan`'s time"], rows)
    profiles = "".join(profile_of(results[case]) for case in ["resident", "argodrive"] if case in results)
    return f"{text}\n\n```text\n{profiles}```" if profiles else text


def decode_table(results: Results) -> str:
    rows = []
    for case, result in results.items():
        decode, state_bytes = result["decode"], result["settings"]["sequence_bytes"]
        speeds = [f"{decode['tokens_per_second']:.2f}", f"{decode['tokens'] / decode['floor_seconds']:.2f}"]
        rows.append([f"`{case}`", *speeds, f"{decode['share_of_floor']:.1%}", f"{state_bytes / GB:.1f} GB"])
    return table(["Case", "Tokens/s", "The floor allows", "Share of it", "Sequence state"], rows)


def drafts_table(results: Results) -> str:
    rows = []
    for case, plain_case, trunk in [("drafts", "uncached", "Resident"), ("drafts-small-gpu", "small-gpu", "24 GB")]:
        if case not in results or plain_case not in results:
            continue
        trial, plain = results[case]["drafts"], results[plain_case]["decode"]["tokens_per_second"]
        rows.append([trunk, f"plain (`{plain_case}`)", f"{plain:.2f}", "", ""])
        for kind, text in trial["texts"].items():
            speed, fixed = text["auto_tokens_per_second"], text["fixed_tokens_per_second"]
            best = f"{speed / max(fixed):.1%} of width {fixed.index(max(fixed))}"
            rows.append([trunk, kind, f"{speed:.2f}", f"{speed / plain:.2f}x", best])
        speed = trial["block_rows"] / trial["block_seconds"]
        rows.append([trunk, f"predictable, {trial['block_rows']} rows", f"{speed:.2f}", f"{speed / plain:.2f}x", ""])
    return table(["Trunk", "Text", "Tokens/s", "Over plain decoding", "Against the best fixed width"], rows)


# Each benchmark's cases, and the table that it makes of them.
SUITES: dict[str, tuple[list[str], Callable[[Results], str]]] = {
    "full-depth": (list(WORK), main_table),
    "gpu-context": (["context-1k", "context-10k", "context-100k"], decode_table),
    "gpu-sparse": (["context-100k", "context-1m"], decode_table),
    "gpu-batching": (["uncached", "clients-8", "clients-32", "batch"], decode_table),
    "gpu-drafts": (["drafts", "drafts-small-gpu", "small-gpu", "uncached"], drafts_table),
}


def model_of(options: Namespace) -> str:
    return "k3.1-pro" if options.name == "gpu-sparse" else "k3"


def run_cases(cases: list[str], options: Namespace) -> Iterator[str]:
    """Yields each case's JSON line. The cases share a process, which starts anew after a case fails or hangs."""
    deadline = time.monotonic() + options.total_limit
    waiting = list(cases)
    while waiting and time.monotonic() < deadline:
        words = ["benchmark", "--full-depth", "--json", *options.for_millrace, "--case", ",".join(waiting)]
        words += [] if "--model" in words else ["--model", model_of(options)]
        with subprocess.Popen([MILLRACE, *words], stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout
            try:
                for index, case in enumerate(list(waiting)):
                    waiting.remove(case)
                    own_limit = LIMIT_SECONDS.get(case, OTHER_LIMIT_SECONDS) + (START_UP_SECONDS if index == 0 else 0)
                    end = min(time.monotonic() + (options.limit or own_limit), deadline)
                    watchdog = threading.Timer(end - time.monotonic(), process.kill)
                    watchdog.daemon = True
                    watchdog.start()
                    line = process.stdout.readline()
                    watchdog.cancel()
                    if not line.endswith("\n"):
                        is_late, status = time.monotonic() >= end, process.wait()
                        cause = "stopped at its time limit" if is_late else f"failed with status {status}"
                        print(f"{case}: {cause}", file=sys.stderr)
                        break
                    yield line
            finally:
                process.kill()


def gather(cases: list[str], options: Namespace) -> Results:
    results = {}
    with open(options.out or os.devnull, "a") as out:
        for line in options.results.read_text().splitlines() if options.results else run_cases(cases, options):
            try:
                result = json.loads(line)
                if not options.results or result["stand_in"].get("model", "k3") == model_of(options):
                    results[result["case"]] = result
            except (ValueError, KeyError, TypeError):
                raise BenchmarkError(f"{line[:40]!r} is not the result of a case; give a file from --out") from None
            if not options.results:
                print(line, end="", file=out, flush=True)
                profile = f"{result['case']} (synthetic stand-in)\n" if "drafts" in result else profile_of(result)
                print(f"{profile}  {result['model']}", file=sys.stderr)
    return {case: results[case] for case in cases if case in results}


def measure(options: Namespace) -> None:
    known, make_table = SUITES[options.name]
    cases = list(dict.fromkeys(options.case.split(","))) if getattr(options, "case", None) else known
    if unknown := [case for case in cases if case not in known]:
        raise BenchmarkError(f"there is no case {unknown[0]!r}; choose from {', '.join(known)}")
    results = gather(cases, options)
    if results:
        first = next(iter(results.values()))
        device = re.findall(r"(?:(?:Vulkan )?GPU \d+|CPU) \(.*?\)", first["model"])[0]
        link = (
            f", with a link of {first['link_bytes_per_second'] / GB:.1f} GB/s" if first["link_bytes_per_second"] else ""
        )
        print(f"{LABEL}\n\nOn {device}{link}:\n\n{make_table(results)}")
    if cautions := [f"- `{case}`: {caution}" for case, result in results.items() if (caution := caution_of(result))]:
        print("", *cautions, sep="\n")
    if failed := [case for case in cases if case not in results or flaw_of(results[case])]:
        raise BenchmarkError(f"there is no valid result for {', '.join(failed)}")
