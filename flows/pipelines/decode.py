"""`decode`: a token file back to text."""

from collections.abc import Iterator
from typing import Any

from lossbook.flows.inputs import Inputs
from lossbook.flows.options.groups import DecodeOptions, Spec, checked
from lossbook.flows.pipelines.token_files import token_file_tokens
from lossbook.flows.pipelines.tokenize import SUFFIXES, file_job
from lossbook.flows.pipelines.tokens import vocabulary_of
from lossbook.flows.request import Request
from lossbook.flows.runner import Job, Runner
from lossbook.store.errors import InputError
from lossbook.store.exports import check_target
from lossbook.store.records import Record
from lossbook.tasks.formats.token_layout import IDS
from lossbook.tasks.models.locate import TokenizerFiles
from lossbook.tasks.sources.locate import Source
from lossbook.tasks.sources.options import Reading
from lossbook.tasks.sources.tokenized import token_file
from lossbook.tasks.steps.token_files import decode


def decode_request(file: Spec | Source, tokenizer: Spec | TokenizerFiles, out: Spec, **given: Any) -> Request:
    options = checked(given, DecodeOptions)

    def jobs(inputs: Inputs) -> Iterator[Job]:
        source, target = inputs.source(file), inputs.output(out)
        check_target(target, inputs=source.files)
        if not (ids := token_file(source, IDS)):
            raise InputError(f"{source.name} is not a token file. Give a .bin, a .npy or a table with input_ids.")
        if target.suffix.lower() in SUFFIXES:
            raise InputError(f"Decoding gives text, which {target.name} does not suggest. End it with .txt or .jsonl.")
        files = inputs.tokenizer(tokenizer)

        def made(runner: Runner) -> tuple[Record, None]:
            vocab, as_jsonl = vocabulary_of(runner, files), target.suffix.lower() == ".jsonl"
            width = options.get("token_dtype")
            try:
                rows = token_file_tokens(runner, ids, vocab, Reading(), token_dtype=width, by_document=as_jsonl)
            except InputError as error:  # this command has no such option
                raise InputError(str(error).replace(", or pass --skip-bad to skip such rows", "")) from None
            return runner(decode(tokens=rows.pieces, tokenizer=files, as_jsonl=as_jsonl)), None

        yield file_job(inputs, source, ids, files, target, made)

    arguments = {"file": file, "tokenizer": tokenizer, "out": out}
    return Request(command="decode", options=options, arguments=arguments, jobs=jobs)
