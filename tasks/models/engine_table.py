"""The engines. To add one, write a module with what `EngineModule` lists, and give it a line here."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, cast

from lossbook.tasks.engines.options import Value
from lossbook.tasks.engines.scorer import LLAMA_CPP, TRANSFORMERS, EngineSpec, Scorer
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.placement import Placement

ENGINES = {
    TRANSFORMERS: "lossbook.tasks.models.engines.transformers",
    LLAMA_CPP: "lossbook.tasks.models.engines.llama_cpp",
}


@dataclass(frozen=True, kw_only=True)
class EngineSetup:
    """One model as an engine will run it."""

    model: ModelFiles
    dtype: str
    placement: Placement
    spec: EngineSpec
    options: dict[str, Value]  # those that can move its result, which tell its row from others
    unused: tuple[str, ...] = ()  # flags that were given, and mean nothing to this engine


class EngineModule(Protocol):
    TAKES: str  # which models, for a message
    DTYPE: str | None  # the one that it computes in, unless the user chooses
    LOADS_QUICKLY: bool  # so that it need not do all its work in one go
    HAS_TOKENIZER: bool  # of its own, which ours is then checked against

    def takes(self, model: ModelFiles) -> bool: ...

    def set_up(
        self, model: ModelFiles, placement: Placement, options: dict[str, Value], flags: Mapping[str, Any]
    ) -> EngineSetup:
        """Without loading it. `options` are this engine's own, and `flags` all the others of the command."""

    def load(self, model: ModelFiles, dtype: str, placement: Placement, spec: EngineSpec) -> tuple[Scorer, object]:
        """The scorer, and the object that holds the weights."""

    def memory(self, model: ModelFiles) -> int:
        """At most, once it is loaded."""


def engine_named(name: str) -> EngineModule:
    return cast(EngineModule, importlib.import_module(ENGINES[name]))


def engine_for(model: ModelFiles, asked: str | None) -> str:
    """transformers scores what the engine that was asked for cannot, such as a quantization's base."""
    return asked if asked and engine_named(asked).takes(model) else TRANSFORMERS
