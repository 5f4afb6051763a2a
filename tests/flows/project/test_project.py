import contextlib
import shutil
import signal
import sqlite3

import psutil
import pytest

import lossbook
from lossbook.flows.backends import server
from lossbook.flows.project.pipeline import run_project
from lossbook.tasks.models import loaded

from processes import LOSSBOOK, ask_prefect, started, wait_for

SCORING = """
[datasets]
story = "story.txt"
docs = { source = "docs.jsonl", field = "text" }

[models]
base = "alpha"
checkpoints = "checkpoints/*"

[[evaluations]]
data = ["story", "docs"]
length = 32
"""


def write(project, text, **options):
    (project / "lossbook.toml").write_text(text, **options)


@pytest.mark.usefixtures("in_ci")
def test_a_run_does_everything_once_and_a_new_checkpoint_alone_is_scored(project, cli, monkeypatch):
    loads, load = [], loaded.module
    monkeypatch.setattr(loaded, "module", lambda model, *rest: loads.append(model.name) or load(model, *rest))
    write(project, SCORING + '[report]\nout = "out/report.html"', encoding="utf-16", newline="\r\n")
    assert "nothing matches checkpoints/*" in cli("run").err
    shutil.copytree("beta", "checkpoints/step-1")
    planned = {step["job"] for step in cli.json("run", "--dry-run")["plan"] if step["state"] != "cached"}
    assert planned == {"checkpoints/step-1 on story", "checkpoints/step-1 on docs"}
    monkeypatch.chdir("alpha")
    done = lossbook.run("../lossbook.toml")
    assert [(score.model, score.cached) for score in done.scores] == [("base", True)] * 2 + [
        ("checkpoints/step-1", False)
    ] * 2
    assert loads == ["base", "checkpoints/step-1"]
    assert "checkpoints/step-1" in (project / "out" / "report.html").read_text()
    assert cli.json("run", project)["steps"]["computed"] == 0


def test_a_failing_model_stops_no_other_and_an_unfinished_one_waits_only_under_a_schedule(project, cli):
    write(project, SCORING)
    for name in ("broken", "growing", "no-tokenizer-yet", "whole"):
        shutil.copytree("beta", f"checkpoints/{name}")
    (project / "checkpoints/broken/config.json").write_text(
        '{"model_type": "bert", "architectures": ["BertForMaskedLM"]}'
    )
    weights = project / "checkpoints/growing/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:50_000])
    for file in project.glob("checkpoints/no-tokenizer-yet/[tc][oh]*"):
        file.unlink()
    scheduled = run_project(may_wait=True)
    assert ["checkpoints/broken" in problem.text for problem in scheduled.problems] == [True]
    assert sum("waits for the next run" in note for note in scheduled.notes) == 2
    assert cli.sql("SELECT model FROM failures") == [{"model": "checkpoints/broken"}]
    ran = cli("run", status=1)
    assert ran.err.count("error: ") == 3 and "waits" not in ran.err
    assert len(cli.sql("FROM failures")) == 3
    assert {row["model"] for row in cli.sql("FROM perplexity")} == {"base", "checkpoints/whole"}
    shutil.rmtree("checkpoints/broken")
    shutil.copy("beta/model.safetensors", weights)
    shutil.copytree("beta", "checkpoints/no-tokenizer-yet", dirs_exist_ok=True)
    assert "checkpoints/growing" in cli("run").out
    assert cli.sql("SELECT model FROM failures") == [{"model": "checkpoints/broken"}]


def test_a_project_links_calibration_model_and_comparison_and_gc_causes_no_rework(project, cli):
    text = """
        [datasets]
        story = "story.txt"
        [models]
        base = "alpha"
        w4 = { path = "beta", base = "base", calibration = "leaky", tags = { bits = 4 } }
        [calibrations.leaky]
        recipe = "gptq"
        tokenizer = "base"
        data = "story"
        rows = 4
        length = 32
        exports = { llm-compressor = "leaky.parquet" }
        [[comparisons]]
        reference = "base"
        data = "story"
        max_kl = 0.001
    """
    write(project, text)
    ran = cli("run", status=3)
    assert "leaky overlaps story" in ran.err and "above the limit" in ran.err
    query = """SELECT c.model, m.base, m.tags, recipe FROM comparisons c JOIN models m USING (model_digest)
        JOIN calibrations ON calibration_digest = digest"""
    assert cli.sql(query) == [{"model": "w4", "base": "base", "tags": {"bits": "4"}, "recipe": "gptq"}]
    assert "leaky overlaps" in cli("compare", "alpha", "beta", "--data", "story.txt").err
    cli("gc", "--older-than", "0", "--per-token")
    assert list(project.glob(".lossbook/objects/calibration/*/*.safetensors"))
    assert cli.json("run", status=3)["steps"]["computed"] == 0
    assert cli.json("register", "alpha", "--calibration", "leaky.parquet")["results"][0]["calibration"] == "leaky"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("length", "lenght", "in evaluations[0], there is no key 'lenght'. Did you mean 'length'?"),
        ("[models]", "[model]", "Did you mean 'models'?"),
        ('"docs"]', '"doc"]', "evaluations[0].data names 'doc', which is not in [datasets]. Did you mean 'docs'?"),
        ("32", '"32"', "evaluations[0].length is '32'. It should be a valid integer"),
        ("32", "1", "length is 1"),
        ("[[evaluations]]", "[evaluations]", "Head each with [[evaluations]]"),
        ('source = "docs.jsonl", ', "", "datasets.docs.source is missing"),
        ("= 32", "32", "line 12"),
        ("32", '32\n[schedules.a]\ncron = "* * * * *"\ntimezone = "Paris"', "'Paris' is not known"),
        ("32", '32\n[schedules.a]\ninterval = "often"', "as in 30d"),
    ],
)
def test_a_fault_in_the_file_names_the_key_and_the_remedy(project, cli, old, new, message):
    write(project, SCORING.replace(old, new))
    assert message in cli.refuses("run")


def test_init_writes_a_starter_that_reads_with_and_without_its_comments_and_overwrites_nothing(project, cli):
    import re

    from lossbook.flows.project.file import read_project

    cli("init")
    file = project / "lossbook.toml"
    assert read_project(file).schedules
    file.write_text(re.sub(r"^# (?=\[|\w+ = )", "", file.read_text(), flags=re.MULTILINE))
    assert read_project(file).comparisons[0].max_kl == 0.2
    assert "exists already" in cli.refuses("init")
    write(project, SCORING + '[schedules.a]\ncron = "at three"')
    assert "schedules.a" in cli.refuses("serve")


@pytest.mark.usefixtures("in_ci")
@pytest.mark.usefixtures("as_flow")
def test_a_schedule_survives_a_power_cut_and_its_next_run_scores_only_the_new_checkpoint(project, cli, monkeypatch):
    from prefect.context import TaskRunContext

    write(project, SCORING + '[schedules.often]\ninterval = "4s"\ntimezone = "Asia/Tokyo"')
    lossbook.run()
    shutil.copytree("beta", "checkpoints/step-1")
    shutil.copytree("beta", "checkpoints/step-2", ignore=shutil.ignore_patterns("*.safetensors"))

    def scored():
        query = """SELECT flow_run_id, schedule, list(DISTINCT model) AS models
            FROM runs JOIN perplexity_history h USING (run_id) WHERE NOT h.cached AND schedule NOT NULL GROUP BY ALL"""
        return cli.sql(query) if len(list(project.glob(".lossbook/runs/*/*"))) > 1 else []

    def state_of(flow_run):
        return ask_prefect("flow_runs/filter", flow_runs={"id": {"any_": [flow_run]}})[0]["state_name"]

    victims, real = [], loaded.encoder
    (project / "other.txt").write_text("Another story. " * 40)

    def cut_the_power(tokenizer):
        """In a task of another command, which is the one process that is spared."""
        if TaskRunContext.get() and not victims:
            victims.extend(wait_for(lambda: list(project.glob(".lossbook/locks/schedule-*")) and running(), 300))
            with server.gate():
                parent, local = psutil.Process(serving.pid), psutil.Process(server.running().pid)
            for process in (local, *parent.children(recursive=True), parent):
                process.kill()
        return real(tokenizer)

    with (project / "serve.log").open("w") as log:
        with started([*LOSSBOOK, "serve"], stdout=log, stderr=log) as serving:
            monkeypatch.setattr(loaded, "encoder", cut_the_power)
            ran = cli("eval", "alpha", "--data", "other.txt", "--limit", 1)
        assert "stopped answering" in ran.err and "alpha" in ran.out
        (victim,) = victims
        old, spared = (row["flow_run_id"] for row in cli.sql("FROM runs WHERE schedule IS NULL ORDER BY started_at"))
        with contextlib.closing(sqlite3.connect(server.folder() / "prefect/prefect.db")) as database, database:
            database.execute("UPDATE flow_run SET end_time = datetime('now', '-31 days') WHERE id = ?", [old])
            assert database.execute("SELECT count(*) FROM events").fetchone() == (0,)
        with started([*LOSSBOOK, "serve"], stdout=log, stderr=log) as serving:
            wait_for(lambda: scored() or serving.poll() is not None, 300)
            (run,) = scored()
            assert (run["schedule"], run["models"]) == ("often", ["checkpoints/step-1"])
            wait_for(lambda: state_of(run["flow_run_id"]) == "Completed")  # so step-2 has waited
            assert [state_of(victim["id"]), state_of(spared)] == ["Crashed", "Crashed"]
            wait_for(lambda: not ask_prefect("flow_runs/filter", flow_runs={"id": {"any_": [old]}}))  # pruned
            serving.send_signal(signal.SIGTERM)
            serving.wait(120)
    spans = cli.sql("SELECT started_at, finished_at FROM runs ORDER BY started_at")
    assert all(one["finished_at"] < later["started_at"] for one, later in zip(spans, spans[1:], strict=False))  # noqa: RUF007
    (deployment,) = (one for one in ask_prefect("deployments/filter") if str(project) in one["description"])
    assert deployment["paused"] and deployment["schedules"][0]["schedule"]["timezone"] == "Asia/Tokyo"


def running():
    only = {"state": {"type": {"any_": ["RUNNING"]}}, "deployment_id": {"is_null_": False}}
    return ask_prefect("flow_runs/filter", flow_runs=only)
