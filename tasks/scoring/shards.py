"""Windows in the store: shards that hold only ids and masks, and a manifest that says where each window belongs.

A shard knows no document numbers, so it keeps its key, and its scores, when documents before it come and go.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from blake3 import blake3

from lossbook.store.artifacts import Stored
from lossbook.store.folder import Store
from lossbook.tasks.engines.scorer import Window
from lossbook.tasks.formats.boundaries import ends_here
from lossbook.tasks.formats.tables import TableWriter, list_column, list_rows, put_table, read_table, table_rows
from lossbook.tasks.formats.tokens import Tokens, read_tokens, stream_of
from lossbook.tasks.scoring.protocols import PROTOCOLS, Cut, Dropped, Windowing

SHARD = pa.schema([("ids", pa.list_(pa.int32())), ("scored", pa.list_(pa.bool_()))])
# One row for each window, in shard order, and one with no tokens for each document that has nothing to score.
MANIFEST = pa.schema([(name, pa.int64()) for name in ("document", "start", "tokens", "bytes", "words")])


def window_of(cut: Cut) -> Window:
    return Window(cut.tokens.ids, cut.tokens.scorable & (np.arange(len(cut.tokens)) >= cut.scored_from))


def cuts_of(store: Store, chunks: Sequence[Stored], options: Windowing) -> Iterator[tuple[Tokens, list[Cut | Dropped]]]:
    """Each document with what its protocol makes of it. In a stream, each window stands as a document."""
    protocol = PROTOCOLS[options.protocol]
    if protocol.reads == "stream":
        for cut in itertools.islice(
            protocol.cut(stream_of(store, chunks, options.prefix, options.suffix), options), options.limit
        ):
            assert isinstance(cut, Cut)
            yield cut.tokens, [cut]
    else:
        for tokens in itertools.islice(read_tokens(store, chunks), options.limit):
            yield tokens, list(protocol.cut(tokens, options))


class ShardWriter:
    """Takes windows in order, and writes the shards and the rows of their manifest."""

    def __init__(self, store: Store, manifest: TableWriter, options: Windowing, shard_tokens: int) -> None:
        self._store, self._manifest, self._options, self._target = store, manifest, options, shard_tokens
        self._protocol = PROTOCOLS[options.protocol]
        self._windows: list[Window] = []
        self._held = 0
        self._hasher = blake3()
        self.shards: list[Stored] = []
        self.counts: Counter[str] = Counter()
        self.dropped: Counter[str] = Counter()

    @property
    def digest(self) -> str:
        """Of all the windows, whatever the shard size."""
        return self._hasher.hexdigest()

    def add(self, tokens: Tokens, cuts: list[Cut | Dropped]) -> None:
        document = None if self._protocol.reads == "stream" else self.counts["documents"]
        as_read = self._protocol.counts_documents_as_read
        size, words = (tokens.bytes, tokens.words) if as_read else (0, 0)
        rows_before = self._manifest.rows
        for cut in cuts:
            if isinstance(cut, Dropped):
                self.dropped[cut.reason] += 1
                continue
            self.counts["truncated"] += cut.truncated
            window = window_of(cut)
            if scored := int(window.scored.sum()):
                size = size if as_read else int(cut.tokens.sizes[window.scored].sum())
                self._manifest.append(document=document, start=cut.start, tokens=scored, bytes=size, words=words)
                size = words = 0
                self._add_window(window, scored)
        if document is not None:
            self.counts["documents"] += 1
            if self._manifest.rows == rows_before:
                self._manifest.append(document=document, start=0, tokens=0, bytes=size, words=words)

    def end_shard(self) -> None:
        if self._windows:
            columns = {
                "ids": list_column([window.ids for window in self._windows], pa.int32()),
                "scored": list_column([window.scored for window in self._windows], pa.bool_()),
            }
            scored = sum(int(window.scored.sum()) for window in self._windows)
            self.shards.append(put_table(self._store, "shard", SHARD, columns, count=scored))
        self._windows, self._held = [], 0

    def _add_window(self, window: Window, scored: int) -> None:
        size, bos = len(window.ids), self._options.bos
        content = size.to_bytes(8, "little") + window.ids.astype("<i4").tobytes() + window.scored.tobytes()
        self._hasher.update(content)
        self.counts.update(windows=1, tokens=scored)
        self.counts["double_bos"] += bos != self._options.eos and window.ids[:2].tolist() == [bos, bos]
        self._windows.append(window)
        self._held += size
        # Nothing can be inserted between a stream's windows without changing all that follow, so plain counting does.
        if self._protocol.reads == "stream":
            full = self._held >= self._target
        else:
            full = ends_here(content, size, self._held, self._target)
        if full:
            self.end_shard()


def read_windows(store: Store, shard: Stored) -> list[Window]:
    table = read_table(store, shard)
    return [Window(*row) for row in zip(list_rows(table["ids"]), list_rows(table["scored"]), strict=True)]


def place_of(store: Store, manifest: Stored, shards: Sequence[Stored], shard: str, index: int) -> str:
    """In words, where a shard's window is."""
    before = itertools.takewhile(lambda one: one.digest != shard, shards)
    index += sum(len(read_windows(store, one)) for one in before)
    row = next(itertools.islice((row for row in table_rows(store, manifest) if row["tokens"]), index, None))
    return f"window {index}" + (
        f" (from token {row['start']})" if row["document"] is None else f" (document {row['document']})"
    )
