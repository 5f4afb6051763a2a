"""`decode`: a token file back to text."""

from lossbook.flows.execute import pipeline
from lossbook.flows.inputs import SourceSpec
from lossbook.flows.options.groups import DecodeOptions, Spec
from lossbook.flows.pipelines.token_files import token_file_tokens
from lossbook.flows.pipelines.tokenize import SUFFIXES, write_file
from lossbook.flows.pipelines.tokens import vocabulary_of
from lossbook.flows.run import Run
from lossbook.store.errors import InputError
from lossbook.store.exports import check_target
from lossbook.store.records import Record
from lossbook.tasks.formats.token_layout import IDS
from lossbook.tasks.models.locate import TokenizerFiles
from lossbook.tasks.sources.options import Reading
from lossbook.tasks.sources.tokenized import token_file
from lossbook.tasks.steps.token_files import decode


@pipeline("decode", DecodeOptions)
def decode_pipeline(
    run: Run, options: DecodeOptions, file: SourceSpec, tokenizer: Spec | TokenizerFiles, out: Spec
) -> None:
    source, target = run.inputs.source(file), run.inputs.output(out)
    check_target(target, inputs=source.files)
    if not (ids := token_file(source, IDS)):
        raise InputError(f"{source.name} is not a token file. Give a .bin, a .npy or a table with input_ids.")
    if target.suffix.lower() in SUFFIXES:
        raise InputError(f"Decoding gives text, which {target.name} does not suggest. End it with .txt or .jsonl.")
    files = run.inputs.tokenizer(tokenizer)

    def make() -> tuple[Record, None]:
        vocab, as_jsonl = vocabulary_of(run, files), target.suffix.lower() == ".jsonl"
        reading, width = Reading(skip_bad=options.get("skip_bad", False)), options.get("token_dtype")
        rows = token_file_tokens(run, ids, vocab, reading, token_dtype=width, by_document=as_jsonl)
        return run.step(decode(tokens=rows.pieces, tokenizer=files, as_jsonl=as_jsonl)), None

    run.job(run.inputs.name_of(target), lambda: write_file(run, source, ids, files, target, make))
