"""Score language models, build calibration sets and tokenize corpora: cached by content, and queried in SQL."""

import importlib
from typing import TYPE_CHECKING, Any

from lossbook.flows.process_globals import restore_globals
from lossbook.store.errors import InputError, LossbookError

if TYPE_CHECKING:
    from lossbook.api.calibration import CalibrationSet, calibrate
    from lossbook.api.callback import LossbookCallback as LossbookCallback
    from lossbook.api.catalog import connect, sql
    from lossbook.api.checks import Check, check
    from lossbook.api.datasets import ResponseDataset, TokenDataset
    from lossbook.api.filters import Selection
    from lossbook.api.filters import filter as filter
    from lossbook.api.model_cards import model_card
    from lossbook.api.models import RegisteredModel, register
    from lossbook.api.project import Run, run
    from lossbook.api.quantization import QuantizedModel, quantize
    from lossbook.api.remote import Transfer, pull, push
    from lossbook.api.scores import Comparison, Score, compare, evaluate
    from lossbook.api.session import Session
    from lossbook.api.sweeps import Sweep, sweep
    from lossbook.api.tokens import TokenFile, decode, tokenize
    from lossbook.api.traces import Trace, trace
    from lossbook.api.transforms import TransformedData, transform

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
    "Selection",
    "Session",
    "Sweep",
    "TokenDataset",
    "TokenFile",
    "Trace",
    "Transfer",
    "TransformedData",
    "calibrate",
    "check",
    "compare",
    "connect",
    "decode",
    "evaluate",
    "model_card",
    "pull",
    "push",
    "quantize",
    "register",
    "run",
    "sql",
    "sweep",
    "tokenize",
    "trace",
    "transform",
]

# Each name is imported when it is first used, so that a cached call never pays for torch or Prefect.
_MODULES = {
    "calibration": ("CalibrationSet", "calibrate"),
    "project": ("Run", "run"),
    "callback": ("LossbookCallback",),
    "catalog": ("connect", "sql"),
    "filters": ("Selection", "filter"),
    "checks": ("Check", "check"),
    "model_cards": ("model_card",),
    "models": ("RegisteredModel", "register"),
    "quantization": ("QuantizedModel", "quantize"),
    "scores": ("Comparison", "Score", "compare", "evaluate"),
    "remote": ("Transfer", "pull", "push"),
    "session": ("Session",),
    "sweeps": ("Sweep", "sweep"),
    "tokens": ("TokenFile", "decode", "tokenize"),
    "datasets": ("ResponseDataset", "TokenDataset"),
    "traces": ("Trace", "trace"),
    "transforms": ("TransformedData", "transform"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            with restore_globals():  # importing rich draws from `random`
                return getattr(importlib.import_module(f"lossbook.api.{module}"), name)
    raise AttributeError(f"module 'lossbook' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "LossbookCallback", "filter"]  # `import *` must not load transformers, or hide a builtin
