"""A project's tables as what the commands work with: calibration sets, quantizations, filters and sweeps."""

from dataclasses import replace
from functools import partial
from typing import Any

from lossbook.flows.options.declare import checked, pick
from lossbook.flows.options.groups import CalibOptions, FilterOptions, ReadOptions, SetOptions
from lossbook.flows.options.quantizers import SCHEME, MakeOptions, QuantizeOptions, SizeOptions
from lossbook.flows.options.sweeps import SweepOptions
from lossbook.flows.pipelines.filter import Filtering
from lossbook.flows.pipelines.quantization_job import QuantizeRequest, SetMaker
from lossbook.flows.pipelines.quantize import Quantizing, find_set
from lossbook.flows.pipelines.register import named_set
from lossbook.flows.pipelines.registration import registration
from lossbook.flows.pipelines.sets import SetBuild
from lossbook.flows.pipelines.sweep import Grid
from lossbook.flows.project.models import Found
from lossbook.flows.project.scope import Scope
from lossbook.store.errors import InputError, LossbookError
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.sources.options import Reading


def calibration(scope: Scope, name: str, *, bare: bool = False) -> SetBuild:
    """If `bare`, it writes no file and checks no overlap."""
    table = scope.project.calibrations[name]
    table = table.model_copy(update=dict.fromkeys(("out", "exports", "overlap"))) if bare else table
    options = {**pick(table.options, SetOptions), "name": name}
    if dataset := scope.project.datasets.get(table.data or ""):  # as a spec, which a recipe may add a file name to
        options |= {"data": scope.dataset(table.data), **pick(dataset.options, ReadOptions)}
    others = [(source, Reading(**reading)) for source, reading in map(scope.data, table.overlap or ())]
    return SetBuild.of(scope.inputs, table.recipe, scope.spec(table.tokenizer), checked(options, CalibOptions), others)


def register(scope: Scope, name: str) -> None:
    """The lineage that a key of [models] declares."""
    run, project, table = scope.run, scope.project, scope.project.models[name]
    if not (table.base or table.calibration or table.tags):
        return
    is_absent = table.base in scope.models and not scope.models[table.base].ready  # and has said why
    base = scope.inputs.model(scope.spec(table.base)) if table.base and not is_absent else None
    base = replace(base, name=table.base) if base and table.base in project.models else base

    def work(model: ModelFiles) -> None:
        run.wait_for([table.calibration or ""])
        built = {entry.body["name"] for entry in run.done.entries if entry.kind == "calibration"}
        # If its build failed, one of the project's own sets is not there to be named.
        used = named_set(run, None if table.calibration in project.calibrations.keys() - built else table.calibration)
        run.add(
            *registration(run, model, name=model.name, base=base, calibration=used, tags=_tags(table), corrects=False)
        )

    for model in scope.models[name].ready:
        run.job(f"register {model.name}", partial(work, model))


def quantization(scope: Scope, name: str) -> Quantizing | None:
    """Its name then stands for its models in the scope."""
    table, scope.models[name] = scope.project.quantizations[name], Found(waiting=[name])
    try:
        if not (base := _base(scope, table)):
            return None
        given = {**scope.options, **pick(table.options, MakeOptions), **pick(table.options, SizeOptions)}
        request = QuantizeRequest(
            inputs=scope.inputs,
            base=base,
            tool=table.options["with"],
            schemes=table.scheme,
            options=checked(pick(given, QuantizeOptions), QuantizeOptions),
            rows=_set(scope, table.calibration, base),
            holdouts=list(map(scope.data, table.holdout or ())),
            out=table.out,
            name=f"{name}/{SCHEME}" if table.scheme[1:] else name,
            tags=_tags(table),
        )
        scope.made[name] = Quantizing.of(request)
    except LossbookError as error:
        raise InputError(f"quantizations.{name}: {error}") from None
    return scope.made[name]


def grid(scope: Scope, table: Any) -> Grid | None:
    try:
        if not (base := _base(scope, table)):
            return None
        given = {**scope.options, **scope.project.options_of(table)}
        if dataset := scope.project.datasets.get(table.calibration_data or ""):
            given["calibration_data"] = scope.dataset(table.calibration_data)
            given["calibration_field"] = table.calibration_field or dataset.field
            if not dataset.transform and (other := dataset.options.keys() - {"source", "field"}):
                raise InputError(f"its calibration_data is read with {min(other)}. Put that in the recipe's part.")
        data = [scope.eval_data(table, base, one) for one in table.data]
        options = checked(pick(given, SweepOptions), SweepOptions)
        return Grid.of(scope.inputs, base, table.options["with"], table.schemes, table.recipes, data, options)
    except InputError as error:
        raise InputError(f"sweeps[{scope.project.sweeps.index(table)}]: {error}") from None


def filtering(scope: Scope, table: Any) -> Filtering | None:
    keys = [table.model, *filter(None, [table.reference])]
    for key in keys:
        if len(ready := scope.models[key].ready) > 1 or (scope.models[key].is_empty and not scope.may_wait):
            raise InputError(f"models.{key} matches {len(ready)} models, and {table.out} is chosen by one. Correct it.")
    if len(models := scope.given(keys)) < len(keys):  # one has failed or waits, and has said so
        return None
    source, options = scope.scoring(table, table.data)
    return Filtering.of(scope.inputs, models, source, table.out, pick({**scope.options, **options}, FilterOptions))


def find_inputs(scope: Scope, table: Any) -> None:
    """Of an evaluation or a comparison, which have no outputs, and so are looked into only when their turn comes."""
    for name in table.data:
        with scope.run.tolerating():
            scope.data(name)
    if table.tokenizer:
        scope.inputs.tokenizer(scope.spec(table.tokenizer))


def _base(scope: Scope, table: Any) -> ModelFiles | None:
    """None if it has failed or waits, and has said so."""
    found = scope.models.get(table.base) or Found(ready=[scope.inputs.model(table.base)])
    if len(found.ready) > 1 or (found.is_empty and not scope.may_wait):
        raise InputError(f"its base {table.base} matches {len(found.ready)} models, and a base is one.")
    return next(iter(found.ready), None)


def _set(scope: Scope, name: str | None, base: ModelFiles) -> SetMaker | None:
    if name is None or name not in scope.project.calibrations:
        return find_set(scope.inputs, name, base, {})
    build = calibration(scope, name, bare=True)
    return lambda run: replace(build.build(run), entries=())  # its own job names it


def _tags(table: Any) -> dict[str, str]:
    return {key: str(value) for key, value in table.tags.items()}
