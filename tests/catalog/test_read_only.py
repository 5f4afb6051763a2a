"""A store that cannot be written to can be queried, reported on and traced."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from lossbook.catalog.publish import publish
from lossbook.store.folder import Store

FORMAT_1 = Path(__file__).parents[1] / "store" / "format-1"
NOBODY = 65534
QUERY = """SELECT (SELECT count(*) FROM perplexity) AS scores, (SELECT count(*) FROM runs) AS runs,
    (SELECT count(*) FROM token_nll) AS tokens, (SELECT count(*) FROM token_kl) AS kl"""


@contextlib.contextmanager
def read_only(folder):
    """Root may write anywhere, so it steps down. Only folders are closed, which keeps the catalog's own stamp."""
    folders, is_root = [folder, *(path for path in folder.rglob("*") if path.is_dir())], os.geteuid() == 0
    for path in [*folders, *folder.glob("locks/*")]:
        path.chmod(0o555)
    if is_root:
        os.seteuid(NOBODY)
    try:
        with pytest.raises(PermissionError):
            (folder / "probe").touch()
        yield
    finally:
        if is_root:
            os.seteuid(0)
        for path in folders:
            path.chmod(0o755)


@pytest.fixture
def store(monkeypatch, cli):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are closed to other users
        Path(folder).chmod(0o777)
        monkeypatch.chdir(folder)
        yield Store(shutil.copytree(FORMAT_1, Path(folder, ".lossbook")))


@pytest.mark.parametrize("catalog", ["fresh", "stale", "missing", "of another release"])
@pytest.mark.usefixtures("in_ci")
def test_it_answers_as_a_writable_copy_does(store, cli, catalog):
    def answers(*arguments):
        cli("report", "--out", page := Path(f"{len(arguments)}.html"), *arguments)
        return cli.sql(QUERY, *arguments), cli("lineage", "two", *arguments).out, page.read_text()

    shutil.rmtree(store.root / "objects" / "token_kl")  # a view with no file to read needs one that is empty
    if catalog == "stale":
        last = max(store.root.glob("runs/*/*.json"))
        held = last.rename("held")
        publish(store.create())
        held.rename(last)
        (store.root / "unpublished" / last.relative_to(store.root).as_posix().replace("/", "+")).touch()
    elif catalog != "missing":
        publish(store.create())
    if catalog == "of another release":
        store.write("derived/published.json", b'["another schema"]')
    expected = answers("--store", shutil.copytree(store.root, "copy"))
    assert expected[0] == [{"scores": 3, "runs": 7, "tokens": 201, "kl": 0}]
    with read_only(store.root):
        assert answers() == expected


@pytest.mark.parametrize("is_damaged", [False, True])
def test_it_can_be_pushed(store, cli, is_damaged):
    cli("verify")
    if is_damaged:
        (path := next(store.root.glob("objects/token_nll/*/*"))).write_bytes(path.read_bytes()[::-1])
    expected = cli("push", "first", "--store", shutil.copytree(store.root, "copy"), "--json", status=int(is_damaged))
    with read_only(store.root):
        found = cli("push", "second", "--json", status=int(is_damaged))
    assert found.out == expected.out.replace("first", "second") and list(Path("second/records").iterdir())
