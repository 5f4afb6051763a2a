"""Any model under transformers, and what the keys of its results must say beside its digest."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lossbook.store.errors import InputError
from lossbook.store.steps import library_version
from lossbook.tasks.engines.options import Value
from lossbook.tasks.engines.scorer import FLOAT32_LOGITS, EngineSpec, Scorer
from lossbook.tasks.engines.transformers.quantizers import DEQUANTIZABLE
from lossbook.tasks.models import loaded
from lossbook.tasks.models.engine_table import EngineSetup
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.placement import Placement, resolve_dtype

TAKES = "all models"
DTYPE = None
LOADS_QUICKLY = False
HAS_TOKENIZER = False


def takes(model: ModelFiles) -> bool:
    return True


def set_up(model: ModelFiles, placement: Placement, options: dict[str, Value], flags: Mapping[str, Any]) -> EngineSetup:
    model.require_window(flags.get("length") or 0)
    dtype = dtype_for(model, placement, flags.get("shared_dtype") or flags.get("dtype"))
    model = replace(model, allow_hub_kernels=bool(flags.get("allow_hub_kernels")))
    spec = engine_spec(model, dtype, options)
    return EngineSetup(model=model, dtype=dtype, placement=placement, spec=spec, options=options)


def load(model: ModelFiles, dtype: str, placement: Placement, spec: EngineSpec) -> tuple[Scorer, object]:
    weights = loaded.module(model, dtype, placement)
    with loaded.precision_for(model):
        return loaded.engine_around(weights, model, placement, spec), weights


def memory(model: ModelFiles) -> int:
    return max(model.size, 4 * (model.parameters or 0))


def dtype_for(model: ModelFiles, placement: Placement, asked: object) -> str:
    if model.digest not in loaded.in_memory:
        return resolve_dtype(str(asked or ""), placement.device, model.checkpoint_dtype)
    if asked not in (None, model.checkpoint_dtype):  # it runs as it is
        raise InputError(f"{model.name} is in memory in {model.checkpoint_dtype}. Convert it, or drop dtype.")
    return str(model.checkpoint_dtype)


def engine_spec(model: ModelFiles, dtype: str = "float32", options: Mapping[str, object] | None = None) -> EngineSpec:
    """For most models in float32 it says nothing. `options` are the user's, as `engine_options` leaves them."""
    logits = [FLOAT32_LOGITS] if dtype in ("bfloat16", "float16") else []
    chosen = sorted((key, str(value).lower()) for key, value in (options or {}).items())
    return EngineSpec(settings=(*_of_checkpoint(model).settings, *logits, *chosen))


def _of_checkpoint(model: ModelFiles) -> EngineSpec:
    if loaded.checkpoint_of(model) is None:
        return EngineSpec()
    if model.allow_hub_kernels:
        return EngineSpec(settings=(("hub_kernels", library_version("kernels")),))
    if (model.base or model).quantization in DEQUANTIZABLE:
        return EngineSpec(settings=(("weights", "dequantized"),))
    return EngineSpec() if model.accounted else EngineSpec(settings=(("checkpoint", "whole"),))
