"""What the benchmarks' drivers share: running the programs, making checkpoints and printing tables."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

REPOSITORY = Path(__file__).resolve().parent.parent
BUILD = REPOSITORY / (os.environ.get("MILLRACE_BUILD_DIR") or "build")
MILLRACE = Path(os.environ.get("MILLRACE_BINARY") or BUILD / "millrace").absolute()
MILLRACE_BENCH = BUILD / "millrace-bench"
SLICE_SIZES = ["--layers=4", "--experts=192", "--vocab=512"]
GB = 10**9


class BenchmarkError(Exception):
    """A benchmark that gave no valid figure. The message is one line."""


def run(*words: object, **options: Any) -> None:
    subprocess.run([str(word) for word in words], check=True, **options)


def output_of(*words: object, **options: Any) -> str:
    text: str = subprocess.check_output([str(word) for word in words], text=True, errors="replace", **options)
    return text


def json_of(command: str, model: Path, *arguments: object) -> Any:
    return json.loads(output_of(MILLRACE, command, "--model-root", model, "--json", *arguments))


def measure_arms(model: Path, prompt_tokens: int, new_tokens: int, *arguments: object) -> Any:
    """One timed run of `millrace benchmark` for each arm that the arguments name, or for the default arm."""
    lengths = ["--prompt-tokens", prompt_tokens, "--max-new", new_tokens, "--reps=1"]
    return json_of("benchmark", model, *lengths, *arguments)["arms"]


def synth(model: Path, *sizes: object) -> Path:
    run(MILLRACE, "synth", "--out", model, *sizes, stdout=sys.stderr)
    return model


def synth_narrow(source: Path, folder: Path, heads: int, widths: dict[str, int], *sizes: object) -> Path:
    """A checkpoint in `folder` with the config of `source`, but with fewer heads and with these widths."""
    config = json.loads((source / "config.json").read_text())
    config["text_config"].update(widths, num_attention_heads=heads, num_key_value_heads=heads)
    config["text_config"]["linear_attn_config"]["num_heads"] = heads
    (folder / "config.json").write_text(json.dumps(config))
    return synth(folder / "narrow", "--widths-from", folder, *sizes)


def indexed(model: Path) -> Path:
    """Writes the checksums now, so that the timed reads only compare with them."""
    run(MILLRACE, "index", "--model-root", model, stdout=sys.stderr)
    return model


def ready_slice(folder: Path) -> Path:
    return indexed(folder if (folder / "config.json").exists() else synth(folder, *SLICE_SIZES))


@contextmanager
def scratch_folder(beside: Path | None = None) -> Iterator[Path]:
    """A temporary folder, on the same disk as `beside` if that is given."""
    with TemporaryDirectory(dir=beside and beside.absolute().parent) as folder:
        yield Path(folder)


def table(headings: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in [headings, *rows]]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])
