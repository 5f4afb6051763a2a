"""Score language models, build calibration sets and tokenize corpora: cached by content, and queried in SQL."""

import importlib
from typing import TYPE_CHECKING, Any

from lossbook.store.errors import InputError, LossbookError

if TYPE_CHECKING:
    from lossbook.api.calibrating import CalibrationSet, calibrate
    from lossbook.api.project import Run, run
    from lossbook.api.querying import connect
    from lossbook.api.registering import RegisteredModel, register
    from lossbook.api.scoring import Comparison, Score, compare, evaluate
    from lossbook.api.tokens import TokenFile, decode, tokenize
    from lossbook.api.torch_data import ResponseDataset, TokenDataset
    from lossbook.api.tracing import Trace, trace

__all__ = [
    "CalibrationSet",
    "Comparison",
    "InputError",
    "LossbookError",
    "RegisteredModel",
    "ResponseDataset",
    "Run",
    "Score",
    "TokenDataset",
    "TokenFile",
    "Trace",
    "calibrate",
    "compare",
    "connect",
    "decode",
    "evaluate",
    "register",
    "run",
    "tokenize",
    "trace",
]

# Each name is imported when it is first used, so that a cached call never pays for torch or Prefect.
_MODULES = {
    "calibrating": ("CalibrationSet", "calibrate"),
    "project": ("Run", "run"),
    "querying": ("connect",),
    "registering": ("RegisteredModel", "register"),
    "scoring": ("Comparison", "Score", "compare", "evaluate"),
    "tokens": ("TokenFile", "decode", "tokenize"),
    "torch_data": ("ResponseDataset", "TokenDataset"),
    "tracing": ("Trace", "trace"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"lossbook.api.{module}"), name)
    raise AttributeError(f"module 'lossbook' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
