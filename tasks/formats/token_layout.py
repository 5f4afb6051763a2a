"""Which files make up an array of token ids, and its shape. Planning needs this, so it does without numpy."""

import ast
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lossbook.store.errors import InputError
from lossbook.tasks.formats.tensor_header import TensorInfo, read_header

IDS = "input_ids"
ARRAY_SUFFIXES = (".bin", ".idx", ".npy")
NPY_MAGIC = b"\x93NUMPY"
MAX_NPY_HEADER_BYTES = 10_000  # as in numpy
LOSS_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask", "label_mask", "labels_mask")
PER_TOKEN = ("attention_mask", "position_ids", "labels", "shift_labels", *LOSS_MASKS)
IDS_IN_NAME = re.compile(r"input_ids|token_ids|tokens")


@dataclass(frozen=True)
class Shard:
    """A file of ids, and the files that belong to it."""

    path: Path
    columns: dict[str, Path]  # such as OLMo's label mask
    index: Path | None  # where its documents end: Megatron's .idx or Dolma's .csv.gz

    @property
    def files(self) -> dict[str, Path]:
        return {IDS: self.path, **self.columns, **({"index": self.index} if self.index else {})}


def plain_name(column: str) -> str:
    """`Input IDs` is `input_ids`."""
    return "_".join(column.lower().replace("-", " ").split())


def shard_at(path: Path, exists: Callable[[Path], bool] = os.path.lexists) -> Shard:
    suffix = path.suffix.lower()
    if suffix == ".idx" and exists(data := path.with_suffix(".BIN" if path.suffix.isupper() else ".bin")):
        return shard_at(data, exists)
    if suffix not in (".bin", ".npy"):
        return Shard(path, {}, None)
    columns = {column: file for column in PER_TOKEN for file in _names_for(column, path) if exists(file)}
    ending = ".csv.gz" if suffix == ".npy" else ".IDX" if path.suffix.isupper() else ".idx"
    return Shard(path, columns, index if exists(index := path.with_suffix(ending)) else None)


def with_companions(files: Sequence[Path]) -> list[Path]:
    """The files, each shard's together and in one order, whichever of them were named."""
    return [file for shard in grouped(files, os.path.lexists) for file in shard.files.values()]


def shards_of(files: Sequence[Path]) -> list[Shard]:
    """The inverse of `with_companions`. It does not look at the disk again, so only hashed files are used."""
    return grouped(files, set(files).__contains__)


def megatron_prefix(path: Path) -> Path | None:
    """The `.bin` that Megatron's `--data-path` would mean by this."""
    is_prefix = not os.path.lexists(path) and os.path.lexists(f"{path}.idx") and os.path.lexists(f"{path}.bin")
    return Path(f"{path}.bin") if is_prefix else None


def row_length(path: Path) -> int | None:
    """The width of an array of rows. None for one stream of ids."""
    ids = read_header(path)[0].get(IDS) if path.suffix.lower() == ".safetensors" else npy_entry(path)
    return ids.shape[-1] if ids and len(ids.shape) > 1 else None


def npy_entry(path: Path) -> TensorInfo | None:
    """The array in a file that `numpy.save` wrote. None if it has no such header."""
    with path.open("rb") as file:
        start = file.read(8)
        if not start.startswith(NPY_MAGIC):
            return None
        length = int.from_bytes(file.read(2 if start[6:7] == b"\1" else 4), "little")
        text, offset = file.read(min(length, MAX_NPY_HEADER_BYTES)), file.tell()
    try:
        header = ast.literal_eval(text.decode("latin-1"))
        dtype, shape = str(header["descr"]), tuple(int(side) for side in header["shape"])
        entry = TensorInfo(dtype, shape, offset, by_column=bool(header["fortran_order"]) and len(shape) > 1)
    except (ValueError, SyntaxError, TypeError, KeyError, OverflowError, RecursionError, MemoryError):
        raise InputError(f"The header of {path.name} is damaged. Save or copy the array again.") from None
    if not re.fullmatch(r"[<>|=]([iu][1248]|f[248]|b1)", dtype):
        raise InputError(
            f"{path.name} holds {'pickled objects' if 'O' in dtype else f'values of the type {dtype[:40]!r}'}, not "
            "numbers. Save the ids as an integer array; rows of unequal length go in parquet or JSONL, as input_ids."
        )
    expected, size = offset + math.prod(shape) * int(dtype[2:]), path.stat().st_size
    if expected != size or min((0, *shape)) < 0:
        raise InputError(
            f"{path.name} has {size:,} bytes, and its header promises {expected:,}. "
            "It is cut short, or more was written after the array; save or copy it again."
        )
    return entry


def _names_for(column: str, path: Path) -> Iterator[Path]:
    """`input_ids.npy` has `label_mask.npy`, and `a.npy` has `a_label_mask.npy`."""
    yield from (path.with_name(f"{path.stem}{mark}{column}{path.suffix}") for mark in "_.-")
    if IDS_IN_NAME.search(path.name):
        yield path.with_name(IDS_IN_NAME.sub(column, path.name, count=1))


def grouped(files: Sequence[Path], exists: Callable[[Path], bool]) -> list[Shard]:
    """The shards among the files, with those of their companions that exist."""
    shards = {shard.path: shard for shard in (shard_at(file, exists) for file in files)}
    companions = {file for shard in shards.values() for file in shard.files.values() if file != shard.path}
    return [shard for path, shard in shards.items() if path not in companions]
