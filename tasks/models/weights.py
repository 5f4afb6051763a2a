"""The weight files that transformers would load, and what their headers say."""

import json
import math
import re
import zipfile
from dataclasses import dataclass
from typing import Any

from lossbook.store.errors import InputError
from lossbook.store.hashing import stamp
from lossbook.tasks.models.places import IncompleteCheckpointError, Place

# In the order in which transformers looks for them.
MODEL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
DISTRIBUTED = re.compile(r"(?!optimizer).*\.distcp")
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# Attention masks, rotary tables, and a quantizer's scales and indices.
NOT_PARAMETERS = re.compile(
    r"(?:^|\.)(?:(?:attn|attention)\.bias|masked_bias|causal_mask|inv_freq|position_ids|qzeros|scales|g_idx|SCB"
    r"|(?:weight|input|output|k|v)_(?:\w*scale\w*|zero_point|shape|g_idx|format)|weight\.\w*(?:absmax|quant_).*)$"
)


@dataclass(frozen=True, kw_only=True)
class Weights:
    digests: list[str]
    size: int
    parameters: int | None
    dtype: str | None  # the commonest floating-point type
    tensors: tuple[str, ...]  # their names; none if any file is pickled


def find_weights(place: Place, names: tuple[str, ...], *, allow_pickle: bool, bits: int | None = None) -> Weights:
    """The first of `names` that is there, with its shards. `bits` is the width of packed quantized weights."""
    first = next((name for name in names if place.has(name)), None)
    if first is None:
        refuse_shards(place)
        if place.repo and place.repo.online:
            raise InputError(f"{place.name} has no weights that transformers can load, such as {names[0]}.")
        raise IncompleteCheckpointError.of(place.name, f"it has no weights yet ({names[0]})")
    shards = _shards(place, first)
    pickled = [shard for shard in shards if not shard.endswith(".safetensors")]
    if pickled and not allow_pickle:
        raise InputError(
            f"{place.name} has only pickled weights ({pickled[0]}), which can run code as they load. "
            "Pass --allow-pickle if you trust them, or convert them to safetensors."
        )
    paths = [place.path(shard) for shard in shards]
    stamps = [stamp(path) for path in paths]
    counts: dict[str, int] = {}
    tensors = []
    for shard in shards:
        if shard in pickled:
            _check_pickle(place, shard)
            continue
        for name, dtype, elements in _tensors(place, shard):
            counts[dtype] = counts.get(dtype, 0) + _parameters(name, dtype, elements, bits)
            tensors.append(name)
    digests = [place.digest(file) for file in dict.fromkeys([first, *shards])]
    if stamps != [stamp(path) for path in paths]:
        raise IncompleteCheckpointError.of(place.name, "its weights changed while they were being read")
    commonest = max(DTYPES, key=lambda dtype: counts.get(dtype, 0))
    return Weights(
        digests=digests,
        size=sum(path.stat().st_size for path in paths),
        parameters=None if pickled else sum(counts.values()),
        dtype=DTYPES[commonest] if counts.get(commonest) else None,
        tensors=() if pickled else tuple(tensors),
    )


def refuse_shards(place: Place) -> None:
    """For a folder that lacks a model: waiting is no cure if it holds the shards of a distributed run."""
    paths = [path.relative_to(place.folder).as_posix() for path in place.folder.glob("*/*.distcp")]
    if shard := next((file for file in sorted([*place.files, *paths]) if DISTRIBUTED.fullmatch(file)), None):
        raise InputError(
            f"{place.name} holds the shards of a distributed checkpoint ({shard}), which transformers cannot load. "
            "Join them with `accelerate merge-weights`, and put the model's config.json beside the result."
        )


def _shards(place: Place, first: str) -> list[str]:
    if not first.endswith(".index.json"):
        return [first]
    weight_map = place.settings(first).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise IncompleteCheckpointError.of(place.name, f"{first} lists no weights")
    return sorted({str(shard) for shard in weight_map.values()})


def _tensors(place: Place, shard: str) -> list[tuple[str, str, int]]:
    """Name, dtype and number of elements of each tensor in a safetensors file, which must be whole."""
    path = place.path(shard)
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(8)
        if start == b"version ":
            raise InputError(f"{shard} of {place.name} is a Git LFS pointer, not weights. Run `git lfs pull` there.")
        length = int.from_bytes(start, "little")
        try:
            header: dict[str, Any] = json.loads(file.read(length) if length <= MAX_HEADER_BYTES else b"")
            header.pop("__metadata__", None)
            needed = 8 + length + max((int(tensor["data_offsets"][1]) for tensor in header.values()), default=0)
            tensors = [(name, str(t["dtype"]), math.prod(map(int, t["shape"]))) for name, t in header.items()]
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            raise IncompleteCheckpointError.of(place.name, f"{shard} has no whole safetensors header") from None
    if size < needed:
        raise IncompleteCheckpointError.of(place.name, f"{shard} has {size:,} of its {needed:,} bytes")
    return tensors


def _check_pickle(place: Place, shard: str) -> None:
    """torch writes a zip archive, whose directory comes last. Its older format cannot be checked unopened."""
    path = place.path(shard)
    with path.open("rb") as file:
        start = file.read(2)
    if len(start) < 2 or (start == b"PK" and not zipfile.is_zipfile(path)):
        raise IncompleteCheckpointError.of(place.name, f"{shard} is cut short")


def _parameters(name: str, dtype: str, elements: int, bits: int | None) -> int:
    if NOT_PARAMETERS.search(name) or name.endswith("_scales"):
        return 0
    packed = name.endswith(("qweight", "weight_packed", "_blocks")) or (dtype == "U8" and name.endswith(".weight"))
    width = {"I32": 32, "U32": 32, "U8": 8}.get(dtype)
    return elements * width // bits if packed and width and bits else elements
