"""Which format a file is in: by its extension in any letter case, and by its first bytes where those tell."""

import re
from pathlib import Path

COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
BY_EXTENSION = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".jsonlines": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".parq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".bin": "tokens",
    ".safetensors": "tokens",
}
MAX_FOOTER_BYTES = 1 << 20  # the schema comes first in a parquet footer
# A column there is, in Thrift, its repetition and then its name, led by its length. This saves importing pyarrow.
COLUMN = re.compile(rb"[\x15\x25\x35][\0\2\4]\x18(\x09input_ids|\x04text)", re.IGNORECASE)


def format_of(path: Path) -> str:
    """One of the values of BY_EXTENSION, or "text"."""
    name = path.name.lower()
    plain = Path(name).stem if name.endswith(COMPRESSED) else name
    if known := BY_EXTENSION.get(Path(plain).suffix):
        return known
    with path.open("rb") as file:
        start = file.read(8)
    if start.startswith(b"PAR1\x15"):
        return "parquet"
    return "arrow" if start == b"ARROW1\0\0" else "text"


def holds_tokens(path: Path) -> bool:
    """Whether this is a token file: for parquet, one with an `input_ids` column and no `text` column."""
    kind = format_of(path)
    if kind != "parquet":
        return kind == "tokens"
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(max(size - 8, 0))
        length = int.from_bytes(file.read(4), "little")
        file.seek(max(size - 8 - length, 0))
        footer = file.read(min(length, MAX_FOOTER_BYTES))
    names = COLUMN.findall(footer)
    return b"\x09input_ids" in names and b"\x04text" not in map(bytes.lower, names)
