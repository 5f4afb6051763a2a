"""The score of a model that is being trained, at one step."""

from dataclasses import replace
from functools import partial

from lossbook.flows.execute import pipeline
from lossbook.flows.inputs import SourceSpec
from lossbook.flows.options.groups import CallbackOptions, Spec, StepOptions
from lossbook.flows.pipelines.gates import check_limits
from lossbook.flows.pipelines.metrics import check_metrics
from lossbook.flows.pipelines.scores import Evaluation, at_step, data_for
from lossbook.flows.run import Run
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.training import Training


@pipeline("eval", CallbackOptions)
def training_pipeline(
    run: Run,
    options: CallbackOptions,
    model: Spec | ModelFiles,
    data: SourceSpec,
    folder: Spec,
    at: StepOptions,
    prepare_only: bool,
) -> None:
    """It is of one experiment with the checkpoints that are saved in `folder`. `prepare_only` stops at the windows."""
    inputs = run.inputs
    path = inputs.path(folder)
    name = f"{at['experiment'] or path.name}@step{at['step']}"
    (placed,) = at_step([replace(inputs.model(model), name=name, training=Training(folder=inputs.origin_of(path)))], at)
    evaluation = Evaluation.of(placed, data_for(inputs, placed, inputs.source(data), options), options)
    check_limits(options)

    def prepare() -> None:
        check_metrics(run, options, evaluation.data, evaluation.data.windows(run), has_kl=False)

    run.job(evaluation.label, prepare if prepare_only else partial(evaluation.report, run, options))
