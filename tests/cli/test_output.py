"""A run prints its results and what changed, in few lines."""

import shutil
from pathlib import Path

import pytest

from lossbook.cli.notes import once_for_all_models
from lossbook.store.formatting import change, number

PROJECT = """
datasets.docs = "docs.jsonl"
models.all = "run/*"
metrics.top1 = "top_correct"
evaluations = [{ data = "docs", protocol = "documents", by = "domain" }]
comparisons = [{ reference = "previous", data = "docs", protocol = "documents", by = "domain", max_kl = 0.001 }]
"""


def rows_of(model, printed):
    return [line.split() for line in printed.splitlines() if line.startswith(f"{model} ")]


def test_a_run_gives_each_result_one_line_with_its_figures_and_says_which_are_new(project, cli):
    Path("lossbook.toml").write_text(PROJECT)
    for step in range(1, 5):
        shutil.copytree("alpha", f"run/checkpoint-{step}")
    cli("run")
    shutil.copytree("beta", "run/checkpoint-5")
    first, again = cli("run", status=3), cli("run", status=3)
    assert len((again.out + again.err).splitlines()) <= 25
    assert again.err.count("limit exceeded") == 3 and again.err.count("is the first checkpoint") == 1
    assert [row[-1] for row in rows_of("run/checkpoint-4", first.out)] == ["cached", "cached"]
    assert [row[-1] for row in rows_of("run/checkpoint-5", first.out)] == ["s", "new"]

    shown, compared = rows_of("run/checkpoint-5", again.out)
    score, comparison = (row for row in cli.json("run", status=3)["results"] if row["model"] == "run/checkpoint-5")
    figures = [number(group["perplexity"]) for group in score["breakdown"]]
    assert shown[-4:] == [*figures, number(score["metrics"]["top1"]["value"], 4), "cached"]
    assert compared[1:3] == ["run/checkpoint-4", number(comparison["kl_mean"], 3)]
    assert f"{change(comparison['ratio'])} {comparison['verdict']} cached" in " ".join(compared)


@pytest.mark.parametrize("form", ["table", "markdown"])
def test_every_table_of_a_comparison_leads_with_kl(project, cli, form):
    data = "--data", "docs.jsonl", "--protocol", "documents", "--by", "domain"
    lines = cli("compare", "alpha", "beta", *data, "--format", form).out.lower().splitlines()
    headings = [line for line in lines if line.lstrip("| ").startswith("model ")]
    assert "kl" in headings[0] and "kl" in headings[-1]
    assert not any("perplexity" in line.partition("kl")[0] for line in headings if "kl" in line)


def test_what_many_models_have_to_say_is_said_once_and_names_them():
    models = [f"run/{step}" for step in range(1, 12)]
    notes = [*(f"{model}: it is odd." for model in models), "run/1 is first.", "run/10 is last.", "docs: it is odd."]
    assert once_for_all_models(notes, models) == [
        "run/1: it is odd. Likewise for run/2, run/3, run/4, run/5, run/6 and 5 more.",
        *notes[-3:],
    ]
