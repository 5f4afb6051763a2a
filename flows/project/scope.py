"""What the names in a project file stand for, in one run."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from lossbook.flows.inputs import Inputs
from lossbook.flows.options.groups import ReadOptions, StepOptions, TraceOptions, pick
from lossbook.flows.options.quantizers import RunProjectOptions
from lossbook.flows.pipelines.quantize import Order
from lossbook.flows.pipelines.scores import at_step, data_for
from lossbook.flows.pipelines.windows import EvalData
from lossbook.flows.project.file import Project
from lossbook.flows.project.models import Found, find_models
from lossbook.flows.runner import Job, Runner
from lossbook.store.errors import InputError, LossbookError
from lossbook.store.runs import Entry
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.sources.locate import Source


@dataclass(frozen=True)
class Scope:
    """What cannot be resolved becomes a job that fails, so that it stops nothing else."""

    project: Project
    inputs: Inputs
    options: RunProjectOptions
    may_wait: bool
    models: dict[str, Found] = field(default_factory=dict)  # by the keys of [models] and [quantizations]
    orders: dict[str, Order] = field(default_factory=dict)  # of the quantizations that can be made
    failed: list[Job] = field(default_factory=list)

    def add_model(self, key: str) -> None:
        project, model = self.project, self.project.models[key]
        tokenizes = [one for one in project.evaluations if key in (one.models or [key])]
        tokenizes += [one for one in project.comparisons if key in self.references(one)]
        tokenizes += [one for one in project.filters if key in (one.model, one.reference)]
        tokenizes += [one for one in project.sweeps if key == one.base]
        needs_tokenizer = any(not one.tokenizer for one in tokenizes)
        found = find_models(self.inputs, key, model.path, needs_tokenizer=needs_tokenizer, may_wait=self.may_wait)
        if found.is_empty:
            self.inputs.notes.append(f"models.{key}: nothing matches {model.path} yet.")
        for one, error in found.failed.items():
            self.fail(error, f"models.{key}", model=one)
        try:
            self.models[key] = replace(found, ready=at_step(found.ready, pick(model.options, StepOptions)))
        except InputError as error:
            self.fail(InputError(f"models.{key}: {error}"))
            self.models[key] = replace(found, ready=[], waiting=[key])

    def chosen(self, keys: list[str] | None) -> list[ModelFiles]:
        return [model for key in (self.models if keys is None else keys) for model in self.models[key].ready]

    def references(self, table: Any) -> list[str]:
        """The keys that may be a comparison's reference: with a keyword, those of its own models."""
        return [table.reference] if table.reference in self.project.models else table.models or [*self.project.models]

    def spec(self, name: str) -> str:
        """A key of [models] stands for its path, and anything else for itself."""
        return self.project.models[name].path if name in self.project.models else name

    def data(self, name: str) -> tuple[Source, ReadOptions]:
        """Likewise a key of [datasets], which brings its reading options."""
        dataset = self.project.datasets.get(name)
        if dataset is None:
            return self.inputs.source(name), {}
        try:
            return replace(self.inputs.source(dataset.source), name=name), pick(dataset.options, ReadOptions)
        except InputError as error:
            raise InputError(f"datasets.{name}: {error}") from None

    def scoring(self, table: Any, data: str) -> tuple[Source, dict[str, Any]]:
        """The source, and the options with which a table scores it."""
        source, reading = self.data(data)
        return source, {**table.options, **reading, "tokenizer": table.tokenizer and self.spec(table.tokenizer)}

    def eval_data(self, table: Any, model: ModelFiles, data: str) -> EvalData:
        source, options = self.scoring(table, data)
        return data_for(self.inputs, model, source, pick(options, TraceOptions))

    def attempt(self, make: Callable[..., list[Job]], *arguments: Any) -> list[Job]:
        """The jobs that `make` gives for this scope, or none."""
        try:
            return make(self, *arguments)
        except LossbookError as error:
            self.fail(error)
            return []

    def fail(self, error: LossbookError, label: str = "project", *, model: tuple[str, str] | None = None) -> None:
        """`model` is the name and origin of the one at fault, if any."""

        def work(runner: Runner) -> list[Entry]:
            if model and isinstance(error, InputError):
                runner.unusable.name(*model, str(error))
            raise error

        self.failed.append(Job(label=label, work=work))
