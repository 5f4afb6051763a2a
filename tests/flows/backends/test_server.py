import contextlib
import json
import os
import signal
import socket
import stat
import subprocess

import httpx
import psutil
import pytest

import lossbook
from lossbook.flows.backends import server
from lossbook.store.errors import TransientError

import tiny
from hub_standin import HubStandIn
from processes import LOSSBOOK, ask_prefect, started, task_runs, wait_for

pytestmark = pytest.mark.usefixtures("as_flow")

EVAL = ("eval", "alpha", "--data", "docs.jsonl", "--protocol", "documents")


def last_flow_run(cli):
    return cli.sql("SELECT arg_max(flow_run_id, started_at) AS id FROM runs")[0]["id"]


def tasks_of_last_run(cli):
    """Each task's step, and the state that it ended in."""
    flow_run = last_flow_run(cli)

    def finished():
        found = [(run["name"].split(":")[0].split()[0], run["state_name"]) for run in task_runs(flow_run)]
        return (
            ("publish", "Completed") in found
            and all(state not in ("Running", "Pending") for _, state in found)
            and found
        )

    return wait_for(finished)


@pytest.mark.usefixtures("in_ci")
def test_each_computed_step_is_a_task_and_a_wholly_cached_job_is_one(project, cli):
    cli(*EVAL)
    steps = [
        (step, "Completed")
        for step in ("vocabulary", "read", "tokenize", "cut_windows", "score", "summarize", "publish")
    ]
    assert tasks_of_last_run(cli) == steps
    cli("eval", "beta", "alpha", *EVAL[2:], "--name", "{odd} name", "--name", "old")
    assert tasks_of_last_run(cli) == [*steps[4:6], ("cached", "Cached"), steps[6]]
    only = {"id": {"any_": [last_flow_run(cli)]}}
    (flow_run,) = ask_prefect("flow_runs/filter", flow_runs=only)
    assert (flow_run["state_name"], flow_run["parameters"]["request"]["models"]) == ("Completed", ["beta", "alpha"])
    (table,) = ask_prefect("artifacts/filter", flow_runs=only)
    assert json.loads(table["data"])[0]["model"] == "{odd} name"


def test_a_transient_error_is_retried_and_bad_input_is_not(project, cli, monkeypatch):
    from lossbook.flows.backends import tasks
    from lossbook.tasks.tokenization import chunks

    faults, real = [TransientError("the connection dropped")], chunks.document_chunks

    def flaky(*arguments, **options):
        if faults:
            raise faults.pop()
        return real(*arguments, **options)

    monkeypatch.setattr(chunks, "document_chunks", flaky)
    monkeypatch.setattr(tasks, "perform", tasks.perform.with_options(retry_delay_seconds=0.01))
    cli(*EVAL)
    faults += [lossbook.InputError("bad")] * 2
    cli.refuses(*EVAL, "--force")
    assert len(faults) == 1
    assert ("read", "Failed") in tasks_of_last_run(cli)


def test_the_server_is_on_loopback_behind_a_password_that_reaches_no_file_of_the_store(project, cli, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token := "hf_" + "s3cret" * 6)
    with HubStandIn(project / "hub") as hub:
        hub.use(monkeypatch)
        hub.push("team/alpha", project / "alpha")
        ran = cli("eval", "team/alpha", *EVAL[2:])
    cli("report", "--out", "report.html")
    with server.gate():
        local = server.running()
    assert local.url in cli("server", "status").out
    assert {one.laddr.ip for one in psutil.Process(local.pid).net_connections()} == {"127.0.0.1"}
    assert httpx.post(f"{local.url}/api/flow_runs/filter", trust_env=False).status_code == 401
    assert stat.S_IMODE(server.password_file().stat().st_mode) == 0o600
    files = [*(project / ".lossbook").rglob("*"), project / "report.html", server.folder() / "server.log"]
    everything = (
        b"".join(path.read_bytes() for path in files if path.is_file()) + (ran.err + cli("server", "ui").out).encode()
    )
    assert token.encode() not in everything
    assert server.password_file().read_bytes().split(b":")[1] not in everything


def test_a_hub_name_is_resolved_on_every_run_and_works_offline(project, cli, monkeypatch):
    arguments = ("eval", "team/model", *EVAL[2:])
    with HubStandIn(project / "hub") as hub:
        hub.use(monkeypatch)
        hub.push("team/model", project / "alpha")
        (first,) = cli.json(*arguments)["results"]
        assert cli.json(*EVAL)["results"][0]["score_id"] == first["score_id"]
        hub.push("team/model", project / "beta")
        (second,) = cli.json(*arguments)["results"]
        assert second["score_id"] != first["score_id"]
        hub.stop()
        ran = cli(*arguments)
    assert second["score_id"] in ran.out and "snapshot" in ran.err


def test_a_public_flow_runs_on_the_callers_server_and_the_api_is_a_subflow_there(project, cli):
    from prefect import flow

    from lossbook.flows import eval_flow, local_server

    @flow
    def mine():
        return lossbook.evaluate("beta", "story.txt").perplexity

    with local_server():
        found = eval_flow(["alpha"], "story.txt", {"limit": 2, "name": "a"})
        assert (found["results"][0]["model"], found["results"][0]["tokens"]) == ("a", 126)
        assert mine() > 1
    (child,) = ask_prefect("flow_runs/filter", flow_runs={"id": {"any_": [last_flow_run(cli)]}})
    assert child["parent_task_run_id"]


def test_a_server_that_dies_as_it_starts_costs_no_result_and_no_variable_stays_set(project, cli, monkeypatch):
    monkeypatch.setattr(server, "running", lambda: None)
    monkeypatch.setattr(server, "_start", lambda: server.Server(pid=0, port=port, idle_seconds=1))
    monkeypatch.setenv("LOSSBOOK_HOME", str(project / "home"))
    monkeypatch.delenv("DO_NOT_TRACK")
    with server.gate(), socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        port = dead.getsockname()[1]
        server.password_file().write_text("lossbook:x")
        server._start().announce()
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{port}")
    before = {name: os.environ.get(name) for name in ("no_proxy", "NO_PROXY", "DO_NOT_TRACK")}
    ran = cli(*EVAL)
    assert "did not answer" in ran.err and "server.log" in ran.err
    assert cli.sql("SELECT status, computed, flow_run_id FROM runs") == [
        {"status": "done", "computed": 6, "flow_run_id": None}
    ]
    assert {name: os.environ.get(name) for name in before} == before


@pytest.mark.usefixtures("in_ci")
def test_a_users_own_server_that_is_down_is_named(project, monkeypatch):
    environment = os.environ | {"PREFECT_API_URL": "http://127.0.0.1:9/api", "PREFECT_CLIENT_MAX_RETRIES": "0"}
    ran = subprocess.run([*LOSSBOOK, *EVAL], env=environment, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr.count("\n")) == (1, 1)
    assert "PREFECT_API_URL" in ran.stderr


@pytest.mark.usefixtures("in_ci")
def test_four_first_runs_at_once_share_one_server_that_leaves_by_itself_even_after_a_kill(project, tmp_path, cli):
    environment = os.environ | {"LOSSBOOK_HOME": str(tmp_path / "fresh"), "LOSSBOOK_SERVER_IDLE": "2"}

    def ours():
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                found += [process] if process.environ().get("LOSSBOOK_HOME") == environment["LOSSBOOK_HOME"] else []
        return found

    with contextlib.ExitStack() as stack:
        runs = [stack.enter_context(started([*LOSSBOOK, *EVAL, "--json"], env=environment)) for _ in range(4)]
        holder = stack.enter_context(started([*LOSSBOOK, "server", "ui", "--hold"], env=environment))
        outputs = [run.communicate() for run in runs]
        assert [run.returncode for run in runs] == [0] * 4, outputs
        assert sum(json.loads(out)["steps"]["computed"] for out, _ in outputs) == 6
        assert (
            len([process for process in ours() if "lossbook.flows.backends.server_process" in process.cmdline()]) == 1
        )
        holder.kill()
    assert len(cli.sql("FROM runs")) == 4
    wait_for(lambda: not ours())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.usefixtures("in_ci")
def test_a_signal_stops_the_run_and_keeps_the_finished_shards(project, cli, number):
    (project / "long.txt").write_text(tiny.prose(150_000))
    arguments = ("eval", "alpha", "--data", "long.txt", "--shard-tokens", 2000, "--batch-tokens", 64)
    # A shell starts background jobs with Ctrl-C ignored.
    with started([*LOSSBOOK, *arguments], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as run:
        wait_for(lambda: len(list(project.glob(".lossbook/objects/losses/*/*"))) > 2 or run.poll() is not None)
        run.send_signal(number)
        _, err = run.communicate()
    assert (run.returncode, "Traceback" in err, "Stopped" in err) == (128 + number, False, True), err
    assert cli.sql("SELECT status FROM runs") == [{"status": "stopped"}]
    cli("verify")
    (cached, missing) = (step for step in cli.json(*arguments, "--dry-run")["plan"] if step["step"] == "score")
    assert cached["count"] >= 2 and missing["count"] > 0
