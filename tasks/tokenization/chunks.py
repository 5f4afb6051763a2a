"""Text in chunks of a few hundred kilobytes, which are the units of tokenizing, caching and spreading over workers."""

import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from lossbook.store.artifacts import Stored
from lossbook.store.folder import Store
from lossbook.store.queues import read_ahead
from lossbook.tasks.formats.boundaries import ends_here
from lossbook.tasks.formats.tables import put_table
from lossbook.tasks.sources.documents import Document
from lossbook.tasks.tokenization.cuts import UncutError, find_cut
from lossbook.tasks.tokenization.split_points import SplitPoints
from lossbook.tasks.tokenization.wikitext import count_words, detokenize_wikitext

CHUNK_CHARACTERS = 400_000
MIN_SEARCH = 1_000  # characters past a full chunk, and a quarter of it, in which an ASCII word is looked for
ROW_OVERHEAD = 16  # so that a run of empty documents fills a chunk too

# A row is a document, or in a stream a fragment of one. `bytes` and `words` are counted before any clean-up.
DOCUMENTS = pa.schema([("text", pa.large_string()), ("bytes", pa.int64()), ("words", pa.int64())])
STREAM = pa.schema([("text", pa.large_string()), ("continues", pa.bool_())])
ANCHORED = STREAM.append(pa.field("anchor", pa.string()))  # its first row has the character before the chunk


def whole(documents: Iterable[Document]) -> Iterator[Document]:
    """Put together the documents that the reader gave in pieces."""
    pieces: list[str] = []
    for document in documents:
        pieces.append(document.text)
        if not document.more:
            yield Document(text="".join(pieces), meta=document.meta) if len(pieces) > 1 else document
            pieces = []


def cleaned(text: str, detokenize: str | None) -> str:
    return detokenize_wikitext(text) if detokenize else text


def document_chunks(
    store: Store, texts: Iterable[str], *, detokenize: str | None = None, ahead: int = 0
) -> Iterator[Stored]:
    """Chunks of whole documents. An artifact's count is its documents.

    A caller that takes them all can let the reading get `ahead` by some chunks, which other threads then write.
    """

    def rows(group: list[tuple[str, int]]) -> list[tuple[str, int, int]]:
        counted = zip(group, count_words([text for text, _ in group]), strict=True)
        return [(cleaned(text, detokenize), size, words) for (text, size), words in counted]

    put, groups = partial(put_documents, store), map(rows, _groups(texts))
    return read_ahead(put, groups, ahead, threads=2) if ahead else map(put, groups)


def _groups(texts: Iterable[str]) -> Iterator[list[tuple[str, int]]]:
    """Each chunk's texts, with their sizes in bytes."""
    group: list[tuple[str, int]] = []
    held = 0
    for text in texts:
        content = text.encode()
        group.append((text, len(content)))
        held += len(text) + ROW_OVERHEAD
        if ends_here(content, len(text) + ROW_OVERHEAD, held, CHUNK_CHARACTERS):
            yield group
            group, held = [], 0
    if group:
        yield group


def put_documents(store: Store, rows: list[tuple[str, int, int]]) -> Stored:
    return put_table(store, "text", DOCUMENTS, dict(zip(DOCUMENTS.names, zip(*rows, strict=True), strict=True)))


def stream_chunks(
    store: Store,
    documents: Iterable[Document],
    *,
    joiner: str,
    cut: bool,
    drop_final_newline: bool = False,
    splits: SplitPoints | None = None,
) -> Iterator[Stored]:
    """The documents as one string, in chunks that tokenize to the ids of the whole. Without `cut`, in one chunk.

    Text with no ASCII words is cut at a tokenizer's own `splits`, and raises `UncutError` without them.
    """
    texts: list[str] = []
    continues: list[bool] = []
    held, anchor = 0, None

    def put() -> Stored:
        columns: dict[str, list[Any]] = {"text": texts, "continues": continues}
        if anchor is None:
            return put_table(store, "text", STREAM, columns)
        return put_table(store, "text", ANCHORED, columns | {"anchor": [anchor] + [None] * (len(texts) - 1)})

    def next_cut(text: str, start: int) -> tuple[int, str | None] | None:
        """The place, and the character before it unless any ASCII letter will do."""
        limit = start + max(1, CHUNK_CHARACTERS + CHUNK_CHARACTERS // 4 + MIN_SEARCH - held)
        if (end := find_cut(text, start + max(1, CHUNK_CHARACTERS - held), limit)) is not None:
            return end, None
        if len(text) <= limit:
            return None
        if splits is None:
            raise UncutError
        end = splits.find(text, limit)
        return None if end is None else (end, text[end - 1])

    inside = False
    for document, following in itertools.pairwise(itertools.chain(documents, [None])):
        assert document
        text, start = document.text + (joiner if following and not document.more else ""), 0
        while cut and (found := next_cut(text, start)):
            texts.append(text[start : found[0]])
            continues.append(inside)
            yield put()
            texts, continues, held, (start, anchor), inside = [], [], 0, found, True
        texts.append(text[start:])
        continues.append(inside)
        held += len(text) - start
        inside = document.more
    if drop_final_newline and (last := next((i for i in reversed(range(len(texts))) if texts[i]), None)) is not None:
        texts[last] = texts[last].removesuffix("\n")
    if texts:
        yield put()
