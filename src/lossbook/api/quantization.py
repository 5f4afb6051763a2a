"""`quantize`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack, overload

from lossbook.api.calls import outcome_of, typed
from lossbook.api.models import RegisteredModel
from lossbook.flows.options.declare import listed
from lossbook.flows.options.groups import Spec
from lossbook.flows.options.quantizers import SCHEME, QuantizeOptions
from lossbook.flows.pipelines.quantize import quantize_pipeline
from lossbook.store.errors import InputError
from lossbook.tasks.sources.paths import absolute


@dataclass(frozen=True, kw_only=True)
class QuantizedModel(RegisteredModel):
    """A row of the view `models`, and where the model is."""

    path: Path
    warnings: list[str]
    cached: bool
    allocation: list[dict[str, Any]] = field(default_factory=list)  # for a size: its rows of the view `allocations`


@overload
def quantize(
    base: Spec,
    tool: str,
    scheme: str | None = None,
    *,
    out: Spec,
    calibration: Spec | None = None,
    name: str | None = None,
    tags: Mapping[str, str] | None = None,
    **options: Unpack[QuantizeOptions],
) -> QuantizedModel: ...


@overload
def quantize(
    base: Spec,
    tool: str,
    scheme: list[str] | tuple[str, ...],
    *,
    out: Spec,
    calibration: Spec | None = None,
    name: str | None = None,
    tags: Mapping[str, str] | None = None,
    **options: Unpack[QuantizeOptions],
) -> list[QuantizedModel]: ...


def quantize(
    base: Spec,
    tool: str,
    scheme: str | list[str] | tuple[str, ...] | None = None,
    *,
    out: Spec,
    calibration: Spec | None = None,
    name: str | None = None,
    tags: Mapping[str, str] | None = None,
    **options: Unpack[QuantizeOptions],
) -> QuantizedModel | list[QuantizedModel]:
    """Quantize with "llama.cpp", "llm-compressor" or "command". `calibration` is a set's file or name, or a recipe.

    A list of schemes gives a list of models. In place of a scheme, `size` and `holdout` choose each tensor's type.
    """
    outcome = outcome_of(quantize_pipeline, base, tool, scheme, out, calibration, name, tags, **options)
    if len(outcome.delivered) < len(listed(scheme)):
        raise InputError("Two of the schemes gave the very same bytes. Check that the tool uses its scheme.")
    results = {result.entry.digest: result for result in outcome.of_kind("registration")}
    models = [
        typed(
            QuantizedModel,
            replace(results[row["model_digest"]], row=row),
            path=absolute(str(out).replace(SCHEME, own), Path.cwd()),
        )
        for row, own in zip(outcome.delivered, listed(scheme) or [SCHEME], strict=True)
    ]
    return models if isinstance(scheme, list | tuple) else models[0]
