"""Putting scored shards back in their places: sums for each document or window, and tables of tokens."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lossbook.store.artifacts import Stored
from lossbook.store.folder import Store
from lossbook.store.queues import read_ahead
from lossbook.tasks.formats.tables import TableWriter, read_table, table_rows, table_writer
from lossbook.tasks.scoring.losses import DIVERGENCES, SHARDS_AHEAD
from lossbook.tasks.scoring.shards import read_windows

# One row for each unit: a document, or in a stream a window.
SUMS = pa.schema(
    [
        ("document", pa.int64()),
        ("tokens", pa.int64()),
        ("nll_sum", pa.float64()),
        ("bytes", pa.int64()),
        ("meta", pa.string()),
    ]
)
SUMMED = ["nll_sum", "nll_squares"]
PLACE = [
    ("document", pa.int64()),
    ("position", pa.int64()),
    ("window_index", pa.int64()),
    ("token_id", pa.int32()),
    ("token", pa.string()),
]
TOKEN_TABLES = {
    "token_nll": pa.schema([*PLACE, ("nll", pa.float32()), ("entropy", pa.float32()), ("top_correct", pa.bool_())]),
    "token_kl": pa.schema([*PLACE, *DIVERGENCES]),
}


def put_sums(
    store: Store, windows: Stored, losses: Iterable[pa.Table], documents: Stored | None
) -> tuple[Stored, dict[str, Any]]:
    """The table of units, and the totals from which SQL derives every metric and interval."""
    scored = (row for shard in losses for row in shard.select(SUMMED).to_pylist())
    metas = (row["meta"] for row in table_rows(store, documents)) if documents else itertools.repeat(None)
    rows = enumerate(table_rows(store, windows))
    totals: Counter[str] = Counter()
    with table_writer(store, "score", SUMS) as table:
        for _, group in itertools.groupby(
            rows, lambda row: row[0] if row[1]["document"] is None else row[1]["document"]
        ):
            unit: Counter[str] = Counter()
            for _, row in group:
                unit.update({name: row[name] for name in ("tokens", "bytes", "words")})
                if row["tokens"]:
                    unit.update(next(scored))
            tokens, nll = unit["tokens"], unit["nll_sum"]
            table.append(document=row["document"], tokens=tokens, nll_sum=nll, bytes=unit["bytes"], meta=next(metas))
            totals.update(unit)
            totals.update(unit_moments(tokens, nll))
        if next(scored, None):
            raise ValueError("there are more losses than windows")
        return table.finish(count=totals["tokens"]), dict(totals)


def unit_moments(tokens: int, nll: float) -> dict[str, Any]:
    """One unit's share of the sums behind a clustered standard error."""
    return {"units": int(tokens > 0), "unit_nn": tokens * tokens, "unit_nv": tokens * nll, "unit_vv": nll * nll}


@dataclass(frozen=True)
class TokenTable:
    """One file with all of a result's tokens, so that a query about it opens no other result's files."""

    writer: TableWriter
    places: Iterator[dict[str, Any]]
    texts: pa.Array
    names: list[str]

    def add(self, values: pa.Table) -> pa.Table:
        """Add the next shard's values, and hand them on."""
        place = next(self.places)
        columns = {
            name: pc.list_flatten(values[name]) if pa.types.is_list(values[name].type) else values[name]
            for name in self.names
        }
        self.writer.extend(place | {"token": self.texts.take(place["token_id"])} | columns)
        return values

    def finish(self) -> Stored:
        if next(self.places, None):
            raise ValueError("a shard has no values")
        return self.writer.finish()


@contextlib.contextmanager
def token_table(
    store: Store, kind: str, windows: Stored, shards: Sequence[Stored], vocabulary: Stored
) -> Iterator[TokenTable]:
    schema = TOKEN_TABLES[kind]
    texts = read_table(store, vocabulary, ["token"])["token"].combine_chunks()
    with table_writer(store, kind, schema) as writer:
        yield TokenTable(writer, _places(store, windows, shards), texts, schema.names[len(PLACE) :])


def _places(store: Store, windows: Stored, shards: Sequence[Stored]) -> Iterator[dict[str, Any]]:
    manifest = (row for row in table_rows(store, windows) if row["tokens"])
    index = 0
    for found in read_ahead(partial(read_windows, store), shards, SHARDS_AHEAD):
        rows = list(itertools.islice(manifest, len(found)))
        row_of_token = np.repeat(np.arange(len(rows)), [row["tokens"] for row in rows])
        offsets = np.concatenate([np.flatnonzero(window.scored) for window in found])
        yield {
            "document": pa.array([row["document"] for row in rows], pa.int64()).take(row_of_token),
            "position": np.array([row["start"] for row in rows])[row_of_token] + offsets,
            "window_index": index + row_of_token,
            "token_id": np.concatenate([window.ids[window.scored] for window in found]),
        }
        index += len(rows)
