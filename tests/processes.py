"""Real processes, for the tests that need them."""

import contextlib
import subprocess
import sys
import time

import httpx

LOSSBOOK = [sys.executable, "-m", "lossbook"]


def wait_for(condition, seconds=120):
    """The first true value of `condition()`. The limit is generous: it only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value


@contextlib.contextmanager
def started(command, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    with subprocess.Popen([str(word) for word in command], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def ask_prefect(route, **body):
    """POST to the local server's API."""
    from lossbook.flows.backends import server

    with server.gate():
        url = server.running().url
    auth = tuple(server.password_file().read_text().split(":"))
    return httpx.post(f"{url}/api/{route}", json=body, auth=auth, trust_env=False, timeout=60).raise_for_status().json()


def task_runs(flow_run_id):
    return ask_prefect("task_runs/filter", flow_runs={"id": {"any_": [flow_run_id]}}, sort="EXPECTED_START_TIME_ASC")
