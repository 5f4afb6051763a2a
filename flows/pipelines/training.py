"""The score of a model that is being trained, at one step."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lossbook.flows.inputs import Inputs
from lossbook.flows.options.groups import Spec, StepOptions, TraceOptions, checked
from lossbook.flows.pipelines.scores import Evaluation, at_step, data_for
from lossbook.flows.request import Request
from lossbook.flows.runner import Job, Runner
from lossbook.store.runs import Entry
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.training import Training
from lossbook.tasks.sources.locate import Source


def step_request(
    model: Spec | ModelFiles, data: Spec | Source, folder: Spec, at: StepOptions, *, prepare_only: bool, **given: Any
) -> Request:
    """It is of one experiment with the checkpoints that are saved in `folder`. `prepare_only` stops at the windows."""
    options = checked(given, TraceOptions)

    def jobs(inputs: Inputs) -> Iterator[Job]:
        path = inputs.path(folder)
        name = f"{at['experiment'] or path.name}@step{at['step']}"
        (placed,) = at_step(
            [replace(inputs.model(model), name=name, training=Training(folder=inputs.origin_of(path)))], at
        )
        evaluation = Evaluation.of(placed, data_for(inputs, placed, inputs.source(data), options), options)

        def prepare(runner: Runner) -> list[Entry]:
            evaluation.data.windows(runner)
            return []

        yield Job(label=evaluation.data.source.name, work=prepare) if prepare_only else evaluation.job()

    return Request(command="eval", options=options, arguments={"model": model, "data": data, **at}, jobs=jobs)
