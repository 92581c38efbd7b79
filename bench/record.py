"""Measures anew the figures and the chart of docs/reference/performance.md. scripts/scoreboard builds what it needs."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parent.parent
PAGE = REPOSITORY / "docs" / "reference" / "performance.md"
BUILD = REPOSITORY / os.environ.get("MILLRACE_BUILD_DIR", "build")
MILLRACE, TARGETS = BUILD / "millrace", BUILD / "millrace-targets"
FURTHER_CASES = "drafts,drafts-small-gpu,small-gpu,uncached,clients-8,clients-32,context-1k,context-10k,context-100k"


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    print("scoreboard:", *words, file=sys.stderr, flush=True)
    return subprocess.run(words, cwd=REPOSITORY, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def tool(name: str, *arguments: object) -> str:
    return output_of(sys.executable, f"tools/{name}.py", "--millrace", MILLRACE, *arguments)


def on_this_processor(text: str) -> str:
    information = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", information.read_text()) if information.exists() else []
    return f"On {os.cpu_count()} cores of {names[0] if names else platform.machine()}:\n\n```text\n{text}\n```"


def table(headings: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [headings, ["---"] * len(headings), *rows])


def on_its_device(result: Any, text: str) -> str:
    device = re.findall(r"(?:GPU \d+|CPU) \(.*?\)", result["model"])[0]
    return f"On {device}, with a link of {result['link_bytes_per_second'] / 1e9:.1f} GB/s:\n\n{text}"


def drafts_table(results: dict[str, Any]) -> str:
    rows = []
    for case, plain_case, trunk in (("drafts", "uncached", "Resident"), ("drafts-small-gpu", "small-gpu", "24 GB")):
        trial = results[case]["drafts"]
        plain = results[plain_case]["decode"]["tokens_per_second"]
        rows.append([trunk, f"plain (`{plain_case}`)", f"{plain:.2f}", "", ""])
        for kind, text in trial["texts"].items():
            speed, fixed = text["auto_tokens_per_second"], text["fixed_tokens_per_second"]
            best = f"{speed / max(fixed):.1%} of width {fixed.index(max(fixed))}"
            rows.append([trunk, kind, f"{speed:.2f}", f"{speed / plain:.2f}x", best])
        speed = trial["block_rows"] / trial["block_seconds"]
        rows.append([trunk, f"predictable, {trial['block_rows']} rows", f"{speed:.2f}", f"{speed / plain:.2f}x", ""])
    headings = ["Trunk", "Text", "Tokens/s", "Over plain decoding", "Against the best fixed width"]
    return on_its_device(results["drafts"], table(headings, rows))


def decode_table(results: dict[str, Any], *prefixes: str) -> str:
    rows = []
    cases = sorted((case for case in results if case.startswith(prefixes)), key=len)
    for case in cases:
        decode, state_bytes = results[case]["decode"], results[case]["settings"]["sequence_bytes"]
        speeds = [f"{decode['tokens_per_second']:.2f}", f"{decode['tokens'] / decode['floor_seconds']:.2f}"]
        rows.append([f"`{case}`", *speeds, f"{decode['share_of_floor']:.1%}", f"{state_bytes / 1e9:.1f} GB"])
    headings = ["Case", "Tokens/s", "The floor allows", "Share of it", "Sequence state"]
    return on_its_device(results[cases[0]], table(headings, rows))


@cache
def further_results(saved: Path | None) -> dict[str, Any]:
    command = [MILLRACE, "benchmark", "--full-depth", "--device", "cuda", "--json", "--case", FURTHER_CASES]
    lines = (saved.read_text() if saved else output_of(*command)).splitlines()
    return {result["case"]: result for result in map(json.loads, lines)}


def full_depth_table() -> str:
    report = tool("gpu_targets", "--device", "cuda")
    device = re.findall(r"GPU \d+ \(.*?\)", report)[0]
    rows = "\n".join(line for line in report.splitlines() if line.startswith("|"))
    profiles = re.findall(r"^((?:resident|argodrive) \(.*\n).*\n((?:  .*\n)+)", report, re.MULTILINE)
    return f"On {device}:\n\n{rows}\n\n```text\n{''.join(map(''.join, profiles))}```"


def sections(options: argparse.Namespace) -> dict[str, Callable[[], str]]:
    def the_slice() -> Path:
        folder: Path = options.slice.absolute()
        if not (folder / "config.json").exists():
            output_of(MILLRACE, "synth", "--out", folder, "--layers", 4, "--experts", 192, "--vocab", 512)
        output_of(MILLRACE, "index", "--model-root", folder)
        return folder

    prompts = "tests/data/golden/demo.prompts.jsonl"
    return {
        "kernels": lambda: on_this_processor(output_of(TARGETS, "kernels")),
        "many-cores": lambda: on_this_processor(output_of(TARGETS, "one-row")),
        "slice": lambda: on_this_processor(output_of(TARGETS, "slice", the_slice())),
        "drives": lambda: on_this_processor(tool("drive_targets", the_slice())),
        "batching": lambda: on_this_processor(tool("batch_target", the_slice())),
        "demo-drafts": lambda: on_this_processor(output_of(TARGETS, "drafts", "demo", prompts)),
        "gpu-kernels": lambda: f"```text\n{output_of(BUILD / 'millrace-gpu-targets')}\n```",
        "full-depth": full_depth_table,
        "gpu-drafts": lambda: drafts_table(further_results(options.results)),
        "gpu-batching": lambda: decode_table(further_results(options.results), "uncached", "clients"),
        "gpu-context": lambda: decode_table(further_results(options.results), "context"),
    }


def replaced(page: str, name: str, figures: str) -> str:
    before, start, rest = page.partition(f"<!-- {name} -->\n")
    _, end, after = rest.partition("<!-- end -->")
    if not end:
        raise SystemExit(f"scoreboard: {PAGE} has no place for {name}; restore its markers")
    return f"{before}{start}{figures}\n{end}{after}"


def suits_this_machine(name: str, has_gpu: bool) -> bool:
    if name == "many-cores":
        return (os.cpu_count() or 1) >= 8
    return has_gpu or not (name.startswith("gpu-") or name == "full-depth")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", nargs="*", help="by default, all that this machine can measure")
    parser.add_argument("--slice", type=Path, default=BUILD / "slice", help="15.8 GB; written if it is missing")
    parser.add_argument("--results", type=Path, help="the further full-depth cases' JSON lines, from another machine")
    options = parser.parse_args()
    known = sections(options)
    if unknown := set(options.section) - set(known):
        parser.error(f"there is no section '{unknown.pop()}'; choose from {', '.join(known)}")
    has_gpu = Path("/dev/nvidiactl").exists()
    for name in options.section or known:
        if not options.section and not suits_this_machine(name, has_gpu):
            print(f"scoreboard: {name} needs other hardware, and keeps its figures", file=sys.stderr)
            continue
        try:
            figures = known[name]()
        except (OSError, subprocess.CalledProcessError) as error:
            raise SystemExit(f"scoreboard: {name} failed: {error}; the sections before it are written") from None
        PAGE.write_text(replaced(PAGE.read_text(), name, figures))


if __name__ == "__main__":
    main()
