"""`quantize`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from lossbook.api.calls import outcome_of, typed
from lossbook.api.models import RegisteredModel
from lossbook.flows.options.groups import Spec
from lossbook.flows.options.quantizers import QuantizeOptions
from lossbook.flows.pipelines.quantize import quantize_pipeline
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
    outcome = outcome_of(quantize_pipeline, base, tool, scheme, out, calibration, name, tags, **options)
    (result,) = outcome.of_kind("registration")
    return typed(QuantizedModel, result, path=absolute(str(out), Path.cwd()))
