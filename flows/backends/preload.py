"""Loading what the first missing step takes, while the server starts."""

import contextlib

from lossbook.store.errors import LossbookError
from lossbook.store.steps import Call
from lossbook.tasks.models import loaded
from lossbook.tasks.models.placement import runs_a_model
from lossbook.tasks.steps.traces import trace


def preload(call: Call) -> None:
    if call.stored_files:  # a model that a step made is there, and checked, only within a step that takes it
        return
    with contextlib.suppress(LossbookError):  # it comes again in the step's task
        if tokenizer := call.arguments.get("tokenizer"):
            loaded.encoder(tokenizer)
        if runs_a_model(call) and call.step is not trace:
            loaded.engine(*(call.arguments[name] for name in ("model", "dtype", "placement", "engine")))
