"""All that is given as `--data` is used or refused, and no name or cell steers the terminal."""

import shutil

import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

from lossbook.tasks.models import loaded

BOTH = ("--data", "story.txt", "--data", "docs.jsonl", "--length", 16)


@pytest.mark.parametrize(("command", "models"), [("eval", ["alpha", "beta"]), ("compare", ["beta"])])
@pytest.mark.usefixtures("in_ci")
def test_every_source_is_scored_and_each_model_loads_once(project, cli, monkeypatch, command, models):
    loads, load = [], loaded.module
    monkeypatch.setattr(loaded, "module", lambda model, *rest: loads.append(model.name) or load(model, *rest))
    rows = cli.json(command, "alpha", "beta", *BOTH, "--out", "all.parquet")["results"]
    assert [(row["model"], row["dataset"]) for row in rows] == [(one, data) for one in models for data in BOTH[1:4:2]]
    assert loads == ["alpha", "beta"]
    assert set(pq.read_table("all.parquet")["dataset"].to_pylist()) == {"story.txt", "docs.jsonl"}
    alone = cli.json(command, "alpha", "beta", *BOTH[2:])
    assert alone["steps"]["computed"] == 0 and alone["results"] == rows[1::2]
    cli(command, "alpha", "beta", *BOTH, "--out", "all.safetensors")
    assert set(load_file("all.safetensors")) == {
        f"{one} on {data}" for one in ("alpha", "beta") for data in BOTH[1:4:2]
    }


@pytest.mark.parametrize(
    "command", ["trace alpha", "filter alpha --max-percentile 5 --out x.jsonl", "calib gptq --tokenizer alpha"]
)
def test_a_command_that_reads_one_source_refuses_two(project, cli, command):
    assert "--data is given more than once" in cli.refuses(*command.split(), *BOTH)


def test_control_characters_in_a_name_reach_no_terminal(project, cli):
    name = "a\x1b[2J\x9b\u202e.txt"
    shutil.copy("story.txt", name)
    commands = [("eval", "alpha", "--data", name, "--dry-run"), ("eval", "alpha", "--data", name), ("lineage", name)]
    commands += [("sql", "FROM perplexity", "--format", form) for form in ("table", "csv", "json")]
    for command in commands:
        ran = cli(*command)
        assert "[2J" in ran.out and not set(ran.out + ran.err) & {"\x1b", "\x9b", "\u202e"}, command
    assert cli.sql("SELECT dataset FROM perplexity") == [{"dataset": name}]
    assert name in cli("sql", "SELECT dataset FROM perplexity", "--format", "csv", "--exact").out
