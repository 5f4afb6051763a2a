"""A project's [calibrations], and the lineage that its [models] declare."""

from dataclasses import replace
from functools import partial

from lossbook.flows.options.groups import CalibOptions, ReadOptions, SetOptions, checked, pick
from lossbook.flows.pipelines.calib import calibration_job
from lossbook.flows.pipelines.register import named_set
from lossbook.flows.pipelines.registration import registration
from lossbook.flows.project.scope import Scope
from lossbook.flows.runner import Job, Runner
from lossbook.store.runs import Entry
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.sources.options import Reading


def set_jobs(scope: Scope, name: str, *, bare: bool = False) -> list[Job]:
    """If `bare`, it writes no file and checks no overlap."""
    table = scope.project.calibrations[name]
    table = table.model_copy(update=dict.fromkeys(("out", "exports", "overlap"))) if bare else table
    options = {**pick(table.options, SetOptions), "name": name}
    if dataset := scope.project.datasets.get(table.data or ""):  # as a spec, which a recipe may add a file name to
        options |= {"data": dataset.source, **pick(dataset.options, ReadOptions)}
    others = [(source, Reading(**reading)) for source, reading in map(scope.data, table.overlap or ())]
    tokenizer = scope.spec(table.tokenizer)
    return [calibration_job(scope.inputs, table.recipe, tokenizer, checked(options, CalibOptions), others)]


def registration_jobs(scope: Scope, name: str) -> list[Job]:
    project, inputs, table = scope.project, scope.inputs, scope.project.models[name]
    if not (table.base or table.calibration or table.tags):
        return []
    is_absent = table.base in scope.models and not scope.models[table.base].ready  # and has said why
    base = inputs.model(scope.spec(table.base)) if table.base and not is_absent else None
    base = replace(base, name=table.base) if base and table.base in project.models else base
    tags = {key: str(value) for key, value in table.tags.items()}

    def work(model: ModelFiles, runner: Runner) -> list[Entry]:
        built = {entry.body["name"] for entry in runner.entries if entry.kind == "calibration"}
        # If its build failed, one of the project's own sets is not there to be named.
        calibration = None if table.calibration in project.calibrations.keys() - built else table.calibration
        used = named_set(runner, inputs, calibration)
        return registration(
            runner, inputs, model, name=model.name, base=base, calibration=used, tags=tags, corrects=False
        )

    return [Job(label=f"register {model.name}", work=partial(work, model)) for model in scope.chosen([name])]
