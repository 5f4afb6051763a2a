"""Against minio on loopback."""

import contextlib
import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import lossbook
from lossbook.store import journal
from lossbook.store.folder import Store
from lossbook.store.records import all_records
from lossbook.store.remote import cache, files, objects
from lossbook.store.remote.files import RemoteError
from lossbook.store.runs import RunFile, write_run
from lossbook.store.verify import verify

from processes import LOSSBOOK, started, wait_for
from s3_server import KEY, SECRET, client_environment, free_port, minio, s3_client, slow_proxy
from toy_steps import do, put_text, shout, spell

EVAL = ("eval", "alpha", "--data", "docs.jsonl", "--protocol", "documents", "--shard-tokens", 100)


@pytest.fixture(scope="module")
def port(programs, tmp_path_factory):
    with minio(programs / "minio", tmp_path_factory.mktemp("minio"), port := free_port()):
        s3_client(port).mkdir("team")
        yield port


def point_at(monkeypatch, port):
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    for name, value in client_environment(port).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def url(port, monkeypatch, tmp_path):
    point_at(monkeypatch, port)
    return f"s3://team/{tmp_path.name}"


def filled(folder, words):
    store = Store(folder).create()
    do(store, shout(texts=[put_text(store, "text", f"word {word}") for word in words]))
    return store


def test_a_listing_of_more_than_a_thousand_keys_is_whole(url, tmp_path):
    store, now = Store(tmp_path / "ours").create(), journal.now()
    for number in range(1010):
        run = RunFile(id=str(number), command="x", status="done", started_at=now, finished_at=now, host="", version="")
        write_run(store, run)
    assert lossbook.push(url, store=store.root).runs == 1010
    assert lossbook.push(url, store=store.root).runs == 0
    assert lossbook.pull(url, store=tmp_path / "theirs").runs == 1010


def test_a_large_object_goes_in_parts_and_an_emptied_one_is_damage(url, port, tmp_path):
    store = Store(tmp_path / "ours").create()
    (large,), (small,) = do(store, spell(text="abc", times=objects.BLOCK_BYTES // 2)), do(store, spell(text="d"))
    lossbook.push(url, store=store.root)
    s3_client(port).pipe_file(f"{url}/{small.output.file}", b"")
    assert lossbook.pull(url, store=tmp_path / "theirs").damaged == [small.output.file]
    Store(tmp_path / "theirs").check(large.output)
    assert lossbook.push(url, store=store.root).objects == 1


def test_wrong_credentials_and_a_missing_bucket_are_named_and_no_bucket_is_made(url, port, tmp_path, monkeypatch):
    store = filled(tmp_path / "ours", [1])
    for copy in (lossbook.push, lossbook.pull):
        with pytest.raises(RemoteError, match="no such bucket"):
            copy("s3://absent/cache", store=store.root)
    assert s3_client(port).ls("") == ["team"]
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(RemoteError, match=r"refused access \(SignatureDoesNotMatch.*credentials"):
        lossbook.push(url, store=store.root)


def test_no_checksum_is_sent_that_other_providers_refuse(url, tmp_path, monkeypatch):
    from aiobotocore.httpsession import AIOHTTPSession

    send, headers = AIOHTTPSession.send, []
    monkeypatch.setattr(AIOHTTPSession, "send", lambda self, sent: headers.extend(sent.headers) or send(self, sent))
    lossbook.push(url, store=filled(tmp_path / "ours", [1]).root)
    lossbook.pull(url, store=tmp_path / "theirs")
    assert headers and not [name for name in headers if "checksum" in name.lower() or "trailer" in name.lower()]


def test_eight_pushers_at_once_lose_nothing(url, tmp_path):
    stores = [filled(tmp_path / str(number), range(number, number + 12)) for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert not any(done.damaged for done in pool.map(lambda one: lossbook.push(url, store=one.root), stores))
    done = lossbook.pull(url, store=tmp_path / "all")
    assert (done.records, done.objects, done.damaged, done.notes) == (8 * 12, 19, [], [])


@pytest.mark.parametrize("killed", ["server", "client"])
def test_a_push_that_is_cut_off_resumes(programs, tmp_path, monkeypatch, killed):
    store, port = filled(tmp_path / "ours", range(150)), free_port()
    with minio(programs / "minio", tmp_path / "minio", port) as server, slow_proxy(port, 0.3) as (slow, requests):
        s3_client(port).mkdir("team")
        point_at(monkeypatch, slow)
        with started([*LOSSBOOK, "push", "s3://team", "--store", store.root]) as push:
            wait_for(lambda: sum(request.startswith("PUT") for request in requests) > 70)
            (server if killed == "server" else push).kill()
            error = push.communicate()[1]
    assert killed == "client" or (push.returncode == 1 and "cannot be reached" in error and "Traceback" not in error)
    with minio(programs / "minio", tmp_path / "minio", port := free_port()):
        point_at(monkeypatch, port)
        assert not lossbook.pull("s3://team", store=tmp_path / "theirs").notes  # no record came before its object
        assert lossbook.push("s3://team", store=store.root).objects < 150
        lossbook.pull("s3://team", store=tmp_path / "theirs")
    assert len(list(all_records(theirs := Store(tmp_path / "theirs")))) == 150
    assert len(list(theirs.objects())) == 150 and not verify(theirs).damage


@pytest.mark.parametrize("is_listening", [False, True])
def test_a_closed_port_and_a_mute_server_cost_one_warning(programs, project, cli, monkeypatch, caplog, is_listening):
    monkeypatch.setattr(cache, "PATIENCE_SECONDS", 2)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        point_at(monkeypatch, mute.getsockname()[1] if is_listening else free_port())
        assert len(cli.json(*EVAL[:2], "beta", *EVAL[2:], "--remote", "s3://team", "--upload")["results"]) == 2
    assert caplog.text.count("The remote s3://team") == 1


def test_a_slow_transfer_is_not_taken_for_a_dead_server(url, tmp_path, monkeypatch):
    import time

    from lossbook.store.remote.url import RemoteUrl

    (remote := files.Remote(RemoteUrl.of(url), 2)).open()
    real = remote._fs.pipe_file
    monkeypatch.setattr(remote._fs, "pipe_file", lambda *given: time.sleep(3) or real(*given))
    remote.write("slow", content := bytes(files.QUICK_BYTES + 1))
    assert remote.read("slow", len(content)) == content


@pytest.mark.usefixtures("as_flow")
def test_credentials_in_the_url_reach_no_file_and_no_message(url, project, cli, home, monkeypatch, caplog):
    from lossbook.flows import eval_flow
    from lossbook.flows.backends import server

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-this-one")
    monkeypatch.setenv("LOSSBOOK_DEBUG", "1")
    good, bad = (url.replace("://", f"://{KEY}:{secret}@") for secret in (SECRET, f"{SECRET}x"))
    ran = [cli(*EVAL, "--remote", good, "--upload"), cli("push", bad, status=1), cli("pull", good, "--json")]
    ran += [cli(*EVAL, "--remote", f"{url}?key={KEY}&secret={SECRET}x", "--limit", 3)]
    ran += [cli(*EVAL, "--remote", f"simplecache::{good}", "--store", "new")]
    assert " 0 steps computed" in f" {ran[-1].err}".replace("\n", " ")
    with server.local_server():
        eval_flow(["alpha"], "story.txt", {"remote": good, "length": 16})
    texts = [caplog.text.encode(), *(f"{one.out}{one.err}".encode() for one in ran)]
    texts += [path.read_bytes() for folder in (project, home) for path in folder.rglob("*") if path.is_file()]
    assert not [text[:300] for text in texts if b"lossbook-test" in text]


def test_workers_with_stores_of_their_own_work_through_the_remote(url, project, cli, tmp_path, monkeypatch):
    """The workers cannot see the models either: /proc/self/cwd is another folder for each process."""
    monkeypatch.setattr("lossbook.store.remote.cache.PATIENCE_SECONDS", 60)  # else a busy machine goes on without it
    dask, quiet = [sys.executable, "-m", "dask"], {"stdout": -3, "stderr": -3}
    loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    compare = ("compare", "/proc/self/cwd/alpha", "/proc/self/cwd/beta", *EVAL[2:])
    (alone,) = cli.json(*compare, "--store", "alone")["results"]
    with contextlib.ExitStack() as stack:
        file = project / "dask.json"
        stack.enter_context(started([*dask, "scheduler", "--port", 0, "--scheduler-file", file, *loopback], **quiet))
        address = json.loads(wait_for(lambda: file.exists() and file.read_text()))["address"]
        for name in ("one", "two"):
            (folder := tmp_path / name).mkdir()
            command = [*dask, "worker", address, "--no-nanny", "--nthreads", 1, *loopback]
            stack.enter_context(started(command, cwd=folder, env=os.environ | {"LOSSBOOK_STORE": "own"}, **quiet))
        from distributed import Client

        with Client(address, set_as_default=False) as client:
            client.wait_for_workers(2)
        spread = (*compare, "--dask", address, "--remote", url)
        assert "--upload-weights" in cli(*spread, "--upload", status=2).err
        (row,) = cli.json(*spread, "--upload-weights")["results"]
    assert (row["score_id"], row["kl_mean"]) == (alone["score_id"], pytest.approx(alone["kl_mean"], rel=1e-4))
    assert all(list(Store(tmp_path / name / "own").objects("divergences")) for name in ("one", "two"))
    assert not list(Store.find().objects("states"))
    cli("verify")
