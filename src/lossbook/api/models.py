"""`register`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Unpack

from lossbook.api.calls import InMemory, outcome_of, typed
from lossbook.api.display import Displayed
from lossbook.flows.options.groups import RegisterOptions, Spec
from lossbook.flows.pipelines.register import register_pipeline
from lossbook.store.errors import InputError


@dataclass(frozen=True, kw_only=True)
class RegisteredModel(Displayed):
    """A row of the view `models`."""

    model: str
    model_digest: str
    parameters: int | None
    size_bytes: int
    bits_per_weight: float | None
    base: str | None
    calibration: str | None
    tags: dict[str, str]


def register(
    model: Any,
    *,
    base: Spec | None = None,
    calibration: Spec | None = None,
    name: str | None = None,
    tags: Mapping[str, str] | None = None,
    version: str | None = None,
    **options: Unpack[RegisterOptions],
) -> RegisteredModel:
    """Record where a model came from. `calibration` is a set's file, name or digest.

    A model in memory needs the `version` that it is scored with, since it has no identity without one.
    """
    if not isinstance(model, str | os.PathLike) and version is None:
        raise InputError("A model in memory can be registered only with version=. Give the one that you score it with.")
    with InMemory() as objects:
        files = objects.model(model, version)
        outcome = outcome_of(register_pipeline, files, base, calibration, name, tags, **options)
    return typed(RegisteredModel, outcome.results[0])
