import math
import shutil

import pytest
from safetensors.numpy import load_file, save_file

import lossbook
from lossbook.flows.pipelines.gates import Totals, _outcomes
from lossbook.flows.project.pipeline import run_project
from lossbook.tasks.engines.scorer import UnusableModelError, model_error
from lossbook.tasks.models import loaded

GATE = """
[datasets]
story = "story.txt"
[models]
base = "alpha"
candidate = "beta"
[[comparisons]]
reference = "base"
data = "story"
limit = 1
max_kl = 100
"""


@pytest.fixture
def loads(project, monkeypatch):
    (project / "lossbook.toml").write_text(GATE)
    names, load = [], loaded.module
    monkeypatch.setattr(loaded, "module", lambda model, *rest: names.append(model.name) or load(model, *rest))
    return names


def spoil(folder, how):
    tensors = load_file(folder / "model.safetensors")
    name = next(name for name in sorted(tensors) if "mlp" in name)
    if how == "not finite":
        tensors[name] = tensors[name] * math.nan
    else:
        del tensors[name]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"beta"', '"new/*"', "nothing matches new/*, so max_kl cannot be checked"),
        ('"alpha"', '"new/*"', "there is no reference"),
        ('"beta"', '"cut"', "cut is incomplete"),
        ('"beta"', '"links/*"', "links/gone"),
        ('"alpha"', '"bare"', "no tokenizer"),
        ('candidate = "beta"', "", "no model but the reference"),
    ],
)
def test_a_gate_that_could_not_score_its_model_fails(project, cli, old, new, message):
    (project / "lossbook.toml").write_text(GATE.replace(old, new))
    shutil.copytree("beta", "bare", ignore=shutil.ignore_patterns("tok*"))
    weights = shutil.copytree("beta", project / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:50_000])
    (project / "links").mkdir()
    (project / "links/gone").symlink_to("nowhere")
    assert message in cli("run", "--dry-run", status=1).err
    waits = "links" not in new and new != ""
    assert (run_project(may_wait=True, dry_run=True).problems == []) == waits


@pytest.mark.parametrize("figure", [math.nan, math.inf, None])
def test_a_figure_that_is_no_number_meets_no_limit(figure):
    totals = Totals({"kl": figure, "increase": figure}, {})
    assert [one["passed"] for one, _ in _outcomes({"max_kl": 1, "max_increase": 1}, totals, {})] == [False, False]


@pytest.mark.usefixtures("in_ci")
def test_a_model_that_always_fails_is_named_and_not_loaded_again_until_something_changes(project, cli, loads):
    cause = "not finite"
    shutil.copytree("beta", "sound")
    spoil(project / "beta", cause)
    assert cause in cli("run", status=1).err
    (project / ".lossbook/catalog.duckdb").unlink()
    loads.clear()
    again = cli("run", status=1).err
    assert (loads, cause in again, "--force tries it again" in again) == ([], True, True)
    (row,) = cli.sql("FROM failures")
    assert row["model"] == "candidate" and cause in row["cause"]
    cli("report")
    assert cause in (project / "report.html").read_text()
    cli("run", "--force", status=1)
    assert "candidate" in loads
    loads.clear()
    (project / "story.txt").write_text("Another story. " * 40)
    cli("run", status=1)
    assert "candidate" in loads
    shutil.copy("sound/model.safetensors", "beta")
    cli("run")
    assert cli.sql("FROM failures") == []


def test_a_failing_reference_takes_the_blame_and_loads_no_model_again(project, cli, loads):
    (project / "lossbook.toml").write_text(GATE + '[[evaluations]]\ndata = "story"\nmodels = "base"\nlimit = 1')
    spoil(project / "alpha", "a missing tensor")
    cli("run", status=1)
    loads.clear()
    assert "would be random" in lossbook.run().failures[0]
    assert (loads, cli.sql("SELECT model FROM failures")) == ([], [{"model": "base"}])


def test_a_fault_of_the_machine_is_not_remembered(project, cli, loads, monkeypatch):
    from lossbook.tasks.engines.transformers import load

    def short_of_memory(*_, **__):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    with monkeypatch.context() as patch:
        patch.setattr(load, "_load", short_of_memory)
        assert "--max-memory" in cli("run", status=1).err
    assert cli.sql("FROM failures") == []
    cli("run", "--dry-run")


@pytest.mark.parametrize(
    ("error", "lasts"),
    [
        (KeyError("rope_type"), True),
        (RuntimeError("size mismatch for lm_head.weight"), True),
        (RuntimeError("CUDA error: all CUDA-capable devices are busy"), False),
        (ValueError("Loading this model requires accelerate: pip install accelerate"), False),
        (RuntimeError("Invalid buffer size: 20 GB"), False),
        (OSError(28, "No space left on device"), False),
        (ModuleNotFoundError("peft"), False),
        (ConnectionError(), False),
        (MemoryError(), False),
    ],
)
def test_only_a_models_own_fault_lasts(error, lasts):
    wrapped = ValueError("it went wrong")
    wrapped.__cause__ = error
    assert [isinstance(model_error("", one), UnusableModelError) for one in (error, wrapped)] == [lasts] * 2
