"""Reading a source that holds token ids, for scoring, calibration, the overlap check and decoding."""

from dataclasses import replace

from lossbook.catalog.lookups import facts_of
from lossbook.flows.pipelines.tokens import Tokenized, Vocabulary
from lossbook.flows.run import Run
from lossbook.store.hashing import file_digest
from lossbook.store.records import Record
from lossbook.tasks.sources.options import Reading
from lossbook.tasks.sources.tokenized import TokenFile
from lossbook.tasks.steps.documents import reading_notes
from lossbook.tasks.steps.token_files import read_token_file


def token_file_tokens(
    run: Run,
    file: TokenFile,
    vocab: Vocabulary,
    reading: Reading,
    *,
    token_dtype: str | None = None,
    by_document: bool = False,
    limit: int | None = None,
    needed: int | None = None,
) -> Record:
    """The rows of a token file or calibration set, once it is known to suit the vocabulary."""
    # A bare .bin has no room to say how it was written, but the store knows those that came from it.
    bare = [shard.path for shard in file.shards if shard.path.suffix.lower() == ".bin" and not shard.index]
    digests = {one.path: one.digest for one in file.hashed}
    known = facts_of(run.cache.store, [digests.get(path) or file_digest(path) for path in bare]) if bare else []
    written_for = sorted({facts.get("vocabulary") for facts in known} - {None, vocab.digest}, key=str)
    widths = {facts.get("token_dtype") for facts in known}
    record = run.step(
        read_token_file(
            file=file,
            vocabulary=vocab.digest,
            size=vocab.size,
            reading=Reading() if file.shards else replace(reading, field=None),
            written_for=next(iter(written_for), None),
            token_dtype=token_dtype or (widths.pop() if len(widths) == 1 else None),
            by_document=by_document and file.is_flat and file.has_documents,
            limit=limit,
            needed=needed,
        )
    )
    run.warn(*reading_notes(file.name, record.facts))
    if reading.field not in (None, file.column):
        run.warn(f"{file.name} holds token ids and no column {reading.field}, so --field was not used.")
    return record


def token_file_head(
    run: Run,
    file: TokenFile,
    vocab: Vocabulary,
    reading: Reading,
    needed: int | None,
    *,
    token_dtype: str | None,
    by_document: bool = False,
) -> Tokenized:
    chunks = token_file_tokens(
        run, file, vocab, reading, token_dtype=token_dtype, by_document=by_document, needed=needed
    ).pieces
    return Tokenized(chunks, needed is None or sum(chunk.count for chunk in chunks) < needed)
