"""`trace`: exactly which tokens of one document count, and what each costs."""

from typing import Any

from lossbook.flows.execute import pipeline
from lossbook.flows.inputs import Inputs, SourceSpec
from lossbook.flows.options.declare import check_least
from lossbook.flows.options.groups import Spec, TraceOptions
from lossbook.flows.outcome import Outcome
from lossbook.flows.pipelines.scores import Evaluation, data_for, placement_of
from lossbook.flows.pipelines.tokens import vocabulary_of
from lossbook.flows.pipelines.windows import EvalData
from lossbook.flows.run import Run
from lossbook.flows.run_file import Deliver
from lossbook.store.errors import InputError
from lossbook.store.keys import digest_of
from lossbook.store.runs import Entry
from lossbook.tasks.engines.scorer import TRANSFORMERS
from lossbook.tasks.models.locate import IncompleteCheckpointError, ModelFiles, TokenizerFiles
from lossbook.tasks.steps.traces import trace


@pipeline("trace", TraceOptions)
def trace_pipeline(
    run: Run, options: TraceOptions, model: Spec | ModelFiles | None, data: SourceSpec, index: int = 0
) -> Deliver:
    """With no model, the option `tokenizer` alone decides the positions."""
    check_least("index", index, 0)
    inputs, options = run.inputs, {**options, "limit": index + 1}
    source, files = inputs.source(data), _model_or_tokenizer(inputs, model, options.get("tokenizer"))
    if isinstance(files, ModelFiles):
        traced = data_for(inputs, files, source, options)
        evaluation = Evaluation.of(files, traced, options)
        arguments, engine = evaluation.engine_arguments, evaluation.engine.name
        run.note(*evaluation.unused_notes)
    else:
        traced = EvalData.resolve(source, files, options, model=files.name, context=None)
        arguments, engine = {"model": None, "dtype": None, "placement": placement_of(options)}, None

    def work() -> None:
        vocab = vocabulary_of(run, traced.tokenizer)
        tokens, trim = traced.tokens(run, vocab), traced.trim(vocab)
        windowing = traced.windowing(run, vocab, tokens)
        record = run.step(
            trace(
                tokens=tokens.chunks, vocabulary=vocab.table, windowing=windowing, index=index, trim=trim, **arguments
            )
        )
        run.need(record.output)
        for note in record.facts.get("notes") or ():
            run.warn(f"{files.name}: {note}")
        if engine == TRANSFORMERS and trim:
            run.warn("The model's own loss is over all its logits, so --trim-vocab makes the two differ.")
        body = {"protocol": windowing.protocol, "length": windowing.length, "index": index}
        body |= {"columns": tokens.columns or None, "engine": engine}
        slot = digest_of(["trace", record.key])
        run.add(Entry(kind="trace", slot=slot, digest=record.output.digest, record_id=record.id, body=body))

    run.job(f"{source.name}, index {index}", work, is_needed=True)
    return _positions


def _positions(outcome: Outcome) -> list[dict[str, Any]]:
    from lossbook.tasks.formats.tables import table_rows

    records = (outcome.records[str(entry.record_id)] for entry in outcome.entries if entry.kind == "trace")
    return [row for record in records for row in table_rows(outcome.store, record.output)]


def trace_of(outcome: Outcome) -> dict[str, Any]:
    (entry,) = (one for one in outcome.entries if one.kind == "trace")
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
