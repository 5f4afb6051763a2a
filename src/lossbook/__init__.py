"""Score language models, build calibration sets and tokenize corpora: cached by content, and queried in SQL."""

import importlib
from typing import TYPE_CHECKING, Any

from lossbook.store.errors import InputError, LossbookError

if TYPE_CHECKING:
    from lossbook.api.calibration import CalibrationSet, calibrate
    from lossbook.api.catalog import connect
    from lossbook.api.checks import Check, check
    from lossbook.api.datasets import ResponseDataset, TokenDataset
    from lossbook.api.models import RegisteredModel, register
    from lossbook.api.project import Run, run
    from lossbook.api.quantization import QuantizedModel, quantize
    from lossbook.api.scores import Comparison, Score, compare, evaluate
    from lossbook.api.session import Session
    from lossbook.api.tokens import TokenFile, decode, tokenize
    from lossbook.api.traces import Trace, trace

__all__ = [
    "CalibrationSet",
    "Check",
    "Comparison",
    "InputError",
    "LossbookError",
    "QuantizedModel",
    "RegisteredModel",
    "ResponseDataset",
    "Run",
    "Score",
    "Session",
    "TokenDataset",
    "TokenFile",
    "Trace",
    "calibrate",
    "check",
    "compare",
    "connect",
    "decode",
    "evaluate",
    "quantize",
    "register",
    "run",
    "tokenize",
    "trace",
]

# Each name is imported when it is first used, so that a cached call never pays for torch or Prefect.
_MODULES = {
    "calibration": ("CalibrationSet", "calibrate"),
    "project": ("Run", "run"),
    "catalog": ("connect",),
    "checks": ("Check", "check"),
    "models": ("RegisteredModel", "register"),
    "quantization": ("QuantizedModel", "quantize"),
    "scores": ("Comparison", "Score", "compare", "evaluate"),
    "session": ("Session",),
    "tokens": ("TokenFile", "decode", "tokenize"),
    "datasets": ("ResponseDataset", "TokenDataset"),
    "traces": ("Trace", "trace"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"lossbook.api.{module}"), name)
    raise AttributeError(f"module 'lossbook' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
