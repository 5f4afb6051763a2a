import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lossbook
from lossbook.tasks.models import loaded

import tiny

DATA = ("--data", "story.txt", "--length", 32, "--limit", 4, "--shard-tokens", 64)


@pytest.fixture
def loads(monkeypatch):
    """Each model that is loaded, with how many others were in memory then."""
    seen, load = [], loaded.module
    monkeypatch.setattr(
        loaded,
        "module",
        lambda model, *rest: seen.append((model.name, len(loaded.models.get().engines))) or load(model, *rest),
    )
    return seen


def plain_comparison(reference, model, text):
    ids = torch.tensor(AutoTokenizer.from_pretrained("alpha")(text).input_ids[:128]).view(4, 32)
    with torch.no_grad():
        p, q = (one(ids).logits[:, :-1].double().log_softmax(-1).flatten(0, 1) for one in (reference, model))
    kl, true = (p.exp() * (p - q)).sum(-1).numpy(), ids[:, 1:].reshape(-1, 1)
    delta = (q.gather(1, true).exp() - p.gather(1, true).exp()).numpy()
    return {
        "ratio": (p.gather(1, true) - q.gather(1, true)).mean().exp().item(),
        "kl_mean": kl.mean(),
        **{
            f"kl_{name}": np.percentile(kl, at) for name, at in {"median": 50, "p90": 90, "p99": 99, "max": 100}.items()
        },
        "same_top": (p.argmax(-1) == q.argmax(-1)).double().mean().item(),
        "delta_p_mean": delta.mean(),
        "delta_p_rms": np.sqrt(np.square(delta).mean()),
    }


def test_a_comparison_equals_the_plain_one_and_scores_both_models(project, cli, loads, as_flow):
    (row,) = cli.json("compare", "alpha", "beta", *DATA)["results"]
    models = map(AutoModelForCausalLM.from_pretrained, ("alpha", "beta"))
    expected = plain_comparison(*models, (project / "story.txt").read_text())
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert row["ratio_low"] < row["ratio"] < row["ratio_high"]
    assert cli.sql("FROM comparisons") == [row]
    (tokens,) = cli.sql("SELECT avg(kl) AS kl, count(*) AS n FROM token_kl JOIN token_nll USING (score_id, position)")
    assert tokens == pytest.approx({"kl": row["kl_mean"], "n": row["tokens"]})
    scores = cli.json("eval", "alpha", "beta", *DATA)
    assert scores["steps"]["computed"] == 0
    assert [score["perplexity"] for score in scores["results"]] == [row["reference_perplexity"], row["perplexity"]]
    assert loads == [("alpha", 0), ("beta", 0)]


def test_adding_a_model_runs_only_that_model_and_a_model_equals_itself(project, cli, loads):
    cli("compare", "alpha", "beta", *DATA)
    shutil.copytree("alpha", "twin")
    (project / "twin" / "config.json").write_text((project / "alpha" / "config.json").read_text() + "\n")
    _, twin = cli.json("compare", "alpha", "beta", "twin", *DATA)["results"]
    assert [name for name, _ in loads] == ["alpha", "beta", "twin"]
    assert (twin["kl_max"], twin["same_top"], twin["verdict"]) == (0, 1, "identical")
    assert twin["ratio"] == pytest.approx(1, abs=1e-6)


def test_limits_end_with_status_3_also_on_a_hit(project, cli):
    (row,) = cli.json("compare", "alpha", "beta", *DATA, "--max-kl", 0.001, status=3)["results"]
    assert "above the limit of 0.001" in cli("compare", "alpha", "beta", *DATA, "--max-kl", 0.001, status=3).err
    increase = 100 * (row["ratio"] - 1)
    cli("compare", "alpha", "beta", *DATA, f"--max-increase={increase - 0.1}", status=3)
    cli("compare", "alpha", "beta", *DATA, f"--max-increase={increase + 0.1}", "--max-kl", row["kl_mean"])
    assert not lossbook.compare(
        "alpha", "beta", "story.txt", length=32, limit=4, shard_tokens=64, max_kl=0
    ).within_limits


@pytest.mark.parametrize("protocol", ["strided", "llamacpp", "documents", "rolling", "responses"])
@pytest.mark.usefixtures("in_ci")
def test_every_protocol_gives_the_perplexities_of_eval(project, cli, protocol):
    rows = [{"text": tiny.prose(20, n), "prompt": tiny.prose(3, n), "completion": tiny.prose(4, -n)} for n in range(3)]
    data = ("--data", tiny.write_jsonl(project / "rows.jsonl", rows), "--protocol", protocol, "--length", 24)
    (alone,) = cli.json("eval", "beta", *data, "--store", "other")["results"]
    (row,) = cli.json("compare", "alpha", "beta", *data)["results"]
    assert (row["score_id"], row["tokens"]) == (alone["score_id"], alone["tokens"])
    assert row["perplexity"] == pytest.approx(alone["perplexity"], rel=1e-6)


def test_a_model_whose_own_tokenizer_differs_keeps_its_own_row(project, cli):
    tiny.make_tokenizer(adds_bos=True).save_pretrained("beta")
    (own,) = cli.json("eval", "beta", *DATA)["results"]
    assert "gives other tokens" in cli("compare", "alpha", "beta", *DATA, "--out", "tokens.parquet").err
    rows = cli.sql("FROM perplexity WHERE model = 'beta' ORDER BY options ->> 'tokenizer'")
    assert (rows[0]["options"]["tokenizer"], rows[1]) == ("alpha", own)
    written = pq.read_table("tokens.parquet")["kl"].to_pylist()
    assert written == [None] * 124 + [row["kl"] for row in cli.sql("FROM token_kl ORDER BY position")]


def test_another_vocabulary_is_refused_with_bits_per_byte_offered(project, cli):
    tiny.make_model(project / "other", tokenizer=tiny.make_tokenizer(size=300, seed=5))
    message = cli.refuses("compare", "alpha", "other", *DATA)
    assert "bits per byte" in message and "lossbook eval alpha other" in message
    assert not list(project.glob(".lossbook/objects/states/*/*"))


def test_a_padded_head_and_renamed_added_tokens_are_compared(project, cli):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<tool>"], special_tokens=True)
    tiny.make_model(project / "padded", tokenizer=tokenizer, vocab_size=384)
    (row,) = cli.json("compare", "alpha", "padded", *DATA)["results"]
    assert row["kl_mean"] > 0


def test_a_reference_whose_head_fails_the_check_falls_back_and_says_so(project, caplog):
    reference = AutoModelForCausalLM.from_pretrained("alpha")
    reference.lm_head.register_forward_hook(lambda module, inputs, logits: logits + logits.sin())
    found = lossbook.compare(reference, "beta", "story.txt", tokenizer="alpha", length=32, limit=4)
    expected = plain_comparison(
        reference, AutoModelForCausalLM.from_pretrained("beta"), (project / "story.txt").read_text()
    )
    assert (found.kl_mean, found.ratio) == pytest.approx((expected["kl_mean"], expected["ratio"]), rel=1e-4)
    assert "in memory beside each model" in caplog.text


def test_registering_carries_the_lineage_across_the_quantizer(project, cli):
    (compared,) = cli.json("compare", "alpha", "beta", *DATA)["results"]
    (project / "set.safetensors").write_bytes(b"made elsewhere")
    cli("register", "beta", "--base", "alpha", "--calibration", "set.safetensors", "--name", "w4", "--tag", "a=b=c")
    lossbook.register("beta", tags={"bits": "4"})
    (model,) = cli.sql("FROM models WHERE model = 'w4'")
    assert (model["base"], model["calibration"], model["tags"]) == (
        "alpha",
        "set.safetensors",
        {"a": "b=c", "bits": "4"},
    )
    assert model["parameters"] == AutoModelForCausalLM.from_pretrained("beta").num_parameters()
    assert model["size_bytes"] == (project / "beta" / "model.safetensors").stat().st_size
    assert 32 < model["bits_per_weight"] < 33
    made_from, made_into = cli("lineage", compared["score_id"]).out.split("Made into")
    assert all(name in made_from for name in ("story.txt", "w4", "alpha  (base)", "set.safetensors", "tokenizer", "×2"))
    assert "beta against alpha" in made_into
    assert "beta on story.txt" in cli("lineage", "set.safetensors").out.split("Made into")[1]
    assert cli("lineage", "w4").out == cli("lineage", "./beta").out
    assert "knows nothing called" in cli.refuses("lineage", "gamma")
    assert "KEY=VALUE" in cli.refuses("register", "beta", "--tag", "bits")
    assert "same bytes" in cli.refuses("register", "beta", "--base", "beta")
