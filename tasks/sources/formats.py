"""Which format a file is in: by its extension in any letter case, and by its first bytes where those tell."""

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
    ".idx": "tokens",
    ".npy": "tokens",
    ".safetensors": "tokens",
}


def format_by_name(path: Path) -> str | None:
    name = path.name.lower()
    plain = Path(name).stem if name.endswith(COMPRESSED) else name
    return BY_EXTENSION.get(Path(plain).suffix)


def format_of(path: Path) -> str:
    """One of the values of BY_EXTENSION, or "text"."""
    if known := format_by_name(path):
        return known
    with path.open("rb") as file:
        start = file.read(8)
    if start.startswith(b"PAR1\x15"):
        return "parquet"
    return "arrow" if start == b"ARROW1\0\0" else "text"
