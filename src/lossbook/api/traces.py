"""`trace`."""

from dataclasses import dataclass
from typing import Any, Unpack

from lossbook.api.calls import InMemory, outcome_of
from lossbook.api.display import Displayed
from lossbook.flows.options.groups import Data, TraceOptions
from lossbook.flows.pipelines.trace import trace_of, trace_pipeline


@dataclass(frozen=True, kw_only=True)
class Position(Displayed):
    window: int
    position: int
    token_id: int
    token: str
    label_id: int | None  # the next token, which this position predicts
    label: str | None
    counts: bool
    nll: float | None


@dataclass(frozen=True, kw_only=True)
class Trace(Displayed):
    protocol: str
    length: int
    index: int
    shapes: list[list[int]]  # of each window's input_ids and labels
    scored: int
    ignored: int
    compared: int  # scored positions that the two losses are the mean of
    loss: float | None
    model_loss: float | None  # from the model's own `labels=`, which llama.cpp does not have
    difference: float | None
    flags: list[str]
    positions: list[Position]
    columns: dict[str, list[str]] | None = None
    engine: str | None = None


def trace(
    model: Any, data: Data, *, index: int = 0, version: str | None = None, **options: Unpack[TraceOptions]
) -> Trace:
    """One document, position by position. With `model=None` and a `tokenizer`, there are no losses."""
    with InMemory() as objects:
        files = None if model is None else objects.model(model, version)
        found = trace_of(outcome_of(trace_pipeline, files, objects.data(data), index=index, **objects.options(options)))
    return Trace(positions=[Position(**row) for row in found.pop("positions")], **found)
