import asyncio
import json
import math
import os
import shutil
import subprocess
import sys
import weakref

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import lossbook

import tiny

DOCUMENTS = ("--data", "docs.jsonl", "--protocol", "documents")


def plain_losses(folder, ids):
    """The model's own per-token losses."""
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids])).logits[0]
    return torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(ids[1:]), reduction="none").tolist()


def steps_of_last_run(cli):
    query = "SELECT DISTINCT step FROM internal.records WHERE run_id = (SELECT arg_max(run_id, started_at) FROM runs)"
    return {row["step"] for row in cli.sql(query)}


def change_one_byte(path, at):
    """Keeping the size and the mtime."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_blocks_equal_the_plain_loop_and_the_views_agree(project, cli, as_flow):
    (row,) = cli.json("eval", "alpha", "--data", "story.txt", "--length", 32)["results"]
    ids = AutoTokenizer.from_pretrained("alpha")((project / "story.txt").read_text()).input_ids
    losses = [nll for start in range(0, len(ids) - 31, 32) for nll in plain_losses("alpha", ids[start : start + 32])]
    assert row["tokens"] == len(losses)
    assert row["perplexity"] == pytest.approx(math.exp(sum(losses) / len(losses)), rel=1e-5)
    assert row["ci_low"] < row["perplexity"] < row["ci_high"]
    assert cli.sql("FROM perplexity") == [row]
    tokens = cli.sql("FROM token_nll ORDER BY position")
    assert [token["nll"] for token in tokens] == pytest.approx(losses, abs=1e-4)
    assert all(token["token_id"] == ids[token["position"]] for token in tokens)
    assert all(token["window_index"] == token["position"] // 32 and token["document"] is None for token in tokens)
    assert cli.sql("FROM document_nll") == []


def test_documents_keep_their_rows_columns_and_order(project, cli):
    texts = ["the cat sat", "", "a", tiny.prose(200)]
    tiny.write_jsonl(project / "docs.jsonl", [{"text": text, "n": index} for index, text in enumerate(texts)])
    ran = cli("eval", "alpha", *DOCUMENTS)
    assert "1 of 4 documents were cut to 64 tokens" in ran.err
    rows = cli.sql("FROM document_nll ORDER BY document")
    tokenizer = AutoTokenizer.from_pretrained("alpha")
    assert [row["meta"] for row in rows] == [{"n": index} for index in range(4)]
    assert [(row["tokens"], row["perplexity"]) for row in rows[1:3]] == [(0, None), (0, None)]
    for index in (0, 3):
        expected = plain_losses("alpha", tokenizer(texts[index]).input_ids[:64])
        assert rows[index]["nll_sum"] == pytest.approx(sum(expected), rel=1e-5)
    (spelled,) = cli.sql("SELECT string_agg(token, '' ORDER BY position) AS text FROM token_nll WHERE document = 0")
    assert spelled["text"] == tokenizer.decode(tokenizer(texts[0]).input_ids[1:])
    assert rows[0]["bytes"] == len(spelled["text"])


@pytest.mark.usefixtures("in_ci")
def test_a_repeat_computes_nothing_and_imports_nothing_heavy(project, cli):
    first = cli.json("eval", "alpha", *DOCUMENTS)
    script = (
        "import sys; from lossbook.cli.main import run; status = run(sys.argv[1:]);"
        "heavy = {'torch', 'transformers', 'prefect', 'pyarrow'} & set(sys.modules);"
        "sys.exit(str(heavy) if heavy else status)"
    )
    command = [sys.executable, "-c", script, "eval", "alpha", *DOCUMENTS, "--json"]
    again = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert again == {"steps": {"computed": 0, "cached": first["steps"]["computed"]}, "results": first["results"]}
    assert [row["cached"] for row in cli.sql("FROM perplexity_history ORDER BY run_at")] == [False, True]
    assert "cached" in cli("eval", "alpha", *DOCUMENTS).out


@pytest.mark.usefixtures("in_ci")
def test_names_places_and_batch_size_do_not_matter(project, cli):
    (first,) = cli.json("eval", "alpha", *DOCUMENTS)["results"]
    shutil.move("alpha", "renamed")
    shutil.move("docs.jsonl", "other name é.jsonl")
    moved = cli.json("eval", "renamed", "--data", "other name é.jsonl", "--protocol", "documents", "--batch-tokens", 7)
    assert moved["steps"]["computed"] == 0
    rows = cli.sql("SELECT model, score_id FROM perplexity ORDER BY model")
    assert rows == [{"model": name, "score_id": first["score_id"]} for name in ("alpha", "renamed")]
    assert cli.sql("SELECT names FROM models") == [{"names": ["alpha", "renamed"]}]


@pytest.mark.parametrize(
    ("file", "place", "changed", "redone"),
    [
        ("alpha/model.safetensors", lambda content: len(content) - 2, "model", "score"),
        ("alpha/tokenizer_config.json", lambda content: content.index(b"0000"), "tokenizer", "tokenize"),
        ("docs.jsonl", lambda content: content.index(b"cat"), "dataset", "score"),
    ],
)
def test_one_changed_byte_misses_even_with_size_and_mtime_kept(project, cli, monkeypatch, file, place, changed, redone):
    monkeypatch.setattr("lossbook.store.hashing.SETTLE_SECONDS", 0)  # so that the stat cache is in play
    (old,) = cli.json("eval", "alpha", *DOCUMENTS)["results"]
    change_one_byte(project / file, place((project / file).read_bytes()))
    assert f"the {changed} changed" in cli("eval", "alpha", *DOCUMENTS, "--dry-run").out
    (new,) = cli.json("eval", "alpha", *DOCUMENTS)["results"]
    assert redone in steps_of_last_run(cli)
    assert new[f"{changed}_digest"] != old[f"{changed}_digest"]
    assert cli.sql("FROM perplexity") == [new]
    assert len(cli.sql("FROM perplexity_history")) == 2


def test_weights_that_change_between_hashing_and_loading_are_not_cached_under_the_old_digest(project, cli, monkeypatch):
    from lossbook.tasks.models import loaded

    load = loaded.module
    monkeypatch.setattr(
        loaded, "module", lambda *given: shutil.copy("beta/model.safetensors", "alpha") and load(*given)
    )
    assert "changed during the run" in cli.refuses("eval", "alpha", *DOCUMENTS)
    assert cli.sql("FROM artifacts WHERE kind = 'losses'") == []


def test_a_second_model_reuses_the_tokens_and_each_loads_once(project, cli, monkeypatch, as_flow):
    from lossbook.tasks.models import loaded

    held, load, before = [], loaded.module, len(loaded._alive)
    monkeypatch.setattr(loaded, "module", lambda *given: held.append(len(loaded.models.get().engines)) or load(*given))
    monkeypatch.setattr("lossbook.flows.backends.direct.ITEMS_PER_TASK", 2)
    rows = cli.json("eval", "alpha", "beta", "--data", "story.txt", "--shard-tokens", 64)["results"]
    assert [row["model"] for row in rows] == ["alpha", "beta"]
    assert rows[0]["setting"] == rows[1]["setting"]
    assert held == [0, 0]
    assert len(loaded._alive) == before
    assert cli.sql("SELECT count(*) AS n FROM internal.records WHERE step LIKE 'tokenize%'") == [{"n": 1}]


def test_a_dry_run_writes_nothing_and_force_adds_records(project, cli):
    planned = cli.json("eval", "alpha", *DOCUMENTS, "--dry-run")
    assert [step["state"] for step in planned["plan"]] == ["would run"]
    assert not (project / ".lossbook").exists()
    first = cli.json("eval", "alpha", *DOCUMENTS)
    assert cli.json("eval", "alpha", *DOCUMENTS, "--dry-run")["steps"]["computed"] == 0
    forced = cli.json("eval", "alpha", *DOCUMENTS, "--force")
    assert forced["steps"] == first["steps"]
    assert forced["results"][0]["score_id"] == first["results"][0]["score_id"]
    assert len(list(project.glob(".lossbook/records/*/*/*.json"))) == 2 * first["steps"]["computed"]
    assert cli.sql("SELECT count(*) AS n FROM token_nll") == [{"n": first["results"][0]["tokens"]}]


@pytest.mark.parametrize("kind", ["losses", "token_nll", "tokens"])
@pytest.mark.usefixtures("in_ci")
def test_a_deleted_or_cut_file_is_rebuilt(project, cli, kind):
    (first,) = cli.json("eval", "alpha", *DOCUMENTS)["results"]
    (file,) = project.glob(f".lossbook/objects/{kind}/*/*")
    content = file.read_bytes()
    file.unlink()
    if kind == "token_nll":
        file.write_bytes(content[:100])
    again = cli.json("eval", "alpha", *DOCUMENTS)
    assert again["steps"]["computed"] == 1
    assert again["results"][0]["perplexity"] == first["perplexity"]
    assert file.read_bytes() == content


def test_a_miss_through_a_library_version_says_so_and_can_be_accepted(project, cli, monkeypatch):
    from lossbook.store import cache, steps

    cli("eval", "alpha", *DOCUMENTS)
    real = steps.library_version
    for module in (steps, cache):
        monkeypatch.setattr(module, "library_version", lambda name: "99.0" if name == "transformers" else real(name))
    assert cli.json("eval", "alpha", *DOCUMENTS, "--reuse-across-versions")["steps"]["computed"] == 0
    ran = cli("eval", "alpha", *DOCUMENTS)
    assert "is now 99.0" in ran.err and "--reuse-across-versions" in ran.err
    assert "score" in steps_of_last_run(cli)


def test_results_do_not_depend_on_shard_size_batch_size_or_padding_side(project, cli):
    (first,) = cli.json("eval", "alpha", *DOCUMENTS)["results"]
    left = tiny.make_tokenizer()
    left.pad_token, left.padding_side = left.eos_token, "left"
    left.save_pretrained("alpha")
    for options in (("--shard-tokens", 10, "--batch-tokens", 1), ("--shard-tokens", 50, "--batch-tokens", 4096)):
        (row,) = cli.json("eval", "alpha", *DOCUMENTS, *options, "--force")["results"]
        assert (row["score_id"], row["setting"]) == (first["score_id"], first["setting"])
        assert row["perplexity"] == pytest.approx(first["perplexity"], rel=1e-6)


@pytest.mark.usefixtures("in_ci")
def test_only_the_shards_that_an_edit_touches_are_scored_again(project, cli):
    def tokens_scored(rows, *options):
        tiny.write_jsonl(project / "docs.jsonl", rows)
        (row,) = cli.json("eval", "alpha", *DOCUMENTS, "--shard-tokens", 200, *options)["results"]
        query = """SELECT coalesce(sum(count), 0) AS n FROM artifacts
            WHERE kind = 'losses' AND run_id = (SELECT arg_max(run_id, started_at) FROM runs)"""
        return cli.sql(query)[0]["n"] / row["tokens"]

    rows = [{"text": tiny.prose(12, seed)} for seed in range(404)]
    assert tokens_scored(rows[:400], "--limit", 200) == 1
    assert 0.45 < tokens_scored(rows[:400]) < 0.56
    assert 0 < tokens_scored(rows) < 0.06
    assert 0 < tokens_scored([{"text": "the new cat"}, *rows[:200], *rows[201:]]) < 0.15
    assert tokens_scored([row | {"label": "x"} for row in rows]) == 0
    (moved,) = cli.sql(
        "SELECT count(*) AS n FROM perplexity JOIN document_nll USING (score_id) WHERE meta.label IS NOT NULL"
    )
    assert moved["n"] == 404


def test_out_writes_a_table_or_a_matrix_in_nats_or_bits(project, cli):
    tiny.write_jsonl(project / "docs.jsonl", [{"text": text} for text in ("", "the cat sat", "", "a dog", "")])
    cli("eval", "alpha", *DOCUMENTS, "--length", 8, "--out", "nll.parquet")
    table = pq.read_table("nll.parquet").to_pylist()
    assert [row["nll"] for row in table] == [
        row["nll"] for row in cli.sql("FROM token_nll ORDER BY document, position")
    ]
    cli("eval", "alpha", *DOCUMENTS, "--length", 8, "--out", "bits.safetensors", "--unit", "bits")
    matrix = torch.tensor(load_file("bits.safetensors")["nll"])
    expected = torch.full((5, 7), math.nan)
    for row in table:
        expected[row["document"], row["position"] - 1] = row["nll"] / math.log(2)
    torch.testing.assert_close(matrix, expected, equal_nan=True)


@pytest.mark.parametrize("protocol", ["blocks", "strided", "llamacpp", "rolling"])
@pytest.mark.usefixtures("in_ci")
def test_the_matrix_holds_every_scored_token_of_every_protocol(project, cli, protocol):
    options = ("--protocol", protocol, "--length", 16, "--out", "nll.safetensors")
    (row,) = cli.json("eval", "alpha", "--data", "docs.jsonl", *options)["results"]
    matrix = torch.tensor(load_file("nll.safetensors")["nll"])
    assert (~matrix.isnan()).sum() == row["tokens"]
    assert matrix.nansum().item() == pytest.approx(row["nll_sum"], rel=1e-5)


def test_sums_only_keeps_documents_and_no_tokens(project, cli):
    (lean,) = cli.json("eval", "alpha", *DOCUMENTS, "--sums-only")["results"]
    assert len(cli.sql("FROM document_nll")) == 12
    assert cli.sql("FROM token_nll") == []
    (full,) = cli.json("eval", "alpha", *DOCUMENTS)["results"]
    assert {**full, "seconds": 0, "scored_at": 0} == {**lean, "seconds": 0, "scored_at": 0}


def test_trim_vocab_leaves_out_a_padded_heads_extra_logits(project, cli):
    tokenizer = tiny.make_tokenizer()
    tiny.make_model(project / "padded", tokenizer=tokenizer, vocab_size=len(tokenizer) + 100)
    (whole,) = cli.json("eval", "padded", *DOCUMENTS)["results"]
    (trimmed,) = cli.json("eval", "padded", *DOCUMENTS, "--trim-vocab")["results"]
    assert trimmed["perplexity"] < 0.9 * whole["perplexity"]
    assert trimmed["setting"] != whole["setting"]
    assert len(cli.sql("FROM perplexity")) == 2


def test_a_model_in_memory_hits_only_with_a_version_and_is_left_as_it_was(project):
    model, tokenizer = AutoModelForCausalLM.from_pretrained("alpha").train(), AutoTokenizer.from_pretrained("alpha")
    on_disk = lossbook.evaluate("alpha", "story.txt")

    def score(**options):
        return lossbook.evaluate(model, "story.txt", tokenizer=tokenizer, name="mine", **options)

    assert [score().cached, score().cached] == [False, False]
    assert [score(version="1").cached, score(version="1").cached] == [False, True]
    assert score(version="1").perplexity == pytest.approx(on_disk.perplexity, rel=1e-5)
    with torch.no_grad():
        model.lm_head.weight[0, 0] += 1
    assert not score(version="1").cached
    assert model.training


def test_models_in_memory_are_told_apart_and_a_tokenizer_in_memory_is_not_kept(project):
    from lossbook.tasks.models import loaded

    plain, hooked = (AutoModelForCausalLM.from_pretrained("alpha") for _ in range(2))
    hooked.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 2)
    options = {"tokenizer": tiny.make_tokenizer(), "limit": np.int64(2), "device": torch.device("cpu")}
    with pytest.raises(lossbook.InputError, match="different string for each"):
        lossbook.evaluate([plain, hooked], "story.txt", version="1", **options)
    one, other = lossbook.evaluate([plain, hooked], "story.txt", version=["1", "doubled"], **options)
    assert one.model != other.model and one.perplexity < other.perplexity
    assert not loaded.in_memory and all(
        vars(kept).get("tokenizer") is not options["tokenizer"] for kept in loaded._encoders.values()
    )
    assert lossbook.register(plain, version="1", name="mine").model_digest == one.model_digest


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::pytest.PytestUnraisableExceptionWarning")
def test_the_api_works_under_a_running_event_loop_as_in_jupyter(project, as_flow):
    async def cell():
        with pytest.raises(lossbook.InputError, match="too few to score"):
            lossbook.evaluate("alpha", tiny.write_jsonl(project / "short.jsonl", [{"text": "a"}]))
        return lossbook.evaluate("alpha", "story.txt", limit=1)

    assert asyncio.run(cell()).tokens == 63


def test_two_corpora_stay_apart_in_the_lineage_and_a_name_that_is_not_utf8_harms_nothing(project, cli):
    for name in ("one.jsonl", "tw\udce9.jsonl"):
        tiny.write_jsonl(project / name, [{"text": tiny.prose(5, len(name.encode(errors="ignore")))}])
        cli("eval", "alpha", "--data", name, "--protocol", "documents")
    with pytest.raises(lossbook.InputError):
        lossbook.evaluate("alpha", "missing\udce9.txt")
    assert "xe9" not in cli("lineage", "one.jsonl").out
    assert [row["dataset"] for row in cli.sql("FROM perplexity ORDER BY dataset")] == ["one.jsonl", "tw\\xe9.jsonl"]
    assert len(cli.sql("FROM runs")) == 3


def test_the_api_returns_a_list_for_a_list_and_names_a_near_option(project):
    scores = lossbook.evaluate(["alpha", project / "beta"], "story.txt", limit=2)
    assert [(score.model, score.tokens) for score in scores] == [("alpha", 126), ("beta", 126)]
    assert lossbook.connect().execute("SELECT count(*) FROM perplexity").fetchall() == [(2,)]
    with pytest.raises(lossbook.InputError, match="Did you mean 'length'"):
        lossbook.evaluate("alpha", "story.txt", lenght=8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("./nowhere", "--data", "story.txt"), "nowhere"),
        (("alpha", "--data", "nothing.txt"), "nothing.txt"),
        (("alpha", "--data", "docs.jsonl", "--field", "body"), "body"),
        (("alpha", "beta", "--data", "broken.jsonl"), "broken.jsonl, line 2"),
        (("alpha", "--data", "short.txt"), "too few to score one window of 64"),
        (("alpha", "--data", "story.txt", "--length", 65), "above the context of alpha"),
        (("alpha", "--data", "story.txt", "--protocol", "block"), "Did you mean 'blocks'"),
        (("alpha", "--data", "story.txt", "--stride", 4), "--protocol strided"),
        (("alpha", "--data", "story.txt", "--limit", 0), "at least 1"),
        (("alpha", "--data", "story.txt", "--out", "x.csv"), ".parquet or .safetensors"),
        (("alpha", "--data", "story.txt", "--out", "alpha/model.safetensors"), "also an input"),
        (("alpha", "beta", "--data", "story.txt", "--name", "one"), "one --name for each"),
        (("alpha", "--data", "story.txt", "--store", "alpha"), "not a store"),
    ],
)
def test_bad_input_gives_one_message_and_no_score(project, cli, arguments, message):
    (project / "broken.jsonl").write_text('{"text": "a"}\n{"text": \n')
    (project / "short.txt").write_text("the cat")
    assert message in cli.refuses("eval", *arguments)
    assert not list(project.glob(".lossbook/objects/losses/*/*"))


@pytest.mark.parametrize("longest", [0, 20])  # in the self-check, and in the first real batch
@pytest.mark.usefixtures("in_ci")
def test_a_model_whose_forward_pass_fails_is_freed_before_the_next_loads(project, cli, monkeypatch, as_flow, longest):
    from lossbook.tasks.models import loaded

    failing, alive, load = weakref.WeakSet(), [], loaded.module

    def forward(_, ids):
        if ids[0].shape[1] > longest:
            raise RuntimeError("no kernel image is available")

    def module(model, *more):
        alive.append(len(failing))
        made = load(model, *more)
        if model.name == "alpha":
            made.get_input_embeddings().register_forward_pre_hook(forward)
            failing.add(made)
        return made

    monkeypatch.setattr(loaded, "module", module)
    assert "no kernel image" in cli("eval", "alpha", "beta", "--data", "story.txt", status=1 if longest else 2).err
    assert len(alive) > 1 and not any(alive)


def test_a_loss_that_is_not_finite_is_named_and_not_cached_and_other_models_go_on(project, cli, monkeypatch, as_flow):
    from lossbook.tasks.models import loaded

    held, load = [], loaded.module
    monkeypatch.setattr(loaded, "module", lambda *given: held.append(len(loaded._alive)) or load(*given))
    model = AutoModelForCausalLM.from_pretrained("alpha")
    with torch.no_grad():
        model.lm_head.weight *= 1e5
    model.save_pretrained("alpha")
    message = cli.refuses("eval", "alpha", "beta", "--data", "story.txt", "--dtype", "float16")
    assert "float16" in message and "window 0" in message
    assert held == [held[0]] * 2  # the one that failed was freed
    assert cli.sql("SELECT model FROM perplexity") == [{"model": "beta"}]
    assert cli.sql("SELECT count(*) AS n FROM artifacts WHERE kind = 'losses'") == [{"n": 1}]
    assert cli.sql("SELECT status FROM runs") == [{"status": "failed"}]
