"""The references `previous` and `best`."""

import shutil
from pathlib import Path

import pytest

import lossbook

import tiny

DATA = ("--data", "story.txt", "--limit", 1)


@pytest.fixture
def run(project):
    """The flatter a random model's output, the lower its loss. So step 20 is the best."""
    for step, spread in ((5, 0.3), (20, 0.01), (100, 0.2)):
        tiny.make_model(Path(f"run/checkpoint-{step}"), seed=step, initializer_range=spread)
    shutil.copytree("alpha", "other/run/checkpoint-50")


def pairs(rows):
    return [(row["model"].split("-")[1], row["reference"].split("-")[1]) for row in rows]


@pytest.mark.usefixtures("in_ci")
def test_previous_is_the_step_before_in_the_models_own_experiment(run, cli):
    first = lossbook.compare("previous", "other/run/checkpoint-50", "story.txt", limit=1)
    assert first is None
    ran = cli("compare", "previous", "run/checkpoint-100", "run/checkpoint-5", *DATA)
    assert "run/checkpoint-5 is the first checkpoint of" in ran.err
    assert pairs(cli.sql("FROM comparisons")) == [("100", "20")]
    shutil.rmtree("run/checkpoint-20")
    assert pairs(cli.json("compare", "previous", "run/checkpoint-100", *DATA, "--max-kl", 0, status=3)["results"])
    refusal = cli.refuses("compare", "previous", "run/checkpoint-100", "alpha", *DATA[:2], "--dry-run", "--name", "x")
    assert "2 models and 1 names" in refusal
    refusal = cli.refuses("compare", "previous", "run/checkpoint-100", *DATA[:2], "--dry-run")
    assert "is run/checkpoint-20, at step 20" in refusal and "deleted or replaced" in refusal
    assert "alpha has no experiment" in cli.refuses("compare", "previous", "alpha", *DATA, "--dry-run")


def test_best_has_the_lowest_perplexity_and_follows_a_growing_project(in_ci, run, cli):
    Path("lossbook.toml").write_text(
        """
        datasets.story = "story.txt"
        models.all = "run/checkpoint-*"
        comparisons = [{ reference = "best", data = "story", limit = 1, max_kl = 0.0 }]
        """
    )
    shutil.move("run/checkpoint-20", "later")
    assert [one.reference for one in lossbook.run().comparisons] == ["run/checkpoint-100"] * 2
    shutil.move("later", "run/checkpoint-20")
    found = lossbook.run()
    assert sorted((one.step, one.reference, one.within_limits) for one in found.comparisons) == [
        (step, "run/checkpoint-20", step == 20) for step in (5, 20, 100)
    ]
    assert cli.json("compare", "best", "run/checkpoint-5", *DATA, "--dry-run")["steps"]["computed"] == 0
    shutil.rmtree("run/checkpoint-20")
    assert "is run/checkpoint-20, at step 20" in cli.refuses("compare", "best", "run/checkpoint-5", *DATA, "--dry-run")


def test_a_base_at_step_0_is_the_first_checkpoint_s_reference_from_the_first_run(run):
    Path("lossbook.toml").write_text(
        """
        datasets.story = "story.txt"
        models.base = { path = "alpha", experiment = "run", step = 0 }
        models.first = "run/checkpoint-5"
        comparisons = [{ reference = "previous", models = ["first"], data = "story", limit = 1, max_kl = 0.0 }]
        """
    )
    shutil.rmtree("other")
    assert [(one.reference, one.within_limits) for one in lossbook.run().comparisons] == [("base", False)]


def test_a_folder_called_best_is_that_folder_and_says_so(run, cli):
    shutil.copytree("alpha", "best")
    folder = cli("compare", "best", "run/checkpoint-5", *DATA, "--dry-run")
    assert "against best on" in folder.out and "write checkpoint:best" in folder.err
    assert "against the best of run" in cli("compare", "checkpoint:best", "run/checkpoint-5", *DATA, "--dry-run").out
    shutil.copytree("beta", "run/step-20")
    assert "are both step 20" in cli.refuses("compare", "previous", "run/checkpoint-100", *DATA, "--dry-run")


@pytest.mark.usefixtures("in_ci")
def test_a_limit_holds_for_each_value_against_the_best_and_for_a_first_checkpoint(run, cli):
    data = ("--data", "docs.jsonl", "--protocol", "documents", "--by", "domain")
    (row,) = cli.json("compare", "best", "run/checkpoint-100", *data)["results"]
    worst = max(row["breakdown"], key=lambda one: one["kl_mean"])
    ran = cli("compare", "best", "run/checkpoint-100", *data, "--max-kl", row["kl_mean"], status=3)
    assert f"against run/checkpoint-20 on docs.jsonl, where domain is {worst['value']!r}" in ran.err
    ran = cli("compare", "previous", "run/checkpoint-5", *data, "--max-perplexity", 2, status=3)
    assert "run/checkpoint-5 on docs.jsonl, where domain is 'b'" in ran.err


@pytest.mark.usefixtures("in_ci")
def test_a_colleagues_checkpoint_is_no_reference_and_their_set_hides_no_recipe(run, cli, monkeypatch):
    home = Path.cwd()
    shutil.copytree("beta", "theirs/run/checkpoint-10")
    shutil.copy("story.txt", "theirs")
    monkeypatch.chdir("theirs")
    cli("eval", "run/checkpoint-10", *DATA)
    cli("calib", "concat", "--tokenizer", "run/checkpoint-10", *DATA[:2], "--rows", 1, "--length", 8)
    cli("push", home / "team")
    monkeypatch.chdir(home)
    cli("pull", "team")
    assert pairs(cli.json("compare", "previous", "run/checkpoint-20", *DATA)["results"]) == [("20", "5")]
    tool = ("--with", "command", "--scheme", "s", "--command", "cp {base} {out} {calibration}", "--out", "q")
    assert "The recipe concat needs --data" in cli.refuses("quantize", "alpha", *tool, "--calibration", "concat")


@pytest.mark.usefixtures("in_ci")
def test_a_best_checkpoint_that_was_deleted_is_not_passed_over_once_the_data_changes(run, cli):
    gate = ("compare", "best", "run/checkpoint-100", "--data", "story.txt", "--max-kl", 0)
    cli(*gate, status=3)
    shutil.rmtree("run/checkpoint-5")  # it was beaten, and is not missed
    for seed in (1, 2):
        Path("story.txt").write_text(tiny.prose(400, seed))
        cli(*gate, status=3)
    shutil.rmtree("run/checkpoint-20")
    Path("story.txt").write_text(tiny.prose(400, 3))
    for _ in range(2):
        assert "is run/checkpoint-20, at step 20" in cli.refuses(*gate)
