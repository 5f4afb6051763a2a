"""Putting back the process-wide state that a library call changes, without undoing another thread's work.

What lossbook sets is put back by name. Importing and running torch, transformers and Prefect also draws from `random`
and adds warning filters, which no name tells from the caller's own. That is undone only if they have no other thread.
"""

import contextlib
import csv
import logging
import os
import random
import sys
import threading
import warnings
import weakref
from collections.abc import Iterator

VARIABLES = {
    "DO_NOT_TRACK",
    "HF_HUB_DISABLE_TELEMETRY",
    "LRU_CACHE_CAPACITY",
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY",
    "PYTHONSAFEPATH",
    "TORCHINDUCTOR_CACHE_DIR",
}
# Their threads serve a notebook, a debugger, a progress bar or a queue, and run none of the caller's code.
SERVICES = ("ipykernel.", "IPython.", "zmq.", "debugpy.", "_pydev", "pydevd", "tqdm.", "multiprocessing.queues")

_lock = threading.RLock()
_calls = 0
_restorers = contextlib.ExitStack()
_our_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # left by earlier calls, as Prefect's are


@contextlib.contextmanager
def restore_globals() -> Iterator[None]:
    """A block or a decorator. Calls may nest and overlap: the last to end puts back what the first found."""
    global _calls
    with _lock:
        if not _calls:
            is_alone = not any(map(_may_be_callers, threading.enumerate()))
            _restorers.enter_context(_environment(every_variable=is_alone))
            _restorers.enter_context(_library_settings())
            if is_alone:
                _restorers.enter_context(_unnamed_state())
        _calls += 1
    try:
        yield
    finally:
        with _lock:
            _calls -= 1
            if not _calls:
                _restorers.close()


def _may_be_callers(thread: threading.Thread) -> bool:
    module = getattr(getattr(thread, "_target", None) or thread.run, "__module__", None) or ""
    return not (thread is threading.current_thread() or thread in _our_threads or module.startswith(SERVICES))


@contextlib.contextmanager
def _environment(*, every_variable: bool) -> Iterator[None]:
    before = os.environ.copy()
    yield
    for name in {*before, *os.environ} if every_variable else VARIABLES:
        if name in before:
            os.environ[name] = before[name]
        else:
            os.environ.pop(name, None)


@contextlib.contextmanager
def _library_settings() -> Iterator[None]:
    after_import = {  # what each would be if the caller had imported its module
        ("huggingface_hub.constants", "HF_HUB_DISABLE_TELEMETRY"): any(
            os.environ.get(name, "").upper() in ("1", "ON", "YES", "TRUE")
            for name in ("HF_HUB_DISABLE_TELEMETRY", "DISABLE_TELEMETRY", "DO_NOT_TRACK")
        ),
        ("datasets.config", "HF_UPDATE_DOWNLOAD_COUNTS"): (
            os.environ.get("HF_UPDATE_DOWNLOAD_COUNTS", "AUTO").upper() in ("1", "ON", "YES", "TRUE", "AUTO")
        ),
        ("datasets.config", "USE_PARQUET_EXPORT"): True,
    }
    before = {place: getattr(sys.modules.get(place[0]), place[1], value) for place, value in after_import.items()}
    field_limit, start_method = csv.field_size_limit(), _start_method()
    yield
    for (module, name), value in before.items():
        if module in sys.modules:
            setattr(sys.modules[module], name, value)
    readers = sys.modules.get("lossbook.tasks.sources.options")  # `import lossbook` must not need its libraries
    if readers and csv.field_size_limit() == readers.MAX_ROW_CHARACTERS + 1:
        csv.field_size_limit(field_limit)
    # Making one lock, as tqdm does, fixes the default method, and the caller's `set_start_method` would then raise.
    if start_method is None and (method := _start_method()):
        multiprocessing = sys.modules["multiprocessing"]
        if method == multiprocessing.get_all_start_methods()[0]:
            multiprocessing.set_start_method(None, force=True)


def _start_method() -> str | None:
    ask = getattr(sys.modules.get("multiprocessing"), "get_start_method", None)
    return ask(allow_none=True) if ask else None


@contextlib.contextmanager
def _unnamed_state() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy.random"):
            undo.callback(numpy.set_state, numpy.get_state(legacy=False))
        if torch := sys.modules.get("torch"):
            for generator in (torch.default_generator, *torch.cuda.default_generators):
                undo.callback(generator.set_state, generator.get_state())
        for name in ("transformers", "huggingface_hub", "datasets"):  # each sets up its logger as it is imported
            if isinstance(logger := logging.root.manager.loggerDict.get(name), logging.Logger):
                undo.callback(logger.setLevel, logger.level)
                undo.callback(vars(logger).update, handlers=logger.handlers[:], propagate=logger.propagate)
        filters = list(warnings.filters)
        yield
    if warnings.filters != filters:  # `catch_warnings` would also make each warning show again after every call
        warnings.resetwarnings()
        warnings.filters.extend(filters)  # type: ignore[attr-defined]
    _our_threads.update(filter(_may_be_callers, threading.enumerate()))
