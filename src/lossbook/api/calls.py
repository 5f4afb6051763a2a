"""What the API's functions share: taking things in memory, running a pipeline, and typing its rows."""

import contextlib
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar

from lossbook.catalog.results import Result
from lossbook.flows.execute import Pipeline
from lossbook.flows.inputs import SourceSpec
from lossbook.flows.options.groups import Data, Spec
from lossbook.flows.outcome import Outcome
from lossbook.flows.process_globals import restore_globals
from lossbook.store.errors import InputError, refuse_secrets
from lossbook.tasks.models.in_memory import model_in_memory, tokenizer_in_memory
from lossbook.tasks.models.locate import ModelFiles, TokenizerFiles
from lossbook.tasks.user_code.transforms import Transformed

T = TypeVar("T")


class InMemory(contextlib.ExitStack):
    """Passes names and paths on as they are, and makes objects known to the run for as long as it is open."""

    def __init__(self) -> None:
        super().__init__()
        self._names: Counter[str] = Counter()
        self.enter_context(restore_globals())  # hashing and saving an object uses its libraries too

    def tokenizer(self, tokenizer: Any) -> Spec | TokenizerFiles:
        return (
            os.fspath(tokenizer)
            if isinstance(tokenizer, str | os.PathLike)
            else self.enter_context(tokenizer_in_memory(tokenizer))
        )

    def data(self, data: Data, name: str | None = None) -> SourceSpec:
        """`name` is what the caller gave as `dataset`."""
        if name is not None:
            refuse_secrets({"dataset": name})
            if not (isinstance(name, str) and name.strip() and name.isprintable()):
                raise InputError(f"dataset is {name!r}. Give a name, as one line of text.")
        if isinstance(data, Transformed):
            return data if name is None else Transformed(data.transform, data.data, data.arguments, name=name)
        if isinstance(data, str | os.PathLike):
            if name is not None:
                raise InputError(f"dataset names data in memory or a transform's rows, and {data} has a name. Drop it.")
            return data
        from lossbook.tasks.sources.in_memory import source_in_memory  # it imports pyarrow

        source = self.enter_context(source_in_memory(data))
        return replace(source, name=name or source.name)

    def options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        tokenizer = options.get("tokenizer")
        return {**options, "tokenizer": None if tokenizer is None else self.tokenizer(tokenizer)}

    def model(self, model: Any, version: str | None) -> Spec | ModelFiles:
        if isinstance(model, str | os.PathLike):
            return model
        files = self.enter_context(model_in_memory(model, version))
        self._names[files.name] += 1  # copies of one model have one name, and would replace each other's rows
        return files if self._names[files.name] == 1 else replace(files, name=f"{files.name} {self._names[files.name]}")


def outcome_of(pipeline: Pipeline, *arguments: Any, **options: Any) -> Outcome:
    if options.get("dry_run"):
        raise InputError("A dry run has no result to return. Use --dry-run on the command line, or lossbook.run().")
    return pipeline(*arguments, **options).or_raise()


def typed(kind: type[T], result: Result, **more: Any) -> T:
    values = result.row | {"cached": result.entry.cached} | more
    return kind(**{field.name: values[field.name] for field in fields(kind) if field.name in values})  # type: ignore[arg-type]
