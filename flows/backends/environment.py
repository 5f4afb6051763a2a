"""Environment variables that Prefect's client offers no setting for. They are set only while it is at work."""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Iterator

_lock = threading.Lock()
_holders: Counter[str] = Counter()  # runs in several threads overlap, and the last to end restores
_callers: dict[str, str | None] = {}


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
            if not _holders[name]:
                os.environ.pop(name, None)
                if (before := _callers[name]) is not None:
                    os.environ[name] = before
