"""`Session`."""

import functools
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar, cast

import duckdb

from lossbook.api import (
    calibration,
    catalog,
    filters,
    model_cards,
    models,
    project,
    quantization,
    remote,
    scores,
    sweeps,
    tokens,
    traces,
)
from lossbook.flows import session
from lossbook.flows.options.groups import Spec
from lossbook.flows.process_globals import restore_globals
from lossbook.store.folder import Store

F = TypeVar("F", bound=Callable[..., Any])
MAX_MODEL_BYTES = 2 << 30  # several models stay loaded within this; a larger one stays alone


class _Method(Generic[F]):
    """A plain function as a method, with the same signature."""

    def __init__(self, function: F) -> None:
        self._function = function

    def __get__(self, owner: "Session | None", _: object = None) -> F:
        @functools.wraps(self._function)
        def method(*arguments: Any, **options: Any) -> Any:
            assert owner
            with owner._shared.active():
                return self._function(*arguments, **options | {"store": options.get("store") or owner.store})

        return cast(F, method) if owner else self._function


class Session:
    """The plain functions as methods that share a store, the local Prefect server and the loaded models.

    A model is loaded again only if its files have changed. Leaving the `with` block, or `close`, frees them.
    """

    evaluate = _Method(scores.evaluate)
    compare = _Method(scores.compare)
    calibrate = _Method(calibration.calibrate)
    tokenize = _Method(tokens.tokenize)
    decode = _Method(tokens.decode)
    trace = _Method(traces.trace)
    quantize = _Method(quantization.quantize)
    sweep = _Method(sweeps.sweep)
    filter = _Method(filters.filter)
    sql = _Method(catalog.sql)
    model_card = _Method(model_cards.model_card)
    register = _Method(models.register)
    run = _Method(project.run)
    push = _Method(remote.push)
    pull = _Method(remote.pull)

    def __init__(self, store: Spec | None = None) -> None:
        self.store = Store.find(store).root
        self._shared = session.Session(MAX_MODEL_BYTES)

    def connect(self) -> duckdb.DuckDBPyConnection:
        return catalog.connect(self.store)

    @restore_globals()
    def close(self) -> None:
        self._shared.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
