"""What the names in a project file stand for, in one run."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from lossbook.flows.inputs import Inputs, SourceSpec
from lossbook.flows.options.declare import pick
from lossbook.flows.options.groups import EvalOptions, ReadOptions, StepOptions
from lossbook.flows.options.quantizers import RunProjectOptions
from lossbook.flows.pipelines.quantize import Quantizing
from lossbook.flows.pipelines.scores import at_step, data_for
from lossbook.flows.pipelines.windows import EvalData
from lossbook.flows.project.file import Project
from lossbook.flows.project.models import Found, find_models
from lossbook.flows.run import Run
from lossbook.flows.unusable import files_digest
from lossbook.store.errors import InputError
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.sources.locate import Source
from lossbook.tasks.sources.options import Reading

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Scope:
    """What cannot be found is a failure of the run, and stops nothing else."""

    run: Run
    project: Project
    options: RunProjectOptions
    may_wait: bool
    models: dict[str, Found] = field(default_factory=dict)  # by the keys of [models] and [quantizations]
    made: dict[str, Quantizing] = field(default_factory=dict)  # the quantizations that can be made

    @property
    def inputs(self) -> Inputs:
        return self.run.inputs

    def add_model(self, key: str) -> None:
        project, model = self.project, self.project.models[key]
        tokenizes = [one for one in project.evaluations if key in (one.models or [key])]
        tokenizes += [one for one in project.comparisons if key in self.references(one)]
        tokenizes += [one for one in project.filters if key in (one.model, one.reference)]
        tokenizes += [one for one in project.sweeps if key == one.base]
        needs_tokenizer = any(not one.tokenizer for one in tokenizes)
        found = find_models(self.inputs, key, model, needs_tokenizer=needs_tokenizer, may_wait=self.may_wait)
        if found.is_empty:
            self.inputs.notes.append(f"models.{key}: nothing matches {model.path} yet.")
        for (name, origin), error in found.failed.items():
            blamed = None
            if isinstance(error, InputError):
                files = files_digest(Path(origin)) if origin.startswith("/") else ""
                blamed = self.run.unusable.name(name, origin, str(error), **({"files": files} if files else {}))
            self.run.fail(error, name, blamed)
        try:
            self.models[key] = replace(found, ready=at_step(found.ready, pick(model.options, StepOptions)))
        except InputError as error:
            self.run.fail(InputError(f"models.{key}: {error}"))
            self.models[key] = replace(found, ready=[], waiting=[key])

    def given(self, keys: list[str]) -> list[ModelFiles]:
        """The models that these keys of [models] stand for."""
        return [model for key in keys for model in self.models[key].ready]

    def lazy_models(self, key: str) -> list[tuple[str, Callable[[], ModelFiles]]]:
        """The name of each model of a key, and how a job gets it."""
        if key in self.made:
            return [(one.name, partial(one.model, self.run)) for one in self.made[key].models]
        return [(model.name, partial(self.inputs.model, model)) for model in self.models[key].ready]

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
            return replace(self.inputs.source(self.dataset(name)), name=name), pick(dataset.options, ReadOptions)
        except InputError as error:
            raise InputError(f"datasets.{name}: {error}") from None

    def dataset(self, name: str) -> SourceSpec:
        table = self.project.datasets[name]
        reading = Reading(**pick(table.options, ReadOptions))
        return self.inputs.declared(f"datasets.{name}", self.inputs.base, table.source, table, reading, name)

    def scoring(self, table: Any, data: str) -> tuple[Source, dict[str, Any]]:
        """The source, and the options with which a table scores it."""
        source, reading = self.data(data)
        return source, {**table.options, **reading, "tokenizer": table.tokenizer and self.spec(table.tokenizer)}

    def eval_data(self, table: Any, model: ModelFiles, data: str) -> EvalData:
        source, options = self.scoring(table, data)
        return data_for(self.inputs, model, source, pick(options, EvalOptions))

    def each(self, function: Callable[["Scope", T], U | None], items: Iterable[T]) -> list[U]:
        """What the function gives for those of the items that it does not refuse."""
        found = []
        for item in items:
            with self.run.tolerating():
                found.append(function(self, item))
        return [one for one in found if one is not None]

    @contextlib.contextmanager
    def blaming(self, model: ModelFiles) -> Iterator[None]:
        """A refusal within the block puts the model in the view `failures`."""
        try:
            yield
        except InputError as error:
            self.run.unusable.name(model.name, model.origin, str(error), digest=model.digest)
            raise
