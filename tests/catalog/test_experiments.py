"""The columns `experiment` and `step`."""

import shutil
from pathlib import Path

import pytest

import lossbook
from lossbook.catalog.experiments import checkpoint_of
from lossbook.store import journal

CURVES = "SELECT experiment, step, model FROM perplexity ORDER BY ALL"
FORMAT_1 = Path(__file__).parents[1] / "store" / "format-1"


def curves():
    return lossbook.connect().execute(CURVES).fetchall()


@pytest.mark.parametrize(
    ("name", "origin", "training", "expected"),
    [
        ("x", "/p/run/checkpoint-40", {}, ("run", 40)),
        ("x", "/p/run/global_step7", {}, ("run", 7)),
        ("x", "/p/run/iter_0001000.gguf", {}, ("run", 1000)),
        ("x", "/p/run/checkpoint-40", {"step": 41}, ("run", 41)),
        ("x", "/p/run/checkpoint-40", {"is_unreadable": True}, (None, None)),
        ("x", "/p/run/checkpoint-40", {"experiment": "mine"}, ("mine", 40)),
        ("x", "/p/run/final", {"step": 0}, ("run", 0)),
        ("x", "/p/run/final", {"experiment": "mine"}, ("mine", None)),
        ("x", "hf:EleutherAI/pythia-70m@step1000", {}, ("EleutherAI/pythia-70m", 1000)),
        ("x", "hf:allenai/OLMo-1B@step20000-tokens84B", {}, ("allenai/OLMo-1B", 20000)),
        ("x", "hf:me/tuned@main", {"step": 9}, ("me/tuned", 9)),
        ("step-40", "/p/run/out", {}, ("run", 40)),
        ("run-7/step-40", "memory", {}, ("run-7", 40)),
        ("x", "memory", {"step": 3}, (None, 3)),
        ("x", "memory", {"step": 3, "folder": "/p/out"}, ("out", 3)),
        ("checkpoint-40", "checkpoint-40", {}, (None, 40)),  # only the end of its path is known
        ("stepfun-ai/step3", "hf:stepfun-ai/step3", {}, (None, None)),
        ("run/checkpoint-4 (in memory)", "memory", {}, (None, None)),
        *(
            (name, f"/p/checkpoint-5/{name}", {}, (None, None))
            for name in ("Llama-3-8B", "gpt2-2", "40", "step-50K", "a-step100", "checkpoint-4-q8", "step" + "9" * 19)
        ),
    ],
)
def test_a_step_is_found_and_never_guessed(name, origin, training, expected):
    found = checkpoint_of(name, origin, training)
    assert (found.experiment, found.step) == expected


def test_runs_of_one_name_are_kept_apart_and_the_trainers_state_goes_first(project, cli):
    paths = {"a/run/checkpoint-1": None, "a/run/final": '{"global_step": 5}', "b/run/checkpoint-2": None}
    paths |= {"b/run/checkpoint-3": '{"global_step": 3', "b/run/checkpoint-4": '{"global_step": true}'}
    for path, state in paths.items():
        shutil.copytree("alpha", path)
        if state:
            Path(path, "trainer_state.json").write_text(state)
    results = cli.json("eval", *paths, "--data", "story.txt")["results"]
    expected = [("a/run", 1), ("a/run", 5), ("b/run", 2), (None, None), (None, None)]
    assert [(row["experiment"], row["step"]) for row in results] == expected
    assert ["its step is unknown" in str(row["warnings"]) for row in results] == [False] * 3 + [True] * 2
    assert "one step" in cli.refuses("eval", "alpha", "beta", "--data", "story.txt", "--step", 1)


def test_a_given_step_is_not_keyed_and_stays_with_its_weights(project, in_ci):
    shutil.copytree("alpha", "out")
    lossbook.evaluate("out", "story.txt", experiment="typo", step=10)
    assert lossbook.evaluate("out", "story.txt", experiment="run", step=1).cached
    assert lossbook.evaluate("out", "story.txt").step == 1
    shutil.copy("beta/model.safetensors", "out")
    found = lossbook.compare("alpha", "out", "story.txt", experiment="run", step=2)
    assert (found.experiment, found.step) == ("run", 2)
    assert curves() == [("run", 1, "out"), ("run", 2, "out"), (None, None, "alpha")]


def test_steps_from_memory_never_replace_each_other(project, in_ci):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("alpha")
    for step in (1, 2):
        lossbook.evaluate(model, "story.txt", tokenizer="alpha", name="m", version="1", experiment="run", step=step)
    assert curves() == [("run", 1, "m"), ("run", 2, "m")]


def test_a_project_gives_them_to_its_models(project, in_ci):
    Path("lossbook.toml").write_text(
        """
        datasets.story = "story.txt"
        models.first = { path = "alpha", experiment = "run", step = 0 }
        models.both = { path = "*a", step = 1 }
        evaluations = [{ data = "story" }]
        """
    )
    (failure,) = lossbook.run().failures
    assert "models.both: There are 2 models and one step" in failure
    assert curves() == [("run", 0, "first")]


def test_format_1_has_them_from_its_names_and_new_checkpoints_join(project):
    shutil.copytree(FORMAT_1, ".lossbook")
    for file in Path(".lossbook/runs").rglob("*.json"):
        text = file.read_text().replace('"one"', '"run/checkpoint-1"').replace('"two"', '"other/run/checkpoint-2"')
        file.write_text(text)
        file.rename(file.with_stem(f"{file.stem.split('-')[0]}-{journal.id_for(text.encode())}"))
    old = {("run", 1, "run/checkpoint-1"), ("other/run", 2, "other/run/checkpoint-2")}
    assert set(curves()) == old
    lossbook.evaluate(shutil.copytree("alpha", "run/checkpoint-3"), "story.txt")
    assert set(curves()) == old | {("run", 3, "run/checkpoint-3")}
