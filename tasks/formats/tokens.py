"""Tokens in memory and in the store."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lossbook.store.artifacts import Stored
from lossbook.store.folder import Store
from lossbook.tasks.formats.tables import list_column, list_rows, put_table, read_table

NUMBERS = pa.list_(pa.field("item", pa.int32(), nullable=False))  # Parquet writes such a list a quarter faster.
SCHEMA = pa.schema(
    [
        pa.field("ids", NUMBERS, nullable=False),
        pa.field("sizes", NUMBERS, nullable=False),
        ("scorable", pa.list_(pa.bool_())),
        ("continues", pa.bool_()),
        ("bytes", pa.int64()),
        ("words", pa.int64()),
        ("reward", pa.float64()),
    ]
)


@dataclass(frozen=True, eq=False)
class Tokens:
    """A tokenized document, or a stretch of a stream."""

    ids: NDArray[np.int32]
    sizes: NDArray[np.int32]  # bytes of source text that each token stands for
    scorable: NDArray[np.bool_]  # all true, except in supervised data
    continues: bool = False  # it is a later fragment of the document before it
    bytes: int = 0  # of the document as read
    words: int = 0
    reward: float | None = None

    @classmethod
    def bare(cls, ids: Sequence[int] | NDArray[np.integer]) -> Self:
        """Ids that stand for no known text."""
        return cls(np.asarray(ids, np.int32), np.zeros(len(ids), np.int32), np.ones(len(ids), np.bool_))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, span: slice) -> Self:
        return replace(self, ids=self.ids[span], sizes=self.sizes[span], scorable=self.scorable[span])

    def joined(self, *others: "Tokens") -> Self:
        return self._with([self, *others])

    def wrapped(self, before: Sequence[int] = (), after: Sequence[int] = ()) -> Self:
        return self._with([self.bare(before), self, self.bare(after)]) if before or after else self

    def _with(self, runs: "list[Tokens]") -> Self:
        return replace(
            self,
            ids=np.concatenate([run.ids for run in runs]),
            sizes=np.concatenate([run.sizes for run in runs]),
            scorable=np.concatenate([run.scorable for run in runs]),
        )


class Stream:
    """One long run of tokens, read forwards in bounded memory."""

    def __init__(self, pieces: Iterable[Tokens]) -> None:
        self._pieces = iter(pieces)
        self._held = Tokens.bare([])
        self._start = 0

    @property
    def seen(self) -> int:
        return self._start + len(self._held)

    def __getitem__(self, span: slice) -> Tokens:
        """The tokens in `span`, fewer at the end of the stream. A later span must not start earlier."""
        missing, more = span.stop - self.seen, []
        while missing > 0 and (piece := next(self._pieces, None)) is not None:
            more.append(piece)
            missing -= len(piece)
        held = self._held.joined(*more) if more else self._held
        passed = min(span.start - self._start, len(held))
        self._held, self._start = held[passed:], self._start + passed
        return self._held[: span.stop - span.start]


def put_tokens(store: Store, rows: Sequence[Tokens]) -> Stored:
    """A chunk of tokens. Its count is its tokens."""
    columns = {
        "ids": list_column([row.ids for row in rows], pa.int32()),
        "sizes": list_column([row.sizes for row in rows], pa.int32()),
        "scorable": list_column([row.scorable[:0] if row.scorable.all() else row.scorable for row in rows], pa.bool_()),
    }
    columns |= {name: [getattr(row, name) for row in rows] for name in SCHEMA.names[3:]}
    return put_table(store, "tokens", SCHEMA, columns, count=sum(map(len, rows)))


def read_tokens(store: Store, chunks: Iterable[Stored]) -> Iterator[Tokens]:
    for chunk in chunks:
        table = read_table(store, chunk)
        lists = [list_rows(table[name]) for name in SCHEMA.names[:3]]
        scalars = [table[name].to_pylist() for name in SCHEMA.names[3:]]
        for ids, sizes, scorable, *rest in zip(*lists, *scalars, strict=True):
            yield Tokens(ids, sizes, scorable if len(scorable) else np.ones(len(ids), np.bool_), *rest)


def stream_of(store: Store, chunks: Iterable[Stored], prefix: Sequence[int], suffix: Sequence[int]) -> Stream:
    def pieces() -> Iterator[Tokens]:
        yield Tokens.bare(prefix)
        yield from read_tokens(store, chunks)
        yield Tokens.bare(suffix)

    return Stream(pieces())
