"""Whether a source has the column that `--by` names."""

import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from lossbook.flows.pipelines.windows import EvalData
from lossbook.store.errors import InputError, suggestion
from lossbook.store.memo import remembered
from lossbook.tasks.sources.options import Tally

MAX_LISTED = 100  # columns


def check_column(data: EvalData, limits: Mapping[str, Any]) -> None:
    """A column that cannot be had is refused before any model loads."""
    if (column := limits.get("by")) is None:
        return
    if data.protocol.reads == "stream":
        raise InputError(
            f"--by needs a score for each document, and the windows of the protocol {data.options['protocol']} "
            "cross documents. Use --protocol documents, or rolling to score long ones whole."
        )
    asked = [data.source.digest, vars(data.reading), data.protocol.reads, data.options.get("limit"), column]
    remembered(["has column", *asked], partial(_require_column, data, column))


def _require_column(data: EvalData, column: str) -> bool:
    """It reads as far as the first document that has the column."""
    seen: dict[str, None] = {}
    limit = data.options.get("limit")
    for meta in itertools.islice(_other_columns(data), limit):
        if column in (names := dict.fromkeys(_names(meta))):
            return True
        seen |= names if len(seen) < MAX_LISTED else {}
    remedy = suggestion(column, list(seen)[:MAX_LISTED]) if seen else "It has no other column either. Drop --by."
    within = f", within --limit {limit}" if limit else ""
    raise InputError(f"{data.source.name} has no column {column!r} beside what is scored{within}. {remedy}")


def _other_columns(data: EvalData) -> Iterator[dict[str, Any]]:
    from lossbook.tasks.formats.token_reader import read_note
    from lossbook.tasks.sources.documents import read_documents
    from lossbook.tasks.tokenization.chat.documents import read_examples

    if data.ids:  # only the rows of a calibration set have one
        file, *more = data.source.files
        return ({"part": name} for name, _ in (() if more else read_note(file)["parts"]))
    read = read_examples if data.protocol.reads == "examples" else read_documents
    return (one.meta for one in read(data.source, data.reading, Tally()))


def _names(values: dict[str, Any], nested: bool = False) -> Iterator[str]:
    """As the catalog finds them: a column by its own name, and one within others by a path of names without dots."""
    for name, value in values.items():
        if not (nested and "." in name):
            yield name
        if isinstance(value, dict) and "." not in name:
            yield from (f"{name}.{inner}" for inner in _names(value, nested=True))
