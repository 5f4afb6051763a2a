"""Steps that read, write and decode token files."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from lossbook.store.artifacts import Stored
from lossbook.store.errors import InputError
from lossbook.store.folder import Store
from lossbook.store.formatting import counted
from lossbook.store.queues import read_ahead
from lossbook.store.steps import Output, step
from lossbook.tasks.models import loaded
from lossbook.tasks.models.locate import TokenizerFiles
from lossbook.tasks.scoring.protocols import Windowing
from lossbook.tasks.sources.options import Reading
from lossbook.tasks.sources.tokenized import TokenFile
from lossbook.tasks.steps.tokens import LIBRARIES

if TYPE_CHECKING:
    from lossbook.tasks.formats.token_columns import TokenRow
    from lossbook.tasks.formats.tokens import Tokens

CHUNK_TOKENS = 1 << 18
Row = TypeVar("Row", "Tokens", "TokenRow")


@step(version=2)
def read_token_file(
    store: Store,
    *,
    file: TokenFile,
    vocabulary: str,
    size: int,
    reading: Reading,
    written_for: str | None = None,
    token_dtype: str | None = None,
    by_document: bool = False,
    limit: int | None = None,
    needed: int | None = None,
) -> Output:
    """Its first `limit` documents or `needed` tokens, for a tokenizer with that `vocabulary` and `size`.

    `by_document` divides one stream as its index says. The fact `mask_problem` is for scoring to refuse.
    """
    import numpy as np

    from lossbook.tasks.formats.token_columns import IGNORED
    from lossbook.tasks.formats.token_reader import read_note, require_vocabulary
    from lossbook.tasks.formats.tokens import Tokens, put_tokens
    from lossbook.tasks.sources.metadata import meta_writer
    from lossbook.tasks.sources.token_rows import TokenReader

    notes = [read_note(path) for path in file.source.files]
    for one in (written_for, *(note["vocabulary"] for note in notes)):
        require_vocabulary(file.name, one, vocabulary)
    parts = (name for note in notes if len(notes) == 1 for name, count in note["parts"] for _ in range(count))
    reader = TokenReader(file, size, token_dtype, reading)
    chunks, held = [], []
    total = in_chunk = 0
    labelled = False
    with meta_writer(store) as metas:
        for row in itertools.islice(reader.rows(by_document=by_document), limit):
            ids = row.ids.astype(np.int32)
            scorable = np.ones(len(ids), np.bool_) if row.labels is None else row.labels != IGNORED
            labelled |= row.labels is not None
            if not row.continues:
                metas.add({"part": part} if (part := next(parts, None)) else {})
            held.append(Tokens(ids, np.zeros(len(ids), np.int32), scorable, row.continues, reward=row.reward))
            total, in_chunk = total + len(ids), in_chunk + len(ids) + 1
            if in_chunk >= CHUNK_TOKENS:
                chunks.append(put_tokens(store, held))
                held, in_chunk = [], 0
            if needed and total >= needed:
                break
        if not total:
            skipped = f" The first row was skipped: {reader.tally.first_bad}." if reader.tally.bad else ""
            raise InputError(f"{file.name} holds no tokens. Write it again.{skipped}")
        chunks += [put_tokens(store, held)] if held else []
        facts = reader.tally.facts()
        facts |= {"labelled": labelled, "mask_problem": reader.found.mask_problem}
        facts |= {"columns": reader.columns, "notes": facts["notes"] + reader.notes}
        return Output(metas.finish(chunks), chunks, facts)


@step(version=1, added=("added_bos",))
def write_token_file(
    store: Store,
    *,
    tokens: list[Stored],
    suffix: str,
    form: str,
    windowing: Windowing | None,
    length: int | None,
    specials: list[list[int]],
    separator: int | None,
    pad: int,
    token_dtype: str,
    vocabulary: str,
    added_bos: int | None = None,
) -> Output:
    """`form` is text, responses (cut by `windowing`) or reward. `specials` go before and after each text.

    `added_bos` is the BOS of a tokenizer that adds one. Texts that bring their own too are counted in a note.
    """
    from lossbook.tasks.formats import token_writer
    from lossbook.tasks.formats.token_columns import TokenRow
    from lossbook.tasks.formats.tokens import Tokens, read_tokens
    from lossbook.tasks.scoring import training_rows
    from lossbook.tasks.tokenization import running_text

    counts: Counter[str] = Counter()
    dropped: Counter[str] = Counter()

    def checked(row: Row) -> Row:
        counts["double_bos"] += not row.continues and row.ids[:2].tolist() == [added_bos, added_bos]
        return row

    def fragments() -> Iterator[running_text.Fragments]:
        chunks = read_ahead(partial(running_text.read_fragments, store), tokens, 4, threads=2)
        for chunk in running_text.with_specials(chunks, specials[0], specials[1], separator):
            counts["double_bos"] += 0 if added_bos is None else chunk.count_starting_with(added_bos, added_bos)
            counts["documents"] += int((~chunk.continues).sum())
            yield chunk

    is_flat = form == "text" and not length and suffix != ".parquet"

    def found() -> Iterator[TokenRow]:
        if windowing:
            return map(checked, training_rows.examples(read_tokens(store, tokens), windowing, dropped))
        if form == "reward":
            return (TokenRow(one.ids[:length], reward=one.reward) for one in map(checked, read_tokens(store, tokens)))
        if is_flat:
            return (TokenRow(chunk.ids) for chunk in fragments())
        if length:
            documents = training_rows.fixed_rows((Tokens.bare(chunk.ids) for chunk in fragments()), length, dropped)
        else:
            documents = training_rows.whole_documents(one for chunk in fragments() for one in chunk.split())
        return (TokenRow(one.ids) for one in documents)

    def rows() -> Iterator[TokenRow]:
        counts.clear()
        dropped.clear()
        for row in found():
            counts["rows"] += 1
            counts["tokens"] += len(row.ids)
            yield row

    columns: tuple[str, ...] = ("input_ids", "labels", "start", "end") if windowing else ("input_ids",)
    if form != "text" and any(one.reward is not None for one in read_tokens(store, tokens)):
        columns += ("reward",)
    note = {"vocabulary": vocabulary}
    with store.temporary(suffix) as path:
        if suffix == ".bin":
            token_writer.write_flat(path, rows, token_dtype)
        elif suffix == ".parquet":
            token_writer.write_parquet(path, rows, columns, note)
        elif is_flat:
            token_writer.write_flat_tensor(path, rows, note)
        else:
            token_writer.write_matrix(path, rows, columns, note, pad)
        facts = {
            "rows": counts["documents" if is_flat else "rows"],
            "tokens": counts["tokens"],
            "dropped": dict(dropped),
            **note,
        }
        facts |= {"token_dtype": token_dtype} if suffix == ".bin" else {}
        if doubled := counts["double_bos"]:
            remedy = "--bos keeps only one" if windowing else "Remove it from the text"
            texts = counted(doubled, "{text starts|texts start}")
            facts["notes"] = [f"{texts} with two BOS tokens, as the tokenizer adds one. {remedy}."]
        return Output(store.put(path, "token_file", count=counts["tokens"]), facts=facts)


@step(version=1, libraries=LIBRARIES)
def decode(store: Store, *, tokens: list[Stored], tokenizer: TokenizerFiles, as_jsonl: bool) -> Output:
    """Text, with a blank line between rows; or one JSON line for each row."""
    from lossbook.tasks.formats.tokens import read_tokens
    from lossbook.tasks.tokenization.row_texts import row_texts

    rows = 0
    with store.temporary(".jsonl" if as_jsonl else ".txt") as path:
        with path.open("w", encoding="utf-8", newline="") as file:
            for pieces in row_texts(loaded.encoder(tokenizer), read_tokens(store, tokens)):
                if as_jsonl:
                    file.write(json.dumps({"text": "".join(pieces)}, ensure_ascii=False) + "\n")
                else:
                    file.writelines(itertools.chain(["\n\n"] if rows else [], pieces))
                rows += 1
        total = sum(chunk.count for chunk in tokens)
        return Output(store.put(path, "decoded", count=total), facts={"rows": rows, "tokens": total, "dropped": {}})
