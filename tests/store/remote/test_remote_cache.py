"""The remote with steps that need no model, against a folder."""

import errno
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from lossbook import InputError
from lossbook.store import journal
from lossbook.store.cache import Cache
from lossbook.store.folder import GoneError, Store
from lossbook.store.records import all_records
from lossbook.store.remote import cache, files, objects, records
from lossbook.store.remote.cache import RemoteCache
from lossbook.store.remote.files import Remote
from lossbook.store.remote.transfer import Push, pull
from lossbook.store.remote.url import RemoteUrl
from lossbook.store.runs import RunFile, write_run
from lossbook.store.verify import verify

from toy_steps import do, put_text, shout, spell

HELLO = spell(text="hello")


@pytest.fixture
def team(tmp_path):
    return tmp_path / "team"


@pytest.fixture
def ours(tmp_path):
    return Store(tmp_path / "ours").create()


@pytest.fixture
def theirs(tmp_path):
    return Store(tmp_path / "theirs").create()


def pushed(store, url, **options):
    return Push(store=store, remote=Remote(RemoteUrl.of(url), 30), **options).everything()


def pulled(store, url, **options):
    (remote := Remote(RemoteUrl.of(url), 30)).open()
    return pull(store, remote, lambda run: None, **options)


def reading(store, url, *, upload=False, **policy):
    remote = RemoteCache(RemoteUrl.of(url), store, upload=upload)
    return Cache(replace(store, fetch=remote.fetch), "reader", remote=remote, **policy)


def shouts(store, count):
    return shout(texts=[put_text(store, "text", f"word {index}") for index in range(count)])


def rewrite(path, change):
    """Under the name that its new bytes deserve."""
    content = change(json.loads(path.read_bytes()))
    content = content if isinstance(content, bytes) else journal.encoded(content)
    path.unlink()
    path.with_name(f"{path.name.partition('-')[0]}-{journal.id_for(content)}.json").write_bytes(content)


def counted(monkeypatch, method):
    calls, real = [], getattr(Remote, method)
    monkeypatch.setattr(Remote, method, lambda *given, **more: calls.append(given[1]) or real(*given, **more))
    return calls


def test_many_items_cost_one_listing_and_one_pack_and_only_those_asked_for_are_kept(ours, theirs, team, monkeypatch):
    do(theirs, call := shouts(theirs, 40))
    pushed(theirs, team)
    listings, reads = counted(monkeypatch, "sizes"), counted(monkeypatch, "read")
    assert len(reading(ours, team).look_up(call.split()[5:35])) == 30
    assert len(listings) == 1 and [name.partition("/")[0] for name in reads] == ["remote.json", "packs"]
    assert len(list(all_records(ours))) == 30 and not list(ours.objects()) and not verify(ours).damage


def test_partly_shared_work_is_found_even_without_its_pack(ours, theirs, team):
    calls = shouts(theirs, 30).split()
    Cache(theirs, "first").perform(calls[3::2])
    pushed(theirs, team)
    next(team.glob("packs/*/*")).write_bytes(b"nonsense")
    assert reading(ours, team).look_up(calls).keys() == {call.key for call in calls[3::2]}


def test_the_newest_record_answers_and_force_asks_nothing(ours, theirs, team):
    for force in (False, True):
        newest = do(theirs, call := shouts(theirs, 3), force=force)
        pushed(theirs, team)
    assert not reading(ours, team, force=True).look_up(call.split())
    assert {one.id for one in reading(ours, team).look_up(call.split()).values()} == {one.id for one in newest}


def test_another_librarys_result_is_named_and_taken_only_when_asked(ours, theirs, team):
    do(theirs, HELLO)
    pushed(theirs, team)
    newer = replace(HELLO, libraries={"words": "2"})
    assert not (strict := reading(ours, team)).look_up([newer])
    assert "--reuse-across-versions" in strict.why_missing(newer)
    assert reading(ours, team, across_versions=True).look_up([newer])


@pytest.mark.parametrize("content", [b"jello", b"he", b"", None])
def test_a_bad_object_is_a_miss_with_a_warning_and_the_next_upload_repairs_it(ours, theirs, team, content):
    (record,) = do(theirs, HELLO)
    pushed(theirs, team)
    path = team / record.output.file
    path.unlink() if content is None else path.write_bytes(content)
    (first := reading(ours, team)).look_up([HELLO])
    with pytest.raises(GoneError):
        first.store.need(record.output)
    (warning,) = first.remote.warnings
    assert record.output.file in warning and not list(ours.objects())
    again = replace(first, needed=frozenset([record.output.file]))
    assert not again.look_up([HELLO]) and again.perform([HELLO])
    pushed(ours, team)
    assert path.read_bytes() == b"hello"


@pytest.mark.parametrize(
    "change",
    [
        lambda body: body | {"output": body["output"] | {"file": "../escaped.txt"}},
        lambda body: body | {"output": body["output"] | {"size": "5"}},
        lambda body: body | {"run_id": "../../escaped"},
        lambda body: body | {"parameters": {"text": "other", "times": 1}},
        lambda body: body | {"key": "0" * 64},
        lambda body: body | {"created_at": "yesterday"},
        lambda body: body | {"facts": []},
        lambda body: body | {"more": 1},
        lambda body: body | {"output": body["output"] | {"kind": "score"}},
        lambda body: (
            body
            | {"output": body["output"] | {"kind": "score"}, "facts": {"score_id": "a", "tokens": "many", "nll_sum": 1}}
        ),
        lambda body: body | {"facts": {"long": "x" * 5000}},
        lambda body: b'{"step":"x",' + journal.encoded(body)[1:],
        lambda body: json.dumps(body, indent="\t").encode(),
        lambda body: b"[" * 3000,
        lambda body: b"",
    ],
)
def test_a_malformed_or_oversized_record_is_refused(ours, theirs, team, change, monkeypatch):
    monkeypatch.setattr(records, "MAX_JSON_BYTES", 4000)
    do(theirs, HELLO)
    pushed(theirs, team)
    rewrite(next(team.glob("records/*/*/*")), change)
    assert not (reader := reading(ours, team)).look_up([HELLO])
    assert "malformed" in reader.remote.warnings[0]
    assert len(pulled(ours, team).damaged) == 1
    assert not list(all_records(ours)) and not list(team.parent.glob("escaped*"))


@pytest.mark.parametrize(
    "change", [{"entries": "../../store.json"}, {"entries": [{"kind": 1}]}, {"finished_at": "never"}, {"notes": 3}]
)
def test_a_malformed_run_is_refused(ours, theirs, team, change):
    now = journal.now()
    write_run(theirs, RunFile(id="a", command="x", status="done", started_at=now, finished_at=now, host="", version=""))
    pushed(theirs, team)
    rewrite(next(team.glob("runs/merged/*/*/*")), lambda body: body | change)
    assert len(pulled(ours, team).damaged) == 1 and not list(journal.names(ours, "runs"))


def test_a_damaged_result_stays_at_home(ours, team):
    (damaged,), (sound,) = (do(ours, spell(text=text)) for text in ("one", "six"))
    (path := ours.root / damaged.output.file).unlink()
    path.write_text("uno")
    done = pushed(ours, team)
    assert done.damaged == [damaged.output.file] and "1 records stay here" in done.notes[-1]
    assert [json.loads(path.read_bytes())["key"] for path in team.glob("records/*/*/*")] == [sound.key]
    assert list(team.glob("objects/*/*/*")) == [team / sound.output.file]


def test_a_stopped_push_leaves_no_cut_file_and_no_record_without_its_object_and_resumes(ours, team, monkeypatch):
    from fsspec.implementations.local import LocalFileSystem

    do(ours, shouts(ours, 6))
    real, turns = LocalFileSystem.pipe_file, iter(range(100))

    def cut(self, path, content):
        real(self, path, content if (is_whole := next(turns) != 3) else content[:2])
        if not is_whole:
            raise OSError("the mount is gone")

    with monkeypatch.context() as patch, pytest.raises(files.RemoteError, match="the mount is gone"):
        patch.setattr(LocalFileSystem, "pipe_file", cut)
        patch.setattr(files, "THREADS", 1)
        pushed(ours, team)
    there = list(Store(team).objects())
    assert 2 <= len(there) < 6 and not any(map(Store(team).is_damaged, there)) and not (team / "records").exists()
    assert (done := pushed(ours, team)).objects < 6 and done.records == 6
    assert (done := pushed(ours, team)).objects == done.records == 0


@pytest.mark.parametrize("url", ["{}", "file://{}", "memory://{}", "dir::file://{}"])
def test_objects_of_many_blocks_go_through_other_file_systems(ours, theirs, team, url, monkeypatch):
    monkeypatch.setattr(objects, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(objects, "SMALL_BYTES", 100)
    made = [record.output for text in ("abc" * 1000, "abcd" * 777, "") for record in do(theirs, spell(text=text))]
    pushed(theirs, url.format(team))
    assert pulled(ours, url.format(team)).objects == 3
    ours.check(*made)


def test_weights_go_only_when_asked(ours, theirs, team, monkeypatch):
    monkeypatch.setattr(objects, "WEIGHT_KINDS", ("text",))
    do(theirs, HELLO)
    assert (done := pushed(theirs, team)).left_out == done.records == 1 and not done.objects
    assert "missing from the remote" in pulled(ours, team).notes[0] and not verify(ours).damage
    (reader := reading(third := Store(team.parent / "third").create(), team)).look_up([HELLO])
    reader.remote.fetch(next(all_records(third)).made)
    assert "push --weights" in reader.remote.warnings[0]
    assert pushed(theirs, team, weights=True).objects == pulled(ours, team).objects == 1


def test_a_newer_format_and_a_store_are_refused(ours, theirs, team):
    with pytest.raises(InputError, match="is a store"):
        pushed(ours, theirs.root)
    team.mkdir()
    (team / "remote.json").write_text('{"format": 99}')
    for use in (lambda: pushed(ours, team), lambda: reading(ours, team).look_up([HELLO])):
        with pytest.raises(InputError, match=r"has format 99.*Upgrade lossbook"):
            use()


@pytest.mark.parametrize("content", [b"", b'{"format"', b'{"fnrmat": 2}'])
def test_a_damaged_marker_stops_no_run_and_a_forced_push_repairs_it(ours, theirs, team, content):
    do(theirs, HELLO)
    pushed(theirs, team)
    (team / "remote.json").write_bytes(content)
    reader = reading(ours, team)
    assert not reader.look_up([HELLO])
    (warning,) = reader.remote.warnings
    assert "push --force" in warning
    with pytest.raises(files.RemoteError, match="no format number"):
        pushed(theirs, team)
    pushed(theirs, team, force=True)
    assert reading(ours, team).look_up([HELLO])


def test_a_loss_here_is_not_hidden_by_a_remote_that_lacks_the_object_too(ours, team):
    (record,) = do(ours, HELLO)
    pushed(ours, team)
    for root in (ours.root, team):
        (root / record.output.file).unlink()
    assert verify(ours).damage and not pulled(ours, team).objects and not Cache(ours, "next").find(HELLO)


def test_a_remote_that_falls_silent_is_waited_for_once(ours, theirs, team, monkeypatch):
    from fsspec.implementations.local import LocalFileSystem

    do(theirs, HELLO)
    pushed(theirs, team)
    monkeypatch.setattr(cache, "PATIENCE_SECONDS", 0.2)
    reader, asked, over = reading(ours, team, upload=True), [], threading.Event()
    monkeypatch.setattr(LocalFileSystem, "find", lambda *given, **_: asked.append(given) or over.wait())
    for call in (HELLO, spell(text="more")):
        assert not reader.look_up([call]) and reader.perform([call])
    assert not reader.remote.drained() and len(asked) == 1
    over.set()
    (warning,) = reader.remote.warnings
    assert "did not answer" in warning and "goes on here" in warning


@pytest.mark.parametrize(
    "error",
    [PermissionError(13, "Permission denied"), OSError("Forbidden: b/team/o"), RuntimeError("Quota exceeded, 403")],
    ids=["a folder", "gcsfs's 403, which has no number", "a library's own"],
)
def test_a_remote_that_refuses_uploads_is_still_read(ours, theirs, team, monkeypatch, error):
    from fsspec.implementations.local import LocalFileSystem

    def refuse(*_):
        raise error

    do(theirs, HELLO)
    pushed(theirs, team)
    monkeypatch.setattr(LocalFileSystem, "pipe_file", refuse)
    reader = reading(ours, team, upload=True)
    for text in ("new", "newer"):
        assert reader.perform([spell(text=text)]) and not reader.remote.drained()
    assert reader.look_up([HELLO])
    (warning,) = reader.remote.warnings
    assert "cannot be written to" in warning


@pytest.mark.parametrize("file", ["tmp/draft.txt", "objects/chair.obj", ".profile"])
def test_a_folder_with_anything_in_it_is_a_remote_only_if_it_says_so(ours, team, file):
    (team / file).parent.mkdir(parents=True)
    (team / file).write_text("mine")
    for force in (False, True):
        with pytest.raises(InputError, match="is not a remote"):
            pushed(ours, team, force=force)
    assert [path for path in team.rglob("*") if path.is_file()] == [team / file]


def test_first_pushes_may_race(theirs, team):
    do(theirs, HELLO)
    with ThreadPoolExecutor(8) as pool:
        assert not any(done.damaged for done in pool.map(lambda _: pushed(theirs, team), range(8)))


def test_a_push_that_fills_the_disk_leaves_no_temporary_file(ours, team, monkeypatch):
    from fsspec.implementations.local import LocalFileSystem

    pushed(ours, team)
    do(ours, shouts(ours, 20))

    def fill(self, path, content):
        Path(path).write_bytes(content[:2])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(files.RemoteError, match="that it has room"):
        patch.setattr(LocalFileSystem, "pipe_file", fill)
        pushed(ours, team)
    assert [path.name for path in team.rglob("*") if path.is_file()] == ["remote.json"]
    assert pushed(ours, team).records == 20


def test_a_push_first_clears_what_killed_ones_left_but_not_what_live_ones_are_writing(ours, team):
    now, here, no_process = int(time.time()), files._host(), 2**22 + 1
    live = {f"{here}-{os.getpid()}-{now}-a", f"abroad-{no_process}-{now}-b"}
    (folder := team / ".lossbook-tmp").mkdir(parents=True)
    for name in (*live, f"{here}-{no_process}-{now}-c", f"abroad-1-{now - 2 * 86400}-d"):
        (folder / name).touch()
    pushed(ours, team)
    assert {path.name for path in folder.iterdir()} == live


def test_requests_share_one_pool_of_threads(ours, team, monkeypatch):
    do(ours, shouts(ours, 40))
    monkeypatch.setattr(files, "THREADS", 4)
    start, threads = threading.Thread.start, []
    monkeypatch.setattr(threading.Thread, "start", lambda self: threads.append(self) or start(self))
    assert pushed(ours, team).records == 40 and len(threads) <= 4


@pytest.mark.parametrize("is_alive", [True, False])
def test_a_slow_server_with_one_connection_is_not_taken_for_a_dead_one(team, is_alive):
    """A stand-in for SFTP. The write ends only when it has been pinged for longer than we would wait in silence."""
    import fsspec
    from fsspec.implementations.memory import MemoryFileSystem

    writers, pings, over = [], [], threading.Event()

    class Slow(MemoryFileSystem):
        def pipe_file(self, path, content):
            writers.append(self)
            over.wait()
            super().pipe_file(path, content)

        def cat_file(self, *given, **more):
            if writers and not is_alive:
                over.wait()
            pings.extend([self] if writers else [])
            if len(pings) == 5:
                over.set()
            return super().cat_file(*given, **more)

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("slow://"))

    fsspec.register_implementation("slow", Slow, clobber=True)
    (remote := Remote(RemoteUrl.of(f"slow://{team}"), 1)).open()
    if is_alive:
        remote.write("file", b"hello")
        assert writers[0] not in pings and remote.read("file", 5) == b"hello"
    else:
        with pytest.raises(files.RemoteError, match="did not answer"):
            remote.write("file", b"hello")
        over.set()
