"""Leaving the caller's process as it was found.

Importing Prefect, torch and transformers, and running them, changes settings that belong to the whole process. They are
noted when the first call begins and put back when the last one ends, so calls may nest and run in several threads.
"""

import contextlib
import csv
import importlib
import logging
import os
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

_lock = threading.RLock()
_calls = 0
_restorers = contextlib.ExitStack()
_loggers: dict[logging.Logger, tuple[Any, ...]] = {}  # as they were


def _flag(*names: str) -> bool:
    return any(os.environ.get(name, "").upper() in ("1", "ON", "YES", "TRUE") for name in names)


# What we set in other libraries, each with the value that it has after a plain import.
_SETTINGS: dict[tuple[str, str], Callable[[], object]] = {
    ("huggingface_hub.constants", "HF_HUB_DISABLE_TELEMETRY"): lambda: _flag(
        "HF_HUB_DISABLE_TELEMETRY", "DISABLE_TELEMETRY", "DO_NOT_TRACK"
    ),
    ("datasets.config", "HF_UPDATE_DOWNLOAD_COUNTS"): lambda: (
        os.environ.get("HF_UPDATE_DOWNLOAD_COUNTS", "AUTO").upper() == "AUTO" or _flag("HF_UPDATE_DOWNLOAD_COUNTS")
    ),
    ("datasets.config", "USE_PARQUET_EXPORT"): lambda: True,
}


@contextlib.contextmanager
def as_guest() -> Iterator[None]:
    """A block, or as a decorator a function, that leaves no trace in the process's settings."""
    global _calls
    with _lock:
        if not _calls:
            for kept in (_library_settings, _environment, _logging, _warnings, _start_method, _python_generator):
                _restorers.enter_context(kept())
        _calls += 1
    try:
        # Beside a training loop in the main thread, winding these back would make it draw the same numbers twice.
        with _numpy_and_torch() if threading.current_thread() is threading.main_thread() else contextlib.nullcontext():
            yield
    finally:
        with _lock:
            _calls -= 1
            _restore_root()  # at once: the calls that go on have things to log
            if not _calls:
                _restorers.close()


@contextlib.contextmanager
def _library_settings() -> Iterator[None]:
    before = {place: getattr(sys.modules.get(place[0]), place[1], None) for place in _SETTINGS}
    field_limit = csv.field_size_limit()
    yield
    csv.field_size_limit(field_limit)
    for (module, name), value in before.items():
        if module in sys.modules:
            setattr(sys.modules[module], name, _SETTINGS[module, name]() if value is None else value)


@contextlib.contextmanager
def _environment() -> Iterator[None]:
    before = dict(os.environ)
    yield
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before.items() - os.environ.items())


@contextlib.contextmanager
def _logging() -> Iterator[None]:
    """A logger that a library makes as it is imported is that library's own, and keeps its settings."""
    configured_by_prefect = map(logging.getLogger, ("uvicorn", "fastapi"))
    for one in (logging.root, *configured_by_prefect, *logging.root.manager.loggerDict.copy().values()):
        if isinstance(one, logging.Logger):
            _loggers[one] = one.level, one.handlers[:], one.filters[:], one.propagate, one.disabled
    # Prefect calls `dictConfig`, which closes every handler in these registries. A closed file would stay closed.
    registries: Any = logging
    listed, named = registries._handlerList[:], dict(registries._handlers)
    registries._handlerList.clear()
    yield
    registries._handlerList[:0] = [reference for reference in listed if reference()]
    registries._handlers.update(named)
    for logger in _loggers:
        _restore(logger)
    _loggers.clear()


def _restore(logger: logging.Logger) -> None:
    level, handlers, filters, logger.propagate, logger.disabled = _loggers[logger]
    logger.handlers, logger.filters = handlers[:], filters[:]
    if logger.level != level:
        logger.setLevel(level)


def _restore_root() -> None:
    """Prefect sets up its console once in a process, so it is kept for the caller's own flows, on Prefect's logger."""
    added = [handler for handler in logging.root.handlers if handler not in _loggers[logging.root][1]]
    _restore(logging.root)
    for handler in added:
        if type(handler).__module__.startswith("prefect."):
            handler.addFilter(lambda _: logging.getLogger("prefect").propagate and not logging.root.handlers)
            logging.getLogger("prefect").addHandler(handler)


@contextlib.contextmanager
def _warnings() -> Iterator[None]:
    # `catch_warnings` would also forget which warnings have been shown, so that each came again after every call.
    filters, show = list(warnings.filters), warnings.showwarning
    yield
    warnings.showwarning = show
    if warnings.filters != filters:
        warnings.resetwarnings()
        warnings.filters.extend(filters)  # type: ignore[attr-defined]


@contextlib.contextmanager
def _start_method() -> Iterator[None]:
    """Making one lock, as tqdm does, fixes the start method, and the caller's `set_start_method` would then raise."""

    def chosen() -> str | None:
        ask = getattr(sys.modules.get("multiprocessing"), "get_start_method", None)
        return ask(allow_none=True) if ask else None

    before = chosen()
    yield
    if chosen() != before:
        sys.modules["multiprocessing"].set_start_method(before, force=True)


@contextlib.contextmanager
def _python_generator() -> Iterator[None]:
    state = random.getstate()
    yield
    random.setstate(state)


@contextlib.contextmanager
def _numpy_and_torch() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if numpy := _imported("numpy.random"):
            stack.callback(numpy.set_state, numpy.get_state(legacy=False))
        if torch := _imported("torch"):
            threads = torch.get_num_threads()
            stack.callback(lambda: torch.get_num_threads() == threads or torch.set_num_threads(threads))
            for generator in (torch.default_generator, *torch.cuda.default_generators):
                stack.callback(generator.set_state, generator.get_state())
        yield


def _imported(name: str) -> Any:
    """The module if it is in use, once another thread that may be importing it has finished."""
    return importlib.import_module(name) if sys.modules.get(name) else None
