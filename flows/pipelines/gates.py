"""The limits that a result is held to: as a whole, and with `--by` for each value of a column."""

import itertools
import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from lossbook.catalog.breakdowns import breakdown
from lossbook.catalog.results import Result
from lossbook.flows.pipelines.windows import EvalData
from lossbook.flows.run import Gate
from lossbook.store.errors import InputError, suggestion
from lossbook.store.folder import Store
from lossbook.store.formatting import number
from lossbook.store.memo import remembered
from lossbook.tasks.sources.options import Tally

# For each option: its least value, the column that it judges, and how a figure and the limit are told.
LIMITS = {
    "max_kl": (0, "kl_mean", "its mean KL is {}, above the limit of {}"),
    "max_increase": (-math.inf, "ratio", "its perplexity is {}%, above the limit of {}%"),
    "max_perplexity": (1, "perplexity", "its perplexity is {}, above the limit of {}"),
}
MAX_TOLD = 20  # breaches of one result
MAX_LISTED = 100  # columns


def check_limits(limits: Mapping[str, Any]) -> None:
    for name, (least, _, _) in LIMITS.items():
        if (value := limits.get(name)) is not None and not (math.isfinite(value) and value >= least):
            remedy = f"Give a number, {least} or more." if least >= 0 else "Give a number."
            raise InputError(f"--{name.replace('_', '-')} is {value}, which no model could meet. {remedy}")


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


def gate_of(limits: Mapping[str, Any]) -> Gate:
    """It also adds the breakdown that was asked for to the result's row."""
    return partial(_judged, limits)


def _judged(limits: Mapping[str, Any], store: Store, result: Result) -> list[str]:
    if (column := limits.get("by")) is not None:
        result.row.update(by=column, breakdown=breakdown(store, result.entry, column))
    return breaches(limits, result.row)


def breaches(limits: Mapping[str, Any], row: dict[str, Any]) -> list[str]:
    against = f" against {row['reference']}" if "reference" in row else ""
    title = f"{row['model']}{against} on {row['dataset']}"
    found = [f"{title}: {text}." for text in _exceeded(limits, row)]
    for group in row["breakdown"] if limits.get("by") is not None else ():
        value = "missing" if group["value"] is None else repr(group["value"])
        found += [f"{title}, where {row['by']} is {value}: {text}." for text in _exceeded(limits, group)]
    more = len(found) - MAX_TOLD
    return found if more <= 0 else [*found[:MAX_TOLD], f"{title}: and {more:,} more."]


def _exceeded(limits: Mapping[str, Any], row: dict[str, Any]) -> Iterator[str]:
    for name, (_, column, text) in LIMITS.items():
        if (limit := limits.get(name)) is None or column not in row:  # a score has no KL
            continue
        if row[column] is None:
            why = row.get("problem") or "It has no scored tokens."
            yield f"{name.replace('_', '-')} cannot be judged. {why.removesuffix('.')}"
        # NaN is neither above nor within a limit, and must not pass.
        elif not (figure := 100 * (row[column] - 1) if column == "ratio" else row[column]) <= limit:
            sign = "+" if column == "ratio" and figure > 0 else ""
            yield text.format(sign + number(figure), f"{limit:,.12g}")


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
