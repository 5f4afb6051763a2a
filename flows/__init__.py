"""Prefect flows that compose the tasks, with the local server, schedules and the Dask runner.

The names in `__all__` are public. They load on first use, since the cached path must not import Prefect.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lossbook.flows.backends.server import local_server
    from lossbook.flows.public import (
        calib_flow,
        compare_flow,
        eval_flow,
        filter_flow,
        project_flow,
        quantize_flow,
        sweep_flow,
        tokenize_flow,
    )

__all__ = [
    "calib_flow",
    "compare_flow",
    "eval_flow",
    "filter_flow",
    "local_server",
    "project_flow",
    "quantize_flow",
    "sweep_flow",
    "tokenize_flow",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'lossbook.flows' has no attribute {name!r}")
    module = "backends.server" if name == "local_server" else "public"
    with importlib.import_module("lossbook.flows.backends.environment").no_telemetry():
        return getattr(importlib.import_module(f"lossbook.flows.{module}"), name)
