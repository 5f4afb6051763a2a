import json
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from lossbook.tasks.engines.scorer import DEFAULT_ENGINE
from lossbook.tasks.engines.transformers import load

import tiny
from gguf_models import write_gguf

LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10_000.0}
STORY = ("--data", "story.txt", "--limit", "2")


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def add(folder, tensors):
    path = folder / "model.safetensors"
    save_file({name: one.clone() for name, one in load_file(path).items()} | tensors, path)


def as_gguf(folder, name):
    return write_gguf(
        name, AutoModelForCausalLM.from_pretrained(folder), tokenizer=AutoTokenizer.from_pretrained(folder)
    )


def score_under_the_plain_key(cli, monkeypatch, model):
    with monkeypatch.context() as patch:
        patch.setattr("lossbook.tasks.models.engines.transformers.engine_spec", lambda *_: DEFAULT_ENGINE)
        return cli.json("eval", model, *STORY)["results"][0]


def test_a_spare_head_is_noted_on_hits_too_and_a_tensor_that_would_be_left_out_is_refused(project, cli, monkeypatch):
    add(project / "alpha", {"v_head.summary.weight": torch.ones(1, 32)})
    add(project / "beta", {"model.layers.0.mlp.up_proj.weight_scale": torch.ones(1)})
    cli("eval", "alpha", *STORY)
    assert "up_proj.weight_scale" in cli.refuses("eval", "beta", *STORY)
    monkeypatch.setattr(load, "load_model", None)
    assert "value or reward head" in cli("eval", "alpha", *STORY).err


def test_a_note_from_loading_is_shown_with_the_name_on_cached_runs_too(project, cli):
    configure(project / "alpha", tie_word_embeddings=True)
    for _ in range(2):
        assert cli("eval", "alpha", *STORY, "--name", "mine").err.count("mine: Loading it gave a warning") == 1
    assert "alpha: Loading it gave a warning" in cli("trace", "alpha", "--data", "story.txt").err


def test_a_scaled_context_allows_longer_windows_and_leaves_the_default(project, cli):
    configure(project / "alpha", rope_parameters=LINEAR | {"rope_type": "yarn"})
    assert cli.json("eval", "alpha", *STORY)["results"][0]["length"] == 64
    assert cli.json("eval", "alpha", *STORY, "--length", "256")["results"][0]["length"] == 256
    assert "which is 256" in cli.refuses("eval", "alpha", *STORY, "--length", "257")


@pytest.mark.usefixtures("in_ci")
def test_a_gguf_with_scaled_rope_and_a_padded_vocabulary_equals_its_original(project, cli, monkeypatch):
    tokenizer = AutoTokenizer.from_pretrained("alpha")
    tiny.make_model(project / "padded", tokenizer=tokenizer, vocab_size=len(tokenizer) + 30, rope_parameters=LINEAR)
    as_gguf("padded", "padded.gguf")
    old = score_under_the_plain_key(cli, monkeypatch, "padded.gguf")
    assert cli.json("eval", "padded.gguf", *STORY)["results"][0]["score_id"] != old["score_id"]
    for pair in (("padded", "padded.gguf"), ("padded.gguf", "padded")):
        (row,) = cli.json("compare", *pair, *STORY)["results"]
        assert row["kl_mean"] < 1e-6 and row["ratio"] == pytest.approx(1, abs=1e-5)
    trimmed = cli.json("eval", "padded", "padded.gguf", *STORY, "--trim-vocab")["results"]
    assert trimmed[0]["perplexity"] == pytest.approx(trimmed[1]["perplexity"], rel=1e-5)
    assert cli.sql("SELECT bits_per_weight FROM models WHERE model = 'padded.gguf'") == [{"bits_per_weight": 32}]


@pytest.mark.usefixtures("in_ci")
def test_padding_does_not_distort_the_divergence(project, cli):
    tokenizer = AutoTokenizer.from_pretrained("alpha")
    for seed, name in enumerate("ab"):
        as_gguf(tiny.make_model(project / name, seed=seed, tokenizer=tokenizer, vocab_size=400), f"{name}.gguf")
    plain, converted = (cli.json("compare", f"a{end}", f"b{end}", *STORY)["results"][0] for end in ("", ".gguf"))
    assert converted["kl_mean"] == pytest.approx(plain["kl_mean"], rel=1e-5)


def test_leave_for_hub_kernels_and_dequantized_fp8_are_keyed(project, cli, monkeypatch):
    plain, allowed = (cli.json("eval", "alpha", *STORY, *flag)["results"][0] for flag in ([], ["--allow-hub-kernels"]))
    assert plain["score_id"] != allowed["score_id"]
    configure(project / "beta", quantization_config={"quant_method": "fp8"})
    old, new = score_under_the_plain_key(cli, monkeypatch, "beta"), cli("eval", "beta", *STORY, "--json")
    assert json.loads(new.out)["results"][0]["score_id"] != old["score_id"]
    assert "beta: Its fp8 weights were dequantized" in new.err


def test_the_warning_about_mistrals_pattern_reaches_the_user(project, cli, monkeypatch):
    read = AutoTokenizer.from_pretrained

    def read_and_warn(*arguments, **options):
        logging.getLogger("transformers").warning("You should set the `fix_mistral_regex=True` flag")
        return read(*arguments, **options)

    configure(project / "alpha", model_name="not loaded before")
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", read_and_warn)
    for _ in range(2):
        assert cli("eval", "alpha", *STORY).err.count("fix_mistral_regex") == 1
