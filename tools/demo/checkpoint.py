"""Writes the model and the drafter in the released layouts, and reads them back."""

import json
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from demo import config, mxfp4
from demo.chat import Json
from demo.drafter import Drafter
from demo.model import Model

FLOAT32_SUFFIXES = ("e_score_correction_bias", "A_log", "dt_bias", "conv1d.weight", "o_norm.weight")


def stored_name(name: str) -> str:
    return f"language_model.{name}" if name.startswith("lm_head") else f"language_model.model.{name}"


def expert_names(name: str, count: int) -> list[str]:
    """The modules that hold a stack of experts' matrices in a checkpoint."""
    experts, _, matrix = stored_name(name).rpartition(".")
    return [f"{experts}.{number}.{matrix}" for number in range(count)]


def write_json(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=1, sort_keys=True) + "\n")


def write_model(model: Model, folder: Path) -> None:
    shard_count = len(model.layers) + 1
    shards: defaultdict[int, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in model.state_dict().items():
        shard = shards[int(name.split(".")[1]) + 1 if name.startswith("layers.") else shard_count]
        if ".experts." in name:
            for module, packed, scales in zip(expert_names(name, len(tensor)), *mxfp4.pack(tensor.cpu()), strict=True):
                shard[f"{module}.weight_packed"], shard[f"{module}.weight_scale"] = packed.clone(), scales.clone()
        else:
            shard[stored_name(name)] = tensor.to(
                "cpu", torch.float32 if name.endswith(FLOAT32_SUFFIXES) else torch.bfloat16
            )

    files: dict[str, str] = {}
    for number, tensors in shards.items():
        # The library orders tensors by type and then by name, which is the release's order.
        file = f"model-{number:05}-of-{shard_count:06}.safetensors"
        (folder / file).write_bytes(save(tensors))
        files |= dict.fromkeys(tensors, file)
    size_bytes = sum(tensor.nbytes for tensors in shards.values() for tensor in tensors.values())
    write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size_bytes}, "weight_map": files})
    generation = {"max_length": config.TARGET["max_position_embeddings"], "eos_token_id": config.TARGET["eos_token_id"]}
    write_json(folder / "generation_config.json", generation | {"do_sample": False})
    write_json(folder / "config.json", config.MODEL)


def write(model: Model, drafter: Drafter, folder: Path) -> None:
    write_model(model, folder)
    folder = folder / config.DRAFTER_FOLDER
    folder.mkdir(exist_ok=True)
    tensors = drafter.state_dict() | {"embed_tokens.weight": model.embed_tokens.weight.detach()}
    stored = {name: tensor.to("cpu", torch.bfloat16) for name, tensor in tensors.items()}
    (folder / "model.safetensors").write_bytes(
        save(stored, {"torchspec_version": config.DRAFTER["_torchspec_version"]})
    )
    write_json(folder / "config.json", config.DRAFTER)


def read(folder: Path) -> tuple[Model, Drafter]:
    """Both in float64, for evaluation."""
    stored = {name: tensor for path in folder.glob("model-*.safetensors") for name, tensor in load_file(path).items()}
    model = Model(json.loads((folder / "config.json").read_text())["text_config"])
    for name, tensor in model.state_dict().items():
        if ".experts." in name:
            modules = expert_names(name, len(tensor))
            parts = (
                torch.stack([stored[f"{module}.weight_{part}"] for module in modules]) for part in ("packed", "scale")
            )
            tensor.copy_(mxfp4.unpack(*parts))
        else:
            tensor.copy_(stored[stored_name(name)])

    folder = folder / config.DRAFTER_FOLDER
    drafter = Drafter(json.loads((folder / "config.json").read_text()))
    tensors = load_file(folder / "model.safetensors")
    del tensors["embed_tokens.weight"]
    drafter.load_state_dict(tensors)
    return model.double().requires_grad_(False), drafter.double().requires_grad_(False)
