"""The header of a safetensors file, read without numpy."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lossbook.store.errors import InputError

NOTE = "lossbook"  # the one metadata key of our files, in safetensors and parquet alike
MAX_HEADER_BYTES = 16 << 20
NUMPY_TYPES = {
    **{f"I{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    "BOOL": "|b1",
}
UNKNOWN = "|V1"  # a type that numpy lacks, such as bfloat16


@dataclass(frozen=True)
class TensorInfo:
    dtype: str  # as numpy spells it, or UNKNOWN
    shape: tuple[int, ...]
    offset: int  # from the start of the file
    by_column: bool = False  # Fortran order, which only .npy files have


def read_header(path: Path) -> tuple[dict[str, TensorInfo], dict[str, Any]]:
    """The file's tensors, and our note if there is one."""
    size = path.stat().st_size
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if not 0 < length <= min(size - 8, MAX_HEADER_BYTES):
                raise ValueError("its header has no possible length")
            header = json.loads(file.read(length))
        note = parse_note((header.pop("__metadata__", None) or {}).get(NOTE))
        return {name: _entry(item, 8 + length, size) for name, item in header.items()}, note
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(f"{path.name} is not a whole safetensors file ({error}). Write or copy it again.") from None


def parse_note(text: str | bytes | None) -> dict[str, Any]:
    """`vocabulary` is the digest of the tokenizer's ids, and `parts` a calibration set's [name, rows] pairs."""
    note = dict(json.loads(text or "{}"))
    parts = [(str(name), int(rows)) for name, rows in note.get("parts", ())]
    return {"vocabulary": note.get("vocabulary"), "parts": parts}


def _entry(item: dict[str, Any], start: int, size: int) -> TensorInfo:
    dtype, shape = NUMPY_TYPES.get(item["dtype"], UNKNOWN), tuple(int(side) for side in item["shape"])
    if dtype == UNKNOWN:
        return TensorInfo(dtype, shape, start)
    (begin, end), expected = map(int, item["data_offsets"]), int(dtype[2:])
    for side in shape:
        expected *= side
    if min((begin, *shape)) < 0 or max((0, *shape)) > size or end - begin != expected or start + end > size:
        raise ValueError("a tensor runs past its end")
    return TensorInfo(dtype, shape, start + begin)
