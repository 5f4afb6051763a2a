"""Arrays of token ids on disk: where they start, how wide they are, and reading a stretch of one."""

import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lossbook.store.errors import InputError
from lossbook.tasks.formats.document_index import megatron_index
from lossbook.tasks.formats.tensor_header import TensorInfo, read_header
from lossbook.tasks.formats.token_layout import IDS, Shard, npy_entry

HEAD_BYTES = 16 << 10
UINT16_IDS = 1 << 16
LLMC_HEADER_BYTES = 1024  # 256 int32: the magic, the version, the number of ids, and zeros
LLMC_FORMATS = {20240520: (1, 2), 20240801: (7, 4)}  # version and width: GPT-2's, Llama 3's
OTHER_KINDS = {
    rb"PK\x03\x04|\x80\x02\x8a\x0a|\x80\x02[}\]c](q\x00|ollections|torch|numpy)|\x80[\x04\x05]\x95.{4}\0{4}": (
        "a PyTorch checkpoint, a pickle or a zip archive"
    ),
    rb'GGUF|lmgg|fmgg|tjgg|.{4}\0{4}\{"': "a model's weights",
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ\0|BZh[1-9]1AY": "compressed",
    rb"PAR1|ARROW1": "a table under the wrong extension",
    rb"version https://git-lfs": "a Git LFS pointer",
    b"|".join(re.escape(struct.pack("<i", magic)) for magic in (20240326, 20240327, 20240328, 20240522, 20240803)): (
        "one of llm.c's model, tokenizer or multiple-choice files"
    ),
}
PLAIN_TEXT = re.compile(r"[^\x00-\x08\x0e-\x1f\x7f-\x9f\ufffd]{32,}")


@dataclass(frozen=True)
class Array:
    path: Path
    entry: TensorInfo

    def __len__(self) -> int:
        return self.entry.shape[0]

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """A stretch of the first axis. A memory map would keep every page that it had touched."""
        dtype, count, inner = np.dtype(self.entry.dtype), min(stop, len(self)) - start, self.entry.shape[1:]
        with self.path.open("rb") as file:

            def values(at: int, count: int) -> NDArray[Any]:
                file.seek(self.entry.offset + at * dtype.itemsize)
                return np.frombuffer(file.read(count * dtype.itemsize), dtype)

            if self.entry.by_column and all(inner):
                return np.stack([values(column * len(self) + start, count) for column in range(inner[0])], axis=1)
            return values(start * math.prod(inner), count * math.prod(inner)).reshape(count, *inner)


def arrays_of(shard: Shard, vocabulary_size: int | None, token_dtype: str | None) -> dict[str, Array]:
    """The shard's columns. `token_dtype`, else `vocabulary_size`, gives bare ids their width."""
    path = shard.path
    if path.suffix.lower() == ".safetensors":
        arrays = {name: Array(path, entry) for name, entry in read_header(path)[0].items()}
    else:
        arrays = {IDS: Array(path, _ids_entry(shard, vocabulary_size, token_dtype))}
    ids = arrays[IDS].entry if IDS in arrays else None
    if ids is None or ids.dtype[1] not in "iu" or len(ids.shape) not in (1, 2):
        found = f"has no tensor {IDS}" if ids is None else f"holds {np.dtype(ids.dtype).name} in the shape {ids.shape}"
        raise InputError(
            f"{path.name} {found}, and token ids are integers in one or two dimensions. Give a token file."
        )
    if ids.dtype[2:] == "2" and token_dtype != "uint16" and (vocabulary_size or 0) > UINT16_IDS:
        raise InputError(
            f"{path.name} has ids of 16 bits, too few for a tokenizer of {vocabulary_size:,}, so another one probably "
            "wrote it. Use that one; if it was this one, give --token-dtype uint16."
        )
    for name, file in shard.columns.items():
        entry = npy_entry(file) or TensorInfo("|u1", (file.stat().st_size,), 0)  # a bare mask has a byte for each token
        if entry.shape != ids.shape:
            raise InputError(
                f"{file.name}, taken as the {name} of {path.name}, has the shape {entry.shape}, not {ids.shape}. "
                "A bare mask has a byte for each id, so check the width of the ids (--token-dtype). "
                "If it is unrelated, move it away."
            )
        arrays[name] = Array(file, entry)
    return arrays


def _ids_entry(shard: Shard, vocabulary_size: int | None, token_dtype: str | None) -> TensorInfo:
    path, size = shard.path, shard.path.stat().st_size
    if path.suffix.lower() == ".idx":
        raise InputError(f"{path.name} is an index, and its ids are missing. Put {path.stem}.bin beside it.")
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    if shard.index and shard.index.suffix.lower() == ".idx":
        dtype = megatron_index(shard.index, path).dtype
        entry = TensorInfo(dtype, (size // int(dtype[2:]),), 0)
    elif int.from_bytes(head[:4], "little") in LLMC_FORMATS:
        entry = _llmc_entry(path, head, token_dtype)
    elif re.search(r"(?<![a-z])(labels?|loss|attention|completion|assistant)_masks?(?![a-z])", path.stem):
        raise InputError(
            f"By its name, {path.name} is a mask and not ids. Give the file of ids, and the mask is found beside it, "
            "as label_mask.npy is beside input_ids.npy, or a_label_mask.npy beside a.npy."
        )
    else:
        entry = npy_entry(path) or _bare_entry(path, head, vocabulary_size, token_dtype)
    return entry


def _llmc_entry(path: Path, head: bytes, token_dtype: str | None) -> TensorInfo:
    magic, version, count = struct.unpack("<3I", head[:12].ljust(12, b"\0"))
    (known, width), held = LLMC_FORMATS[magic], path.stat().st_size - LLMC_HEADER_BYTES
    if version != known:
        raise InputError(f"{path.name} is an llm.c file of version {version}, not {known}. Write it again with llm.c.")
    # Forks keep GPT-2's magic for larger vocabularies.
    other = {2: 4, 4: 2}[width]
    if held == count * other and token_dtype == f"uint{8 * other}":
        width = other
    if held != count * width:
        remedy = f"If they are uint{8 * other}, give --token-dtype uint{8 * other}" if held == count * other else None
        raise InputError(
            f"The llm.c header of {path.name} promises {count:,} ids of {8 * width} bits, and {max(held, 0):,} bytes "
            f"follow it. {remedy or 'It is cut short or was added to; copy it again'}."
        )
    return TensorInfo(f"<u{width}", (count,), LLMC_HEADER_BYTES)


def _bare_entry(path: Path, head: bytes, vocabulary_size: int | None, token_dtype: str | None) -> TensorInfo:
    for start, kind in OTHER_KINDS.items():
        if re.match(start, head, re.DOTALL):
            remedy = "Unpack it" if kind == "compressed" else "Give a token file, as `lossbook tokenize` writes"
            raise InputError(f"{path.name} is {kind}, not an array of token ids. {remedy}.")
    dtype = token_dtype or _implied_dtype(path, head, vocabulary_size)
    width, size = np.dtype(dtype).itemsize, path.stat().st_size
    if size % width:
        raise InputError(
            f"{path.name} has {size:,} bytes, which is not a whole number of {dtype} ids. "
            "It is cut short or has another width; copy it again, or give --token-dtype."
        )
    if width == 4 and _looks_wider(head, 4):
        raise _too_wide(path)
    return TensorInfo(f"<u{width}", (size // width,), 0)


def _implied_dtype(path: Path, head: bytes, vocabulary_size: int | None) -> str:
    """The width that follows from the tokenizer, unless the file speaks against it."""
    if vocabulary_size is None:
        raise InputError(f"{path.name} does not say how wide its ids are. Give tokenizer= or token_dtype='uint16'.")
    # Any two ASCII letters are an id of GPT-2.
    if PLAIN_TEXT.fullmatch(head.decode(errors="replace")[:-3]):
        raise InputError(f"{path.name} looks like text. Rename it to .txt; if it does hold ids, give --token-dtype.")
    if vocabulary_size > UINT16_IDS:
        return "uint32"
    if _looks_wider(head, 4):
        raise _too_wide(path)
    if _looks_wider(head, 2):
        raise InputError(
            f"Read as uint16, every second id of {path.name} is 0 or close to it, so its ids must be wider. "
            "Give --token-dtype uint32."
        )
    return "uint16"


def _looks_wider(head: bytes, width: int) -> bool:
    """Whether every second value is the upper half of an id, which is 0 or, for the largest vocabularies, below 4."""
    values = np.frombuffer(head, f"<u{width}", len(head) // width)
    lower, upper = values[::2], values[1::2]
    if not upper.any():
        return len(values) >= (4 if width == 2 else 16) and bool(lower[1:].any())
    return width == 2 and len(values) >= 64 and bool(upper.max() < 4 and lower.max() > 255)


def _too_wide(path: Path) -> InputError:
    return InputError(
        f"{path.name} seems to hold bare ids of 64 bits. Save them as uint32, or with numpy.save, which adds a header."
    )
