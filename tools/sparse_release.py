"""A Hub folder with a release's own config, tensor index and tokenizer, whose shards are nearly all holes."""

import gzip
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np

from shards import STORED_TYPES, CheckpointError, read_header

INDEX = "model.safetensors.index.json"
SMALL_FILES = ["config.json", "generation_config.json", "tiktoken.model", "tokenizer_config.json"]
BF16_ONE = 0x3F80


def missing_files(files: Path) -> list[str]:
    return [name for name in [*SMALL_FILES, INDEX] if not any((files / f"{name}{end}").exists() for end in ["", ".gz"])]


def write_sparse_release(millrace: Path, files: Path, model: Path) -> None:
    config = json.loads((files / "config.json").read_text())["text_config"]
    counts = ["--layers", str(config["num_hidden_layers"]), "--experts", str(config["num_experts"])]
    subprocess.run([millrace, "synth", "--sparse", "--widths-from", files, *counts, "--out", model], check=True)
    made = json.loads((model / INDEX).read_text())
    (model / ".millrace-synth").unlink()  # A real download has no file that marks its weights as synthetic.
    for name in [*SMALL_FILES, INDEX]:
        if (files / name).exists():
            shutil.copyfile(files / name, model / name)
        else:
            (model / name).write_bytes(gzip.decompress((files / f"{name}.gz").read_bytes()))
    if json.loads((model / INDEX).read_text()) != made:
        raise CheckpointError(f"the index in {str(files)!r} does not describe its config; take both from one release")


def teach(model: Path, next_ids: dict[int, int]) -> None:
    """Layers of zeros pass an embedding on as it is, so a few weights decide which id follows which."""
    shard_names = json.loads((model / INDEX).read_text())["weight_map"]

    def weights(name: str) -> "np.memmap[tuple[int, ...], np.dtype[np.uint16]]":
        shard = model / shard_names[f"language_model.{name}"]
        tensor = read_header(shard)[f"language_model.{name}"]
        return np.memmap(shard, STORED_TYPES[tensor.dtype], "r+", tensor.offset_bytes, tensor.shape)

    norm, embedding, head = map(weights, ["model.norm.weight", "model.embed_tokens.weight", "lm_head.weight"])
    for channel, (token, next_token) in enumerate(next_ids.items()):
        norm[channel] = embedding[token, channel] = head[next_token, channel] = BF16_ONE
    for tensor in [norm, embedding, head]:
        tensor.flush()
