"""The local server's process: Prefect's own app, and a thread that ends it when nobody has used it for a while.

Both live in one process, so that no kill can leave one without the other.
"""

import gc
import os
import signal
import socket
import sys
import threading
import time
from datetime import UTC, datetime

from lossbook.flows.backends import server

SERVICES = "PREFECT_SERVER_SERVICES_"
HOUSEKEEPING = ("CANCELLATION_CLEANUP", "CLEANUP_RECONCILER", "FOREMAN", "LATE_RUNS", "PAUSE_EXPIRATIONS")
KEEP_RUNS_SECONDS = 30 * 86400  # the store keeps them all
GRACE_SECONDS = 1.5  # lets the recorder write the last task runs


def settings(port: int) -> dict[str, str]:
    home = server.folder() / "prefect"
    return {
        "DO_NOT_TRACK": "1",
        "PREFECT_HOME": str(home),
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_API_AUTH_STRING": server.password_file().read_text(),
        "PREFECT_SERVER_API_HOST": "127.0.0.1",
        "PREFECT_SERVER_API_PORT": str(port),
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": f"http://127.0.0.1:{port}",
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
        # In memory, a lease would be lost with the server, and Prefect stops a run that cannot renew its lease.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
        # Stored events repeat the runs' states, at three times the size of all else. Automations still hear them.
        f"{SERVICES}EVENT_PERSISTER_ENABLED": "false",
        f"{SERVICES}DB_VACUUM_ENABLED": "flow_runs",
        f"{SERVICES}DB_VACUUM_RETENTION_PERIOD": str(KEEP_RUNS_SECONDS),
        f"{SERVICES}TASK_RUN_RECORDER_BATCH_SIZE": "100",
        f"{SERVICES}TASK_RUN_RECORDER_READ_BATCH_SIZE": "100",
        f"{SERVICES}TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
        # At their default pace, these would take a few percent of a core from the scoring.
        **{f"{SERVICES}{name}_LOOP_SECONDS": "60" for name in HOUSEKEEPING},
    }


def stop_when_idle(idle_seconds: float) -> None:
    clients, last_used = server.folder() / "clients", time.time()
    while clients.exists():
        with server.gate():
            # A client that came and went between two looks has still touched the folder.
            last_used = time.time() if server.clients() else max(last_used, clients.stat().st_mtime)
            if time.time() - last_used > max(idle_seconds, GRACE_SECONDS):
                end()  # within the gate, so that no client joins a server that is going
        time.sleep(1)
    end()


def close_earlier_runs(local: server.Server, started: datetime) -> None:
    """Those of commands that were killed, or that outlived the last server. `serve` looks after its own."""
    from prefect import get_client

    from lossbook.flows.backends.dead_runs import mark_crashed, unfinished_runs

    with server.connected(local), get_client(sync_client=True) as client:
        for run in unfinished_runs(client, deployment_id={"is_null_": True}, expected_start_time={"before_": started}):
            mark_crashed(client, run)


def end() -> None:
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(server.STOP_SECONDS)
    os._exit(1)


def main(descriptor: int, idle_seconds: float) -> None:
    listener = socket.socket(fileno=descriptor)
    port = listener.getsockname()[1]
    local, started = server.Server(os.getpid(), port, idle_seconds), datetime.now(UTC)
    local.announce()  # in case its starter was killed before it could
    os.environ.update(settings(port))
    threading.Thread(target=stop_when_idle, args=(idle_seconds,), daemon=True).start()

    gc.disable()  # importing the server makes millions of objects and no garbage
    import uvicorn
    from prefect.server.api.server import create_app

    config = uvicorn.Config(create_app(final=True), log_level="warning", timeout_graceful_shutdown=3)
    gc.freeze()
    gc.enable()
    threading.Thread(target=close_earlier_runs, args=(local, started), daemon=True).start()
    uvicorn.Server(config).run(sockets=[listener])


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
