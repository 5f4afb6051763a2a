"""The steps from one part of a recipe to its rows."""

import math
from dataclasses import dataclass, fields, replace

from lossbook.flows.pipelines.examples import example_tokens, template_notes
from lossbook.flows.pipelines.token_files import token_file_head
from lossbook.flows.pipelines.tokens import (
    FIRST_READ_CHUNKS,
    Tokenized,
    Vocabulary,
    head_tokens,
    stream_tokens,
)
from lossbook.flows.run import Run
from lossbook.store.artifacts import Stored
from lossbook.store.errors import InputError
from lossbook.store.records import Record
from lossbook.store.steps import Call
from lossbook.tasks.calibration.choices import Selection, Splitting
from lossbook.tasks.calibration.packers import PACKERS, Packing
from lossbook.tasks.calibration.recipe import Part
from lossbook.tasks.models.locate import TokenizerFiles
from lossbook.tasks.sources.formats import format_of
from lossbook.tasks.sources.locate import Source
from lossbook.tasks.sources.options import Reading
from lossbook.tasks.sources.tokenized import TokenFile, token_file
from lossbook.tasks.steps.calibration import pack, tokenize_drawn
from lossbook.tasks.steps.documents import reading_notes
from lossbook.tasks.steps.parts import read_part, shuffle_part, tokenize_chat
from lossbook.tasks.steps.tokens import tokenize


def packed(
    run: Run,
    part: Part,
    source: Source | None,
    length: int,
    tokenizer: TokenizerFiles,
    vocab: Vocabulary,
    token_dtype: str | None,
) -> Record:
    """The record of the part's rows. `part` has the recipe's defaults in it."""
    # What cannot matter stays out of the key, so that a new --seed rebuilds only the parts that draw.
    seed = (part.seed or 0) if PACKERS[part.packer].draws else 0
    packing = Packing(packer=part.packer, length=length, rows=part.rows, seed=seed, per_document=part.per_document)
    if source is None:
        packing = replace(packing, vocabulary_size=vocab.size)
        return run.step(pack(tokens=[], complete=True, selection=Selection(), packing=packing))
    record = _Build(run, part, source, tokenizer, vocab, token_file(source, part.field), token_dtype).rows(packing)
    _review(run, part, source, length, record)
    return record


@dataclass(frozen=True)
class _Build:
    run: Run
    part: Part
    source: Source
    tokenizer: TokenizerFiles
    vocab: Vocabulary
    ids: TokenFile | None  # the source, if it holds token ids
    token_dtype: str | None

    def rows(self, packing: Packing) -> Record:
        run, part, selection = self.run, self.part, self._selection()
        sifts = part.skip_empty or part.max_tokens or part.samples
        if part.per_document and part.rows and not (sifts or part.chat or self.ids):
            text = run.step(self._head(None))
            if len(text.pieces) > FIRST_READ_CHUNKS:
                run.warn(*reading_notes(self.source.name, text.facts))
                return run.step(
                    tokenize_drawn(
                        texts=text.pieces,
                        tokenizer=self.tokenizer,
                        plain_specials=part.plain_specials,
                        selection=selection,
                        packing=packing,
                    )
                )
        from_head = part.rows * packing.length if part.rows and not PACKERS[part.packer].draws else None
        needed = 1 if selection.samples else from_head
        # Only packing tells how many tokens are lost to skipped documents and to the ends of aligned rows.
        while True:
            tokens = self._tokens(needed)
            record = run.step(
                pack(tokens=tokens.chunks, complete=tokens.complete, selection=selection, packing=packing)
            )
            if "got" not in record.facts:
                run.warn(*tokens.notes)
                return record
            needed = math.ceil(tokens.count / (record.facts["got"] or 1 / 2)) + 1

    @property
    def _splitting(self) -> Splitting:
        return Splitting(**{field.name: getattr(self.part, field.name) for field in fields(Splitting)})

    @property
    def _reading(self) -> Reading:
        return Reading(**{field.name: getattr(self.part, field.name) for field in fields(Reading)})

    @property
    def _joiner(self) -> str | None:
        """One text file is read as a stream even without `join`, so that only its head need be tokenized."""
        whole_file = self._splitting == Splitting() and [format_of(file) for file in self.source.files] == ["text"]
        return "" if whole_file and not self.part.judges_documents else self.part.join

    def _selection(self) -> Selection:
        part, vocab = self.part, self.vocab
        joined = self._is_one_stream(self.ids) if self.ids else self._joiner is not None
        with_defaults = part.default_specials and not self.ids
        before, after = (tuple(vocab.prefix), tuple(vocab.suffix)) if with_defaults else ((), ())
        if part.bos and (bos := self._special("bos")) not in before:
            before = (bos, *before)
        if part.eos and (eos := self._special("eos")) not in after:
            after = (*after, eos)
        return Selection(
            joined=joined,
            before=before,
            after=after,
            templated=part.chat or self.ids is not None,
            skip_empty=part.skip_empty,
            max_tokens=part.max_tokens,
            samples=None if joined else part.samples,
            order=(sum(chunk.count for chunk in self._all_texts()), part.seed or 0) if part.shuffle else None,
        )

    def _special(self, which: str) -> int:
        eos, name = self.vocab.eos, self.tokenizer.name
        if which == "bos" and self.vocab.bos is not None:
            return self.vocab.bos
        if eos is None:
            raise InputError(
                f"{name} has no {which.upper()} token, which the part {self.part.name} puts round its documents. "
                f"Set {which} = false in that part; `lossbook calib RECIPE --print` gives you a recipe to edit."
            )
        if which == "bos":
            self.run.warn(f"{name} has no BOS, so EOS (id {eos}) stands in for it.")
        return eos

    def _is_one_stream(self, ids: TokenFile) -> bool:
        flat = ids.is_flat and not (ids.has_documents and self.part.judges_documents)
        if self._splitting != Splitting() or self.part.shuffle or (flat and self.part.judges_documents):
            raise InputError(
                f"{self.source.name} holds tokens, and the part {self.part.name} works on the text of documents. "
                "Give it text, which `lossbook decode` writes."
            )
        return flat

    def _all_texts(self) -> list[Stored]:
        record = self.run.step(read_part(source=self.source, reading=self._reading, splitting=self._splitting))
        self.run.warn(*reading_notes(self.source.name, record.facts))
        return record.pieces

    def _head(self, chunks: int | None) -> Call:
        part, joiner, splitting = self.part, self._joiner, self._splitting
        cut = joiner is not None and self.vocab.cuttable
        samples = None if joiner is None else part.samples  # one string has no documents left to count
        if part.shuffle and (texts := self._all_texts()):
            return shuffle_part(texts=texts, seed=part.seed or 0, limit=samples, joiner=joiner, cut=cut, chunks=chunks)
        splitting = replace(splitting, limit=min(filter(None, (part.limit, samples)), default=None))
        return read_part(
            source=self.source, reading=self._reading, splitting=splitting, joiner=joiner, cut=cut, chunks=chunks
        )

    def _tokens(self, needed: int | None) -> Tokenized:
        run, name, tokenizer, plain = self.run, self.source.name, self.tokenizer, self.part.plain_specials
        if self.ids:
            return token_file_head(
                run,
                self.ids,
                self.vocab,
                self._reading,
                needed,
                token_dtype=self.token_dtype,
                by_document=self.part.judges_documents,
            )
        if self._joiner is not None:
            return stream_tokens(run, name, self._head, tokenizer, plain_specials=plain, needed=needed)

        chunks: list[Stored] = []
        records: list[Record] = []

        def tokenized(texts: list[Stored], _: int) -> list[Record]:
            if not self.part.chat:
                return run.steps(tokenize(chunks=texts, tokenizer=tokenizer, plain_specials=plain))
            call = tokenize_chat(chunks=texts, tokenizer=tokenizer, skip_bad=self.part.skip_bad)
            found = example_tokens(run, name, call, sum(chunk.count for chunk in chunks))
            chunks.extend(texts)
            records.extend(found)
            return found

        tokens = head_tokens(run, name, lambda limit: run.step(self._head(limit)), tokenized, needed)
        return replace(tokens, notes=template_notes(name, chunks, records))


def listed(dropped: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {what}" for what, count in dropped.items())


def _review(run: Run, part: Part, source: Source, length: int, record: Record) -> None:
    made, wanted, facts = record.output.count, part.rows or 1, record.facts
    if made < wanted:
        skipped = listed({what: count for what, count in facts["dropped"].items() if "documents" in what})
        cause = (
            f"none of its documents has {length:,} tokens"
            if part.per_document
            else f"its {facts['available']:,} tokens fill {made:,} rows of {length:,}"
        )
        more = "--samples" if part.samples and facts["samples"] == part.samples else "text"
        remedy = "raise max_tokens" if skipped and part.max_tokens else "a smaller --length" + " or --rows" * (made > 0)
        raise InputError(
            f"{source.name} has too little text for the part {part.name}: {cause}"
            f"{f' (after skipping {skipped})' if skipped else ''}, which is {wanted - made:,} short of "
            f"the {wanted:,} needed. Give more {more}, or {remedy}."
        )
    if part.samples and part.join is None and facts["samples"] is not None and facts["samples"] < part.samples:
        run.warn(f"{source.name} gave the part {part.name} only {facts['samples']:,} of {part.samples:,} samples.")
