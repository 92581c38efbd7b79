"""Follows the remedies that messages give, word for word, and makes the mishaps that call for them."""

import re
import shutil
import subprocess

from harness import BINARY, PATIENCE_SECONDS, TINY, copy_model, environment, millrace, notes, writable_tensor
from installs import OFFLINE, PROMPT


def last_error(*arguments, hub=None, **options):
    process = millrace(*arguments, status=1, env=hub.environment() if hub else OFFLINE, **options)
    return notes(process.stderr)[-1]


def run_error(root, *options, hub=None):
    return last_error("run", "--model-root", root, *PROMPT, *options, hub=hub)


def in_shell(line, hub=None, **options):
    variables = environment(**(hub.environment() if hub else OFFLINE))
    variables["PATH"] = f"{BINARY.parent}:{variables['PATH']}"
    process = subprocess.run(
        ["sh", "-c", line], env=variables, capture_output=True, timeout=PATIENCE_SECONDS, **options
    )
    assert process.returncode == 0, process.stderr.decode()


def follow(message, hub=None):
    """Pastes the command at the end of a message into a shell."""
    in_shell(re.search(r"run (millrace \S+ (--\S+ )?--model-root .*)$", message)[1], hub)


def named_path(message, before):
    return re.search(f"{before} '([^']+)'", message)[1]


def fine_tune(folder):
    """The tiny model with other output projections."""
    copy_model(TINY, folder)
    writable_tensor(folder, "model.layers.1.self_attn.o_proj.weight")[:] ^= 0x8000
    return folder


def copy_shards(source, folder):
    for shard in source.glob("*.safetensors"):
        shutil.copyfile(shard, folder / shard.name)


def unmount(drive):
    """Leaves a bare mount point. Returns what mounts the drive again."""
    away = drive.rename(drive.with_name(drive.name + "-away"))
    drive.mkdir()

    def mount():
        drive.rmdir()
        away.rename(drive)

    return mount


def place(root, *options):
    return millrace("place", "--model-root", root, *options)
