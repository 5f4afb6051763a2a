"""Steps that read a source into chunks of text."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from lossbook.store.artifacts import Stored
from lossbook.store.errors import InputError
from lossbook.store.folder import Store
from lossbook.store.formatting import counted
from lossbook.store.steps import Output, step
from lossbook.tasks.models import loaded
from lossbook.tasks.models.locate import TokenizerFiles
from lossbook.tasks.sources.locate import Source
from lossbook.tasks.sources.options import Reading, Tally


@step(version=2)
def read(
    store: Store,
    *,
    source: Source,
    reading: Reading,
    exchanges: bool = False,
    limit: int | None = None,
    detokenize: str | None = None,
) -> Output:
    """The first `limit` documents. The output lists their other columns, and its pieces hold their text.

    With `exchanges`, the text of a document is its SFT example, as JSON.
    """
    from lossbook.tasks.sources.documents import read_documents
    from lossbook.tasks.sources.metadata import meta_writer
    from lossbook.tasks.tokenization.chat.documents import example_chunks
    from lossbook.tasks.tokenization.chunks import document_chunks, whole

    tally = Tally()
    with meta_writer(store) as metas:
        if exchanges:
            chunks, covered = example_chunks(store, source, reading, tally, metas, limit)
        else:
            found = itertools.islice(whole(read_documents(source, reading, tally)), limit)
            chunks = covered = list(document_chunks(store, metas.texts(found), detokenize=detokenize, ahead=4))
        _require_documents(source, chunks, tally)
        return Output(metas.finish(covered), chunks, {"complete": True, **tally.facts()})


@step(version=2)
def read_stream(
    store: Store,
    *,
    source: Source,
    reading: Reading,
    cut: bool,
    chunks: int | None = None,
    joiner: str = "\n\n",
    detokenize: str | None = None,
    drop_final_newline: bool = False,
    tokenizer: TokenizerFiles | None = None,
) -> Output:
    """The documents joined into one string, as far as its first `chunks` chunks go.

    Only text with no ASCII words needs the `tokenizer` to be cut. All other text is read once for every tokenizer.
    """
    from lossbook.tasks.sources.documents import Document, read_documents
    from lossbook.tasks.tokenization.chunks import cleaned, stream_chunks, whole

    tally = Tally()
    found = read_documents(source, reading, tally)
    if detokenize:
        found = (Document(text=cleaned(document.text, detokenize), meta={}) for document in whole(found))
    splits = loaded.encoder(tokenizer).splits if tokenizer else None
    stream = stream_chunks(store, found, joiner=joiner, cut=cut, drop_final_newline=drop_final_newline, splits=splits)
    output = head_of(store, stream, chunks)
    if not output.facts.get("uncut"):
        _require_documents(source, output.pieces, tally)
    return Output(output.artifact, output.pieces, output.facts | tally.facts())


def head_of(store: Store, chunks: Iterator[Stored], limit: int | None) -> Output:
    """An output that lists the first `limit` chunks. Its fact `complete` is true if they are known to be all.

    With the fact `uncut` it lists none, and the step must be asked again with a tokenizer.
    """
    import pyarrow as pa

    from lossbook.tasks.formats.tables import put_table
    from lossbook.tasks.tokenization.cuts import UncutError

    try:
        taken = list(itertools.islice(chunks, limit))
        facts = {"complete": limit is None or len(taken) < limit}
    except UncutError:
        taken, facts = [], {"complete": False, "uncut": True}
    listing = put_table(store, "stream", pa.schema([("chunk", pa.string())]), {"chunk": [c.digest for c in taken]})
    return Output(listing, taken, facts)


def reading_notes(name: str, facts: dict[str, Any]) -> list[str]:
    notes = []
    if facts.get("bad"):
        notes.append(f"{name}: skipped {counted(facts['bad'], 'bad {row|rows}')}. The first: {facts['first_bad']}")
    if facts.get("null"):
        notes.append(f"{name}: {counted(facts['null'], '{row has|rows have} null text')}, which is no document.")
    return notes + [f"{name}: {note}" for note in facts.get("notes", ())]


def _require_documents(source: Source, chunks: Iterable[Stored], tally: Tally) -> None:
    if not chunks:
        left_out = " ".join(reading_notes(source.name, tally.facts()))
        raise InputError(f"{source.name} holds no documents. Give --data a source with text in it. {left_out}".strip())
