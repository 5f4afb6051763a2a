"""Dtypes, `--engine-option` and `check`, through the commands, the API and the project file."""

import pytest
import torch
import transformers

import lossbook
from lossbook.flows.options.declare import checked
from lossbook.flows.options.groups import EvalOptions
from lossbook.flows.pipelines.comparisons import Baseline
from lossbook.tasks.engines import softmax
from lossbook.tasks.engines.scorer import DEFAULT_ENGINE
from lossbook.tasks.models import placement

DATA = ("--data", "story.txt", "--limit", 2)


def in_memory(name, dtype=torch.bfloat16):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def test_results_from_rounded_logits_miss_and_float32_ones_hit(project, cli, monkeypatch):
    commands = [
        ("eval", "alpha", *DATA),
        ("eval", "alpha", *DATA, "--dtype", "float16"),
        ("compare", "beta", "alpha", *DATA, "--reference-dtype", "bfloat16"),
    ]
    with monkeypatch.context() as patch:  # keys that do not say how logits are computed
        patch.setattr("lossbook.tasks.models.engines.transformers.engine_spec", lambda *_: DEFAULT_ENGINE)
        before = [cli.json(*command)["results"][0] for command in commands]
    after = [cli.json(*command) for command in commands]
    assert not any(row["warnings"] for row in cli.sql("FROM perplexity"))
    assert [done["steps"]["computed"] > 0 for done in after] == [False, True, True]
    same = [done["results"][0]["score_id"] == old["score_id"] for done, old in zip(after, before, strict=True)]
    assert same == [True, False, True]
    assert after[2]["results"][0]["reference_score_id"] != before[2]["reference_score_id"]
    assert after[2]["results"][0]["warnings"] == [
        "alpha ran in float32 and beta in bfloat16, so the KL includes the difference between these dtypes."
    ]


@pytest.fixture
def on_a_gpu(project, monkeypatch):
    """For choosing dtypes: `beta` is saved in bfloat16. Models still load on the CPU."""
    in_memory("beta").save_pretrained("beta")
    monkeypatch.setattr(placement, "best_device", lambda: "cuda")


@pytest.fixture
def sides(monkeypatch):
    """The dtypes of each comparison that is set up. None is run."""
    seen = []

    def note(baseline, run, model):
        seen.append([baseline.reference.dtype, model.dtype])
        raise lossbook.InputError("far enough")

    monkeypatch.setattr(Baseline, "prepare", lambda *_: None)
    monkeypatch.setattr(Baseline, "compare", note)
    return seen


@pytest.mark.parametrize(
    ("reference", "model", "options", "expected"),
    [
        ("beta", "alpha", {}, "bfloat16 bfloat16"),
        ("alpha", "beta", {}, "float32 float32"),
        ("beta", "alpha", {"engine": "llama.cpp"}, "float32 float32"),
        ("beta", "alpha", {"dtype": "float16"}, "float16 float16"),
        ("alpha", "beta", {"reference_dtype": "float32"}, "float32 bfloat16"),
        ("alpha", torch.float16, {}, "float16 float16"),
        (torch.float16, "beta", {}, "float16 float16"),
        ("alpha", torch.float16, {"reference_dtype": "float32"}, "float32 float16"),
        (torch.float32, torch.float16, {}, "float32 float16"),
    ],
)
@pytest.mark.usefixtures("in_ci")
def test_both_sides_get_one_dtype_unless_the_user_decides(on_a_gpu, sides, reference, model, options, expected):
    pair = [one if isinstance(one, str) else in_memory("alpha", one) for one in (reference, model)]
    with pytest.raises(lossbook.InputError, match="far enough"):
        lossbook.compare(*pair, "story.txt", tokenizer="alpha", **options)
    assert sides == [expected.split()]


def test_a_project_chooses_dtypes_as_the_command_does(project, on_a_gpu, sides):
    text = '[datasets]\nstory = "story.txt"\n[models]\nbeta = "beta"\nalpha = "alpha"\n'
    table = '[[comparisons]]\nreference = "beta"\ndata = "story"\n'
    (project / "lossbook.toml").write_text(text + table + table + 'reference_dtype = "float16"\n')
    assert len(lossbook.run().failures) >= 1
    assert sides == [["bfloat16", "bfloat16"], ["float16", "float32"]]


def test_the_plain_path_is_computed_apart_and_shown(project, cli, monkeypatch):
    (fast,) = cli.json("compare", "alpha", "beta", *DATA)["results"]
    for name in ("losses", "divergence"):
        monkeypatch.setattr(softmax, name, None)
    done = cli("compare", "alpha", "beta", *DATA, "--engine-option", "plain=true")
    assert "limit 2, plain;" in done.out and "failed" not in done.err
    plain = lossbook.compare("alpha", "beta", "story.txt", limit=2, engine_options={"plain": True})
    assert plain.cached and plain.score_id != fast["score_id"] and plain.setting == fast["setting"]
    assert (plain.perplexity, plain.kl_mean) == pytest.approx((fast["perplexity"], fast["kl_mean"]), rel=1e-5)
    assert len(cli.sql("FROM perplexity WHERE options -> 'engine_options' ->> 'plain' = 'true'")) == 2
    assert lossbook.evaluate("beta", "story.txt", limit=2, engine_options={"plain": False}).score_id == fast["score_id"]
    assert abs(lossbook.trace("alpha", "story.txt", engine_options={"plain": True}, dtype="bfloat16").difference) < 1e-4
    text = '[datasets]\nstory = "story.txt"\n[models]\nbeta = "beta"\n[[evaluations]]\ndata = "story"\nlimit = 2\n'
    (project / "lossbook.toml").write_text(text + "engine_options = { plain = true }\n")
    assert cli.json("run")["results"][0]["score_id"] == plain.score_id
    (project / "lossbook.toml").write_text(text + "engine_options = { plane = true }\n")
    assert "Did you mean 'plain'?" in cli.refuses("run")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["fast=true"], "no engine option 'fast'"),
        (["plain"], "KEY=VALUE"),
        ({"plain": "maybe"}, "true or false"),
        (["plain=true", "plain=false"], "both true and false"),
        ("plain=true", "Give a mapping"),
    ],
)
def test_bad_engine_options_are_refused(given, message):
    with pytest.raises(lossbook.InputError, match=message):
        checked({"engine_options": given}, EvalOptions)


def test_check_reports_and_fails_with_status_1_when_a_path_disagrees(project, cli, monkeypatch):
    found = cli.json("check", "alpha", "--dtype", "float16")
    assert found["passed"] and found["dtype"] == "float16" and max(found["windows"]) == 64
    assert not (project / ".lossbook").exists()
    assert "above the context" in cli.refuses("check", "alpha", "--length", 65)
    right = softmax.losses
    monkeypatch.setattr(softmax, "losses", lambda *given: right(*given) + 3e-4)
    assert "tiled head: its perplexity differs by 3.0e-04" in cli("check", "alpha", status=1).out


def test_check_leaves_a_model_in_memory_as_it_was(project):
    model = in_memory("alpha", torch.float32)
    modules, found = list(model.modules()), lossbook.check(model, length=16)
    assert found.passed and not found.engine["packed"] and list(model.modules()) == modules
