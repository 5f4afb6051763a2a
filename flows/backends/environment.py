"""What Prefect's client offers no setting for: its hold on logging, and variables that are set while it is at work."""

import contextlib
import importlib
import logging
import os
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

_lock = threading.Lock()
_holders: Counter[str] = Counter()  # runs in several threads overlap, and the last to end restores
_callers: dict[str, str | None] = {}


def import_prefect() -> None:
    """Importing `prefect.main` takes over the root logger and closes every handler. This leaves them as they were."""
    importlib.import_module("prefect.flows")  # most of the time goes here, while other threads may set up their logging
    with _lock:
        if "prefect.main" in sys.modules:
            return
        loggers = map(logging.getLogger, ("", "uvicorn", "fastapi"))
        before = [(one, one.level, one.handlers[:], one.propagate) for one in loggers]
        registries: Any = logging  # `dictConfig` closes the handlers that it finds in these
        listed, named = registries._handlerList[:], dict(registries._handlers)
        registries._handlerList.clear()
        try:
            importlib.import_module("prefect.main")
        finally:
            registries._handlerList[:0] = [reference for reference in listed if reference()]
            registries._handlers.update(named)
            for settings in before:
                _give_back(*settings)


def _give_back(logger: logging.Logger, level: int, handlers: list[logging.Handler], propagate: bool) -> None:
    consoles = [one for one in logger.handlers if one not in handlers and type(one).__module__.startswith("prefect.")]
    if not consoles:
        return
    logger.handlers = handlers + [one for one in logger.handlers if one not in consoles + handlers]
    logger.propagate = propagate
    logger.setLevel(level)
    if logger is logging.root:  # Prefect sets up its console once in a process, so the caller's own flows need it
        prefects = logging.getLogger("prefect")
        for console in consoles:
            console.addFilter(lambda _: prefects.propagate and not logging.root.handlers)
            prefects.addHandler(console)


@contextlib.contextmanager
def no_telemetry() -> Iterator[None]:
    """Prefect reads this when it is imported, and when a flow ends."""
    with _variable("DO_NOT_TRACK", os.environ.get("DO_NOT_TRACK", "1")):
        yield


@contextlib.contextmanager
def no_proxy_on_loopback() -> Iterator[None]:
    """A proxy must see neither the requests to the local server nor the password in them."""
    from urllib.request import getproxies

    hosts = [host for name in ("no_proxy", "NO_PROXY") for host in os.environ.get(name, "").split(",") if host]
    with contextlib.ExitStack() as stack:
        if getproxies().keys() - {"no"} and "*" not in hosts:
            for name in ("no_proxy", "NO_PROXY"):
                stack.enter_context(_variable(name, ",".join(dict.fromkeys([*hosts, "127.0.0.1"]))))
        yield


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    with _lock:
        if not _holders[name]:
            _callers[name] = os.environ.get(name)
        os.environ[name] = value  # each time: a session holds it across calls, and each of those restores it
        _holders[name] += 1
    try:
        yield
    finally:
        with _lock:
            _holders[name] -= 1
            if not _holders[name] and os.environ.get(name) == value:  # or the caller has set it since
                del os.environ[name]
                if (before := _callers[name]) is not None:
                    os.environ[name] = before
