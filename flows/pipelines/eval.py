"""`eval`: each model's score on a source."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from lossbook.flows.execute import pipeline
from lossbook.flows.inputs import Inputs, SourceSpec
from lossbook.flows.options.declare import listed
from lossbook.flows.options.groups import EvalOptions, Spec
from lossbook.flows.outcome import Outcome
from lossbook.flows.pipelines.gates import check_limits
from lossbook.flows.pipelines.scores import Evaluation, at_step, data_for, named_models
from lossbook.flows.run import Run
from lossbook.flows.run_file import Deliver
from lossbook.store.errors import InputError
from lossbook.store.exports import check_target
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.sources.locate import Source


@pipeline("eval", EvalOptions)
def eval_pipeline(
    run: Run, options: EvalOptions, models: Sequence[Spec | ModelFiles], data: Sequence[SourceSpec]
) -> Deliver:
    inputs, output = run.inputs, ScoreFile(options)
    check_limits(options)
    sources = output.checked_sources(inputs, data)
    evaluations = [
        Evaluation.of(model, data_for(inputs, model, source, options), options)
        for model in at_step(named_models(inputs, models, listed(options.get("name"))), options)
        for source in sources
    ]
    for evaluation in evaluations:
        run.job(evaluation.label, partial(evaluation.report, run, options, hand_out="out" in options))
    return output.write


class ScoreFile:
    """What `--out` and `--unit` ask for."""

    def __init__(self, options: EvalOptions) -> None:
        out, self._unit = options.get("out"), options.get("unit") or "nats"
        self._sums_only = options.get("sums_only")
        self._target = None if out is None else Path(out).expanduser().absolute()
        if out is None and self._unit != "nats":
            raise InputError("--unit is for the file that --out writes. Add --out, or drop --unit.")
        if self._target and self._sums_only and self._target.suffix.lower() == ".safetensors":
            raise InputError("--sums-only keeps no per-token values for a matrix. Write .parquet, or drop it.")

    def checked_sources(self, inputs: Inputs, data: Sequence[SourceSpec]) -> list[Source]:
        sources = list({source.name: source for source in map(inputs.source, data)}.values())
        if not sources:
            raise InputError("No source was given. Name one with --data.")
        if self._target:
            read = tuple(file for source in sources for file in source.files)
            check_target(inputs.output(self._target), (".parquet", ".safetensors"), inputs=read)
        return sources

    def write(self, outcome: Outcome) -> None:
        if self._target and not outcome.failures:
            from lossbook.tasks.scoring.score_files import write_scores

            if outcome.accepted:
                raise InputError(f"{self._target.name} would lack a model. Leave that out. {outcome.accepted[0]}")
            scores = [(result.row, outcome.record(result)) for result in outcome.of_kind("score")]
            if self._sums_only:  # a score that was cached may have its tokens too
                scores = [(row, replace(record, pieces=[])) for row, record in scores]
            kl = {one.row["score_id"]: outcome.record(one).pieces[0] for one in outcome.of_kind("comparison")}
            write_scores(outcome.store, scores, kl, self._target, self._unit)
