"""A job is its own plan: whatever a command runs, its dry run has named."""

import json
import shutil
import threading
from dataclasses import replace

import pytest

from lossbook.flows.pipelines.scores import Evaluation
from lossbook.store import progress
from lossbook.store.cache import Cache
from lossbook.store.folder import Store
from lossbook.store.records import all_records
from lossbook.tasks.engines.scorer import EngineSpec
from lossbook.tasks.scoring import losses

import tiny

pytestmark = pytest.mark.usefixtures("without_prefect")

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
    plan = cli.json(*command.split(), "--dry-run")["plan"]
    before = {record.id for record in all_records(Store.find())}
    cli(*command.split())
    ran = {record.step for record in all_records(Store.find()) if record.id not in before}
    assert {one["step"] for one in plan if one["state"] == "would run"} <= ran
    assert ran <= {one["step"] for one in plan if one["state"] != "cached"}
    return ran


@pytest.mark.parametrize("command", COMMANDS)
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
    assert {"read_stream", "cut_windows", "score"} <= run_as_planned(cli, "eval beta --data story.txt")


def test_the_parts_of_a_recipe_are_built_side_by_side(project, cli, monkeypatch):
    parts = "".join(f"[[part]]\nsource = '{name}'\nrows = 1\n" for name in ("story.txt", "docs.jsonl"))
    (project / "two.toml").write_text(f"length = 8\n{parts}")
    both, perform = threading.Barrier(2, timeout=60), Cache.perform

    def meeting(cache, calls):
        if calls[0].step.name == "read_part":
            both.wait()
        return perform(cache, calls)

    monkeypatch.setattr(Cache, "perform", meeting)
    assert cli.json("calib", "two.toml", "--tokenizer", "alpha")["results"][0]["rows"] == 2


def test_the_next_models_tokens_are_made_while_a_model_scores(project, cli, monkeypatch):
    tiny.make_model(project / "other", tokenizer=tiny.make_tokenizer(bos=None, eos=None))
    shutil.copy("beta/model.safetensors", "other")
    steps, ready, perform, by_shard = [], threading.Event(), Cache.perform, losses.by_shard

    def noting(cache, calls):
        count = perform(cache, calls)
        steps.append(calls[0].step.name)
        if steps.count("tokenize_stream") == 2:
            ready.set()
        return count

    def waiting(*given):
        progress.advance(0)
        assert ready.wait(60)
        return by_shard(*given)

    monkeypatch.setattr(Cache, "perform", noting)
    monkeypatch.setattr(losses, "by_shard", waiting)
    assert len(cli.json("eval", "alpha", "other", "--data", "story.txt")["results"]) == 2
    assert steps.count("tokenize_stream") == 2 and "score" not in steps[: steps.index("tokenize_stream", 3)]


def test_a_score_id_covers_the_engine_and_its_settings(project, cli, monkeypatch):
    ids, of = [cli.json("eval", "alpha", "--data", "story.txt")["results"][0]["score_id"]], Evaluation.of
    for spec in (EngineSpec(), EngineSpec("other"), EngineSpec(settings=(("plain", "true"),))):
        monkeypatch.setattr(Evaluation, "of", lambda *given, spec=spec: replace(of(*given), engine=spec))
        done = cli.json("eval", "alpha", "--data", "story.txt")
        assert done["steps"]["computed"] == (0 if spec == EngineSpec() else 2)
        ids.append(done["results"][0]["score_id"])
    assert ids[0] == ids[1] and len(set(ids)) == 3
