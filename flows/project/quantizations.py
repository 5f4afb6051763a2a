"""A project's [quantizations] and [[sweeps]], and jobs on models that have yet to be made."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lossbook.flows.options.groups import checked, pick
from lossbook.flows.options.quantizers import QuantizeOptions, QuantizerOptions
from lossbook.flows.options.sweeps import SweepOptions
from lossbook.flows.pipelines.quantization import Quantization
from lossbook.flows.pipelines.quantize import Order, SetMaker, find_set, set_of
from lossbook.flows.pipelines.sweep import sweep_jobs
from lossbook.flows.project.calibrations import set_jobs
from lossbook.flows.project.models import Found
from lossbook.flows.project.scope import Scope
from lossbook.flows.runner import Job
from lossbook.store.errors import InputError, LossbookError
from lossbook.tasks.models.locate import ModelFiles


def quantization_jobs(scope: Scope, name: str) -> list[Job]:
    """It also adds the model to the scope, as a stand-in."""
    table, scope.models[name] = scope.project.quantizations[name], Found(waiting=[name])
    try:
        if not (base := _base(scope, table)):
            return []
        given = {**pick(table.options, QuantizerOptions), "quiet": scope.options.get("quiet")}
        options = checked(given, QuantizeOptions)
        quantization = Quantization.of(scope.inputs, base, table.options["with"], table.scheme, options)
        tags = {key: str(value) for key, value in table.tags.items()}
        order = Order.of(quantization, _set(scope, table.calibration, base), table.out, name, tags)
        scope.orders[name], scope.models[name] = order, Found(ready=[order.stand_in])
    except LossbookError as error:
        raise InputError(f"quantizations.{name}: {error}") from None
    return [order.job()]


def sweep_table_jobs(scope: Scope, table: Any) -> list[Job]:
    try:
        if not (base := _base(scope, table)):
            return []
        given = {**scope.options, **table.options}
        if dataset := scope.project.datasets.get(table.calibration_data or ""):
            given |= {"calibration_data": dataset.source, "calibration_field": table.calibration_field or dataset.field}
            if other := dataset.options.keys() - {"source", "field"}:
                raise InputError(f"its calibration_data is read with {min(other)}. Put that in the recipe's part.")
        data, options = [scope.eval_data(table, base, one) for one in table.data], pick(given, SweepOptions)
        grid = table.options["with"], table.schemes, table.recipes
        return list(sweep_jobs(scope.inputs, base, *grid, data, checked(options, SweepOptions)))
    except InputError as error:
        raise InputError(f"sweeps[{scope.project.sweeps.index(table)}]: {error}") from None


def once_made(scope: Scope, model: ModelFiles, job_for: Callable[[ModelFiles], Job]) -> Job:
    """The job that `job_for` gives for the model. A quantization is made again if weights that it needs are gone."""
    planned = job_for(model)
    if not model.stored:
        return planned
    order, inputs = scope.orders[model.name], {key: one for key, one in planned.inputs.items() if key != "model_digest"}
    return replace(planned, work=lambda runner: job_for(order.model(runner)).work(runner), inputs=inputs)


def _base(scope: Scope, table: Any) -> ModelFiles | None:
    """None if it has failed or waits, and has said so."""
    found = scope.models.get(table.base) or Found(ready=[scope.inputs.model(table.base)])
    if len(found.ready) > 1 or (found.is_empty and not scope.may_wait):
        raise InputError(f"its base {table.base} matches {len(found.ready)} models, and a base is one.")
    return next(iter(found.ready), None)


def _set(scope: Scope, name: str | None, base: ModelFiles) -> SetMaker | None:
    if name is None or name not in scope.project.calibrations:
        return find_set(scope.inputs, name, base, {})
    make = set_of(set_jobs(scope, name, bare=True)[0])
    return lambda runner: (make(runner)[0], [])  # its own job names it
