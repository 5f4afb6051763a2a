"""Tokenized text a chunk at a time. Python code run for each document would cost more than tokenizing a short one."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lossbook.store.artifacts import Stored
from lossbook.store.folder import Store
from lossbook.tasks.formats.tables import put_table, read_table
from lossbook.tasks.formats.tokens import NUMBERS, SCHEMA, Tokens
from lossbook.tasks.tokenization.encoded import EncodedTexts


@dataclass(frozen=True)
class Fragments:
    """Fragment i has the ids from `bounds[i]` to `bounds[i + 1]`. It starts a document unless it `continues` one."""

    ids: NDArray[np.int32]
    bounds: NDArray[np.int64]
    continues: NDArray[np.bool_]

    def count_starting_with(self, first: int, second: int) -> int:
        starts = self.bounds[:-1][~self.continues & (np.diff(self.bounds) >= 2)]
        return int(np.sum((self.ids[starts] == first) & (self.ids[starts + 1] == second)))

    def split(self) -> Iterator[Tokens]:
        whole = Tokens.bare(self.ids)
        for (start, end), continues in zip(itertools.pairwise(self.bounds), self.continues.tolist(), strict=True):
            yield Tokens(whole.ids[start:end], whole.sizes[start:end], whole.scorable[start:end], continues)


def put_batch(store: Store, batch: EncodedTexts, columns: dict[str, pa.ChunkedArray]) -> Stored:
    """What `put_tokens` writes for these rows, whose tokens are all scorable. `columns` has their other facts."""
    bounds, rows = batch.bounds.astype(np.int32), len(batch.bounds) - 1
    usual = {
        "ids": pa.ListArray.from_arrays(bounds, batch.tokens.ids, NUMBERS),
        "sizes": pa.ListArray.from_arrays(bounds, batch.tokens.sizes, NUMBERS),
        "scorable": pa.ListArray.from_arrays(np.zeros_like(bounds), np.empty(0, np.bool_)),
        "continues": np.zeros(rows, np.bool_),
        "bytes": np.zeros(rows, np.int64),
        "words": np.zeros(rows, np.int64),
        "reward": pa.nulls(rows, pa.float64()),
    }
    return put_table(store, "tokens", SCHEMA, usual | columns, count=len(batch.tokens.ids))


def read_fragments(store: Store, chunk: Stored) -> Fragments:
    """Without pyarrow's `to_numpy`, which imports pandas: that takes longer than writing 20 million ids."""
    table = read_table(store, chunk, ["ids", "continues"])
    lists, continues = table["ids"].combine_chunks(), np.array(table["continues"].to_pylist(), np.bool_)
    ids, bounds = np.from_dlpack(lists.flatten()), np.from_dlpack(lists.offsets)
    return Fragments(ids.view(np.int32), bounds.astype(np.int64), continues)


def with_specials(
    chunks: Iterable[Fragments], prefix: Sequence[int], suffix: Sequence[int], separator: int | None
) -> Iterator[Fragments]:
    """Each document with the default special tokens, and then `separator` unless that would double it."""
    after = list(suffix) if separator is None or separator in suffix[-1:] else [*suffix, separator]
    specials, widths = np.array([*prefix, *after], np.int32), [len(prefix), len(after)]
    for chunk, following in itertools.pairwise(itertools.chain(chunks, [None])):
        assert chunk
        goes_on = np.append(chunk.continues[1:], bool(following and following.continues[0]))
        # A row for each fragment, and a column for each special token.
        wanted = np.repeat(np.stack([~chunk.continues, ~goes_on], 1), widths, 1)
        places = np.repeat(np.stack([chunk.bounds[:-1], chunk.bounds[1:]], 1), widths, 1)
        ids = np.insert(chunk.ids, places[wanted], np.broadcast_to(specials, wanted.shape)[wanted])
        yield Fragments(ids, chunk.bounds + np.append(0, np.cumsum(wanted.sum(1))), chunk.continues)
