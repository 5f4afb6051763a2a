"""The local Prefect server: one for the user, shared by all their processes and stores, started when first needed.

Prefect's implicit temporary server costs over ten seconds a run, drops task runs, and is orphaned by a kill. Here all
liveness rests on `flock`, which the system frees however a process ends: the server holds `alive` for as long as it
lives, and each client holds a file in `clients/`.
"""

import contextlib
import fcntl
import json
import os
import platform
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from lossbook.flows.backends.environment import no_proxy_on_loopback, no_telemetry
from lossbook.store.errors import InputError, LossbookError
from lossbook.store.exports import replacing
from lossbook.store.home import user_folder

IDLE_SECONDS = 600
START_SECONDS = 300
ANSWER_SECONDS = 10  # once it has had its time to start
STOP_SECONDS = 20

_in_use: "ContextVar[Server | None]" = ContextVar("in_use", default=None)


@dataclass(frozen=True)
class Server:
    pid: int
    port: int
    idle_seconds: float

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def announce(self) -> None:
        with replacing(folder() / "server.json") as temporary:
            temporary.write_text(json.dumps(vars(self)))


def folder() -> Path:
    # A home may be shared between machines; a server on loopback cannot be.
    return user_folder() / f"server-{platform.node()}"


def password_file() -> Path:
    return folder() / "password"


def hold(path: Path, *, wait: bool = True) -> IO[bytes] | None:
    """Lock `path` until the returned file is closed. None if it is held already and `wait` is false."""
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        file.close()
        return None
    return file


def is_held(path: Path) -> bool:
    file = hold(path, wait=False)
    if file:
        file.close()
    return file is None


@contextlib.contextmanager
def gate() -> Iterator[None]:
    """Starting, stopping and joining the server happen one at a time."""
    (folder() / "clients").mkdir(parents=True, exist_ok=True)
    folder().chmod(0o700)
    with hold(folder() / "gate") or contextlib.nullcontext():
        yield


def clients() -> int:
    """How many processes use the server. Call it within the gate."""
    count = 0
    for path in (folder() / "clients").iterdir():
        if is_held(path):
            count += 1
        else:
            path.unlink(missing_ok=True)
    return count


def running() -> Server | None:
    """Call it within the gate."""
    return Server(**json.loads((folder() / "server.json").read_bytes())) if is_held(folder() / "alive") else None


def users_own_url() -> str | None:
    """The server that the user has pointed Prefect at, in the environment, a profile or a settings file."""
    if url := os.environ.get("PREFECT_API_URL"):
        return url
    home = Path(os.environ.get("PREFECT_HOME", "~/.prefect")).expanduser()
    profiles = Path(os.environ.get("PREFECT_PROFILES_PATH", home / "profiles.toml")).expanduser()
    # Importing Prefect takes seconds, which the server could spend starting. Do it only if it may know of one.
    files = (profiles, Path("prefect.toml"), Path(".env"), Path("pyproject.toml"))
    if "prefect" in sys.modules or any(
        path.is_file() and (path.name == "prefect.toml" or b"prefect" in path.read_bytes().lower()) for path in files
    ):
        from prefect.settings import get_current_settings

        return get_current_settings().api.url
    return None


@contextlib.contextmanager
def lease() -> Iterator[Server | None]:
    """Keep the local server alive, starting it if need be, without waiting for it. None if the user has their own."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(no_telemetry())
        if users_own_url():
            yield None
            return
        mine = folder() / "clients" / secrets.token_hex(8)
        with gate():
            stack.enter_context(hold(mine) or contextlib.nullcontext())
            stack.callback(mine.unlink, missing_ok=True)
            server = running() or _start()
        yield server


@contextlib.contextmanager
def local_server() -> Iterator[Server | None]:
    """Within this block, Prefect uses lossbook's shared local server, unless you have set one of your own."""
    with lease() as server, connected(server):
        if server:
            wait_until_up(server)
        yield server


def revive() -> None:
    """For a client that lives for days: start the server again, on the same port, if it has been killed."""
    with gate():
        if not running():
            _start()


def has_died() -> bool:
    """Whether Prefect is pointed at the local server here, and that is gone."""
    if not _in_use.get():
        return False
    with gate():
        return running() is None


@contextlib.contextmanager
def connected(server: Server | None, *, alone: bool = False) -> Iterator[None]:
    """Point Prefect at the local server, or check that the user's own answers. `alone` says that no worker joins."""
    from prefect import get_client, settings

    if server is None:
        with get_client(sync_client=True) as client:
            if problem := client.api_healthcheck():
                raise LossbookError(
                    f"The server in your PREFECT_API_URL or profile does not answer ({type(problem).__name__}). "
                    "Start it, or unset PREFECT_API_URL to let lossbook run its own."
                )
        yield
        return
    updates: dict[Any, Any] = {
        settings.PREFECT_API_URL: f"{server.url}/api",
        settings.PREFECT_API_AUTH_STRING: password_file().read_text(),
        settings.PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: False,
    }
    updates |= {settings.PREFECT_API_SSL_CERT_FILE: _one_certificate()} if alone else {}
    token = _in_use.set(server)
    try:
        with no_proxy_on_loopback(), settings.temporary_settings(updates):
            yield
    finally:
        _in_use.reset(token)


def _one_certificate() -> str:
    """Each of a run's four clients would take 35 ms to load all the roots, though this server speaks plain HTTP."""
    import certifi

    if not (file := folder() / "unused.pem").exists():
        with gate(), replacing(file) as temporary:
            temporary.write_text("".join(certifi.contents().partition("-----END CERTIFICATE-----")[:2]))
    return str(file)


def is_ready() -> bool:
    """Wait for the local server, if Prefect is pointed at it here."""
    server = _in_use.get()
    return server is None or _answers(server)


def _answers(server: Server) -> bool:
    import http.client

    # The port listens from the first instant, so this one request waits until the server is ready, or is dead.
    starting = (folder() / "server.json").stat().st_mtime + START_SECONDS - time.time()
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=max(starting, ANSWER_SECONDS))
    try:
        connection.request("GET", "/api/health")
        connection.getresponse()
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()
    return True


def wait_until_up(server: Server) -> None:
    if not _answers(server):
        raise LossbookError(f"The local Prefect server does not answer. {remedy()}")


def remedy() -> str:
    return (
        f"If that happens again, {folder() / 'server.log'} says why. "
        "Deleting that folder resets the server, and loses only Prefect's own history."
    )


def stop(*, force: bool = False) -> Server | None:
    """Stop the server, and return what it was."""
    with gate():
        server = running()
        if server and not force and (count := clients()):
            raise LossbookError(f"{count} runs are using the server. Let them finish, or pass --force.")
        if server:
            os.kill(server.pid, signal.SIGTERM)
            deadline = time.monotonic() + STOP_SECONDS
            while running():
                if time.monotonic() > deadline:
                    os.kill(server.pid, signal.SIGKILL)
                time.sleep(0.05)
        return server


def _idle_seconds() -> float:
    text = os.environ.get("LOSSBOOK_SERVER_IDLE") or IDLE_SECONDS
    try:
        return float(text)
    except ValueError:
        raise InputError(f"LOSSBOOK_SERVER_IDLE is {text!r}. Set it to a number of seconds.") from None


def _start() -> Server:
    idle_seconds = _idle_seconds()
    if not password_file().exists() or not password_file().read_text():
        password_file().touch(mode=0o600)
        password_file().write_text(f"lossbook:{secrets.token_urlsafe(24)}")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    environment |= {"LOSSBOOK_HOME": str(user_folder())}
    alive = hold(folder() / "alive")
    assert alive
    with alive, _listen() as listener, (folder() / "server.log").open("wb") as log:
        process = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "lossbook.flows.backends.server_process",
                str(listener.fileno()),
                str(idle_seconds),
            ],
            cwd=folder(),
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=(listener.fileno(), alive.fileno()),
            start_new_session=True,  # so that Ctrl-C in one terminal does not stop the server of all
        )
        server = Server(process.pid, listener.getsockname()[1], idle_seconds)
        server.announce()
    threading.Thread(target=process.wait, daemon=True).start()  # a long-lived client must not keep a zombie
    return server


def _listen() -> socket.socket:
    """On the last port if it is free, so that a bookmark of the UI keeps working."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        return socket.create_server(("127.0.0.1", json.loads((folder() / "server.json").read_bytes())["port"]))
    return socket.create_server(("127.0.0.1", 0))
