"""Goes through a user's first day on a sparse stand-in of the release, and reports each step's waits and memory."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import httpx2
import openai

from shards import CheckpointError
from sparse_release import missing_files, teach, write_sparse_release
from watched_command import CommandFailed, WatchedCommand, longest_gap_seconds

STEPS = ["plan", "doctor", "run", "chat", "serve"]
GB = 10**9
PROMPT = "The capital of France is"
QUESTIONS = ["Why is the sea salty?", "And lakes?"]
# Each letter is a token, so a reply takes a pass over the prompt and one of decoding.
REPLY = "OK"
VECTOR_KERNELS = r"CPU \((AVX|NEON|SVE)"
# The line editor turns on bracketed paste before each prompt, which tells a prompt from a reply's own "> ".
CHAT_PROMPT = re.compile(rb"\x1b\[\?2004h.*?> ", re.DOTALL)
CTRL_C, CTRL_D = "\x03", "\x04"


@dataclass
class Figures:
    step: str
    first_output_seconds: float
    first_token_seconds: float | None
    silence_seconds: float
    total_seconds: float
    peak_bytes: int | None

    HEADING = "| Step | First output | First token | Longest silence | In all | Peak memory |\n" + "|---" * 6 + "|"

    def row(self) -> str:
        times = [self.first_output_seconds, self.first_token_seconds, self.silence_seconds, self.total_seconds]
        cells = ["" if seconds is None else f"{seconds:.1f} s" for seconds in times]
        memory = "" if self.peak_bytes is None else f"{self.peak_bytes / GB:.2f} GB"
        return f"| {' | '.join([self.step, *cells, memory])} |"


def figures_of(step: str, command: WatchedCommand, token_seconds: float | None = None) -> Figures:
    start, end = command.start_seconds, command.finish()
    command.require(command.output_seconds, "it printed nothing")
    return Figures(
        step,
        command.output_seconds[0] - start,
        None if token_seconds is None else token_seconds - start,
        longest_gap_seconds(start, command.output_seconds, end),
        end - start,
        command.peak_bytes,
    )


def wait_for_token(command: WatchedCommand, after: str) -> float:
    reply = re.compile(f"{after}{REPLY[0]}", re.MULTILINE | re.DOTALL)
    return command.wait_until(lambda: reply.search(command.text()), "its first token")


@dataclass
class WatchedBody(httpx2.SyncByteStream):
    """Notes when bytes arrive, since the client hides a stream's keep-alive comments."""

    pieces: Iterator[bytes] = field(default_factory=lambda: iter(()))
    arrival_seconds: list[float] = field(default_factory=list)

    def attach(self, response: httpx2.Response) -> None:
        assert isinstance(response.stream, httpx2.SyncByteStream)
        self.arrival_seconds.append(time.monotonic())
        self.pieces, response.stream = iter(response.stream), self

    def __iter__(self) -> Iterator[bytes]:
        for piece in self.pieces:
            self.arrival_seconds.append(time.monotonic())
            yield piece


@dataclass
class Rehearsal:
    millrace: Path
    folder: Path
    budget_bytes: int

    @property
    def model(self) -> Path:
        return self.folder / "model"

    def last_id(self, text: str, *options: str) -> int:
        words = [str(self.millrace), "tokenize", "--model-root", str(self.model), *options]
        return int(json.loads(subprocess.check_output(words, input=text, text=True))[-1])

    def prepare(self, files: Path) -> None:
        write_sparse_release(self.millrace, files, self.model)
        chat = json.dumps({"messages": [{"role": "user", "content": QUESTIONS[0]}]})
        first, second = map(self.last_id, REPLY)
        teach(self.model, {self.last_id(PROMPT): first, self.last_id(chat, "--chat"): first, first: second})

    def start(self, *words: str) -> WatchedCommand:
        """Runs as a new user would, with none of the developer's settings or saved prefixes."""
        kept = {name: value for name, value in os.environ.items() if not re.match("MILLRACE_|DELTAFIN_|XDG_", name)}
        environment = kept | {"HOME": str(self.folder), "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
        budget = [] if words[0] == "doctor" else ["--memory", str(self.budget_bytes)]
        return WatchedCommand([str(self.millrace), *words, "--model-root", str(self.model), *budget], environment)

    def plan(self) -> Iterator[Figures]:
        with self.start("plan") as command:
            yield figures_of("`plan`", command)
            command.require("config.json alone" not in command.text(), "it did not find the weights")

    def doctor(self) -> Iterator[Figures]:
        with self.start("doctor") as command:
            yield figures_of("`doctor`", command)
            command.require(re.search(VECTOR_KERNELS, command.text()), "it has no vector kernels")

    def run(self) -> Iterator[Figures]:
        with self.start("run", "--prompt", PROMPT, "--max-new", str(len(REPLY)), "--stats") as command:
            yield figures_of("`run`", command, wait_for_token(command, "^"))
            command.require(REPLY in command.text().splitlines(), f"its reply is not {REPLY}")
            command.require(re.search(VECTOR_KERNELS, command.text()), "it did not use vector kernels")

    def chat(self) -> Iterator[Figures]:
        with self.start("chat", "--max-new", str(len(REPLY)), "--stats") as command:

            def type_at_prompt(earlier_prompts: int, keys: str) -> None:
                command.wait_until(lambda: len(CHAT_PROMPT.findall(command.output)) > earlier_prompts, "its prompt")
                command.type(keys)

            type_at_prompt(0, QUESTIONS[0] + "\r")
            token_seconds = wait_for_token(command, re.escape(QUESTIONS[0]) + ".*^")
            type_at_prompt(1, QUESTIONS[1] + "\r")
            type_at_prompt(2, CTRL_D)
            yield figures_of("`chat`, two turns", command, token_seconds)
            command.require(command.text().splitlines().count(REPLY) == 2, f"its replies are not both {REPLY}")
            command.require(re.search(r"\([1-9]\d* reused\)", command.text()), "its second turn reused nothing")

    def serve(self) -> Iterator[Figures]:
        with self.start("serve", "--port", "0") as command:
            listening = re.compile(r"listening on (\S+) ")
            command.wait_until(lambda: listening.search(command.text()), "it listened")
            body, reply, token_seconds = WatchedBody(), "", []
            with openai.OpenAI(
                base_url=f"{listening.findall(command.text())[0]}/v1",
                api_key="none",
                max_retries=0,
                http_client=openai.DefaultHttpxClient(event_hooks={"response": [body.attach]}, trust_env=False),
            ) as client:
                start = time.monotonic()
                for chunk in client.chat.completions.create(
                    model="kimi-k3",
                    messages=[{"role": "user", "content": QUESTIONS[0]}],
                    reasoning_effort="none",
                    max_completion_tokens=len(REPLY),
                    stream=True,
                ):
                    if text := "".join(choice.delta.content or "" for choice in chunk.choices):
                        reply += text
                        token_seconds.append(time.monotonic())
                end = time.monotonic()
            command.require(reply == REPLY, f"the client got {reply!r}, not {REPLY}")
            command.type(CTRL_C)
            yield figures_of("`serve`", command)
            silence_seconds = longest_gap_seconds(start, body.arrival_seconds, end)
            first_seconds = [body.arrival_seconds[0] - start, token_seconds[0] - start]
            yield Figures("Its `openai` client", first_seconds[0], first_seconds[1], silence_seconds, end - start, None)


def misses_of(figures: Figures, most_silence_seconds: float, budget_bytes: int) -> Iterator[str]:
    if figures.silence_seconds > most_silence_seconds:
        yield f"{figures.step} was silent for more than {most_silence_seconds:g} s"
    if (figures.peak_bytes or 0) > budget_bytes:
        yield f"{figures.step} took more than {budget_bytes / GB:g} GB"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "files",
        nargs="?",
        type=Path,
        default=os.environ.get("MILLRACE_K3_FILES") or None,
        help="a folder with the release's config, tensor index and tokenizer (default: MILLRACE_K3_FILES)",
    )
    parser.add_argument("--step", choices=STEPS, action="append", help="take this step alone (repeatable)")
    parser.add_argument("--memory-gb", type=float, default=8, help="the budget (default: 8)")
    parser.add_argument("--silence-seconds", type=float, default=5, help="the longest that is allowed (default: 5)")
    parser.add_argument("--millrace", type=Path, default=Path(__file__).resolve().parent.parent / "build" / "millrace")
    options = parser.parse_args()
    if options.files is None:
        parser.error("no folder with the release's small files is named; give one, or set MILLRACE_K3_FILES")
    if missing := missing_files(options.files):
        parser.error(f"{str(options.files)!r} lacks {', '.join(missing)}; download them from moonshotai/Kimi-K3")
    return options


def main() -> int:
    options = parse_options()
    budget_bytes = round(options.memory_gb * GB)
    misses: list[str] = []
    with tempfile.TemporaryDirectory(prefix="millrace-rehearsal-") as folder:
        rehearsal = Rehearsal(options.millrace.absolute(), Path(folder), budget_bytes)
        try:
            rehearsal.prepare(options.files)
        except (CheckpointError, OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"rehearse: cannot make the stand-in under TMPDIR: {error}")
        size_bytes = sum(shard.stat().st_size for shard in rehearsal.model.glob("*.safetensors"))
        print(f"A SPARSE STAND-IN of {size_bytes / GB:,.1f} GB, within {options.memory_gb:g} GB of memory:\n")
        print(Figures.HEADING, flush=True)
        for step in options.step or STEPS:
            try:
                for figures in getattr(rehearsal, step)():
                    print(figures.row(), flush=True)
                    misses += misses_of(figures, options.silence_seconds, budget_bytes)
            except (CommandFailed, openai.OpenAIError, httpx2.HTTPError) as error:
                misses.append(f"`{step}` failed: {error}")
    for miss in misses:
        print(f"rehearse: {miss}", file=sys.stderr)
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
