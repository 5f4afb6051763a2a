"""`tokenize`: token files for trainers."""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path

from lossbook.flows.execute import pipeline
from lossbook.flows.inputs import SourceSpec, name_entry
from lossbook.flows.options.declare import pick
from lossbook.flows.options.groups import ReadOptions, ScoreOptions, Spec, TokenizeOptions
from lossbook.flows.pipelines.tokens import Columns, document_tokens, source_stream, vocabulary_of
from lossbook.flows.pipelines.windows import EvalData
from lossbook.flows.run import Run
from lossbook.store.artifacts import Artifact
from lossbook.store.errors import InputError
from lossbook.store.exports import check_target
from lossbook.store.formatting import counted
from lossbook.store.keys import digest_of
from lossbook.store.records import Record
from lossbook.store.runs import Entry
from lossbook.tasks.models.locate import TokenizerFiles
from lossbook.tasks.sources.formats import format_of
from lossbook.tasks.sources.locate import Source
from lossbook.tasks.sources.options import Reading
from lossbook.tasks.sources.tokenized import token_file
from lossbook.tasks.steps.token_files import write_token_file

SUFFIXES = (".bin", ".parquet", ".safetensors")
EXAMPLE_LENGTH = 2048


@pipeline("tokenize", TokenizeOptions)
def tokenize_pipeline(
    run: Run, options: TokenizeOptions, data: SourceSpec, tokenizer: Spec | TokenizerFiles, out: Spec
) -> None:
    form = "reward" if options.get("reward_model") else options.get("protocol") or "text"
    if (options.get("bos") or options.get("eos")) and form != "responses":
        raise InputError("--bos and --eos are for --protocol responses without --reward-model. Drop them.")
    source, target = run.inputs.source(data), run.inputs.output(out)
    check_target(target, SUFFIXES if form == "text" else SUFFIXES[1:], inputs=source.files)
    if token_file(source, options.get("field")):
        raise InputError(f"{source.name} holds tokens already. Turn it into text first with `lossbook decode`.")
    files = run.inputs.tokenizer(tokenizer)
    make = partial(_token_file, run, source, files, options, form, target.suffix.lower())
    run.job(run.inputs.name_of(target), partial(write_file, run, source, source, files, target, make))


def write_file(
    run: Run,
    source: Source,
    read_as: Artifact,
    tokenizer: TokenizerFiles,
    target: Path,
    make: Callable[[], tuple[Record, Columns]],
) -> None:
    """Write the output of `make` to `target`, and name it. `make` also gives the columns that were read."""
    name, digests = run.inputs.name_of(target), {"dataset_digest": source.digest, "tokenizer_digest": tokenizer.digest}
    run.asking(slot := digest_of(["token_file", name]), digests)
    record, columns = make()
    dropped = " and ".join(itertools.starmap(_dropped, record.facts["dropped"].items()))
    if not record.facts["tokens"]:
        why = f"after dropping {dropped}. Change --length" if dropped else "since its text is empty. Check --field"
        raise InputError(f"Nothing is left of {source.name} to write, {why}.")
    run.warn(*[f"{source.name}: dropped {dropped}."] if dropped else [])
    run.warn(*(f"{source.name}: {note}" for note in record.facts.get("notes", ())))
    run.export(record.output, target)
    body = {"name": name, "dataset": source.name, "tokenizer": tokenizer.name, "size": record.output.size}
    entry = Entry(
        kind="token_file",
        slot=slot,
        digest=record.output.digest,
        record_id=record.id,
        cached=run.is_hit(record),
        body=body
        | digests
        | ({"columns": columns} if columns else {})
        | {"origins": {"name": run.inputs.origin_of(target)}}
        | run.warnings(*source.notes, *tokenizer.notes),
    )
    run.add(name_entry(read_as, source.name), name_entry(tokenizer, tokenizer.name), entry)


def _dropped(what: str, count: int) -> str:
    """`what` starts with "rows" or "tokens"."""
    return counted(count, what.replace("s ", "{|s} ", 1))


def _token_file(
    run: Run, source: Source, tokenizer: TokenizerFiles, options: TokenizeOptions, form: str, suffix: str
) -> tuple[Record, Columns]:
    vocab, reading = vocabulary_of(run, tokenizer), Reading(**pick(options, ReadOptions))
    length = options.get("length") or (None if form == "text" else EXAMPLE_LENGTH)
    narrowest, plain = "uint16" if vocab.size <= 1 << 16 else "uint32", options.get("plain_specials", False)
    if options.get("token_dtype") == "uint16" != narrowest:
        raise InputError(f"{tokenizer.name} has {vocab.size:,} ids, and uint16 ends at 65,535. Drop --token-dtype.")
    # One document of any size is read as a stream, in bounded memory.
    is_stream = form == "text" and [format_of(file) for file in source.files] == ["text"]
    has_separators = form == "text" and not is_stream and (suffix != ".parquet" or length is not None)
    if is_stream:
        tokens = source_stream(run, source, tokenizer, reading, vocab, plain_specials=plain)
    else:
        examples, reward = form != "text", form == "reward"
        tokens = document_tokens(
            run, source, tokenizer, reading, examples=examples, plain_specials=plain, reward_model=reward
        )
    separated = has_separators and tokens.documents is not None and tokens.documents.count > 1
    if separated and vocab.eos is None:
        raise InputError(f"{tokenizer.name} has no EOS to put between documents. Write .parquet, which has rows.")
    windowing = None
    if form == "responses":
        as_scored = pick({**options, "length": length}, ScoreOptions)
        data = EvalData(source=source, tokenizer=tokenizer, options=as_scored, reading=reading)
        windowing = data.windowing(run, vocab, tokens)
    call = write_token_file(
        tokens=tokens.chunks,
        suffix=suffix,
        form=form,
        windowing=windowing,
        length=length,
        specials=[list(vocab.prefix), list(vocab.suffix)],
        separator=vocab.eos if separated else None,
        pad=vocab.eos or 0,
        token_dtype=options.get("token_dtype") or narrowest,
        vocabulary=vocab.digest,
        added_bos=vocab.bos if vocab.bos in vocab.prefix[-1:] else None,
    )
    return run.step(call), tokens.columns
