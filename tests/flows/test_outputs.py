import os
import random
from pathlib import Path

import pytest

from lossbook.flows.outputs import Paths
from lossbook.store.errors import InputError
from lossbook.store.folder import Store
from lossbook.tasks.sources.folders import list_files

PROJECT = """
[datasets]
story = "story.txt"
unused = "spare/*.html"
[models]
base = "alpha"
later = "checkpoints/*"
[calibrations.set]
recipe = "mine.toml"
tokenizer = "beta"
exports = { imatrix = "set.txt" }
[[evaluations]]
data = "story"
[report]
out = "report.html"
"""


@pytest.fixture
def linked(project):
    (project / "lossbook.toml").write_text(PROJECT)
    (project / "mine.toml").write_text('length = 8\n[[part]]\nsource = "texts"\nrows = 1')
    for folder in ("texts", "elsewhere"):
        (project / folder).mkdir()
    (project / "texts/a.txt").write_text("Some words. " * 20)
    (project / "texts/more").symlink_to("../elsewhere")
    (project / "soft.html").symlink_to("story.txt")
    (project / "same").symlink_to(".")
    os.link("alpha/config.json", "hard.html")
    return project


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        *(
            ("report.html", path, "also an input")
            for path in (
                *("story.txt", "same/story.txt", "soft.html", "hard.html", "lossbook.toml", "mine.toml", "texts/a.txt"),
                *("alpha/config.json", "beta/model.safetensors", "beta/tokenizer.json"),
            )
        ),
        ("report.html", "same/set.txt", "written twice"),
        ("report.html", ".lossbook/report.html", "in the store"),
        ("report.html", "spare/report.html", "read as data of spare/*.html"),
        ("report.html", "texts/new/report.html", "read as data of texts"),
        ("report.html", "elsewhere/report.html", "read as data of texts"),
        ("report.html", "checkpoints/reports/index.html", "read as a model"),
        ("report.html", "alpha/adapter_config.json", "read as a model"),
        ("report.html", "texts", "texts"),
        ("set.txt", "story.txt", "also an input"),
        ("set.txt", "texts/set.txt", "read as data"),
        ("[report]", '[run]\nstore = "texts/store"\n[report]', "Keep the two apart"),
    ],
)
def test_a_project_whose_output_meets_an_input_is_refused_and_nothing_is_written(linked, cli, old, new, message):
    (linked / "lossbook.toml").write_text(PROJECT.replace(old, new))
    cli("trust")
    before = contents(linked)
    assert message in cli.refuses("run")
    assert contents(linked) == before


def test_outputs_beside_the_inputs_are_fine(linked, cli):
    cli("trust")
    for path in ("report.html", "alpha/report.html", "texts/.hidden/report.html", "checkpoints/report.html"):
        (linked / "lossbook.toml").write_text(PROJECT.replace("report.html", path))
        cli("run", "--dry-run")


def test_the_out_of_a_command_is_held_to_the_same(linked, cli):
    scoring = ("eval", "alpha", "--data", "texts", "--out")
    assert "read as data of texts" in cli.refuses(*scoring, "texts/losses.parquet")
    assert "in the store" in cli.refuses(*scoring, ".lossbook/objects/losses.parquet")
    filtering = ("filter", "alpha", "--data", "*.jsonl", "--max-percentile", 50, "--out", "kept.jsonl")
    assert "read as data of *.jsonl" in cli.refuses(*filtering)


def test_a_report_spares_the_projects_inputs_and_those_of_earlier_commands(linked, cli):
    (linked / "page.html").write_text("A page of text. " * 20)
    cli("eval", "beta", "--data", "page.html", "--limit", 1, "--length", 8)
    os.link(".lossbook/store.json", "marker.html")
    for path in ("page.html", "soft.html", "hard.html", "marker.html", "spare/new.html", ".lossbook/report.html"):
        assert "somewhere else" in cli.refuses("report", "--out", path)
    (linked / "report.html").write_text("not an input")
    cli("report")


def test_an_output_is_refused_just_when_the_source_would_then_list_it(tmp_path):
    draw, refusals = random.Random(0), 0
    for trial in range(150):
        base = tmp_path / str(trial)
        (base / "a/b").mkdir(parents=True)
        (base / "c").mkdir()
        (base / "a/link").symlink_to("../c")
        parts = draw.choices(["a", "b", "c", "*", "**", "l*"], k=draw.randint(0, 2))
        spec = "/".join([*parts, draw.choice(["", "*.txt", "*"])]) or "."
        spec = spec + "*" * (set(parts) == {"**"} and spec.endswith("/"))  # `**/` alone leaves the top folder out
        folders = draw.choices(["a", "b", "c", "link", ".git"], k=draw.randint(0, 2))
        output = Path(base, *folders, draw.choice(["x.txt", "x.csv", "README.md", ".x.txt"]))
        try:
            Paths(Store(tmp_path / "store"), base, outputs=[output], sources={spec}).check()
            refused = False
        except InputError:
            refused = True
        output.parent.mkdir(parents=True, exist_ok=True)
        output.touch()
        try:
            listed = any(map(output.samefile, list_files(spec, base, "score")[0]))
        except InputError:
            listed = False
        assert refused == listed, (spec, output)
        refusals += refused
    assert 15 < refusals < 135
