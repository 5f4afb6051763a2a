import shutil

import pytest

from lossbook.flows.project.pipeline import run_project
from lossbook.flows.run_file import RunWriter

import tiny

PROJECT = """
[datasets]
story = "story.txt"
[models]
base = "alpha"
w4 = { path = "beta", base = "base", calibration = "set" }
[calibrations.set]
recipe = "gptq"
tokenizer = "base"
data = "leak.txt"
rows = 4
length = 32
[[comparisons]]
reference = "base"
data = "story"
limit = 1
"""
PARENTS = "SELECT base_digest, calibration_digest, out_of_date FROM models WHERE model = 'w4' ORDER BY first_seen"


@pytest.fixture
def first(project, cli):
    (project / "lossbook.toml").write_text(PROJECT)
    shutil.copy("story.txt", "leak.txt")
    assert "set overlaps story" in cli("run").err
    (row,) = cli.sql(PARENTS)
    assert row["out_of_date"] is None
    return row


@pytest.mark.usefixtures("in_ci")
def test_an_unchanged_model_keeps_its_set_and_its_warning_and_new_weights_get_the_new_set(project, cli, first):
    (project / "leak.txt").write_text(" ".join(f"x{number}" for number in range(2000)))
    for _ in range(2):
        told = cli("run").err
        assert "set overlaps story" in told and "w4 is out of date" in told
        cli("gc", "--older-than", "0")
    (row,) = cli.sql(PARENTS)
    assert row["calibration_digest"] == first["calibration_digest"] and "has changed since" in row["out_of_date"]
    cli("report")
    assert "has changed since" in (project / "report.html").read_text()
    tiny.make_model(project / "beta", seed=7, tokenizer=tiny.make_tokenizer())
    told = cli("run").err
    assert "overlaps" not in told and "out of date" not in told
    (latest,) = cli.sql("SELECT digest FROM calibrations WHERE latest")
    assert [row["calibration_digest"] for row in cli.sql(PARENTS)] == [first["calibration_digest"], latest["digest"]]
    cli("report")
    assert "Needs attention" not in (project / "report.html").read_text()


def test_undoing_an_edit_ends_the_note_and_a_run_that_began_before_a_correction_does_not_undo_it(
    project, cli, first, monkeypatch
):
    (project / "lossbook.toml").write_text(PROJECT.replace("rows = 4", "rows = 3"))
    assert "out of date" in cli("run").err
    (project / "lossbook.toml").write_text(PROJECT)
    publish = RunWriter.publish

    def corrected_meanwhile(*given):
        monkeypatch.setattr(RunWriter, "publish", publish)
        cli("register", "beta", "--calibration", "docs.jsonl")
        return publish(*given)

    monkeypatch.setattr(RunWriter, "publish", corrected_meanwhile)
    assert not any("out of date" in note for note in run_project().notes)
    assert cli.sql("SELECT calibration FROM models WHERE base NOT NULL") == [{"calibration": "docs.jsonl"}]


def test_a_model_keeps_its_base_until_register_corrects_that_and_the_history_has_both(project, cli, first):
    tiny.make_model(project / "alpha", seed=7, tokenizer=tiny.make_tokenizer())
    assert "w4 is out of date. It was made with the base base" in cli("run").err
    assert cli.sql(PARENTS)[0]["base_digest"] == first["base_digest"]
    assert "was registered with the base" in cli("register", "beta", "--base", "alpha").err
    assert "out of date" not in cli("run").err
    (now,) = cli.sql(PARENTS)
    assert now["base_digest"] != first["base_digest"] and now["out_of_date"] is None
    assert cli.sql("SELECT base_digest, calibration_digest, latest FROM registrations ORDER BY first_seen") == [
        {"base_digest": row["base_digest"], "calibration_digest": first["calibration_digest"], "latest": row is now}
        for row in (first, now)
    ]


def test_a_set_that_is_called_after_its_recipe_is_registered_by_that_name(project, cli):
    (project / "mix.toml").write_text('length = 8\n[[part]]\nsource = "story.txt"\nrows = 1')
    (built,) = cli.json("calib", "mix.toml", "--tokenizer", "alpha")["results"]
    (model,) = cli.json("register", "beta", "--calibration", "mix.toml")["results"]
    assert model["calibration_digest"] == built["digest"]
