"""Safetensors files, mapped and written piece by piece.

The library needs every tensor whole in memory to save it, and its bytes vary with more than one metadata key.
"""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lossbook.tasks.formats.tensor_header import NOTE, NUMPY_TYPES, TensorInfo


@dataclass(frozen=True)
class Tensor:
    dtype: str  # as safetensors spells it, such as I64
    shape: tuple[int, ...]
    pieces: Iterable[ArrayLike]  # its values in order, in pieces of any size


def write_tensors(path: Path, tensors: Mapping[str, Tensor], note: Mapping[str, Any] | None = None) -> None:
    """The same tensors and note always give the same bytes."""
    types = {name: np.dtype(NUMPY_TYPES[tensor.dtype]) for name, tensor in tensors.items()}
    names = sorted(tensors, key=lambda name: (-types[name].itemsize, name))  # widest first keeps each one aligned
    header: dict[str, Any] = {"__metadata__": {NOTE: json.dumps(note, sort_keys=True)}} if note else {}
    end = 0
    for name in names:
        start, end = end, end + math.prod(tensors[name].shape) * types[name].itemsize
        header[name] = {"dtype": tensors[name].dtype, "shape": tensors[name].shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            for piece in tensors[name].pieces:
                file.write(np.asarray(piece, types[name]).tobytes())
            if file.tell() != 8 + len(text) + header[name]["data_offsets"][1]:
                raise ValueError(f"the pieces of {name} do not fill its shape, {tensors[name].shape}")


def map_tensor(path: Path, entry: TensorInfo) -> NDArray[Any]:
    if not math.prod(entry.shape):
        return np.empty(entry.shape, entry.dtype)
    return np.memmap(path, entry.dtype, "r", entry.offset, entry.shape)
