import json

import numpy as np
import pytest

import lossbook

import tiny

CHAT = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "a dog"}]


@pytest.mark.parametrize("protocol", ["blocks", "strided", "llamacpp", "documents", "rolling", "responses"])
@pytest.mark.usefixtures("in_ci")
def test_a_trace_shows_the_tokens_and_losses_of_eval_and_the_models_own_loss(project, cli, protocol):
    tiny.write_jsonl(project / "rows.jsonl", [{"text": tiny.prose(60, n), "messages": CHAT} for n in range(2)])
    data = ("alpha", "--data", "rows.jsonl", "--protocol", protocol)
    cli("eval", *data)
    (trace,) = cli.json("trace", *data, "--index", 1)["results"]
    tokens = cli.sql("FROM token_nll WHERE coalesce(document, window_index) = 1 ORDER BY position")
    counted = [row for row in trace["positions"] if row["counts"]]
    assert [(row["position"] + 1, row["label_id"]) for row in counted] == [
        (row["position"], row["token_id"]) for row in tokens
    ]
    assert [row["nll"] for row in counted] == pytest.approx([row["nll"] for row in tokens], abs=1e-4)
    assert trace["scored"] + trace["ignored"] == sum(shape[1] for shape in trace["shapes"])
    assert abs(trace["difference"]) < 1e-5 < trace["model_loss"]
    assert "the model's own" in cli("trace", *data, "--index", 1).out


def test_a_tokenizer_alone_flags_a_double_bos_an_empty_mask_and_truncation(project, cli):
    tiny.make_tokenizer(adds_bos=True).save_pretrained("bos")
    tiny.write_jsonl(project / "rows.jsonl", [{"text": "<s>the cat", "messages": CHAT}])
    shown = cli("trace", "bos", "--data", "rows.jsonl", "--protocol", "documents").out
    assert "double BOS" in shown and "Mean loss" not in shown
    cut = lossbook.trace(None, "rows.jsonl", tokenizer="bos", protocol="responses", length=4)
    assert [flag.split(":")[0] for flag in cut.flags] == ["truncated", "empty mask"]
    assert (cut.scored, cut.loss) == (0, None)
    assert "from 0 to 0" in cli.refuses(
        "trace", "alpha", "--data", "rows.jsonl", "--protocol", "documents", "--index", 1
    )


def test_a_missing_bos_is_replaced_by_eos_and_recorded(project, cli):
    tiny.make_tokenizer(bos=None).save_pretrained("alpha")
    assert "EOS (id 1) stands in" in cli("eval", "alpha", "--data", "docs.jsonl", "--protocol", "rolling").err
    assert "stands in" in cli.sql("FROM runs")[0]["notes"][0]


def test_eos_is_scored_when_it_is_also_the_pad_token_and_spellings_can_be_plain(project, cli):
    tokenizer = tiny.make_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained("alpha")
    tiny.write_jsonl(project / "rows.jsonl", [{"text": "a cat</s>a dog"}, {"text": "a"}])
    query = "SELECT count(*) AS n FROM token_nll WHERE token_id = 1 AND score_id = '{score_id}'"
    for options, count in ((["--eos"], 3), (["--eos", "--plain-specials"], 2)):
        (row,) = cli.json("eval", "alpha", "--data", "rows.jsonl", "--protocol", "documents", *options)["results"]
        assert cli.sql(query.format(**row)) == [{"n": count}]


def test_filter_writes_whole_rows_in_order_from_cached_scores(project, cli):
    lines = [
        *(project / "docs.jsonl").read_text().splitlines(),
        '{"text": null}',
        '{"text":   ""}',
        '{"text": "a big cat"}',
    ]
    (project / "docs.jsonl").write_text("\n".join(lines))
    cli("eval", "alpha", "--data", "docs.jsonl", "--protocol", "documents")
    found = [row["perplexity"] for row in cli.sql("FROM document_nll ORDER BY document")]
    scored = [(line, value) for line, value in zip(lines[:12] + lines[13:], found, strict=True) if value]
    low, middle = np.percentile([value for _, value in scored], [30, 55])
    for options, within in (
        (("--max-perplexity", middle), lambda value: value <= middle),
        (("--min-percentile", 30, "--max-percentile", 100), lambda value: value >= low),
    ):
        ran = cli.json("filter", "alpha", "--data", "docs.jsonl", "--out", "kept.jsonl", *options)
        assert (ran["steps"]["computed"], ran["results"][0]["unscored"]) == (0, 1)
        assert (project / "kept.jsonl").read_text().splitlines() == [line for line, value in scored if within(value)]
    assert "Say which rows" in cli.refuses("filter", "alpha", "--data", "docs.jsonl", "--out", "kept.jsonl")
    assert "also an input" in cli.refuses("filter", "alpha", "--data", "docs.jsonl", "--out", "docs.jsonl", *options)


def test_filter_numbers_conversations_as_they_were_scored(project, cli):
    rows = [{"n": 0}, *({"n": n, "messages": [CHAT[0], CHAT[1] | {"content": tiny.prose(3, n)}]} for n in (1, 2, 3))]
    options = ("--data", tiny.write_jsonl(project / "chat.jsonl", rows), "--protocol", "responses", "--skip-bad")
    cli("filter", "alpha", *options, "--min-percentile", 100, "--out", "worst.jsonl")
    (worst,) = cli.sql("FROM document_nll ORDER BY perplexity DESC LIMIT 1")
    assert json.loads((project / "worst.jsonl").read_text()) == rows[worst["meta"]["n"]]
