"""Folders named as `lang=en/`, in which Spark, Arrow and DuckDB keep a column that they leave out of the files."""

import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from lossbook.tasks.sources.paths import below, escaped

Partition = tuple[tuple[str, str | int | None], ...]

FOLDER = re.compile(r"([^=]+)=([^=]*)")
INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
NULLS = ("__HIVE_DEFAULT_PARTITION__", "NULL")


def partitions_of(files: Sequence[Path], named: Path) -> tuple[Partition, ...]:
    """For each file; or nothing, if none has any. Only the folders below what was `named` count, so data can move."""
    found = []
    for file in files:
        folders = below(file, named)[:-1]
        pairs = filter(None, (FOLDER.fullmatch(escaped(Path(folder))) for folder in folders))
        found.append(tuple((unquote(pair[1]), _value(unquote(pair[2]))) for pair in pairs))
    return tuple(found) if any(found) else ()


def _value(text: str) -> str | int | None:
    if text in NULLS:
        return None
    return int(text) if INTEGER.fullmatch(text) else text
