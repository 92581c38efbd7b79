"""Runs the millrace binary as a user would, and makes small checkpoints for it."""

import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from shards import STORED_TYPES, Shards, read_header

REPOSITORY = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("MILLRACE_BINARY") or REPOSITORY / "build" / "millrace").absolute()
GOLDEN = REPOSITORY / "tests" / "data" / "golden"
TINY = GOLDEN / "tiny"
VISION, PICTURES, PRO = GOLDEN / "vision", GOLDEN / "pictures", GOLDEN / "k3.1"
TOKENIZER_FILES = ["tiktoken.model", "tokenizer_config.json"]
# The golden tokenizer: an id below 256 is that byte.
VOCAB = 512
EOS, END_OF_MESSAGE, OPEN, CLOSE, SEPARATOR = range(257, 262)
NO_CONFIG = {"MILLRACE_CONFIG": os.devnull}
# Only so that a hang ends; no test measures time.
PATIENCE_SECONDS = 300
# A sanitizer holds on to what is freed.
IS_SANITIZED = "ASAN_OPTIONS" in os.environ or "TSAN_OPTIONS" in os.environ


def environment(**changes):
    """Without the settings of whoever runs the tests."""
    personal = {"MILLRACE_ROOT", "DELTAFIN_ROOT", "XDG_DATA_HOME", "NO_COLOR", "MILLRACE_API_KEY"}
    return {key: value for key, value in os.environ.items() if key not in personal} | NO_CONFIG | changes


def command(*arguments):
    return [BINARY, *(word if isinstance(word, bytes) else str(word) for word in arguments)]


def millrace(*arguments, status=0, env=None, **streams):
    if "stdin" not in streams:
        streams.setdefault("input", b"")
    streams.setdefault("stdout", subprocess.PIPE)
    process = subprocess.run(
        command(*arguments), stderr=subprocess.PIPE, env=environment(**env or {}), timeout=PATIENCE_SECONDS, **streams
    )
    assert process.returncode == status, process.stderr.decode(errors="replace")
    return process


@contextmanager
def started(*arguments, env=None, **streams):
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    with subprocess.Popen(command(*arguments), env=environment(**env or {}), **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def notes(stderr):
    """The lines of standard error, without the progress that a slow machine adds."""
    lines = stderr.decode(errors="replace").splitlines()
    return [line for line in lines if not line.endswith((" so far)", " left"))]


def refusal(*arguments, status=1, **options):
    """The one line of a command that must fail, which gives a cause and a remedy."""
    process = millrace(*arguments, status=status, **options)
    assert not process.stdout
    [line] = notes(process.stderr)
    assert re.fullmatch("millrace: .+; .+", line)
    return line


def run_json(model, *arguments, **options):
    return json.loads(millrace("run", "--model-root", model, "--json", *arguments, **options).stdout)


def least_memory(model, *options):
    rates = ["--drive-rates", 1, "--memory-rate", 9, "--arithmetic-rate", 1]
    plan = millrace("plan", "--model-root", model, "--device", "cpu", "--context", 1, "--json", *rates, *options)
    return json.loads(plan.stdout)["host"]["minimum_bytes"]


def tokenize(model, data, *arguments):
    return json.loads(millrace("tokenize", "--model-root", model, *arguments, input=data).stdout)


def chat_ids(model, messages, **fields):
    body = {"messages": [{"role": role, "content": text} for role, text in messages], **fields}
    return tokenize(model, json.dumps(body).encode(), "--chat")


def prompt_counts(stderr):
    """(tokens, reused tokens) for each turn that --stats reported."""
    return [(int(total), int(old)) for total, old in re.findall(rb"prompt: (\d+) tokens \((\d+) reused\)", stderr)]


def golden_cases(name):
    with (GOLDEN / name).open("rb") as lines:
        return {case["name"]: case for case in map(json.loads, lines)}


def id_list(ids):
    return ",".join(map(str, ids))


def expected(name, tensor):
    return Shards([GOLDEN / f"{name}.expected.safetensors"]).stored(tensor)


def copy_model(source, folder):
    return shutil.copytree(source, folder, copy_function=shutil.copyfile)


def edit_config(model, **changes):
    config = json.loads((model / "config.json").read_text())
    config["text_config"].update(changes)
    (model / "config.json").write_text(json.dumps(config))


def writable_tensor(model, name):
    for shard in model.glob("*.safetensors"):
        if tensor := read_header(shard).get(f"language_model.{name}"):
            return np.memmap(shard, STORED_TYPES[tensor.dtype], "r+", tensor.offset_bytes, tensor.shape)
    raise KeyError(name)


def advise_sampling(folder, **advice):
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | advice))


def scripted_model(folder, script, vocab=VOCAB):
    """A checkpoint that follows each id of `script` with the next, and any other id with 0. Its layers are zeros."""
    millrace(
        "synth", "--out", folder, "--widths-from", TINY, "--layers", 2, "--experts", 4, "--vocab", vocab, "--sparse"
    )
    for name in TOKENIZER_FILES:
        shutil.copyfile(TINY / name, folder / name)
    advise_sampling(folder, do_sample=False)
    bf16_one = 0x3F80
    writable_tensor(folder, "model.norm.weight")[:] = bf16_one
    embedding = writable_tensor(folder, "model.embed_tokens.weight")
    head = writable_tensor(folder, "lm_head.weight")
    for channel, token in enumerate(script[:-1]):
        embedding[token, channel] = head[script[channel + 1], channel] = bf16_one
    return folder
