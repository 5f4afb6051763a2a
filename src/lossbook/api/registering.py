"""`register`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lossbook.api.calling import outcome_of, typed
from lossbook.flows.inputs import Spec
from lossbook.flows.registering import register_request


@dataclass(frozen=True, kw_only=True)
class RegisteredModel:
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
    model: Spec,
    *,
    base: Spec | None = None,
    calibration: Spec | None = None,
    name: str | None = None,
    tags: Mapping[str, str] | None = None,
    **options: Any,
) -> RegisteredModel:
    """Record where a model came from. `calibration` is a set's file, name or digest."""
    request = register_request(model, base=base, calibration=calibration, name=name, tags=tags, **options)
    return typed(RegisteredModel, outcome_of(request).results[0])
