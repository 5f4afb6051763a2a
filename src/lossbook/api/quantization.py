"""`quantize`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from lossbook.api.calls import outcome_of, typed
from lossbook.api.models import RegisteredModel
from lossbook.flows.options.groups import Spec
from lossbook.flows.options.quantizers import QuantizeOptions
from lossbook.flows.pipelines.quantize import quantize_request
from lossbook.tasks.sources.paths import absolute


@dataclass(frozen=True, kw_only=True)
class QuantizedModel(RegisteredModel):
    """A row of the view `models`, and where the model is."""

    path: Path
    warnings: list[str]
    cached: bool


def quantize(
    base: Spec,
    tool: str,
    scheme: str,
    *,
    out: Spec,
    calibration: Spec | None = None,
    name: str | None = None,
    tags: Mapping[str, str] | None = None,
    **options: Unpack[QuantizeOptions],
) -> QuantizedModel:
    """Quantize with "llama.cpp", "llm-compressor" or "command". `calibration` is a set's file or name, or a recipe."""
    request = quantize_request(base, tool, scheme, out=out, calibration=calibration, name=name, tags=tags, **options)
    (result,) = outcome_of(request).of_kind("registration")
    return typed(QuantizedModel, result, path=absolute(str(out), request.base))
