"""A dry run is the same pipeline, up to the first miss of each job."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from lossbook.flows.pipelines.scores import Evaluation
from lossbook.store.folder import Store
from lossbook.store.records import all_records
from lossbook.tasks.engines.scorer import EngineSpec
from lossbook.tasks.models.engine_table import ENGINES

import tiny

RECIPE = """length = 8
[[part]]
source = "docs.jsonl"
rows = 12
[[part]]
source = "docs.jsonl"
shuffle = true
packer = "aligned"
rows = 1
[[part]]
source = "docs.jsonl"
packer = "sampled"
per_document = true
rows = 1
[[part]]
source = "pairs.jsonl"
chat = true
rows = 1
"""
PROJECT = """
[datasets]
docs = "docs.jsonl"
pairs = "pairs.jsonl"
[models]
base = "alpha"
w4 = { path = "beta", base = "base", calibration = "set" }
[calibrations.set]
recipe = "mix.toml"
tokenizer = "base"
[[evaluations]]
data = "pairs"
protocol = "responses"
[[comparisons]]
reference = "base"
data = "docs"
length = 16
"""
COMMANDS = [
    "eval alpha beta --data docs.jsonl --length 16 --limit 9",
    "eval alpha --data ids.bin --length 16",
    "compare alpha beta --data docs.jsonl --protocol rolling",
    "calib mix.toml --tokenizer alpha --out set.safetensors --for imatrix --overlap docs.jsonl --overlap pairs.jsonl",
    "tokenize story.txt --tokenizer alpha --out story.bin",
    "tokenize pairs.jsonl --tokenizer alpha --protocol responses --out pairs.parquet",
    "decode ids.bin --tokenizer alpha --out ids.txt",
    "trace alpha --data docs.jsonl --protocol documents",
    "filter alpha --data docs.jsonl --max-percentile 50 --out kept.jsonl",
    "run",
]


def write_data(project, seed):
    tiny.write_jsonl(project / "docs.jsonl", [{"text": tiny.prose(14, seed + row)} for row in range(12)])
    tiny.write_jsonl(project / "pairs.jsonl", [{"prompt": tiny.prose(9, seed), "completion": " the cat"}])
    (project / "story.txt").write_text(tiny.prose(50, seed))
    (project / "ids.bin").write_bytes(bytes([seed + 5, 0]) * 40)


def run_as_planned(cli, command):
    planned = cli.json(*command.split(), "--dry-run")
    before = {record.id for record in all_records(Store.find())}
    cli(*command.split())
    ran = {record.step for record in all_records(Store.find()) if record.id not in before}
    assert {one["step"] for one in planned["plan"] if one["state"] == "would run"} <= ran
    assert bool(ran) == any(job["state"] != "cached" for job in planned["jobs"]) == bool(planned["steps"]["computed"])
    return ran


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.usefixtures("in_ci")
def test_what_runs_was_planned_before_and_after_an_edit(project, cli, monkeypatch, command):
    (project / "mix.toml").write_text(RECIPE)
    (project / "lossbook.toml").write_text(PROJECT)
    write_data(project, 0)
    assert run_as_planned(cli, command)
    assert not run_as_planned(cli, command)
    write_data(project, 1)
    assert run_as_planned(cli, command)
    cli("gc", "--older-than", "0")
    settings = json.loads((project / "alpha/tokenizer_config.json").read_text())
    (project / "alpha/tokenizer_config.json").write_text(json.dumps(settings | {"model_max_length": 99}))
    tiny.make_model(project / "beta", seed=7)
    assert run_as_planned(cli, command)


def test_steps_that_run_again_because_gc_took_their_output_are_planned(project, cli):
    cli("eval", "alpha", "--data", "story.txt")
    cli("gc", "--older-than", "0")
    (due,) = (one for one in cli.json("eval", "beta", "--data", "story.txt", "--dry-run")["plan"] if one["reason"])
    assert (due["step"], due["reason"]) == ("read_stream", "gc took its output, which is needed now")
    assert {"read_stream", "cut_windows", "score"} <= run_as_planned(cli, "eval beta --data story.txt")


def test_a_dry_run_has_a_line_for_each_job_and_counts_those_that_wait(project, cli):
    Path("tool.py").write_text(
        "import shutil, sys\n"
        "shutil.copytree('beta', sys.argv[1], dirs_exist_ok=True)\n"
        "open(sys.argv[1] + '/config.json', 'a').write(' ' * len(open(sys.argv[2], 'rb').read()))"
    )
    Path("mix.toml").write_text("length = 8\n[[part]]\nsource = 'docs.jsonl'\nrows = 2")
    Path("lossbook.toml").write_text(
        f"""
        datasets = {{ docs = "docs.jsonl", story = "story.txt" }}
        models.base = "alpha"
        calibrations.set = {{ recipe = "mix.toml", tokenizer = "base" }}
        comparisons = [{{ reference = "base", data = ["docs", "story"], limit = 1 }}]
        [quantizations.q]
        base = "base"
        with = "command"
        scheme = "s"
        calibration = "set"
        command = ["{sys.executable}", "tool.py", "{{out}}", "{{calibration}}", "{{base}}"]
        """
    )
    cli("run", "--allow-commands")
    assert cli("run", "--allow-commands", "--dry-run").out.endswith("Dry run: 0 of 6 jobs due; 6 cached.\n")
    Path("mix.toml").write_text(Path("mix.toml").read_text().replace("rows = 2", "rows = 3"))
    lines = [" ".join(line.split()) for line in cli("run", "--allow-commands", "--dry-run").out.splitlines()]
    assert lines[2:] == [
        "set due the recipe changed",
        "quantize q waiting for set",
        "base on docs cached",
        "base on story cached",
        "q against base on docs waiting for set",
        "q against base on story waiting for set",
        "",
        "Dry run: 4 of 6 jobs due, 3 of them waiting for another; 2 cached.",
    ]


def test_jobs_that_share_a_missing_step_each_say_what_changed_for_them(project, cli):
    cli("eval", "alpha", "beta", "--data", "story.txt")
    Path("story.txt").write_text(tiny.prose(300, 1))
    planned = cli.json("eval", "alpha", "beta", "--data", "story.txt", "--dry-run")
    assert [(job["state"], job["reason"]) for job in planned["jobs"]] == [("due", "the dataset changed")] * 2
    assert planned["steps"]["computed"] == 1


def test_a_score_id_covers_the_engine_and_its_settings(project, cli, monkeypatch):
    ids, of = [cli.json("eval", "alpha", "--data", "story.txt")["results"][0]["score_id"]], Evaluation.of
    monkeypatch.setitem(ENGINES, "other", ENGINES["transformers"])
    for spec in (EngineSpec(), EngineSpec("other"), EngineSpec(settings=(("plain", "true"),))):
        monkeypatch.setattr(Evaluation, "of", lambda *given, spec=spec: replace(of(*given), engine=spec))
        done = cli.json("eval", "alpha", "--data", "story.txt")
        assert done["steps"]["computed"] == (0 if spec == EngineSpec() else 2)
        ids.append(done["results"][0]["score_id"])
    assert ids[0] == ids[1] and len(set(ids)) == 3


def test_jobs_that_differ_only_in_an_option_each_have_a_line(project, cli):
    tables = ", ".join(f'{{ data = "story", length = {length} }}' for length in (8, 16, 8))
    Path("lossbook.toml").write_text(f'datasets.story = "story.txt"\nmodels.a = "alpha"\nevaluations = [{tables}]')
    assert [one["job"] for one in cli.json("run", "--dry-run")["jobs"]] == ["a on story", "a on story (2)"]
