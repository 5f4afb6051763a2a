"""The metadata at the start of a GGUF file: its size, and a copy of the file with other values."""

import shutil
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lossbook.tasks.engines.gguf_reader import Reader

Labels = Mapping[str, str | int | list[str]]
UINT32, STRING, ARRAY = 4, 8, 9  # the format's numbers for these types
START_BYTES = 24  # the magic, the version, and the counts of tensors and of entries


def entry(key: str, value: str | int | list[str]) -> bytes:
    if isinstance(value, int):
        return _string(key) + struct.pack("<II", UINT32, value)
    if isinstance(value, str):
        return _string(key) + struct.pack("<I", STRING) + _string(value)
    return _string(key) + struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(_string, value))


def padded(size: int, alignment: int) -> int:
    return size + -size % alignment


def entries_of(reader: "Reader") -> dict[str, bytes]:
    """Each entry as it is in the file."""
    fields = [field for key, field in reader.fields.items() if not key.startswith("GGUF.")]
    ends = [field.offset for field in (*fields[1:], reader.tensors[0].field)]
    return {field.name: reader.data[field.offset : end].tobytes() for field, end in zip(fields, ends, strict=True)}


def tensor_index(reader: "Reader") -> bytes:
    """The rest of the header. Its offsets count from the header's end, so they hold in a copy."""
    return b"".join(part.tobytes() for tensor in reader.tensors for part in tensor.field.parts)


def relabel(source: Path, target: Path, labels: Labels) -> None:
    from lossbook.tasks.engines.gguf_reader import Reader

    reader = Reader(source)
    # The labels come last and in order, so that the bytes do not depend on which of them the file had.
    entries = [one for key, one in entries_of(reader).items() if key not in labels]
    entries += [entry(key, labels[key]) for key in sorted(labels)]
    with source.open("rb") as old, target.open("wb") as new:
        header = b"".join([old.read(16), struct.pack("<Q", len(entries)), *entries, tensor_index(reader)])
        new.write(header.ljust(padded(len(header), int(reader.alignment)), b"\0"))
        old.seek(int(reader.data_offset))
        shutil.copyfileobj(old, new)


def _string(text: str) -> bytes:
    encoded = text.encode(errors="replace")
    return struct.pack("<Q", len(encoded)) + encoded
