"""Runs the cases of `millrace benchmark --full-depth` against their targets. It needs only the standard library.

Other options, such as --device cuda, go to millrace. The exit status is 1 if a case gave no valid result.
"""

import argparse
import json
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

REPOSITORY = Path(__file__).resolve().parent.parent
# Added to the limit of the first case of a process, for making the stand-in and loading its trunk.
START_UP_SECONDS = 90


@dataclass(frozen=True)
class Target:
    work: str
    limit_seconds: float
    tokens_per_second: float | None = None
    share_of_floor: float | None = None
    seconds: float | None = None

    def text(self) -> str:
        parts = [f"{self.tokens_per_second:g} tokens/s"] if self.tokens_per_second else []
        parts += [f"{self.share_of_floor:.0%} of the floor"] if self.share_of_floor else []
        parts += [f"{self.seconds:g} s"] if self.seconds else []
        return " and ".join(parts) or "None"

    def verdict(self, phase: Any) -> str:
        checks = [phase["tokens_per_second"] >= self.tokens_per_second] if self.tokens_per_second else []
        checks += [phase["share_of_floor"] >= self.share_of_floor] if self.share_of_floor else []
        checks += [phase["seconds"] <= self.seconds] if self.seconds else []
        return "measured" if not checks else "met" if all(checks) else "MISSED"


TARGETS = {
    "resident": Target("Every routed expert already on the GPU", 45, tokens_per_second=20),
    "uncached": Target("Four drives, no cache", 60, tokens_per_second=1.17),
    "prompt": Target("The same drives, a 512-token prompt", 75, share_of_floor=0.9),
    "long-prompt": Target("The same drives, an 8,192-token prompt", 110, seconds=55),
    "argodrive": Target("Argodrive's limits", 150, tokens_per_second=2.1, share_of_floor=0.88),
    "small-gpu": Target("24 GB of GPU memory", 150),
}


def phase_of(result: Any) -> Any:
    return result.get("prompt") or result["decode"]


def flaw_of(result: Any) -> str | None:
    """Why a result does not show what its case is meant to."""
    phase = phase_of(result)
    if not result["logits_agree"]:
        return "the logits differ"
    if result["case"] == "resident" and phase["floor_uploaded_bytes"] + phase["floor_read_seconds"] > 0:
        return "weights were moved"
    if result["case"] == "uncached" and phase["cache_hits"] > 0:
        return "a cache had hits"
    return None


def verdict_of(result: Any) -> str:
    if flaw := flaw_of(result):
        return f"INVALID: {flaw}"
    if not result["stand_in"]["full_size"] or not result["standard"] or result["stand_in"]["spine"] != "packed":
        return "not the target's settings"
    return TARGETS[result["case"]].verdict(phase_of(result)) + (
        "; the host is a limit" if result["host"]["is_limit"] else ""
    )


def measured_text(result: Any) -> str:
    phase = phase_of(result)
    speed = f"{phase['seconds']:.1f} s" if "prompt" in result else f"{phase['tokens_per_second']:.2f} tokens/s"
    return f"{speed}, {phase['share_of_floor']:.1%} of the floor"


def diagnosis(result: Any) -> str:
    phase, host = phase_of(result), result["host"]
    terms = ", ".join(
        f"{term} {phase[f'floor_{term}_seconds']:.2f}" for term in ("read", "link", "memory", "arithmetic")
    )
    busy = " ".join(f"{drive['busy_seconds'] / phase['seconds']:.0%}" for drive in phase["drives"])
    set_up = ", ".join(f"{name.removesuffix('_seconds')} {seconds:.1f}" for name, seconds in result["set_up"].items())
    return "\n  ".join(
        [
            f"{result['case']} (synthetic stand-in): {measured_text(result)}; {verdict_of(result)}",
            result["model"],
            f"seconds: {phase['seconds']:.2f} for {phase['tokens']} tokens in {phase['passes']} passes, "
            f"{phase['read_wait_seconds']:.2f} waiting for reads; floor: {terms}; set-up: {set_up}",
            f"drives busy {busy}; hit rate {phase['hit_rate']:.1%}; GB: {phase['expert_bytes_read'] / 1e9:.1f} read, "
            f"{phase['bytes_read_in_vain'] / 1e9:.1f} in vain, {phase['floor_uploaded_bytes'] / 1e9:.1f} uploaded",
            f"GB/s: link {result['link_bytes_per_second'] / 1e9:.1f}, host {host['bytes_per_second'] / 1e9:.1f}; "
            f"reads {host['drive_lateness_seconds'] * 1e3:.2f} ms late; {host['busy_cores']:.1f} cores busy; "
            f"peak memory {host['peak_resident_bytes'] / 1e9:.1f} GB",
        ]
    )


def forward_lines(stream: IO[str], lines: "queue.Queue[str]") -> None:
    for line in stream:
        lines.put(line)
    lines.put("")


def run_process(
    command: list[str], cases: list[str], limit_of: Callable[[str, bool], float], record: Callable[[str], None]
) -> tuple[int, str]:
    """Runs the cases from one start-up. Returns how many gave a result, and what became of the next."""
    lines: queue.Queue[str] = queue.Queue()
    with subprocess.Popen([*command, "--case", ",".join(cases)], stdout=subprocess.PIPE, text=True) as process:
        reader = threading.Thread(target=forward_lines, args=(process.stdout, lines))
        reader.start()
        try:
            for done, case in enumerate(cases):
                limit = limit_of(case, done == 0)
                try:
                    line = lines.get(timeout=limit)
                except queue.Empty:
                    return done, f"stopped after {limit:.0f} s"
                if not line.endswith("\n"):
                    return done, f"failed with status {process.wait()}"
                record(line)
        finally:
            process.kill()
            reader.join()
    return len(cases), ""


def print_table(cases: list[str], results: dict[str, Any], failures: dict[str, str]) -> None:
    print("\nA SYNTHETIC STAND-IN, not the released model: random weights, emulated drives, generated routes.\n")
    print("| Case | Work | Target | Measured | Verdict |\n|---|---|---|---|---|")
    for case in cases:
        result = results.get(case)
        outcome = (measured_text(result), verdict_of(result)) if result else ("", failures.get(case, "not run"))
        print("|", " | ".join([case, TARGETS[case].work, TARGETS[case].text(), *outcome]), "|")


def parse_options() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--case", default=",".join(TARGETS), metavar="NAMES", help="of %(default)s (default: all)")
    parser.add_argument("--limit", type=float, metavar="SECONDS", help="for each case, in place of its own")
    parser.add_argument("--total-limit", type=float, default=3600, metavar="SECONDS", help="for all cases together")
    parser.add_argument("--out", type=Path, metavar="FILE", help="add each case's JSON line to this file")
    parser.add_argument("--millrace", type=Path, default=REPOSITORY / "build" / "millrace")
    options, passed_on = parser.parse_known_args()
    options.case = list(dict.fromkeys(options.case.split(",")))
    if unknown := [case for case in options.case if case not in TARGETS]:
        parser.error(f"there is no case '{unknown[0]}'; choose from {', '.join(TARGETS)}")
    return options, passed_on


def measure(options: argparse.Namespace, passed_on: list[str], out: IO[str] | None) -> bool:
    deadline = time.monotonic() + options.total_limit
    results: dict[str, Any] = {}
    failures: dict[str, str] = {}

    def limit_of(case: str, starts_up: bool) -> float:
        limit: float = options.limit or TARGETS[case].limit_seconds + START_UP_SECONDS * starts_up
        return max(0.0, min(limit, float(deadline - time.monotonic())))

    def record(line: str) -> None:
        if out:
            print(line, end="", file=out, flush=True)
        result = json.loads(line)
        results[result["case"]] = result
        print(diagnosis(result), flush=True)

    command = [str(options.millrace.absolute()), "benchmark", "--full-depth", "--json", *passed_on]
    waiting = options.case
    while waiting and time.monotonic() < deadline:
        done, failure = run_process(command, waiting, limit_of, record)
        if failure:
            failures[waiting[done]] = failure
            print(f"{waiting[done]}: {failure}", flush=True)
        waiting = waiting[done + 1 :]
    print_table(options.case, results, failures)
    return len(results) == len(options.case) and not any(map(flaw_of, results.values()))


def main() -> None:
    options, passed_on = parse_options()
    try:
        with ExitStack() as files:
            out = files.enter_context(options.out.open("a")) if options.out else None
            sys.exit(0 if measure(options, passed_on, out) else 1)
    except OSError as error:
        sys.exit(f"gpu_targets: {error}; build millrace, and check --millrace and --out")


if __name__ == "__main__":
    main()
