import contextlib
import itertools
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lossbook.store import gc, journal
from lossbook.store.cache import Cache
from lossbook.store.errors import InputError
from lossbook.store.folder import FOLDERS, GoneError, Store
from lossbook.store.pins import alive_lock
from lossbook.store.records import all_records
from lossbook.store.verify import verify

from processes import started
from toy_steps import do, shout, spell

TESTS = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}
WORK = """
import os, sys
from pathlib import Path
from lossbook.store.folder import Store
from toy_steps import do, shout, spell

def die_at(count):
    def audit(event, arguments):
        nonlocal count
        if event in ("open", "os.rename", "os.remove", "os.chmod", "os.mkdir") and sys.argv[1] in str(arguments[0]):
            count -= 1
            if count == 0:
                os.kill(os.getpid(), 9)
    sys.addaudithook(audit)

die_at(int(sys.argv[2]))
store = Store.find(sys.argv[1]).create()
do(store, shout(texts=[do(store, spell(text=text))[0].output for text in sys.argv[3]]))
"""


@pytest.fixture
def store(tmp_path):
    return Store.find(tmp_path / "store").create()


def loud(store, texts):
    records = do(store, shout(texts=[do(store, spell(text=text))[0].output for text in texts]))
    return "".join(store.path(record.output).read_text() for record in records)


@pytest.mark.usefixtures("in_ci")
def test_a_kill_before_any_file_operation_leaves_a_store_that_verifies_and_resumes(tmp_path):
    for moment in range(1, 200):
        root = tmp_path / str(moment)
        with started([sys.executable, "-c", WORK, root, moment, "a"], env=os.environ | TESTS) as process:
            status = process.wait()
        store = Store.find(root).create()
        assert verify(store).damage == []
        assert loud(store, "a") == "A"
        assert len(list(all_records(store))) == len(journal.unpublished(store)) == 2
        if status == 0:
            break
        assert status == -signal.SIGKILL
    assert 20 < moment < 199


def test_eight_processes_compute_each_step_once(tmp_path):
    env = os.environ | TESTS | {"TOY_LOG": str(tmp_path / "log")}
    orders = ["abcdefgh"[turn:] + "abcdefgh"[:turn] for turn in range(8)]
    with contextlib.ExitStack() as stack:
        commands = ([sys.executable, "-c", WORK, tmp_path / "store", 0, order] for order in orders)
        processes = [stack.enter_context(started(command, env=env)) for command in commands]
        assert [process.wait() for process in processes] == [0] * 8
    assert len((tmp_path / "log").read_text().split()) == 8
    assert len(list(all_records(Store(tmp_path / "store")))) == 16


def test_force_adds_a_record_and_the_newest_serves_hits(store):
    (old,), (new,) = do(store, spell(text="a")), do(store, spell(text="a"), force=True)
    assert old.id != new.id
    assert do(store, spell(text="a")) == [new]
    assert {record.id for record in all_records(store)} == {old.id, new.id}


def test_a_damaged_record_is_a_miss(store):
    do(store, spell(text="a"))
    (file,) = store.root.glob("records/*/*/*")
    file.write_bytes(file.read_bytes().replace(b'"size":1', b'"size":2'))
    assert Cache(store, "run").find(spell(text="a")) is None


def test_what_gc_took_is_no_miss_until_its_bytes_are_needed(store):
    (record,) = do(store, spell(text="a"))
    assert gc.collect(store, lambda _: 0, older_than=0).taken == [record.output]
    assert do(store, spell(text="a")) == [record]
    assert verify(store).damage == []
    with pytest.raises(GoneError) as gone:
        do(store, shout(texts=[record.output]))
    do(store, spell(text="a"), needed=gone.value.files)
    assert loud(store, "a") == "A"


def test_gc_takes_the_least_recently_used_and_spares_a_live_runs_objects(store):
    old, live, new = (do(store, spell(text=text, times=10))[0] for text in "abc")
    do(store, shout(texts=[old.output]))

    def taken(limit):
        rank = {"text": 0, "loud": None}
        return gc.collect(store, lambda one: rank[one.kind], max_bytes=limit, dry_run=True).taken

    assert taken(40) == []
    assert taken(20) == [live.output, new.output]
    with store.lock(alive_lock(live.run_id)):
        assert taken(0) == [new.output, old.output]
    assert all(store.has(record.output) for record in (old, live, new))


def test_gc_clears_old_leftovers_only(store):
    for name, age in (("old", 2 * gc.LEFTOVER_SECONDS), ("new", 0)):
        (path := store.root / "tmp" / name).write_text("12345")
        os.utime(path, (0, path.stat().st_mtime - age))
    assert gc.collect(store, lambda _: 0).leftover_bytes == 5
    assert [path.name for path in (store.root / "tmp").iterdir()] == ["new"]


def test_the_store_is_the_flag_then_the_variable_then_the_nearest(tmp_path, monkeypatch):
    (tmp_path / "a" / "b").mkdir(parents=True)
    assert Store.find(start=tmp_path / "a" / "b").root == tmp_path / "a" / "b" / ".lossbook"
    Store.find(start=tmp_path).create()
    assert Store.find(start=tmp_path / "a" / "b").root == tmp_path / ".lossbook"
    monkeypatch.setenv("LOSSBOOK_STORE", str(tmp_path / "variable"))
    assert Store.find(start=tmp_path).root == tmp_path / "variable"
    assert Store.find(tmp_path / "flag").root == tmp_path / "flag"


def test_a_newer_format_is_refused(store):
    (store.root / "store.json").write_text('{"format": 4}')
    with pytest.raises(InputError, match=r"format 4.*Upgrade lossbook"):
        Store.find(store.root)


@pytest.mark.parametrize("file", ["tmp/draft.txt", "runs/1/log.json", "catalog.duckdb", ".gitignore", ".git/HEAD"])
def test_a_folder_with_anything_in_it_is_a_store_only_if_it_says_so(tmp_path, file):
    (path := tmp_path / "work" / file).parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(InputError, match="is not a store"):
        Store.find(tmp_path / "work").create()
    assert [one for one in (tmp_path / "work").rglob("*") if one.is_file()] == [path] and path.read_text() == "mine"


def test_first_runs_may_race(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        for folder in (tmp_path / str(number) for number in range(20)):
            assert all(store.exists for store in pool.map(lambda root: Store.find(root).create(), [folder] * 8))
            assert {path.name for path in folder.iterdir()} == {*FOLDERS, "store.json", ".gitignore"}


@pytest.mark.parametrize("renames", [0, 1])
def test_a_store_whose_creation_was_killed_is_finished_by_the_next_run(tmp_path, monkeypatch, renames):
    install, turns = Store.install, itertools.count()

    def killed(self, temporary, name):
        if next(turns) == renames:
            raise KeyboardInterrupt
        install(self, temporary, name)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Store, "install", killed)
        Store(tmp_path / "new").create()
    store = Store.find(tmp_path / "new").create()
    assert {path.name for path in store.root.iterdir()} - {".gitignore"} == {*FOLDERS, "store.json"}
