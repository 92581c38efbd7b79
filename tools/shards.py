"""Reads safetensors files by memory map, and widens their weights to float64 a block of rows at a time."""

import json
import mmap
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# NumPy has no BF16, so it is held as its bits.
STORED_TYPES = {"BF16": "<u2", "F32": "<f4", "I32": "<i4", "I64": "<i8", "U8": "u1"}
BLOCK_ELEMENTS = 1 << 20

MXFP4_CODES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
MXFP4_PAIRS = np.array([(MXFP4_CODES[byte % 16], MXFP4_CODES[byte // 16]) for byte in range(256)])
MXFP4_SCALES = np.array([2.0 ** (byte - 127) for byte in range(255)] + [np.nan])
MXFP4_GROUP = 32


class CheckpointError(Exception):
    """A checkpoint that cannot be read. The message is one line for the user."""


class Tensor(NamedTuple):
    file: mmap.mmap
    offset_bytes: int
    size_bytes: int
    dtype: str
    shape: tuple[int, ...]


def read_header(path: Path) -> dict[str, Tensor]:
    try:
        with path.open("rb") as stream:
            file = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        data_start = 8 + int.from_bytes(file[:8], "little")
        if data_start > len(file):
            raise ValueError("the header runs past the end")
        tensors = {}
        for name, entry in json.loads(file[8:data_start]).items():
            if name == "__metadata__":
                continue
            begin, end = entry["data_offsets"]
            if data_start + end > len(file):
                raise ValueError(f"{name!r} runs past the end")
            tensors[name] = Tensor(file, data_start + begin, end - begin, entry["dtype"], tuple(entry["shape"]))
    except (OSError, ValueError, KeyError) as error:
        raise CheckpointError(f"cannot read {str(path)!r} ({error}); replace the file") from error
    return tensors


class Shards:
    """The tensors of some safetensors files, by name."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.tensors: dict[str, Tensor] = {}
        for path in paths:
            self.tensors.update(read_header(path))

    def stored(self, name: str) -> NDArray[Any]:
        """A view of the tensor as the file holds it."""
        if name not in self.tensors:
            raise CheckpointError(f"no shard holds {name!r}; complete the checkpoint")
        tensor = self.tensors[name]
        data = np.frombuffer(tensor.file, np.uint8, tensor.size_bytes, tensor.offset_bytes)
        return data.view(STORED_TYPES[tensor.dtype]).reshape(tensor.shape)

    def floats(self, name: str, rows: slice | list[int] = slice(None)) -> Floats:
        values = self.stored(name)[rows]
        if self.tensors[name].dtype == "BF16":
            values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values.astype(np.float64)

    def mxfp4(self, name: str, rows: slice) -> Floats:
        scales = MXFP4_SCALES[self.stored(f"{name}.weight_scale")[rows]]
        codes = MXFP4_PAIRS.take(self.stored(f"{name}.weight_packed")[rows], axis=0)
        groups: Floats = codes.reshape(*scales.shape, MXFP4_GROUP) * scales[..., None]
        return groups.reshape(len(groups), -1)

    def multiply(self, name: str, x: Floats) -> Floats:
        """The matrix of the module `name`, plain or MXFP4, times each vector along the last axis of x."""
        is_packed = f"{name}.weight_packed" in self.tensors
        row_count = len(self.stored(f"{name}.weight_packed" if is_packed else f"{name}.weight"))
        block_rows = max(1, BLOCK_ELEMENTS // x.shape[-1])
        result = np.empty((*x.shape[:-1], row_count))
        for first in range(0, row_count, block_rows):
            rows = slice(first, first + block_rows)
            block = self.mxfp4(name, rows) if is_packed else self.floats(f"{name}.weight", rows)
            result[..., rows] = x @ block.T
        return result
