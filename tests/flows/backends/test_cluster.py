import contextlib
import json
import sys

import pytest

from lossbook import LossbookError
from lossbook.flows.backends import cluster
from lossbook.flows.backends.cluster import worker_environments
from lossbook.flows.backends.direct import Work

import tiny
from processes import started, wait_for

pytestmark = pytest.mark.usefixtures("as_flow")

DASK = [sys.executable, "-m", "dask"]
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
EVAL = ("eval", "alpha", "--data", "many.jsonl", "--protocol", "documents", "--shard-tokens", 400)


@pytest.fixture
def alone(project, cli):
    tiny.write_jsonl(project / "many.jsonl", [{"text": tiny.prose(25, seed)} for seed in range(300)])
    return cli.json(*EVAL, "--store", "alone")["results"][0]


def assert_same(cli, row, alone):
    assert row["score_id"] == alone["score_id"]
    ours, theirs = (
        cli.sql("SELECT nll_sum FROM document_nll ORDER BY document", *store) for store in ([], ["--store", "alone"])
    )
    assert [one["nll_sum"] for one in ours] == pytest.approx([one["nll_sum"] for one in theirs], rel=1e-5)
    cli("verify")


@pytest.mark.usefixtures("in_ci")
def test_separate_workers_give_the_one_process_result_also_when_one_is_killed(project, cli, alone):
    from concurrent.futures import ThreadPoolExecutor

    quiet = {"stdout": -3, "stderr": -3}
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            started([*DASK, "scheduler", "--port", 0, "--scheduler-file", "dask.json", *LOOPBACK], **quiet)
        )
        address = json.loads(
            wait_for(lambda: (project / "dask.json").exists() and (project / "dask.json").read_text())
        )["address"]
        command = [*DASK, "worker", address, "--no-nanny", "--nthreads", 1, *LOOPBACK]
        workers = [stack.enter_context(started(command, **quiet)) for _ in range(2)]

        def kill_one_midway():
            wait_for(lambda: len(list(project.glob(".lossbook/objects/losses/*/*"))) >= 3, 90)
            workers[0].kill()
            return len(list(project.glob(".lossbook/objects/losses/*/*")))

        killed = stack.enter_context(ThreadPoolExecutor()).submit(kill_one_midway)
        (row,) = cli.json(*EVAL, "--dask", address)["results"]
    assert killed.result() < len(list(project.glob(".lossbook/objects/losses/*/*")))
    assert_same(cli, row, alone)


@pytest.mark.usefixtures("in_ci")
def test_local_workers_score_and_pass_on_a_clear_error(project, cli, alone):
    (project / "beta" / "config.json").write_text(
        (project / "beta" / "config.json").read_text().replace(": 2,", ": 3,")
    )
    ran = cli(*EVAL[:2], "beta", *EVAL[2:], "--workers", 2, "--json", status=2)
    assert "error: " in ran.err and "beta" in ran.err and "Traceback" not in ran.err
    assert_same(cli, json.loads(ran.out)["results"][0], alone)


@pytest.mark.parametrize(
    ("workers", "gpus", "expected"),
    [
        (2, ["3", "5"], ["3", "5"]),
        (2, ["0", "1", "2", "3"], ["0,2", "1,3"]),
        (3, ["0", "1"], ["0", "1", "0"]),
        (2, [], [None] * 2),
    ],
)
def test_each_local_worker_gets_its_own_gpus_and_share_of_the_cores(workers, gpus, expected):
    found = worker_environments(workers, gpus, cores=12)
    assert [one.get("CUDA_VISIBLE_DEVICES") for one in found] == expected
    assert {one["OMP_NUM_THREADS"] for one in found} == {str(12 // workers)}


@pytest.mark.usefixtures("in_ci")
def test_only_this_user_can_join_a_local_cluster_and_it_fails_once_no_worker_is_left(monkeypatch):
    from distributed import Client

    with cluster.Cluster(None, 1) as local:
        client = local._connected().client
        with pytest.raises((OSError, RuntimeError, TypeError)):
            Client(client.scheduler.address, timeout=2)
        with pytest.raises(OSError):
            Client(client.scheduler.address.replace("tls", "tcp"), timeout=2)
        client.retire_workers(list(client.nthreads()), close_workers=True)
        monkeypatch.setattr(cluster, "WAIT_SECONDS", 1)
        with pytest.raises(LossbookError, match=r"Every Dask worker has died or left.* The last was tls://127\S+: \w"):
            local.run([(None, Work(None, []))], print)
