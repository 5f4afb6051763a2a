"""Steps that run a tokenizer. Special tokens are added later, so all protocols and recipes share these results."""

import contextlib
import json
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from lossbook.store import progress
from lossbook.store.artifacts import Stored
from lossbook.store.errors import InputError
from lossbook.store.folder import Store
from lossbook.store.steps import Deferred, Output, step
from lossbook.tasks.models import loaded
from lossbook.tasks.models.locate import TokenizerFiles

if TYPE_CHECKING:
    from lossbook.tasks.tokenization.encoded import EncodedTexts

LIBRARIES = ("transformers", "tokenizers")


class BadExampleError(InputError):
    """Its arguments are the message, a chunk's digest, and the index in that chunk."""


@step(version=1, libraries=LIBRARIES)
def vocabulary(store: Store, *, tokenizer: TokenizerFiles) -> Output:
    """Each token's text, and the facts that let a later run plan its work without loading the tokenizer."""
    import pyarrow as pa

    from lossbook.tasks.formats.tables import put_table

    encoder = loaded.encoder(tokenizer, vocabulary_only=True)
    added = encoder.added_ids
    schema = pa.schema([("token", pa.string()), ("added", pa.bool_())])
    columns = {"token": encoder.token_texts(), "added": [index in added for index in range(encoder.size)]}
    facts = {name: getattr(encoder, name) for name in ("size", "bos", "eos", "cuttable")}
    facts |= {"prefix": list(encoder.prefix), "suffix": list(encoder.suffix), "digest": encoder.vocabulary_digest()}
    details = {"notes": list(encoder.notes)} if encoder.notes else {}
    return Output(put_table(store, "vocabulary", schema, columns), facts=facts, details=details)


@step(version=1, libraries=LIBRARIES, each=("chunks",))
def tokenize(
    store: Store, *, chunks: list[Stored], tokenizer: TokenizerFiles, plain_specials: bool = False
) -> Iterator[Deferred]:
    """Each document on its own."""
    from lossbook.tasks.formats.tables import read_table

    for chunk in chunks:
        table = read_table(store, chunk)
        found = loaded.encoder(tokenizer).encode_batch(table["text"].to_pylist(), plain_specials=plain_specials)
        yield partial(_written, store, found, bytes=table["bytes"], words=table["words"])
        progress.advance(chunk.count)


@step(version=1, libraries=LIBRARIES, each=("chunks", "first"))
def tokenize_stream(
    store: Store, *, chunks: list[Stored], first: list[bool], tokenizer: TokenizerFiles, plain_specials: bool = False
) -> Iterator[Deferred]:
    """Chunks of one long string. A token is filed under the document in which it starts."""
    import numpy as np

    from lossbook.tasks.formats.tables import read_table
    from lossbook.tasks.tokenization.encoded import EncodedTexts
    from lossbook.tasks.tokenization.split_points import ANCHOR

    for chunk, is_first in zip(chunks, first, strict=True):
        table, encoder = read_table(store, chunk), loaded.encoder(tokenizer)
        texts = table["text"].to_pylist()
        anchor = table["anchor"][0].as_py() if "anchor" in table.column_names else ANCHOR
        found = encoder.encode_stream("".join(texts), first=is_first, anchor=anchor, plain_specials=plain_specials)
        starts = np.cumsum(found.sizes, dtype=np.int64) - found.sizes
        inner = np.searchsorted(starts, np.cumsum([len(text.encode()) for text in texts[:-1]]))
        batch = EncodedTexts(found, np.concatenate([[0], inner, [len(found.ids)]]))
        yield partial(_written, store, batch, continues=table["continues"])
        progress.advance(chunk.count)


@step(version=2, libraries=LIBRARIES, each=("chunks",))
def tokenize_exchanges(
    store: Store,
    *,
    chunks: list[Stored],
    tokenizer: TokenizerFiles,
    plain_specials: bool = False,
    reward_model: bool = False,
    skip_bad: bool = False,
) -> Iterator[Output]:
    """SFT examples, with the positions that the model would generate. These do hold their special tokens."""
    from lossbook.tasks.formats.tokens import Tokens, put_tokens
    from lossbook.tasks.tokenization.chat.masks import Report, encode_examples

    for chunk in chunks:
        encoder, report = loaded.encoder(tokenizer), Report(skip_bad)
        with examples_of(store, chunk) as examples:
            found = encode_examples(
                encoder, examples, reward_model=reward_model, plain_specials=plain_specials, report=report
            )
        tokens = [Tokens(one.ids, one.sizes, one.scored, reward=one.reward) for one in found]
        yield Output(put_tokens(store, tokens), facts=report.facts())
        progress.advance(chunk.count)


@contextlib.contextmanager
def examples_of(store: Store, chunk: Stored) -> Iterator[list[dict[str, Any]]]:
    """A chunk's SFT examples. An error about one of them is raised again with its place."""
    from lossbook.tasks.formats.tables import table_rows
    from lossbook.tasks.tokenization.chat.masks import ExampleError

    try:
        yield [json.loads(row["text"]) for row in table_rows(store, chunk, ["text"])]
    except ExampleError as error:
        raise BadExampleError(str(error), chunk.digest, error.index) from error


def _written(store: Store, batch: "EncodedTexts", **columns: Any) -> Output:
    from lossbook.tasks.tokenization.running_text import put_batch

    return Output(put_batch(store, batch, columns))
