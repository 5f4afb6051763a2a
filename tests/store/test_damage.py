"""A damaged object is never used."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import lossbook
from lossbook.store import cache, gc, verify
from lossbook.store.cache import Cache
from lossbook.store.folder import DamagedError, GoneError, Store
from lossbook.store.steps import Output, step

from toy_steps import do, put_text, shout, spell

EVAL = ("eval", "alpha", "--data", "docs.jsonl", "--protocol", "documents", "--shard-tokens", 100)


@pytest.fixture
def store(tmp_path):
    return Store.find(tmp_path / "store").create()


def flip(path):
    """In place, and with its size and time kept, as a disk would."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.chmod(0o644)
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def objects(kind):
    return sorted(path for path in Path(".lossbook/objects", kind).glob("*/*") if path.stat().st_size)


@step(version=1)
def read_while_flipping(store, *, text):
    flip(path := store.path(text))
    return Output(put_text(store, "loud", path.read_text()))


def test_a_step_commits_nothing_from_bytes_that_went_bad_before_or_during_its_read(store):
    texts = [do(store, spell(text=text, times=3))[0].output for text in "abc"]
    for text in texts[:2]:
        flip(store.root / text.file)
    with pytest.raises(DamagedError) as error:
        do(store, shout(texts=texts))
    assert error.value.files == {text.file for text in texts[:2]}
    with pytest.raises(GoneError):
        do(store, call := read_while_flipping(text=texts[2]))
    assert Cache(store, "run").find(call) is None


@pytest.mark.usefixtures("in_ci")
def test_a_run_makes_again_all_the_damaged_objects_that_it_reads(project, cli):
    compare = ("compare", "alpha", "beta", *EVAL[2:])
    (right,) = cli.json(*compare, "--store", "clean")["results"]
    cli("compare", "alpha", "alpha", *EVAL[2:], "--name", "itself")
    for path in Path(".lossbook/objects").glob("*/*/*"):
        flip(path)
    ran = cli(*compare, "--json")
    assert "A damaged file was set aside" in ran.err
    (found,) = json.loads(ran.out)["results"]
    assert (found["kl_mean"], found["ratio"]) == pytest.approx((right["kl_mean"], right["ratio"]), rel=1e-6)


@pytest.mark.parametrize(
    ("command", "kind"),
    [
        ((*EVAL, "--out", "out.parquet"), "token_nll"),
        (("filter", *EVAL[1:], "--max-percentile", 50, "--out", "out.jsonl"), "score"),
        (("tokenize", "docs.jsonl", "--tokenizer", "alpha", "--out", "out.bin"), "token_file"),
        (("trace", *EVAL[1:6], "--json"), "trace"),
    ],
)
@pytest.mark.usefixtures("in_ci")
def test_what_is_handed_out_is_checked(project, cli, command, kind):
    def result():
        ran = cli(*command)
        if "--out" not in command:
            return json.loads(ran.out)["results"], ran.err
        content = Path(command[-1]).read_bytes()
        Path(command[-1]).unlink()
        return content, ran.err

    right, _ = result()
    flip(*objects(kind))
    again, notes = result()
    assert again == right and "A damaged file was set aside" in notes


def test_a_calibration_set_keeps_its_ids_whatever_becomes_of_its_file(project, cli):
    Path("recipe.toml").write_text('length = 8\nrows = 4\n[[part]]\nname = "story"\nsource = "story.txt"\n')
    found = lossbook.calibrate("recipe.toml", "alpha")
    ids, content = found.lists(), found.path.read_bytes()
    for fault in (flip, lambda _: cli("gc", "--older-than", 0)):
        fault(found.path)
        assert found.lists() == ids and Path(found).read_bytes() == content
    flip(found.path)
    assert lossbook.calibrate("recipe.toml", "alpha").lists() == ids


@pytest.mark.usefixtures("in_ci")
def test_queries_and_reports_never_read_a_damaged_file(project, cli, caplog, monkeypatch):
    monkeypatch.setattr(verify, "SETTLE_SECONDS", -1)
    cli(*EVAL)
    right = cli.sql("FROM token_nll ORDER BY ALL")
    for read in (lambda: cli.sql("from TOKEN_NLL"), lambda: cli("report"), lambda: lossbook.connect().close()):
        read()
        flip(*objects("token_nll"))
        caplog.clear()
        assert cli.sql("SELECT count(*) AS n FROM perplexity") == [{"n": 1}] and not caplog.text
        read()
        assert "A damaged file was set aside" in caplog.text
        caplog.clear()
        assert cli.sql("FROM token_nll") == [] and "'alpha on docs.jsonl' are left out" in caplog.text
        cli(*EVAL)
        assert cli.sql("FROM token_nll ORDER BY ALL") == right


def test_a_record_that_goes_bad_before_it_is_published_is_made_again(project, cli, monkeypatch):
    write = cache.write_record

    def spoiled_once(store, action, record):
        write(store, action, record)
        if record.step == "summarize":
            monkeypatch.setattr(cache, "write_record", write)
            flip(*store.root.glob(f"records/*/{action}/*"))

    monkeypatch.setattr(cache, "write_record", spoiled_once)
    assert cli.json(*EVAL)["results"][0]["nll_sum"] == cli.sql("FROM perplexity")[0]["nll_sum"]


def test_a_sound_object_is_hashed_for_queries_once_a_week(store, monkeypatch):
    do(store, spell(text="a"))
    hashed = []
    monkeypatch.setattr(verify, "SETTLE_SECONDS", -1)
    monkeypatch.setattr(Store, "is_damaged", lambda _, file: hashed.append(file))
    for seconds, count in ((verify.RECHECK_SECONDS, 1), (verify.RECHECK_SECONDS, 1), (0, 2)):
        monkeypatch.setattr(verify, "RECHECK_SECONDS", seconds)
        assert verify.damaged_of_kind(store, "text") == [] and len(hashed) == count


def test_gc_leaves_what_a_live_run_needs_or_makes_again(store):
    needed, remade, idle = (do(store, spell(text=text))[0].output for text in "abc")
    run = replace(store, run_id="live")
    with run.pinning():
        run.need(needed)
        put_text(run, "text", "b")
        assert gc.collect(store, lambda _: 0, older_than=0).taken == [idle]
    assert set(gc.collect(store, lambda _: 0, older_than=0).taken) == {needed, remade}
    assert [path.name for path in (store.root / "locks").iterdir()] == ["gc"]


def test_gc_after_every_step_and_look_up_fails_no_run(project, cli, monkeypatch):
    cli(*EVAL, "--out", "right.parquet")
    need = Store.need

    def collected_around(store, *artifacts):
        need(store, *artifacts)
        gc.collect(store, lambda artifact: None if artifact.kind == "score" else 0, older_than=0)

    monkeypatch.setattr(Store, "need", collected_around)
    for _ in range(2):
        cli(*EVAL, "--out", "out.parquet")
        assert pq.read_table("out.parquet") == pq.read_table("right.parquet")
    cli("verify")


def test_sums_only_takes_cached_per_token_values(project, cli):
    (full,) = cli.json(*EVAL)["results"]
    shutil.copytree(".lossbook", "copy")
    cli("gc", "--older-than", 0, "--per-token")
    lean = cli.json(*EVAL, "--sums-only", "--out", "sums.parquet")
    assert lean["steps"]["computed"] == 0 and lean["results"] == [full]
    assert pq.read_table("sums.parquet")["document"].to_pylist() == list(range(12))
    with Path("docs.jsonl").open("a") as file:
        file.write('{"text": "a cat sat on the mat"}\n')
    longer = cli.json(*EVAL, "--sums-only", "--store", "copy")["results"][0]
    (shards,) = cli.sql("SELECT count(*) AS n FROM artifacts WHERE kind = 'loss_sums'", "--store", "copy")
    assert shards["n"] == 1 < len(list(Path("copy/objects/losses").glob("*/*")))
    assert longer["nll_sum"] == pytest.approx(cli.json(*EVAL)["results"][0]["nll_sum"], rel=1e-6)


@pytest.mark.parametrize("url", ["s3://bucket/x", "https://host/x", "file:///x"])
def test_a_url_is_no_store(tmp_path, monkeypatch, cli, url):
    monkeypatch.chdir(tmp_path)
    work = '[datasets]\nd = "d.txt"\n[models]\nm = "m"\n[[evaluations]]\nmodels = ["m"]\ndata = "d"\n'
    Path("lossbook.toml").write_text(f'[run]\nstore = "{url}"\n{work}')
    messages = [cli.refuses(*EVAL, "--store", url), cli.refuses("run"), cli.refuses("merge", url)]
    for call in (lossbook.connect, lossbook.Session):
        with pytest.raises(lossbook.InputError, match="must be a folder"):
            call(Path(url))
    monkeypatch.setenv("LOSSBOOK_STORE", url)
    for message in (*messages, cli.refuses("sql", "FROM perplexity")):
        assert "must be a folder" in message
    assert "sesame" not in cli.refuses(*EVAL, "--store", url.replace("//", "//me:sesame@"))
    assert [path.name for path in tmp_path.iterdir()] == ["lossbook.toml"]
