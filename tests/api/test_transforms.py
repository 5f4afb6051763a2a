import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lossbook
from lossbook import InputError, LossbookError
from lossbook.store.folder import Store
from lossbook.store.records import all_records

import tiny

pytestmark = pytest.mark.usefixtures("project")

PREP = """
import lossbook
from pathlib import Path
import helpers

SUFFIX = " the"

@lossbook.transform
def clean(rows, min_words=5, stop: Path | None = None):
    with open("calls.log", "a") as log:
        log.write("x")
    dropped = stop.read_text().split() if stop else []
    for row in rows:
        words = [word for word in row["text"].split() if word not in dropped]
        if len(words) >= min_words:
            yield row | {"text": helpers.joined(words) + SUFFIX}
"""
HELPERS = "def joined(words):\n    return ' '.join(words[:20])\n"
PROJECT = """
[datasets]
clean = { source = "docs.jsonl", transform = "prep.py:clean", arguments = { min_words = 8, stop = "stop.txt" } }
[models]
alpha = "alpha"
[[evaluations]]
data = "clean"
protocol = "documents"
"""
RECIPE = """
length = 8
[[part]]
source = "docs.jsonl"
transform = "prep.py:clean"
arguments = { min_words = 8 }
rows = 2
"""


@lossbook.transform
def longer(rows, words=5):
    yield from (row for row in rows if len(row["text"].split()) >= words)


@lossbook.transform
def shout(rows):
    for row in rows:
        yield row | {"text": row["text"].upper()}


def docs():
    return [json.loads(line) for line in Path("docs.jsonl").read_text().splitlines()]


def runs_of(step, store=None):
    return sum(record.step == step for record in all_records(Store.find(store)))


def calls():
    return len(Path("calls.log").read_text()) if Path("calls.log").exists() else 0


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


@pytest.fixture
def files(project):
    for name, text in {"prep.py": PREP, "helpers.py": HELPERS, "lossbook.toml": PROJECT, "stop.txt": "the"}.items():
        (project / name).write_text(text)
    (project / "recipe.toml").write_text(RECIPE)


@pytest.fixture
def prep(files, project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield importlib.import_module("prep")
    del sys.modules["prep"], sys.modules["helpers"]


@pytest.mark.usefixtures("in_ci")
def test_its_rows_serve_wherever_data_does_and_are_made_once():
    data, wanted = longer("docs.jsonl", 8), [row for row in docs() if len(row["text"].split()) >= 8]
    assert not Path(".lossbook").exists()
    tiny.write_jsonl(Path("wanted.jsonl"), wanted)
    score = lossbook.evaluate("alpha", data, protocol="documents", by="domain")
    assert score.dataset == "longer(docs.jsonl, words=8)" and len(score.breakdown) == 2
    assert score.score_id == lossbook.evaluate("alpha", "wanted.jsonl", protocol="documents").score_id
    assert lossbook.compare("alpha", "beta", data).kl_mean == lossbook.compare("alpha", "beta", "wanted.jsonl").kl_mean
    for make in (
        lambda data: lossbook.tokenize(data, "alpha", "ids.bin").digest,
        lambda data: lossbook.calibrate("gptq", "alpha", data=data, rows=2, length=8, overlap=data).digest,
        lambda data: Path(lossbook.filter("alpha", data, "kept.csv", where="domain = 'a'")).read_text(),
        lambda data: lossbook.trace("alpha", data, protocol="documents").loss,
    ):
        assert make(data) == make("wanted.jsonl")
    assert data.table().to_pylist() == wanted
    assert [json.loads(line) for line in data.write("rows.jsonl").read_text().splitlines()] == wanted
    assert longer(data.write("rows.parquet"), 0).table(store="other").to_pylist() == wanted
    assert runs_of("transform") == 1


def test_transforms_chain_and_the_lineage_leads_to_the_source_and_the_code(cli):
    score = lossbook.evaluate("alpha", shout(longer("docs.jsonl", words=8)))
    tree = cli("lineage", score.score_id).out
    for name in ("shout(longer(docs.jsonl, words=8))", "  shout()", "  longer(words=8)", "  docs.jsonl"):
        assert name in tree
    assert lossbook.evaluate("alpha", shout(longer(longer("docs.jsonl", 2), 8))).cached
    assert runs_of("transform") == 4  # `shout` had seen those rows


def test_it_may_yield_token_ids_or_conversations():
    @lossbook.transform
    def ids(rows):
        yield from ({"input_ids": [3, 4, 5 + number]} for number, _ in enumerate(rows))

    @lossbook.transform
    def examples(rows):
        yield from ({"prompt": row["domain"], "completion": row["text"]} for row in rows)

    assert lossbook.evaluate("alpha", ids("docs.jsonl")).tokens == 24
    assert lossbook.evaluate("alpha", examples("docs.jsonl"), protocol="responses").tokens > 24


def test_reading_options_are_for_its_source_and_what_they_skip_is_told():
    Path("bad.jsonl").write_text(Path("docs.jsonl").read_text() + "{oops\n")

    @lossbook.transform
    def careless(rows):
        try:
            yield from rows
        except Exception:
            return

    with pytest.raises(InputError, match=r"bad\.jsonl, line 13"):
        careless("bad.jsonl").table()
    assert "skipped 1 bad row" in str(lossbook.evaluate("alpha", careless("bad.jsonl"), skip_bad=True).warnings)


def test_data_in_memory_can_be_transformed_and_named():
    texts = [row["text"] for row in docs()]
    assert shout(texts).table()["text"].to_pylist() == [text.upper() for text in texts]
    lossbook.evaluate("alpha", texts[:5], dataset="held-out")
    newer = lossbook.evaluate("alpha", texts, dataset="held-out")
    loud = lossbook.evaluate("alpha", shout(texts), dataset="loud")
    rows = lossbook.sql("SELECT dataset, score_id FROM perplexity ORDER BY 1")
    assert [tuple(row.values()) for row in rows] == [("held-out", newer.score_id), ("loud", loud.score_id)]
    with pytest.raises(InputError, match="has a name"):
        lossbook.evaluate("alpha", "docs.jsonl", dataset="docs")


def test_an_exception_shows_the_users_traceback_and_the_row_and_nothing_is_kept():
    @lossbook.transform
    def fragile(rows):
        for number, row in enumerate(rows):
            yield row | {"share": 1 / (number - 2)}

    with pytest.raises(LossbookError) as caught:
        lossbook.evaluate("alpha", fragile("docs.jsonl"))
    message = str(caught.value)
    assert "docs.jsonl, line 3" in message and docs()[2]["text"][:20] in message
    assert message.count('File "') == 1 and "1 / (number - 2)" in message
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert not [*Store.find().objects(), *Path(".lossbook/tmp").iterdir()]


def test_wrong_arguments_and_secrets_are_refused_and_globals_are_never_stored():
    with pytest.raises(InputError, match="do not fit"):
        longer("docs.jsonl", wrds=3)
    with pytest.raises(InputError, match="password"):
        longer("docs.jsonl", words="https://me:hunter2@example.org/")
    with pytest.raises(InputError, match="password"):
        longer("s3://me:hunter2@bucket/x")
    private = "open sesame"

    @lossbook.transform
    def knows(rows):
        yield from (row for row in rows if private)

    knows("docs.jsonl").table()
    assert not any(b"sesame" in file.read_bytes() for file in Path(".lossbook").rglob("*") if file.is_file())


def test_no_output_may_replace_its_source_or_a_file_that_it_reads(prep):
    shutil.copy("docs.jsonl", "stop.jsonl")
    for out in ("docs.jsonl", "stop.jsonl"):
        with pytest.raises(InputError, match="also an input"):
            lossbook.filter("alpha", prep.clean("docs.jsonl", 0, Path("stop.jsonl")), out, keep=50)
        with pytest.raises(InputError, match="also an input"):
            prep.clean("docs.jsonl", 0, Path("stop.jsonl")).write(out)


def test_a_module_is_keyed_by_the_code_that_runs_and_not_by_its_file(prep):
    before = prep.clean("docs.jsonl").table()
    edit("helpers.py", "20", "2")
    assert prep.clean("docs.jsonl").table() == before and calls() == 1
    importlib.reload(prep.helpers)
    assert prep.clean("docs.jsonl").table()["text"][0].as_py().count(" ") == 2


def test_after_gc_it_runs_again_only_for_what_needs_its_rows(prep, cli):
    data = prep.clean("docs.jsonl")
    lossbook.filter("alpha", data, "kept.jsonl", keep=50)
    cli("gc", "--older-than", "0")
    assert not list(Store.find().objects("source"))
    assert lossbook.filter("alpha", data, "kept.jsonl", keep=50).cached and calls() == 1
    for count, use in enumerate([{"limit": 2}, {"by": "domain"}], 2):  # read by a step, and by a check before any
        assert lossbook.evaluate("alpha", data, protocol="documents", **use).tokens and calls() == count
        cli("gc", "--older-than", "0")


def test_rows_that_come_out_differently_after_gc_are_scored_as_they_now_are(cli):
    @lossbook.transform
    def unseen(rows):
        yield {"text": Path("story.txt").read_text()}

    lossbook.evaluate("alpha", unseen("docs.jsonl"))
    cli("gc", "--older-than", "0")
    Path("story.txt").write_text(tiny.prose(90, 5))
    score = lossbook.evaluate("alpha", unseen("docs.jsonl"), protocol="documents")
    assert score.score_id == lossbook.evaluate("alpha", "story.txt", protocol="documents").score_id


def test_damaged_rows_are_made_again(prep):
    before = prep.clean("docs.jsonl").table()
    (file,) = Path(".lossbook/objects/source").glob("*/*")
    file.chmod(0o644)
    file.write_bytes(file.read_bytes().replace(b"the", b"teh"))
    assert prep.clean("docs.jsonl").table() == before and calls() == 2


def test_it_hits_through_a_remote_and_an_edit_with_the_same_rows_scores_nothing(prep, tmp_path):
    remote = tmp_path / "remote"
    lossbook.evaluate("alpha", prep.clean("docs.jsonl"))
    lossbook.push(remote)
    assert lossbook.evaluate("alpha", prep.clean("docs.jsonl"), store="b", remote=remote).cached
    assert not list(Store.find("b").objects("source"))
    assert len(prep.clean("docs.jsonl").table(store="b", remote=remote)) and calls() == 1
    assert lossbook.evaluate("alpha", prep.clean("docs.jsonl", 5), store="c", remote=remote).cached and calls() == 2


def test_a_script_hits_in_another_process_and_after_a_move(files, project, tmp_path):
    Path("script.py").write_text(PREP + "print(clean('docs.jsonl', stop=Path('stop.txt').absolute()).table())")
    first = subprocess.check_output([sys.executable, "script.py"])
    moved = shutil.copytree(project, tmp_path / "moved")
    assert subprocess.check_output([sys.executable, "script.py"], cwd=moved) == first
    assert (moved / "calls.log").read_text() == "x"


def test_it_is_a_task_of_a_public_flow(as_flow, cli):
    from lossbook.flows import eval_flow
    from lossbook.flows.backends import server

    data = longer([row["text"] for row in docs()], words=8)
    assert eval_flow.serialize_parameters({"data": [data]}) == {"data": ["longer(data in memory, words=8)"]}
    with server.lease() as local, server.connected(local, alone=True):
        (row,) = eval_flow(["alpha"], data)["results"]
    assert row["dataset"].startswith("longer(data ")


@pytest.mark.parametrize("command", [["run"], ["calib", "recipe.toml", "--tokenizer", "alpha"]])
def test_a_file_is_not_even_imported_until_it_is_trusted(files, cli, command):
    edit("prep.py", "SUFFIX =", "open('imported', 'w').close()\nSUFFIX =")
    for more in ([], ["--dry-run"]):
        assert "transform runs Python code: prep.py:clean" in cli.refuses(*command, *more)
    assert not Path("imported").exists()
    cli("trust")
    cli(*command)
    assert cli.json(*command)["steps"]["computed"] == 0 and calls() == 1
    assert "prep" not in sys.modules


def test_a_recipes_part_reads_the_rows_of_its_transform(prep, cli):
    cli("trust")
    made = lossbook.calibrate("recipe.toml", "alpha")
    assert made.parts[0]["source"] == "clean(docs.jsonl, min_words=8)"
    Path("plain.toml").write_text("length = 8\n[[part]]\nrows = 2")
    assert lossbook.calibrate("plain.toml", "alpha", data=prep.clean("docs.jsonl", 8).write("x.jsonl")).lists() == (
        made.lists()
    )


def test_a_dry_run_says_what_changed_and_the_readers_wait(files, cli):
    edit(
        "lossbook.toml", "[models]", '[calibrations.c]\nrecipe = "gptq"\ntokenizer = "alpha"\ndata = "clean"\n[models]'
    )
    edit("lossbook.toml", "[models]", "rows = 2\nlength = 8\n[models]")
    cli("trust")
    assert cli.json("run", "--dry-run")["jobs"][0]["state"] == "due" and not Path(".lossbook").exists()
    cli("run")
    for change, what in [
        (("docs.jsonl", '"a"', '"c"'), "source"),
        (("helpers.py", "20", "19"), "code"),
        (("prep.py", '" the"', '" and"'), "global SUFFIX"),
        (("lossbook.toml", "min_words = 8", "min_words = 9"), "argument min_words"),
        (("stop.txt", "the", "and"), "argument stop"),
    ]:
        edit(*change)
        jobs = {job["job"]: (job["state"], job["reason"]) for job in cli.json("run", "--dry-run")["jobs"]}
        waiting = ("waiting", "for transform clean")
        assert jobs == {"transform clean": ("due", f"the {what} changed"), "c": waiting, "alpha on clean": waiting}
        edit(change[0], change[2], change[1])
    assert {job["state"] for job in cli.json("run", "--dry-run")["jobs"]} == {"cached"} and calls() == 1


def test_a_failing_transform_runs_once_and_stops_nothing_else_in_a_project(files, cli):
    edit("lossbook.toml", 'data = "clean"', 'data = ["clean", "story"]')
    edit("lossbook.toml", "[models]", 'story = "story.txt"\n[models]\nbeta = "beta"')
    edit("helpers.py", "[:20]", "[99]")
    ran = cli("run", "--allow-commands", status=1)
    assert ran.err.count("IndexError") == 1 and calls() == 1
    assert [row["dataset"] for row in cli.sql("SELECT dataset FROM perplexity")] == ["story"] * 2
