"""Installs the golden checkpoints from a loopback Hub, or rearranges them as Deltafin would have them."""

import json
import re
import shutil
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from harness import GOLDEN, id_list, millrace, notes
from loopback_hub import LoopbackHub

RELEASE, RELEASE_COMMIT = "moonshotai/Kimi-K3", "c5d1dd4c428bd1ce8b88c5044f3b6ccde9e3b721"
PROMPT = ["--prompt-ids", "5,6,7,8,9", "--max-new", 3, "--device", "cpu"]
OFFLINE = {"HF_HUB_OFFLINE": "1"}


@contextmanager
def serving(model, **options):
    """A Hub on which `model` stands in for the release."""
    with LoopbackHub(**options) as hub:
        hub.add(RELEASE, model, RELEASE_COMMIT)
        yield hub


def setup_words(root, *options):
    return ["setup", "--model-root", root, "--no-dspark", *options]


def set_up(hub, root, *options, **keywords):
    return millrace(*setup_words(root, *options), env=hub.environment(), **keywords)


def run_for_logits(root, *options, hub=None, ids=None):
    """The logits, and standard error without progress. Without a Hub the run is offline."""
    with tempfile.NamedTemporaryFile() as out:
        prompt = ["--prompt-ids", id_list(ids), "--max-new", 1] if ids else PROMPT
        arguments = ["run", "--model-root", root, *prompt, "--logits-out", out.name, *options]
        process = millrace(*arguments, env=hub.environment() if hub else OFFLINE)
        return Path(out.name).read_bytes(), "".join(f"{line}\n" for line in notes(process.stderr))


def logits_of(root, *options, hub=None):
    return run_for_logits(root, *options, hub=hub)[0]


@cache
def golden_logits(name="tiny"):
    return logits_of(GOLDEN / name)


def folder_bytes(folder, pattern="*"):
    return sum(path.stat().st_size for path in folder.glob(pattern) if path.is_file())


def contents(folder, pattern="*"):
    return {path.name: path.read_bytes() for path in folder.glob(pattern) if path.is_file()}


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def make_drives(parent, rates=(3, 2, 1)):
    """Their --drive options."""
    options = []
    for number, rate in enumerate(rates):
        (parent / f"drive{number}").mkdir(exist_ok=True)
        options += ["--drive", f"{parent / f'drive{number}'}={rate}"]
    return options


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0xFF
    path.write_bytes(data)


def as_deltafin(model, root):
    meta, tensors, experts = root / "k3-meta", root / "k3-resident" / "tensors", root / "k3-experts"
    for folder in (meta, tensors, experts):
        folder.mkdir(parents=True)
    inventory = {}
    for path in sorted(model.iterdir()):
        if path.suffix != ".safetensors":
            shutil.copyfile(path, meta / path.name)
            continue
        data = path.read_bytes()
        length = int.from_bytes(data[:8], "little")
        header = json.loads(data[8 : 8 + length])
        header.pop("__metadata__", None)
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            begin, end = offsets = entry.pop("data_offsets")
            inventory[name] = entry | {"offsets": offsets, "shard": path.name, "hlen": length}
            expert = re.search(r"layers\.(\d+)\.block_sparse_moe\.experts\.(\d+)\.", name)
            with (experts / f"L{expert[1]}-E{expert[2]}.bin" if expert else tensors / name).open("ab") as file:
                file.write(data[8 + length + begin : 8 + length + end])
    (meta / "tensor_inventory_offsets.json").write_text(json.dumps(inventory, sort_keys=True))
    return root
