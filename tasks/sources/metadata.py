"""The documents' other columns, kept apart from their text so that relabelling a corpus rescores nothing."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from lossbook.store.artifacts import Stored
from lossbook.store.folder import Store
from lossbook.tasks.formats.tables import TableWriter, table_writer
from lossbook.tasks.sources.documents import Document

SCHEMA = pa.schema([("meta", pa.string())])
ENCODER = json.JSONEncoder(ensure_ascii=False, sort_keys=True)


class MetaWriter:
    def __init__(self, table: TableWriter) -> None:
        self._table = table

    def add(self, meta: dict[str, Any]) -> None:
        self._table.append(meta=ENCODER.encode(meta) if meta else "{}")

    def texts(self, documents: Iterable[Document]) -> Iterator[str]:
        """Pass on each document's text, and keep the rest."""
        for document in documents:
            self.add(document.meta)
            yield document.text

    def finish(self, pieces: Iterable[Stored]) -> Stored:
        """Its digest covers the pieces, or any two corpora without other columns would be one in the lineage."""
        return self._table.finish(covering=[piece.digest for piece in pieces])


@contextlib.contextmanager
def meta_writer(store: Store) -> Iterator[MetaWriter]:
    with table_writer(store, "documents", SCHEMA) as table:
        yield MetaWriter(table)
