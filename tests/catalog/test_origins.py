"""Names are labels: real commands, in several folders and stores."""

import shutil
from pathlib import Path

import pytest

import lossbook

import tiny

ROWS = "SELECT model, dataset, origin FROM perplexity ORDER BY ALL"


def put(model, folder):
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(model, folder)


@pytest.mark.usefixtures("in_ci")
def test_alike_names_from_two_folders_are_told_apart_everywhere(project, cli, monkeypatch):
    monkeypatch.setenv("LOSSBOOK_STORE", str(project / "store"))
    for seed, (folder, model) in enumerate({"exp1": "alpha", "exp2": "beta"}.items()):
        put(project / model, project / folder / "final")
        monkeypatch.chdir(project / folder)
        Path("a.txt").write_text(tiny.prose(99, seed))
        (row,) = cli.json("compare", "final", project / "alpha", "--data", "*.txt")["results"]
    assert (row["reference"], row["dataset"], row["origin"]) == ("exp2/final", "exp2/*.txt", str(project / "alpha"))
    finals = [[f"{one}/final", f"{one}/*.txt", str(project / one / "final")] for one in ("exp1", "exp2")]
    assert [list(row.values()) for row in cli.sql(ROWS) if "final" in row["model"]] == finals
    assert cli.sql("SELECT reference, warnings FROM comparisons ORDER BY 1") == [
        {"reference": f"{one}/final", "warnings": []} for one in ("exp1", "exp2")
    ]
    assert "exp2/final" in {row["model"] for row in cli.sql("FROM models")}
    assert "exp2/final" in cli("eval", "final", "--data", "*.txt").out
    assert "exp2/final on exp2/*.txt" in cli("lineage", "exp2/final").out
    cli("report")
    assert all(f"<bdi>{one}/final</bdi>" in Path("report.html").read_text() for one in ("exp1", "exp2"))


def test_sets_and_token_files_from_two_folders_are_told_apart(project, cli, monkeypatch):
    monkeypatch.setenv("LOSSBOOK_STORE", str(project / "store"))
    for seed, folder in enumerate((project / "exp1", project / "exp2")):
        folder.mkdir()
        monkeypatch.chdir(folder)
        Path("a.txt").write_text(tiny.prose(99, seed))
        for out in (None, "set.safetensors"):
            lossbook.calibrate("concat", project / "alpha", data="a.txt", rows=2, length=8, out=out)
        (row,) = cli.json("tokenize", "a.txt", "--tokenizer", project / "alpha", "--out", "ids.bin")["results"]
    assert row["file"] == "exp2/ids.bin"
    names = "SELECT body ->> 'name' AS name FROM internal.entries WHERE kind = 'calibration' AND is_current ORDER BY 1"
    expected = ["concat", "concat (exp1/a.txt)", "exp1/set.safetensors", "exp2/set.safetensors"]
    assert [row["name"] for row in cli.sql(names)] == expected
    assert [tuple(row.values()) for row in cli.sql("SELECT name, latest FROM calibrations ORDER BY 1")] == [
        (name, True) for name in expected[2:]
    ]


@pytest.mark.usefixtures("in_ci")
def test_a_moved_project_keeps_its_rows_and_a_merged_copy_adds_its_own(project, cli, monkeypatch, tmp_path):
    def score(model):
        put(model, "checkpoint-40")
        return lossbook.evaluate("checkpoint-40", "story.txt", length=32)

    score("alpha")
    monkeypatch.chdir(moved := shutil.move(project, tmp_path / "moved"))
    mine = score("beta")
    assert cli.sql(ROWS) == [{"model": "checkpoint-40", "dataset": "story.txt", "origin": f"{moved}/checkpoint-40"}]
    monkeypatch.chdir(copy := shutil.copytree(moved, tmp_path / "theirs"))
    theirs = score("alpha")
    monkeypatch.chdir(moved)
    assert [cli.json("merge", copy)["runs"] for _ in range(2)] == [1, 0]
    query = "SELECT model, dataset, score_id FROM perplexity ORDER BY ALL"
    assert [tuple(row.values()) for row in cli.sql(query)] == [
        ("checkpoint-40", "story.txt", mine.score_id),
        ("theirs/checkpoint-40", "story.txt", theirs.score_id),
    ]
    assert cli.json("merge", moved, "--store", copy / ".lossbook")["runs"] == 0


def test_a_label_goes_with_the_place_that_was_last_asked_for(project, cli):
    for model, other in (("alpha", []), ("beta", ["best (alpha)"]), ("alpha", ["best (beta)"])):
        score = lossbook.evaluate(model, "story.txt", length=32, name="best")
        assert (score.model, score.origin) == ("best", str(project / model))
        assert [row["model"] for row in cli.sql(ROWS)] == ["best", *other]
    cli("forget", score.score_id)
    assert [(row["model"], row["origin"]) for row in cli.sql(ROWS)] == [("best", str(project / "beta"))]


def test_two_things_that_read_alike_in_one_run_both_get_a_row(project, cli, monkeypatch, tmp_path):
    put("beta", tmp_path / "other" / "alpha")
    monkeypatch.chdir(tmp_path / "other")
    given = {"length": 32, "store": project / ".lossbook"}
    scores = lossbook.evaluate([project / "alpha", "alpha"], project / "story.txt", **given)
    assert [one.model for one in scores] == ["alpha", str(tmp_path / "other" / "alpha")]


def test_an_edited_dataset_is_a_warning_until_every_row_is_on_one_text(project, cli):
    def warnings():
        return [row["warnings"] for row in cli.sql("SELECT warnings FROM perplexity ORDER BY model")]

    arguments = ("--data", "story.txt", "--length", 32)
    cli("eval", "alpha", *arguments)
    Path("story.txt").write_text(tiny.prose(99, 5))
    for _ in range(2):  # the second is cached
        assert "story.txt has changed" in cli("eval", "beta", *arguments).err
    (earlier,), (later,) = warnings()
    assert "since this result" in earlier and "since some other" in later
    assert lossbook.evaluate("beta", "story.txt", length=32).warnings == [later]
    assert "has changed" not in cli("eval", "alpha", *arguments).err
    assert warnings() == [[], []]


def test_overlap_with_a_set_registered_later_is_said_once_on_each_row(project, cli):
    arguments = ("--data", "story.txt", "--length", 32)
    cli("eval", "beta", *arguments)
    built = lossbook.calibrate("concat", "alpha", data="story.txt", rows=2, length=32, overlap="story.txt", name="set")
    cli("register", "beta", "--calibration", "set")
    (warning,) = built.overlaps[0]["warnings"]
    assert warning.startswith("The calibration set set overlaps story.txt: the share of 13-grams in common is 100.0%")
    assert cli("compare", "alpha", "beta", *arguments).err.count("13-grams") == 1
    query = "SELECT model, warnings FROM perplexity UNION ALL SELECT model, warnings FROM comparisons ORDER BY 1"
    assert [tuple(row.values()) for row in cli.sql(query)] == [("alpha", []), ("beta", [warning]), ("beta", [warning])]
