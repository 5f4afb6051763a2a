"""The steps from a source to its tokens, which scoring, tracing, calibration and token files share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lossbook.flows.pipelines.examples import example_tokens, template_notes
from lossbook.flows.run import Run
from lossbook.store.artifacts import Stored
from lossbook.store.records import Record
from lossbook.store.steps import Call
from lossbook.tasks.models.locate import TokenizerFiles
from lossbook.tasks.sources.locate import Source
from lossbook.tasks.sources.options import Reading
from lossbook.tasks.steps.documents import read, read_stream, reading_notes
from lossbook.tasks.steps.tokens import tokenize, tokenize_exchanges, tokenize_stream, vocabulary

FIRST_READ_CHUNKS = 8

Columns = dict[str, list[str]] | None  # those that made the text, or the prompt, response and mask


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    """What is known of a tokenizer without loading it."""

    table: Stored
    digest: str
    size: int
    bos: int | None
    eos: int | None
    prefix: Sequence[int]  # the default special tokens
    suffix: Sequence[int]
    cuttable: bool


def vocabulary_of(run: Run, tokenizer: TokenizerFiles) -> Vocabulary:
    record = run.step(vocabulary(tokenizer=tokenizer))
    for note in record.details.get("notes", ()):
        run.warn(f"{tokenizer.name}: {note}")
    return Vocabulary(table=record.output, **record.facts)


@dataclass(frozen=True)
class Tokenized:
    chunks: list[Stored]
    complete: bool  # they reach the end of the source
    documents: Stored | None = None  # their other columns
    columns: Columns = None
    notes: Sequence[str] = ()  # to show if these are the tokens that are used

    @property
    def count(self) -> int:
        return sum(chunk.count for chunk in self.chunks)


def document_tokens(
    run: Run,
    source: Source,
    tokenizer: TokenizerFiles,
    reading: Reading,
    *,
    examples: bool = False,
    plain_specials: bool = False,
    reward_model: bool = False,
    limit: int | None = None,
    detokenize: str | None = None,
) -> Tokenized:
    """Tokenize each document, or each SFT example, on its own."""
    text = run.step(read(source=source, reading=reading, exchanges=examples, limit=limit, detokenize=detokenize))
    run.warn(*reading_notes(source.name, text.facts))
    chunks, plain = text.pieces, plain_specials
    if not examples:
        records = run.steps(tokenize(chunks=chunks, tokenizer=tokenizer, plain_specials=plain))
        return Tokenized([record.output for record in records], True, text.output, text.facts["columns"])
    call = tokenize_exchanges(
        chunks=chunks, tokenizer=tokenizer, plain_specials=plain, reward_model=reward_model, skip_bad=reading.skip_bad
    )
    records = example_tokens(run, source.name, call)
    run.warn(*template_notes(source.name, chunks, records))
    return Tokenized([record.output for record in records], True, text.output, text.facts["columns"])


def source_stream(
    run: Run,
    source: Source,
    tokenizer: TokenizerFiles,
    reading: Reading,
    vocab: Vocabulary,
    *,
    plain_specials: bool = False,
    needed: int | None = None,
    **cleaning: Any,
) -> Tokenized:
    """Tokenize a source's documents as one string. `cleaning` is for `read_stream`."""

    def head(chunks: int | None) -> Call:
        return read_stream(source=source, reading=reading, cut=vocab.cuttable, chunks=chunks, **cleaning)

    return stream_tokens(run, source.name, head, tokenizer, plain_specials=plain_specials, needed=needed)


def stream_tokens(
    run: Run,
    name: str,
    head: Callable[[int | None], Call],
    tokenizer: TokenizerFiles,
    *,
    plain_specials: bool = False,
    needed: int | None = None,
) -> Tokenized:
    """Tokenize a stream as far as `needed` tokens, or to its end. The call `head(n)` reads its first n chunks."""

    def tokenized(texts: list[Stored], start: int) -> list[Record]:
        first = [start + index == 0 for index in range(len(texts))]
        return run.steps(tokenize_stream(chunks=texts, first=first, tokenizer=tokenizer, plain_specials=plain_specials))

    def read_head(chunks: int | None) -> Record:
        record = run.step(call := head(chunks))
        # Where to cut text with no ASCII words depends on the tokenizer.
        return run.step(call.step(**call.arguments | {"tokenizer": tokenizer})) if record.facts.get("uncut") else record

    return head_tokens(run, name, read_head, tokenized, needed)


def head_tokens(
    run: Run,
    name: str,
    head: Callable[[int | None], Record],
    tokenized: Callable[[list[Stored], int], list[Record]],
    needed: int | None,
) -> Tokenized:
    """Read and tokenize ever more of a source's head, until there are `needed` tokens.

    Chunks are keyed by their content, so a longer read tokenizes none of them again.
    """
    limit = None if needed is None else FIRST_READ_CHUNKS
    text = head(limit)
    chunks: list[Stored] = []
    while needed is None or (have := sum(chunk.count for chunk in chunks)) < needed:
        if len(chunks) == len(text.pieces):
            if text.facts["complete"] or limit is None:
                break
            limit *= 4
            text = head(limit)
            continue
        more = len(text.pieces)
        if needed is not None:  # as many as the chunks so far suggest
            more = math.ceil((needed - have) * len(chunks) / have) if have else 1
        records = tokenized(text.pieces[len(chunks) : len(chunks) + more], len(chunks))
        chunks += [record.output for record in records]
    run.warn(*reading_notes(name, text.facts))
    complete = text.facts["complete"] and len(chunks) == len(text.pieces)
    return Tokenized(chunks, complete, columns=text.facts.get("columns"))
