"""From a source and the scoring options to windows: the part of a score that does not depend on the weights."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lossbook.flows.options.declare import pick
from lossbook.flows.options.groups import ReadOptions, ScoreOptions, TraceOptions
from lossbook.flows.pipelines.token_files import token_file_tokens
from lossbook.flows.pipelines.tokens import (
    Columns,
    Tokenized,
    Vocabulary,
    document_tokens,
    source_stream,
    vocabulary_of,
)
from lossbook.flows.run import Run
from lossbook.store.artifacts import Stored
from lossbook.store.errors import InputError
from lossbook.store.formatting import counted
from lossbook.store.keys import digest_of
from lossbook.store.records import Record
from lossbook.tasks.engines.scorer import BadWindowError
from lossbook.tasks.models.locate import TokenizerFiles
from lossbook.tasks.scoring.protocols import PROTOCOLS, Protocol, Windowing
from lossbook.tasks.sources.locate import Source
from lossbook.tasks.sources.options import Reading
from lossbook.tasks.sources.tokenized import TokenFile, token_file
from lossbook.tasks.steps.windows import SHARD_TOKENS, cut_windows


@dataclass(frozen=True)
class Windows:
    record: Record
    vocabulary: Vocabulary
    documents: Stored | None
    trim: int | None
    columns: Columns = None

    @property
    def setting(self) -> str:
        return digest_of([self.record.facts["digest"], self.trim])[:12]

    @contextlib.contextmanager
    def naming_a_bad_one(self, run: Run) -> Iterator[None]:
        """For a model's pass over the shards."""
        try:
            yield
        except BadWindowError as error:
            from lossbook.tasks.scoring.shards import place_of

            message, shard, index = error.args
            where = place_of(run.cache.store, self.record.output, self.record.pieces, shard, index)
            raise InputError(f"In {where}: {message}") from None


@dataclass(frozen=True, kw_only=True)
class EvalData:
    """A source, a tokenizer and resolved options: all that decides which tokens are scored."""

    source: Source
    tokenizer: TokenizerFiles
    options: ScoreOptions  # with the protocol and the length filled in
    reading: Reading
    ids: TokenFile | None = None  # the source, if it holds token ids

    @classmethod
    def resolve(
        cls,
        source: Source,
        tokenizer: TokenizerFiles,
        options: TraceOptions,
        *,
        model: str,
        context: int | None,
    ) -> "EvalData":
        """Fill in the defaults that depend on the model, and refuse what cannot work."""
        ids = token_file(source, options.get("field"))
        name = options.get("protocol") or ("rows" if ids and not ids.is_flat else "blocks")
        protocol = PROTOCOLS[name]
        width = ids.row_length if name == "rows" and ids and not options.get("length") else None
        if width and context and width > context:
            raise InputError(
                f"The rows of {source.name} have {width:,} tokens, and the context of {model} is {context:,}. "
                f"To score the start of each, give --length {context}."
            )
        length = (
            options.get("length")
            or (width and max(width, 2))
            or min(filter(None, (protocol.length, context)), default=2048)
        )
        if context and length > context:
            raise InputError(f"--length {length} is above the context of {model}, which is {context}. Give less.")
        stride = (options.get("stride") or length // 2) if name == "strided" else None
        if options.get("stride") and stride is None:
            raise InputError(f"--stride has no meaning in the protocol {name}. Add --protocol strided, or drop it.")
        if stride and stride > length:
            raise InputError(f"--stride {stride} is above the length, {length}, and would skip tokens. Give less.")
        if options.get("eos", False) and not protocol.takes_eos:
            raise InputError(f"--eos has no meaning in the protocol {name}. Add --protocol documents, or drop it.")
        if options.get("detokenize") and (ids or protocol.reads == "examples"):
            raise InputError(
                f"--detokenize works on plain text, which is not what is read from {source.name}. Drop it."
            )
        if protocol.reads != "stream" and ids and not ids.has_documents:
            raise InputError(
                f"{source.name} is one stream of ids, with no documents. Use --protocol blocks or strided."
            )
        if name == "rows" and not ids:
            raise InputError(f"The protocol rows is for rows of token ids, and {source.name} has text. Use documents.")
        if name == "llamacpp" and length < 3:
            raise InputError("llamacpp scores the second half of a window, which needs a --length of at least 3.")
        if name == "llamacpp" and not ids:
            tokenizer.require_llama_cpps_ids(bos=bool(options.get("bos")))
        resolved = pick({**options, "protocol": name, "length": length, "stride": stride}, ScoreOptions)
        reading = Reading(**pick(options, ReadOptions))
        return cls(source=source, tokenizer=tokenizer, options=resolved, reading=reading, ids=ids)

    @property
    def protocol(self) -> Protocol:
        return PROTOCOLS[str(self.options.get("protocol"))]

    @property
    def variations(self) -> dict[str, Any]:
        """The options in force that can change the result, beside protocol, length, dtype and the engine's."""
        apart = ("protocol", "length", "dtype", "engine", "engine_options", "sums_only", "shard_tokens")
        given = dict(self.options) | vars(self.reading)
        given["tokenizer"] = self.options.get("tokenizer") and self.tokenizer.name
        return {name: value for name, value in given.items() if value and name not in apart}

    @property
    def inputs(self) -> list[Source | TokenFile | TokenizerFiles]:
        return [self.ids or self.source, self.tokenizer]

    def windows(self, run: Run) -> Windows:
        vocab = vocabulary_of(run, self.tokenizer)
        tokens = self.tokens(run, vocab)
        windowing, shard_tokens = self.windowing(run, vocab, tokens), self.options.get("shard_tokens") or SHARD_TOKENS
        record = run.step(cut_windows(tokens=tokens.chunks, windowing=windowing, shard_tokens=shard_tokens))
        self._review(run, record.facts, tokens.count + len(windowing.prefix) + len(windowing.suffix))
        documents = None if self.protocol.reads == "stream" else tokens.documents
        return Windows(record, vocab, documents, self.trim(vocab), tokens.columns)

    def trim(self, vocab: Vocabulary) -> int | None:
        """How many ids the softmax is over, unless that is all of the model's."""
        return (self.tokenizer.unpadded or vocab.size) if self.options.get("trim_vocab", False) else None

    def tokens(self, run: Run, vocab: Vocabulary) -> Tokenized:
        source, options, protocol = self.source, self.options, self.protocol
        if self.ids:
            return self._from_token_file(run, self.ids, vocab)
        plain = options.get("plain_specials", False) or protocol.plain_specials
        if protocol.reads == "stream":
            return source_stream(
                run,
                source,
                self.tokenizer,
                self.reading,
                vocab,
                plain_specials=plain,
                needed=self._needed,
                detokenize=options.get("detokenize"),
                drop_final_newline=protocol.drop_final_newline,
            )
        return document_tokens(
            run,
            source,
            self.tokenizer,
            self.reading,
            examples=protocol.reads == "examples",
            plain_specials=plain,
            limit=options.get("limit"),
            detokenize=options.get("detokenize"),
        )

    def windowing(self, run: Run, vocab: Vocabulary, tokens: Tokenized) -> Windowing:
        options, name = self.options, self.tokenizer.name
        bos = vocab.eos if vocab.bos is None else vocab.bos
        if options.get("bos", False) or options.get("protocol") == "rolling":
            if bos is None:
                raise InputError(f"{name} has neither BOS nor EOS to start with. Use --protocol documents, no --bos.")
            if vocab.bos is None:
                run.warn(f"{name} has no BOS, so EOS (id {bos}) stands in for it.")
        if options.get("eos", False) and vocab.eos is None:
            raise InputError(f"{name} has no EOS token. Drop --eos.")
        as_it_stands = self.ids is not None
        return Windowing(
            protocol=str(options["protocol"]),
            length=options["length"] or 0,
            stride=options.get("stride"),
            limit=options.get("limit"),
            add_bos=options.get("bos", False),
            add_eos=options.get("eos", False),
            bos=bos,
            eos=vocab.eos,
            prefix=() if as_it_stands else tuple(vocab.prefix),
            suffix=tuple(vocab.suffix) if tokens.complete and not as_it_stands else (),
        )

    @property
    def _needed(self) -> int | None:
        """How many tokens of a stream the windows up to the limit take."""
        limit, length = self.options.get("limit"), self.options.get("length")
        if self.protocol.reads != "stream" or not limit or not length:
            return None
        return (limit - 1) * (self.options.get("stride") or length) + length

    def _from_token_file(self, run: Run, ids: TokenFile, vocab: Vocabulary) -> Tokenized:
        by_document = self.protocol.reads != "stream"
        record = token_file_tokens(
            run,
            ids,
            vocab,
            self.reading,
            token_dtype=self.options.get("token_dtype"),
            by_document=by_document,
            limit=self.options.get("limit") if by_document else None,
            needed=self._needed,
        )
        if record.facts["mask_problem"]:
            raise InputError(record.facts["mask_problem"])
        if ids.is_flat and ids.has_documents and not by_document:
            run.warn(f"{ids.name}: its documents are scored as one stream. --protocol documents scores each alone.")
        if self.protocol.reads == "examples" and not record.facts["labelled"]:
            raise InputError(
                f"{self.source.name} has no labels or mask, so nothing marks the responses. Drop --protocol."
            )
        return Tokenized(record.pieces, True, record.output, record.facts["columns"])

    def _review(self, run: Run, facts: dict[str, Any], tokens: int) -> None:
        name, length = self.source.name, self.options.get("length")
        dropped = [counted(count, "{row|rows} " + reason) for reason, count in facts["dropped"].items()]
        if not facts["tokens"]:
            if self.protocol.reads != "stream":
                cause = f"Dropped: {', '.join(dropped)}." if dropped else "No document has a token to predict."
                raise InputError(f"{name} has nothing to score. {cause} Check --field and --length, or add --bos.")
            raise InputError(
                f"{name} has {tokens:,} tokens, too few to score one window of {length:,}. "
                "Give more text or a smaller --length, or use --protocol documents."
            )
        if dropped:
            run.warn(f"{name}: dropped {' and '.join(dropped)}.")
        if facts["truncated"]:
            run.warn(
                f"{name}: {facts['truncated']:,} of {facts['documents']:,} documents were cut to {length:,} tokens."
            )
        if facts["double_bos"]:
            doubled = counted(facts["double_bos"], "{window starts|windows start}")
            run.warn(f"{name}: {doubled} with two BOS tokens. --bos keeps only one.")
