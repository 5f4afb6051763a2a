"""`run`: all that a project file asks for, as the jobs of one flow."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from lossbook.flows.jobs.calib import calibration_job
from lossbook.flows.jobs.compare import Comparison, as_reference, checkpoint_jobs, compared
from lossbook.flows.jobs.filter import filter_job
from lossbook.flows.jobs.quantize import Order, SetMaker, find_set, set_of
from lossbook.flows.jobs.references import keyword_of
from lossbook.flows.jobs.register import named_set
from lossbook.flows.jobs.sweep import sweep_jobs
from lossbook.flows.project.file import FILE_NAME, Project, read_project
from lossbook.flows.project.models import Found, find_models
from lossbook.flows.project.paths import add_paths, report_of
from lossbook.flows.project.quantizations import check_leave, once_made
from lossbook.flows.runtime.inputs import Inputs
from lossbook.flows.runtime.options import (
    CalibOptions,
    CompareOptions,
    FilterOptions,
    ReadOptions,
    SetOptions,
    Spec,
    StepOptions,
    TraceOptions,
    checked,
    pick,
)
from lossbook.flows.runtime.quantizer_options import QuantizeOptions, QuantizerOptions, RunProjectOptions
from lossbook.flows.runtime.request import Outcome, Request
from lossbook.flows.runtime.runner import Job, Runner
from lossbook.flows.runtime.sweep_options import SweepOptions
from lossbook.flows.stages.gates import gated
from lossbook.flows.stages.quantization import Quantization
from lossbook.flows.stages.registration import registration
from lossbook.flows.stages.scores import Evaluation, at_step, data_for, placement_of
from lossbook.flows.stages.windows import EvalData
from lossbook.store.errors import InputError, LossbookError
from lossbook.store.folder import local_folder
from lossbook.store.remote.url import VARIABLE, RemoteUrl
from lossbook.store.runs import Entry
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.sources.locate import Source
from lossbook.tasks.sources.options import Reading


def project_path(path: Spec) -> Path:
    found = Path(path).expanduser().absolute()
    return found / FILE_NAME if found.is_dir() else found


def run_table(project: Project, file: Path, *, has_remote: bool) -> dict[str, Any]:
    """The options in [run]. The user's own remote, also that of the environment, goes before the file's."""
    options = project.run.options if project.run else {}
    if "store" in options:
        options["store"] = file.parent / local_folder(options["store"]).expanduser()
    if (remote := options.pop("remote", None)) is not None and not (has_remote or os.environ.get(VARIABLE)):
        options["remote"] = RemoteUrl.in_file(remote, file)
    return options


def project_request(path: Spec = FILE_NAME, *, may_wait: bool = False, **given: Any) -> Request:
    """Options that are given go before those in the file's [run] table. Its paths are relative to the file.

    With `may_wait`, there will be another run, and a model that is not there yet is left to it.
    """
    file = project_path(path)
    project = read_project(file)
    given = {name: value for name, value in given.items() if value not in (None, False)}
    in_file = run_table(project, file, has_remote="remote" in given)
    if given.keys() & {"dask", "workers"}:
        in_file |= {"dask": None, "workers": None}
    options = checked(in_file | given, RunProjectOptions)
    placement_of(options)  # a wrong device fails the run, not each of its models

    def jobs(inputs: Inputs) -> list[Job]:
        add_paths(inputs.paths, project, file)
        return _Jobs(project, inputs, options, may_wait).all()

    def deliver(outcome: Outcome) -> None:
        if report := report_of(project, file):
            from lossbook.catalog.report.page import write_report

            write_report(outcome.store, report)

    return Request(
        command="run",
        options=options,
        arguments={"project": file},
        jobs=jobs,
        base=file.parent,
        deliver=deliver,
    )


class _Jobs:
    """What cannot be resolved becomes a job that fails, so that it stops nothing else."""

    def __init__(self, project: Project, inputs: Inputs, options: RunProjectOptions, may_wait: bool) -> None:
        self._project, self._inputs, self._options, self._may_wait = project, inputs, options, may_wait
        self._failed: list[Job] = []
        self._orders: dict[str, Order] = {}  # of [quantizations], filled with `_models`

    def all(self) -> list[Job]:
        project = self._project
        first = [job for name in project.calibrations for job in self._attempt(partial(self._calibration, name))]
        first += [job for name in project.models for job in self._attempt(partial(self._registrations, name))]
        first += [self._orders[name].job() for name in self._models if name in self._orders]
        references: list[Job] = []
        rest: list[Job] = []
        last: list[Job] = []  # these need several models, in an order of their own
        for table in project.comparisons:
            for data in table.data:
                if keyword := keyword_of(self._inputs, table.reference, project.models):
                    last += self._attempt(partial(self._checkpoint_jobs, table, keyword, data))
                    continue
                jobs = self._attempt(partial(self._comparison, table, data))
                references, rest = references + jobs[:1], rest + jobs[1:]
        for evaluation in project.evaluations:
            for model in self._chosen(evaluation.models):
                for data in evaluation.data:
                    rest += self._attempt(partial(self._evaluation_job, evaluation, model, data))
        last += [job for table in project.filters for job in self._attempt(partial(self._filter, table))]
        last += [job for table in project.sweeps for job in self._attempt(partial(self._sweep, table))]
        for scoring in project.scorings:
            self._attempt(partial(self._require_models, scoring))
        # Each model's jobs together, so that it loads once. Its comparisons come first: they score it too.
        by_model: dict[str, list[Job]] = {}
        for job in [*references, *rest]:
            by_model.setdefault(job.inputs.get("model_digest") or job.label, []).append(job)
        return [*first, *(job for jobs in by_model.values() for job in jobs), *last, *self._failed]

    @cached_property
    def _models(self) -> dict[str, Found]:
        project, models = self._project, {}
        for key, model in project.models.items():
            tokenizes = [one for one in project.evaluations if key in (one.models or [key])]
            tokenizes += [one for one in project.comparisons if key in self._references(one)]
            tokenizes += [one for one in project.filters if key in (one.model, one.reference)]
            tokenizes += [one for one in project.sweeps if key == one.base]
            needs_tokenizer = any(not one.tokenizer for one in tokenizes)
            found = find_models(self._inputs, key, model.path, needs_tokenizer=needs_tokenizer, may_wait=self._may_wait)
            if found.is_empty:
                self._inputs.notes.append(f"models.{key}: nothing matches {model.path} yet.")
            self._failed += [_failing(f"models.{key}", error, model=one) for one, error in found.failed.items()]
            try:
                models[key] = replace(found, ready=at_step(found.ready, pick(model.options, StepOptions)))
            except InputError as error:
                self._failed.append(_failing("project", InputError(f"models.{key}: {error}")))
                models[key] = replace(found, ready=[], waiting=[key])
        for key, table in project.quantizations.items():
            models[key] = Found(waiting=[key])
            try:
                if order := self._order(key, table, models):
                    self._orders[key], models[key] = order, Found(ready=[order.stand_in])
            except LossbookError as error:
                self._failed.append(_failing("project", InputError(f"quantizations.{key}: {error}")))
        return models

    def _base(self, table: Any, models: dict[str, Found]) -> ModelFiles | None:
        """Of a quantization or a sweep. None if it has failed or waits, and has said so."""
        check_leave(table.options, allowed=bool(self._options.get("allow_commands")))
        found = models.get(table.base) or Found(ready=[self._inputs.model(table.base)])
        if len(found.ready) > 1 or (found.is_empty and not self._may_wait):
            raise InputError(f"its base {table.base} matches {len(found.ready)} models, and a base is one.")
        return next(iter(found.ready), None)

    def _sweep(self, table: Any) -> list[Job]:
        try:
            if not (base := self._base(table, self._models)):
                return []
            given = {**self._options, **table.options}
            if dataset := self._project.datasets.get(table.calibration_data or ""):
                given |= {
                    "calibration_data": dataset.source,
                    "calibration_field": table.calibration_field or dataset.field,
                }
                if other := dataset.options.keys() - {"source", "field"}:
                    raise InputError(f"its calibration_data is read with {min(other)}. Put that in the recipe's part.")
            data, options = [self._eval_data(table, base, one) for one in table.data], pick(given, SweepOptions)
            grid = table.options["with"], table.schemes, table.recipes
            return list(sweep_jobs(self._inputs, base, *grid, data, checked(options, SweepOptions)))
        except InputError as error:
            raise InputError(f"sweeps[{self._project.sweeps.index(table)}]: {error}") from None

    def _order(self, name: str, table: Any, models: dict[str, Found]) -> Order | None:
        if not (base := self._base(table, models)):
            return None
        options = checked(
            {**pick(table.options, QuantizerOptions), "quiet": self._options.get("quiet")}, QuantizeOptions
        )
        quantization = Quantization.of(self._inputs, base, table.options["with"], table.scheme, options)
        tags = {key: str(value) for key, value in table.tags.items()}
        return Order.of(quantization, self._set(table.calibration, base), table.out, name, tags)

    def _set(self, name: str | None, base: ModelFiles) -> SetMaker | None:
        if name is None or name not in self._project.calibrations:
            return find_set(self._inputs, name, base, {})
        make = set_of(self._calibration(name, bare=True)[0])
        return lambda runner: (make(runner)[0], [])  # its own job names it

    def _job(self, model: ModelFiles, job_for: Callable[[ModelFiles], Job]) -> Job:
        return once_made(self._orders[model.name], job_for) if model.stored else job_for(model)

    def _references(self, table: Any) -> list[str]:
        """The keys that may be a comparison's reference: with a keyword, those of its own models."""
        return [table.reference] if table.reference in self._project.models else table.models or [*self._project.models]

    def _chosen(self, keys: list[str] | None) -> list[ModelFiles]:
        return [model for key in (self._models if keys is None else keys) for model in self._models[key].ready]

    def _require_models(self, table: Any) -> list[Job]:
        """A limit that no model was held to has not been met."""
        reference = getattr(table, "reference", None)
        reference = reference if reference in self._models else None
        limits = " and ".join(name for name in table.options if name.startswith("max_"))
        keys = [key for key in table.models or self._models if key != reference]
        if limits and not keys:
            raise InputError(f"There is no model but the reference {reference} to hold to {limits}. Name one.")
        for key in filter(None, [reference, *(keys if limits else ())]):
            if self._models[key].is_empty and not self._may_wait:
                lost = "there is no reference to compare with" if key == reference else f"{limits} cannot be checked"
                raise InputError(f"models.{key}: nothing matches {self._spec(key)}, so {lost}. Correct the path.")
        return []

    def _attempt(self, make: Callable[[], list[Job]]) -> list[Job]:
        try:
            return make()
        except LossbookError as error:
            self._failed.append(_failing("project", error))
            return []

    def _spec(self, name: str) -> str:
        """A key of [models] stands for its path, and anything else for itself."""
        return self._project.models[name].path if name in self._project.models else name

    def _data(self, name: str) -> tuple[Source, ReadOptions]:
        """Likewise a key of [datasets], which brings its reading options."""
        dataset = self._project.datasets.get(name)
        if dataset is None:
            return self._inputs.source(name), {}
        try:
            return replace(self._inputs.source(dataset.source), name=name), pick(dataset.options, ReadOptions)
        except InputError as error:
            raise InputError(f"datasets.{name}: {error}") from None

    def _calibration(self, name: str, *, bare: bool = False) -> list[Job]:
        """If `bare`, it writes no file and checks no overlap."""
        table = self._project.calibrations[name]
        table = table.model_copy(update=dict.fromkeys(("out", "exports", "overlap"))) if bare else table
        options = {**pick(table.options, SetOptions), "name": name}
        if dataset := self._project.datasets.get(table.data or ""):  # as a spec, which a recipe may add a file name to
            options |= {"data": dataset.source, **pick(dataset.options, ReadOptions)}
        others = [(source, Reading(**reading)) for source, reading in map(self._data, table.overlap or ())]
        tokenizer = self._spec(table.tokenizer)
        return [calibration_job(self._inputs, table.recipe, tokenizer, checked(options, CalibOptions), others)]

    def _registrations(self, name: str) -> list[Job]:
        table, inputs = self._project.models[name], self._inputs
        if not (table.base or table.calibration or table.tags):
            return []
        is_absent = table.base in self._models and not self._models[table.base].ready  # and has said why
        base = inputs.model(self._spec(table.base)) if table.base and not is_absent else None
        base = replace(base, name=table.base) if base and table.base in self._project.models else base
        tags = {key: str(value) for key, value in table.tags.items()}

        def work(model: ModelFiles, runner: Runner) -> list[Entry]:
            built = {entry.body["name"] for entry in runner.entries if entry.kind == "calibration"}
            # If its build failed, one of the project's own sets is not there to be named.
            calibration = None if table.calibration in self._project.calibrations.keys() - built else table.calibration
            used = named_set(runner, inputs, calibration)
            return registration(
                runner, inputs, model, name=model.name, base=base, calibration=used, tags=tags, corrects=False
            )

        return [Job(label=f"register {model.name}", work=partial(work, model)) for model in self._chosen([name])]

    def _eval_data(self, table: Any, model: ModelFiles, data: str) -> EvalData:
        source, reading = self._data(data)
        options = pick(
            {**table.options, **reading, "tokenizer": table.tokenizer and self._spec(table.tokenizer)}, TraceOptions
        )
        return data_for(self._inputs, model, source, options)

    def _evaluation_job(self, table: Any, model: ModelFiles, data: str) -> list[Job]:
        if not (table.tokenizer or model.tokenizer):
            error = InputError(f"{model.name} has no tokenizer files. Add them, or give the evaluation a tokenizer.")
            self._failed.append(_failing(model.name, error, model=(model.name, model.origin)))
            return []

        def job(one: ModelFiles) -> Job:
            evaluation = Evaluation.of(one, self._eval_data(table, one, data), self._options)
            return gated(evaluation.job(), evaluation.data, table.options)

        return [self._job(model, job)]

    def _checkpoint_jobs(self, table: Any, keyword: str, data: str) -> list[Job]:
        options, data_of = (
            pick({**self._options, **table.options}, CompareOptions),
            partial(self._eval_data, table, data=data),
        )
        return checkpoint_jobs(self._inputs, keyword, self._chosen(self._references(table)), data_of, options)

    def _filter(self, table: Any) -> list[Job]:
        keys = [table.model, *filter(None, [table.reference])]
        for key in keys:
            if len(ready := self._models[key].ready) > 1 or (self._models[key].is_empty and not self._may_wait):
                raise InputError(
                    f"models.{key} matches {len(ready)} models, and {table.out} is chosen by one. Correct it."
                )
        if len(models := self._chosen(keys)) < len(keys):  # one has failed or waits, and has said so
            return []
        source, reading = self._data(table.data)
        given = {
            **self._options,
            **table.options,
            **reading,
            "tokenizer": table.tokenizer and self._spec(table.tokenizer),
        }
        return [filter_job(self._inputs, models, source, table.out, pick(given, FilterOptions))]

    def _comparison(self, table: Any, data: str) -> list[Job]:
        references = self._chosen([table.reference])
        if len(references) > 1:
            raise InputError(
                f"models.{table.reference} matches {len(references)} models, and a reference is one. Narrow it."
            )
        if not references:  # it has failed or waits, and has said so
            return []
        options = pick({**self._options, **table.options}, CompareOptions)
        reference, others = as_reference(references[0], self._eval_data(table, references[0], data), options), []
        for model in self._chosen(table.models):
            try:
                others += [compared(model, reference, options)] if model.name != reference.model.name else []
            except LossbookError as error:
                self._failed.append(_failing(model.name, error, model=(model.name, model.origin)))
        comparison = Comparison(reference, others, table.options)

        def job_for(model: ModelFiles) -> Job:
            return comparison.job(compared(model, reference, options))

        return [comparison.reference_job(), *(self._job(one.model, job_for) for one in others)]


def _failing(label: str, error: LossbookError, *, model: tuple[str, str] | None = None) -> Job:
    """`model` is the name and origin of the one at fault, if any."""

    def work(runner: Runner) -> list[Entry]:
        if model and isinstance(error, InputError):
            runner.unusable.name(*model, str(error))
        raise error

    return Job(label=label, work=work)
