"""`trace`: exactly which tokens of one document count, and what each costs."""

from collections.abc import Iterator
from typing import Any

from lossbook.flows.inputs import Inputs
from lossbook.flows.options.groups import Spec, TraceOptions, check_least, checked
from lossbook.flows.pipelines.scores import Evaluation, data_for, placement_of
from lossbook.flows.pipelines.tokens import vocabulary_of
from lossbook.flows.pipelines.windows import EvalData
from lossbook.flows.request import Outcome, Request
from lossbook.flows.runner import Job, Runner
from lossbook.store.errors import InputError
from lossbook.store.keys import digest_of
from lossbook.store.runs import Entry
from lossbook.tasks.engines.scorer import TRANSFORMERS
from lossbook.tasks.models.locate import IncompleteCheckpointError, ModelFiles, TokenizerFiles
from lossbook.tasks.sources.locate import Source
from lossbook.tasks.steps.traces import trace


def trace_request(model: Spec | ModelFiles | None, data: Spec | Source, *, index: int = 0, **given: Any) -> Request:
    """With no model, the option `tokenizer` alone decides the positions."""
    check_least("index", index, 0)
    options = checked(given | {"limit": index + 1}, TraceOptions)

    def jobs(inputs: Inputs) -> Iterator[Job]:
        source, files = inputs.source(data), _model_or_tokenizer(inputs, model, options.get("tokenizer"))
        if isinstance(files, ModelFiles):
            traced = data_for(inputs, files, source, options)
            evaluation = Evaluation.of(files, traced, options)
            how, engine = evaluation.how, evaluation.engine.name
            inputs.notes += evaluation.unused_notes
        else:
            traced = EvalData.resolve(source, files, options, model=files.name, context=None)
            how = {"model": None, "dtype": None, "placement": placement_of(options)}
            engine = None

        def work(runner: Runner) -> list[Entry]:
            vocab = vocabulary_of(runner, traced.tokenizer)
            tokens = traced.tokens(runner, vocab)
            trim = (traced.tokenizer.unpadded or vocab.size) if options.get("trim_vocab") else None
            windowing = traced.windowing(runner, vocab, tokens)
            record = runner(
                trace(tokens=tokens.chunks, vocabulary=vocab.table, windowing=windowing, index=index, trim=trim, **how)
            )
            runner.need(record.output)
            for note in record.facts.get("notes") or ():
                runner.note(f"{files.name}: {note}")
            if engine == TRANSFORMERS and trim:
                runner.note("The model's own loss is over all its logits, so --trim-vocab makes the two differ.")
            body = {"protocol": windowing.protocol, "length": windowing.length, "index": index}
            body |= {"columns": tokens.columns or None, "engine": engine}
            slot = digest_of(["trace", record.key])
            return [Entry(kind="trace", slot=slot, digest=record.output.digest, record_id=record.id, body=body)]

        yield Job(label=f"{source.name}, index {index}", work=work)

    arguments = {"model": model, "data": data, "index": index}
    return Request(command="trace", options=options, arguments=arguments, jobs=jobs, deliver=_positions)


def _positions(outcome: Outcome) -> list[dict[str, Any]]:
    from lossbook.tasks.formats.tables import table_rows

    records = (outcome.records[str(entry.record_id)] for entry in outcome.entries if entry.kind == "trace")
    return [row for record in records for row in table_rows(outcome.store, record.output)]


def trace_of(outcome: Outcome) -> dict[str, Any]:
    (entry,) = outcome.entries
    record = outcome.records[str(entry.record_id)]
    positions = outcome.delivered
    scored, (loss, own) = sum(row["counts"] for row in positions), map(record.facts.get, ("loss", "model_loss"))
    return entry.body | {
        "shapes": record.facts["shapes"],
        "scored": scored,
        "ignored": len(positions) - scored,
        "compared": record.facts.get("compared", 0),
        "loss": loss,
        "model_loss": own,
        "difference": None if own is None else loss - own,
        "flags": record.facts["flags"],
        "positions": positions,
    }


def _model_or_tokenizer(inputs: Inputs, model: Any, tokenizer: Any) -> ModelFiles | TokenizerFiles:
    if model is None and tokenizer is None:
        raise InputError("Name a model, or give --tokenizer to see the positions without losses.")
    try:
        return inputs.tokenizer(tokenizer) if model is None else inputs.model(model)
    except IncompleteCheckpointError as error:
        inputs.notes.append(f"There are no losses, because only a tokenizer was found. {error}")
        return inputs.tokenizer(tokenizer or model)
