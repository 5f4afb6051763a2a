"""The check for text that a calibration set shares with an evaluation source, which would flatter the scores."""

from dataclasses import replace
from typing import Any

from lossbook.flows.inputs import name_entry
from lossbook.flows.pipelines.token_files import token_file_head
from lossbook.flows.pipelines.tokens import Tokenized, Vocabulary, document_tokens, source_stream
from lossbook.flows.run import Run
from lossbook.store.artifacts import Stored
from lossbook.store.errors import InputError
from lossbook.store.folder import DamagedError, GoneError
from lossbook.store.keys import digest_of
from lossbook.store.runs import Entry
from lossbook.tasks.models.locate import TokenizerFiles
from lossbook.tasks.sources.locate import Source
from lossbook.tasks.sources.options import Reading
from lossbook.tasks.sources.tokenized import token_file
from lossbook.tasks.steps.overlap import count_overlap, first_row

HIGH = 0.02  # unrelated texts share well under 0.1% of their 13-grams
HEAD_TOKENS = 4_000_000  # a check that nobody asked for must not read a whole corpus
TOKENS_IN_EXAMPLE = 200  # about


def overlap_entries(
    run: Run,
    calibration: Stored,
    name: str,
    source: Source,
    tokenizer: TokenizerFiles,
    reading: Reading,
    *,
    vocabulary: Vocabulary,
    token_dtype: str | None,
) -> list[Entry]:
    """The check as a by-product of other work: it reads only the head of a huge source, and its faults are notes."""
    try:
        return checked_overlap(
            run,
            calibration,
            name,
            source,
            tokenizer,
            reading,
            vocabulary=vocabulary,
            token_dtype=token_dtype,
            needed=HEAD_TOKENS,
        )
    except GoneError as error:
        if calibration.file not in error.files or isinstance(error, DamagedError):
            raise  # the run rebuilds these, or sets them aside
        cause = "The set is no longer in the store. Build it again with `lossbook calib`."
    except InputError as error:
        cause = str(error)
    run.warn(f"The calibration set {name} was not checked for overlap with {source.name}. {cause}")
    return []


def checked_overlap(
    run: Run,
    calibration: Stored,
    name: str,
    source: Source,
    tokenizer: TokenizerFiles,
    reading: Reading,
    *,
    vocabulary: Vocabulary,
    token_dtype: str | None,
    needed: int | None = None,
) -> list[Entry]:
    """Check the source, or at least its first `needed` tokens."""
    if ids := token_file(source, reading.field):
        tokens = token_file_head(run, ids, vocabulary, reading, needed, token_dtype=token_dtype)
    else:
        tokens = _tokens(run, source, tokenizer, reading, vocabulary, needed)
    # Rows of ids may be conversations too.
    chat = tokenizer if "response" in (tokens.columns or ()) or (ids and not ids.is_flat) else None
    record = run.step(
        count_overlap(calibration=calibration, tokens=tokens.chunks, vocabulary=vocabulary.digest, chat=chat)
    )
    if not record.facts["comparable"]:
        raise InputError(f"It was tokenized with another vocabulary than that of {tokenizer.name}.")
    if not tokens.complete:
        run.warn(f"Only the first {tokens.count:,} tokens of {source.name} were checked for overlap with {name}.")
    if high := high_shares(record.facts, source.name):
        run.warn(
            f"The calibration set {name} overlaps {source.name}: the share of 13-grams in common is {', '.join(high)}. "
            "A model calibrated on it will score too well there, so evaluate on other text."
        )
    entry = Entry(
        kind="overlap",
        slot=digest_of(["overlap", calibration.digest, source.name]),
        digest=record.output.digest,
        record_id=record.id,
        cached=run.is_hit(record),
        body={
            "calibration": name,
            "calibration_digest": calibration.digest,
            "dataset": source.name,
            "dataset_digest": source.digest,
            "origins": {"dataset": source.origin},
        },
    )
    return [name_entry(ids or source, source.name), entry]


def _tokens(
    run: Run, source: Source, tokenizer: TokenizerFiles, reading: Reading, vocab: Vocabulary, needed: int | None
) -> Tokenized:
    """As scoring would tokenize the source, so that the two share the work."""
    if not run.step(first_row(source=source, reading=reading)).facts["exchanges"]:
        return source_stream(run, source, tokenizer, reading, vocab, needed=needed)
    limit = needed and needed // TOKENS_IN_EXAMPLE
    found = document_tokens(run, source, tokenizer, reading, examples=True, limit=limit)
    return replace(found, complete=found.documents is None or found.documents.count != limit)


def high_shares(facts: dict[str, Any], dataset: str) -> list[str]:
    """Both ways round, since a small source may lie wholly within a large set."""
    counts = [(f"the part {part['part']}", part["shared"], part["ngrams"]) for part in facts["parts"]]
    counts.append((dataset, facts["dataset_shared"], facts["dataset_ngrams"]))
    return [f"{shared / of:.1%} in {what}" for what, shared, of in counts if shared > HIGH * of]
