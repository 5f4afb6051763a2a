"""Every limit's outcome is on record, and the user can answer a failure."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import lossbook
from lossbook.flows.project.pipeline import run_project

import tiny

PROJECT = """
datasets.docs = "docs.jsonl"
models.all = {{ path = "run/*"{more} }}
[[evaluations]]
data = "docs"
protocol = "documents"
{limit}
"""
STATES = "SELECT model, status, reason FROM gates WHERE by_column IS NULL ORDER BY model, bound"


def checkpoint(step, spread):
    """The flatter a random model's output, the lower its loss."""
    tiny.make_model(Path(f"run/checkpoint-{step}"), seed=step, initializer_range=spread)


def spoil(folder):
    weights = load_file(file := f"{folder}/model.safetensors")
    save_file({name: one * float("nan") for name, one in weights.items()}, file, {"format": "pt"})


def write(limit="max_perplexity = 1000.0", more=""):
    Path("lossbook.toml").write_text(PROJECT.format(limit=limit, more=more))


def states(cli, *more):
    return [(row["model"].split("-")[1], row["status"], row["reason"]) for row in cli.sql(STATES, *more)]


@pytest.fixture
def diverged(project):
    checkpoint(1, 0.01)
    checkpoint(2, 1.0)
    write()


@pytest.mark.usefixtures("in_ci")
def test_a_failed_gate_is_on_record_until_it_is_accepted_and_new_weights_or_limits_are_judged_afresh(diverged, cli):
    ran = cli("run", status=3)
    assert "lossbook accept run/checkpoint-2 --reason" in ran.err
    (run,) = cli.sql("SELECT status, errors FROM runs")
    assert run["status"] == "failed" and "run/checkpoint-2 on docs: its perplexity is" in run["errors"][0]
    first = cli.sql("SELECT g.*, perplexity FROM gates g JOIN perplexity USING (score_id) ORDER BY g.model")
    assert [(row["metric"], row["bound"], row["status"]) for row in first] == [
        ("perplexity", 1000, "passed"),
        ("perplexity", 1000, "failed"),
    ]
    assert [row["value"] for row in first] == pytest.approx([row["perplexity"] for row in first])

    assert "no failure on record" in cli.refuses("accept", "run/checkpoint-1", "--reason", "x")
    assert "--reason" in cli.refuses("accept", "run/checkpoint-2")
    assert "Accepted: run/checkpoint-2 on docs" in cli("accept", "run/checkpoint-2", "--reason", "known").out
    assert "that was accepted: known" in cli("run").err
    assert states(cli) == [("1", "passed", None), ("2", "accepted", "known")]
    assert cli.sql("SELECT first_seen FROM gates ORDER BY model") == [
        {"first_seen": row["first_seen"]} for row in first
    ]

    cli("accept", first[1]["model_digest"][:8], "--undo")
    cli("run", status=3)
    cli("accept", "run/checkpoint-2", "--reason", "again")
    write("max_perplexity = 999.0")
    cli("run", status=3)
    assert states(cli) == [("1", "passed", None), ("2", "failed", None)]
    write()
    shutil.move("run/checkpoint-2", "run/checkpoint-3")  # the same bytes
    cli("run")
    checkpoint(3, 0.9)
    assert "no failure on record" in cli.refuses("accept", "run/checkpoint-3", "--reason", "too soon")
    cli("run", status=3)
    write("")
    cli("run")
    assert [row[0] for row in states(cli)] == ["2"]  # which the project no longer asks about


def test_new_failures_come_first(diverged, cli):
    cli("run", status=3)
    checkpoint(3, 1.0)
    assert [text.split()[0] for text in lossbook.run().limits_exceeded] == ["run/checkpoint-3", "run/checkpoint-2"]
    assert cli.sql("SELECT errors FROM runs ORDER BY started_at DESC")[0]["errors"][0].startswith("run/checkpoint-3")


def test_each_value_of_a_column_has_its_own_row(diverged, cli):
    gate = ("--data", "docs.jsonl", "--protocol", "documents", "--by", "domain", "--max-kl", 0, "--max-increase", 1e9)
    (row,) = cli.json("compare", "run/checkpoint-1", "run/checkpoint-2", *gate, status=3)["results"]
    found = {(one["metric"], one["by_value"]): (one["value"], one["status"]) for one in cli.sql("FROM gates")}
    assert len(found) == 6
    for group in (row | {"value": None}, *row["breakdown"]):
        assert found["kl", group["value"]] == (pytest.approx(group["kl_mean"]), "failed")
        assert found["increase", group["value"]] == (pytest.approx(100 * (group["ratio"] - 1)), "passed")


@pytest.mark.parametrize("fault", ["nan", "cut short"])
@pytest.mark.usefixtures("in_ci")
def test_a_model_that_cannot_be_scored_can_be_accepted_and_is_then_no_reference(project, cli, fault):
    for step in (1, 2, 3):
        checkpoint(step, 0.01)
    file = Path("run/checkpoint-2/model.safetensors")
    spoil(file.parent) if fault == "nan" else file.write_bytes(file.read_bytes()[:5000])
    write('[[comparisons]]\nreference = "previous"\ndata = "docs"\nlimit = 1\nmax_kl = 9.0')
    cli("run", status=1)
    assert ("2", "failed", None) in states(cli)
    cli("accept", "run/checkpoint-2", "--reason", "disk was full")
    assert [one.reference for one in lossbook.run().comparisons] == ["run/checkpoint-1"]
    cli("run")
    assert states(cli) == [("2", "accepted", "disk was full"), ("3", "passed", None)]
    assert cli.sql("SELECT DISTINCT status FROM failures") == [{"status": "accepted"}]
    file.write_bytes(file.read_bytes()[:4000])
    cli("run", status=1)


def test_accepting_a_reference_spares_no_other_model_its_limit(project, cli):
    spoil("alpha")
    gate = ("compare", "alpha", "beta", "--data", "story.txt", "--max-kl", 1)
    cli(*gate, status=2)
    cli("accept", "alpha", "--reason", "broken")
    cli("eval", "alpha", "--data", "story.txt")
    cli(*gate, status=2)


@pytest.mark.usefixtures("in_ci")
def test_an_acceptance_travels_through_a_remote_with_its_reason(diverged, cli):
    cli("run", status=3)
    cli("accept", "run/checkpoint-2", "--reason", "known")
    for index, only in enumerate(([], ["--only", "run/checkpoint-2"])):
        cli("push", f"team{index}", *only)
        cli("pull", f"team{index}", "--store", f"other{index}")
        assert ("2", "accepted", "known") in states(cli, "--store", f"other{index}")
        cli("run", "--store", f"other{index}")


def test_a_glob_takes_the_latest_by_step_without_those_excluded(project, cli):
    for step in (100, 9, 20, 30):
        checkpoint(step, 0.01)
    write('[[comparisons]]\nreference = "previous"\ndata = "docs"', ', latest = 2, exclude = ["run/*-30"]')
    pairs = [(one.model, one.reference) for one in lossbook.run().comparisons]
    assert pairs == [("run/checkpoint-20", "run/checkpoint-9"), ("run/checkpoint-100", "run/checkpoint-20")]
    write("", ", latest = 0")
    assert "models.all.latest" in cli.refuses("run")


def test_accepting_a_projects_unreadable_reference_spares_no_other_model_its_limit(project, cli):
    (file := Path("alpha/model.safetensors")).write_bytes(file.read_bytes()[:5000])
    Path("lossbook.toml").write_text(
        'datasets.s = "story.txt"\nmodels = { base = "alpha", new = "beta" }\n'
        'comparisons = [{ reference = "base", data = "s", max_kl = 0.0 }]'
    )
    cli("run", status=1)
    cli("accept", "base", "--reason", "broken")
    cli("run", status=1)


def test_what_needs_the_scores_of_an_accepted_model_still_fails(project, cli):
    spoil("alpha")
    cli.refuses("eval", "alpha", "--data", "story.txt")
    cli("accept", "alpha", "--reason", "broken")
    with pytest.raises(lossbook.InputError, match="alpha"):
        lossbook.evaluate(["alpha", "beta"], "story.txt")
    assert "would lack a model" in cli.refuses("eval", "alpha", "--data", "story.txt", "--out", "scores.parquet")
    cli.refuses("filter", "alpha", "--data", "docs.jsonl", "--keep", 50, "--out", "kept.jsonl")
    tool = ("--with", "command", "--command", "cp -r beta {out}", "--scheme", "copy", "--recipe", "none")
    assert "alpha" in cli.refuses("sweep", "alpha", *tool, "--data", "story.txt", "--max-kl", 0)


def test_latest_goes_by_training_run_and_what_is_still_being_written_takes_no_place(project):
    for name in ("old/checkpoint-800", "old/checkpoint-900", "new/checkpoint-10"):
        tiny.make_model(Path("run", name), seed=len(name))
    for name in ("new/checkpoint-20", "new/runs"):
        Path("run", name).mkdir()
        shutil.copy("alpha/config.json", Path("run", name))
    Path("lossbook.toml").write_text(PROJECT.format(limit="", more=", latest = 1").replace("run/*", "run/*/*"))
    scored = {one.row["model"] for one in run_project(may_wait=True).of_kind("score")}
    assert scored == {"run/old/checkpoint-900", "run/new/checkpoint-10"}


def test_a_command_keeps_the_gates_of_other_figures_and_an_acceptance_the_reasons_of_earlier_ones(project, cli):
    scoring = ("eval", "alpha", "--data", "story.txt")
    for bound in (3, 2):
        cli(*scoring, "--max-perplexity", bound, status=3)
    cli("accept", "alpha", "--reason", "first")
    cli(*scoring, "--metric", "top1=top_correct", "--min", "top1=1", status=3)
    cli("accept", "alpha", "--reason", "second")
    assert cli.sql("SELECT bound, reason FROM gates ORDER BY ALL") == [
        {"bound": 1, "reason": "second"},
        {"bound": 2, "reason": "first"},
    ]


def test_a_name_that_is_also_the_path_of_other_weights_is_not_guessed(project, cli):
    Path("lossbook.toml").write_text(
        'datasets.s = "story.txt"\nmodels = { alpha = "beta", old = "alpha" }\n'
        'evaluations = [{ data = "s", max_perplexity = 2.0 }]'
    )
    cli("run", status=3)
    refusal = cli.refuses("accept", "alpha", "--reason", "known")
    assert all(row["model_digest"][:12] in refusal for row in cli.sql("FROM gates"))
