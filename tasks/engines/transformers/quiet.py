"""Keep the progress bars and warnings of transformers and its quantizers off the terminal, and collect the warnings."""

import importlib
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from transformers.utils.logging import get_logger, warning_once

_one_at_a_time = threading.RLock()  # The settings are the process's, and must be restored in order.


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.heard: list[str] = []
        self._thread = threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        self.hear(record.getMessage())

    def hear(self, message: object, *_: object, **__: object) -> None:
        if threading.get_ident() == self._thread:  # Another may be tokenizing, and its warnings are not this model's.
            self.heard.append(str(message))


@contextmanager
def quiet() -> Iterator[list[str]]:
    """Gives the list of the warnings so far."""
    # The GGUF reader and compressed-tensors draw bars of their own with tqdm, and no setting turns those off.
    bar, logger = importlib.import_module("tqdm").tqdm, get_logger()
    collector = _Collector()
    # GPTQModel prints its log, which would spoil a result in JSON.
    with _one_at_a_time, _warnings_to(collector), redirect_stdout(sys.stderr):
        level, handlers, propagate, start_bar = logger.level, logger.handlers, logger.propagate, bar.__init__

        def start_hidden(self: Any, *args: Any, **options: Any) -> None:
            start_bar(self, *args, **options | {"disable": True})

        warning_once.cache_clear()  # or only the first model of a process would be warned about
        logger.handlers, logger.propagate, bar.__init__ = [collector], False, start_hidden
        logger.setLevel(logging.WARNING)
        try:
            yield collector.heard
        finally:
            logger.removeHandler(collector)  # Another thread may have added a handler, or set the level.
            logger.handlers, logger.propagate, bar.__init__ = handlers + logger.handlers, propagate, start_bar
            if logger.level == logging.WARNING:
                logger.setLevel(level)


@contextmanager
def _warnings_to(collector: _Collector) -> Iterator[None]:
    """`catch_warnings` around the block would also drop the filters that other threads add meanwhile."""
    filters: Any = warnings.filters
    ours = [(action, None, kind, None, 0) for action, kind in (("always", UserWarning), ("ignore", Warning))]
    with warnings.catch_warnings():  # It forgets which warnings have been shown, so that they are heard again.
        filters[:0] = ours
    show, warnings.showwarning = warnings.showwarning, collector.hear
    try:
        yield
    finally:
        filters[:] = [one for one in filters if not any(one is own for own in ours)]
        if warnings.showwarning == collector.hear:
            warnings.showwarning = show
