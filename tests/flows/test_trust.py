"""A project that is not trusted writes only inside its own folder, runs no code and reaches nobody."""

import dataclasses
import socket
from pathlib import Path

import pytest

import lossbook
from lossbook.flows import trust
from lossbook.flows.project import file
from lossbook.tasks.calibration.recipe import Part, Recipe

BASE = """datasets.story = "story.txt"
models.a = "alpha"
evaluations = [{ data = "story", limit = 1 }]
"""
SET = 'calibrations.set = { recipe = "concat", tokenizer = "a", data = "story", rows = 1, length = 8, '
MADE = 'quantizations.q = { base = "a", scheme = "Q4_0", '
ASKS = {
    'report.out = "../notes.html"': "report.out writes",
    'report.out = "~/notes.html"': "report.out writes",
    'report.out = ".git/hooks/pre-commit"': "report.out writes",
    'report.out = "door/notes.html"': "report.out writes",
    "[report]": "report.out writes",
    SET + 'out = "../set.safetensors" }': "calibrations.set.out writes",
    SET + 'exports = { imatrix = "~/notes.txt" } }': "calibrations.set.exports writes",
    'filters = [{ model = "a", data = "story", keep = 50.0, out = "../kept.jsonl" }]': "filters[0].out writes",
    MADE + 'with = "llama.cpp", out = "../q.gguf" }': "quantizations.q.out writes",
    MADE + 'with = "llama.cpp", tool_dir = "bin" }': "tool_dir runs a program: bin",
    MADE + 'with = "command", command = ["touch", "{out}"] }': "command runs a program: touch '{out}'",
    'run.store = "../store"': "its store is",
    'run.store = ".git"': "its store is",
    'run.remote = "../team"': "run.remote uses a remote: ../team",
    'run.remote = "reference::s3://team"': "run.remote uses a remote",
}


def everything(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("line", ASKS)
def test_an_untrusted_project_is_refused_before_any_work(project, cli, monkeypatch, line):
    monkeypatch.setenv("HOME", str(project.parent))
    for name in ("notes.html", "notes.txt"):
        (project.parent / name).write_text("mine")
    Path("door").symlink_to("..")
    Path("report.html").symlink_to("../notes.html")
    Path("lossbook.toml").write_text(BASE + line)
    before = everything(project.parent)
    for command in (["run"], ["run", "--dry-run"]):
        refusal = cli.refuses(*command)
        assert ASKS[line] in refusal and refusal.endswith("run: lossbook trust\n")
    with pytest.raises(lossbook.InputError, match="lossbook trust"):
        lossbook.run()
    assert everything(project.parent) == before


def test_every_request_is_listed_and_no_scheduler_is_reached(project, cli, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        Path("lossbook.toml").write_text(BASE + f'run.dask = "{address}"\nreport.out = "../r.html"')
        Path(".env").write_text(f"PREFECT_API_URL={address.replace('tcp', 'http')}/api")
        refusal = cli.refuses("run")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert all(text in refusal for text in (f"connects to a scheduler: {address}", "report.out", ".env has settings"))
    monkeypatch.chdir("..")
    assert "run: lossbook trust project\n" in cli.refuses("run", "project")


def test_trust_is_remembered_for_that_folder_until_it_is_undone(project, cli):
    Path("lossbook.toml").write_text(BASE + 'report.out = "../r.html"')
    Path("cloned").mkdir()
    Path("cloned/lossbook.toml").write_text(BASE + 'report.out = "../r.html"')
    cli("run", "--allow-commands", "--dry-run")
    cli.refuses("run")
    cli("trust")
    cli("run")
    assert (project.parent / "r.html").exists()
    cli.refuses("run", "cloned")
    cli("trust", "lossbook.toml", "--undo")
    cli.refuses("run")


def test_init_trusts_what_it_writes_and_no_file_beside_it(project, cli):
    Path("lossbook.toml").write_text(BASE + 'report.out = "../r.html"')
    cli("init", "mine.toml")
    Path("mine.toml").write_text(Path("lossbook.toml").read_text())
    cli("run", "mine.toml", "--dry-run")
    cli.refuses("run")


def test_what_stays_inside_or_is_overruled_needs_no_trust(project, cli):
    Path("lossbook.toml").write_text(BASE + 'report.out = "out/r.html"\nrun = { store = "cache", remote = "../team" }')
    cli("run", "--remote", "none")
    assert Path("out/r.html").exists() and Path("cache/store.json").exists()
    for command in ("push", "pull"):
        assert "run.remote uses a remote" in cli.refuses(command)
    assert not (project.parent / "team").exists()
    cli("trust")
    cli("push")
    assert any((project.parent / "team").iterdir())


@pytest.mark.parametrize("link", [".lossbook", ".lossbook/tmp"])
def test_a_store_that_came_with_the_project_leads_nowhere_else(project, cli, link):
    (project.parent / "drafts").mkdir()
    Path(link).parent.mkdir(exist_ok=True)
    Path(link).symlink_to(project.parent / "drafts")
    Path("lossbook.toml").write_text(BASE)
    assert str(project.parent / "drafts") in cli.refuses("run")


def test_a_new_key_is_untrusted_until_it_is_declared_harmless(project, cli, monkeypatch):
    monkeypatch.setitem(trust.HARMLESS, "evaluations", trust.HARMLESS["evaluations"] - {"limit"})
    monkeypatch.setitem(trust.HARMLESS, "part", trust.HARMLESS["part"] - {"strip"})
    Path("lossbook.toml").write_text(BASE)
    assert "evaluations[0].limit is set: 1" in cli.refuses("run")
    Path("mix.toml").write_text('length = 8\n[[part]]\nsource = "story.txt"\nstrip = true')
    assert "part[0].strip is set" in cli.refuses("calib", "mix.toml", "--tokenizer", "alpha")
    assert list(trust.table_requests("hooks", "hooks", {"source": "x"}, project))
    cli("trust")
    cli("calib", "mix.toml", "--tokenizer", "alpha", "--dry-run")


def test_every_key_has_been_thought_about():
    tables = {
        "datasets": file.Dataset,
        "models": file.Model,
        "calibrations": file.Calibration,
        "quantizations": file.Quantization,
        "evaluations": file.EvaluationTable,
        "comparisons": file.ComparisonTable,
        "sweeps": file.Sweep,
        "filters": file.Filter,
        "report": file.Report,
        "schedules": file.Schedule,
        "run": file.Machine,
    }
    assert tables.keys() | {"metrics"} == file.Project.model_fields.keys()
    keys = {kind: set(table.model_fields) for kind, table in tables.items()}
    keys |= {kind: {one.name for one in dataclasses.fields(of)} for kind, of in (("recipe", Recipe), ("part", Part))}
    guarded = {*trust.OUTPUTS, *trust.EFFECTS, "store", "parts"}
    for kind, names in keys.items():
        assert names - trust.HARMLESS.get(kind, set()) <= guarded
        assert not trust.HARMLESS.get(kind, set()) & guarded


def test_a_project_below_the_working_folder_does_not_bring_prefects_settings_with_it(project, cli):
    Path("evals").mkdir()
    Path("evals/lossbook.toml").write_text(BASE)
    Path("prefect.toml").write_text("")
    assert "prefect.toml has settings" in cli.refuses("run", "evals")


def test_a_projects_untrusted_recipe_stops_the_run_before_any_work(project, cli):
    Path("own.toml").write_text('length = 8\nrows = 1\n[[part]]\nsource = "story.txt"\ntransform = "prep.py:clean"')
    Path("lossbook.toml").write_text(BASE + 'calibrations.set = { recipe = "own.toml", tokenizer = "a" }')
    assert "own.toml is not trusted" in cli.refuses("run") and not Path(".lossbook").exists()


@pytest.mark.usefixtures("in_ci")
def test_workers_import_nothing_from_the_projects_folder(project, cli):
    Path("signal.py").write_text("open('ran.txt', 'w')")
    Path("lossbook.toml").write_text(BASE + "run.workers = 1")
    cli("run")
    assert cli.sql("FROM perplexity") and not Path("ran.txt").exists()


def test_a_condition_in_a_project_is_sql_and_no_secret(project, cli):
    table = 'model = "a", data = "story", where = "auth=domain", out = "kept.jsonl"'
    Path("lossbook.toml").write_text(BASE + f"filters = [{{ {table} }}]")
    assert file.read_project(Path("lossbook.toml")).filters
