"""Each query in the docs gives the answer that a plain forward pass does, in a store that has much else in it."""

import math
import re
import shutil
from collections import defaultdict
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from pytest import approx
from transformers import AutoModelForCausalLM, AutoTokenizer

import lossbook
from lossbook.catalog.queries import select

import tiny

ROOT = Path(__file__).parents[2]
GPT, PYTHIA, SMOL, W4 = "distilbert/distilgpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M", "smol-w4"
CORPUS, OTHER = "corpus.jsonl", "other.jsonl"
TEXTS = {CORPUS: [tiny.prose(words, words) for words in (9, 500, 70, 30)], OTHER: [tiny.prose(99, 1), "a red cat"]}
RESULTS = [  # all but the last two models' are comparisons with SMOL
    (W4, CORPUS, "documents", 512),
    (W4, OTHER, "documents", 512),
    (W4, CORPUS, "blocks", 128),
    (W4, CORPUS, "rolling", 128),
    (GPT, CORPUS, "rolling", 512),
    (GPT, CORPUS, "rolling", 128),
    (GPT, OTHER, "rolling", 512),
    (GPT, CORPUS, "documents", 512),
    (PYTHIA, CORPUS, "rolling", 512),
]


def queries():
    """By page and heading."""
    found = defaultdict(list)
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        if (ROOT / "examples" / page.stem / "make_data.py").exists():
            continue  # a walk-through, whose queries test_walkthroughs.py checks
        for section in re.split(r"^#+ ", page.read_text(), flags=re.MULTILINE):
            for groups in re.findall(
                r'```sql\n(.*?)```|(?:lossbook sql |execute\()"((?:SELECT|FROM).*?)"', section, re.S
            ):
                found[page.relative_to(ROOT).as_posix(), section.partition("\n")[0]].append("".join(groups))
    return found


@cache
def plain(model, dataset, protocol, length):
    """Each scored token, from the definitions."""
    network, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    texts, windows = TEXTS[dataset], []
    for document, text in enumerate(["\n\n".join(texts)] if protocol == "blocks" else texts):
        ids = tokenizer(text).input_ids
        if protocol == "rolling":
            led = [tokenizer.bos_token_id, *ids]
            for done in range(0, len(ids), length):
                start = max(0, (end := min(done + length, len(ids))) - length)
                windows.append((document, led[start : end + 1], start - 1, done - start + 1))
        else:
            starts = range(0, len(ids) - length + 1, length) if protocol == "blocks" else [0]
            windows += [(document, ids[start : start + length], start, 1) for start in starts]
    tokens = []
    for document, ids, start, first in windows:
        logs = network(torch.tensor([ids[:-1]])).logits[0].detach().double().log_softmax(-1)
        for at in range(first, len(ids)):
            row = logs[at - 1]
            facts = {"nll": -float(row[ids[at]]), "entropy": -float(row.exp() @ row), "top": int(row.argmax())}
            where = {"document": document, "domain": "ab"[document % 2], "position": start + at, "context": at}
            tokens.append(SimpleNamespace(id=ids[at], logs=row, **facts, **where))
    return tokens


def mean(values):
    values = list(values)
    return sum(values) / len(values)


def perplexity(tokens):
    return approx(math.exp(mean(one.nll for one in tokens)), 1e-4)


def paired(*how):
    """The domain, the KL from SMOL, and whether the two agree, for each of W4's tokens."""
    both = zip(plain(SMOL, *how), plain(W4, *how), strict=True)
    return [(p.domain, float(p.logs.exp() @ (p.logs - q.logs)), p.top == q.top) for p, q in both]


@pytest.fixture
def ask(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    shared = tiny.make_tokenizer()
    for seed, name in enumerate((GPT, PYTHIA, SMOL, W4, "draft")):
        tokenizer = tiny.make_tokenizer(size=290) if name == PYTHIA else shared
        tiny.make_model(name, seed=seed, tokenizer=tokenizer, context=512, num_hidden_layers=1)
    for name, texts in TEXTS.items():
        tiny.write_jsonl(Path(name), [{"domain": "ab"[at % 2], "text": text} for at, text in enumerate(texts)])
    shutil.copytree(W4, "final")
    for weights in ("final", "draft", "draft", "final"):  # a replaced score stays in the per-token views
        shutil.copytree(weights, W4, dirs_exist_ok=True)
        lossbook.evaluate(W4, OTHER, protocol="documents", length=512)
    with lossbook.Session() as session:
        for model, dataset, protocol, length in RESULTS:
            work = session.compare if model == W4 else session.evaluate
            work(*([SMOL] if model == W4 else []), model, dataset, protocol=protocol, length=length)
        session.evaluate(W4, OTHER, protocol="documents", length=512, experiment="tuning", step=7)
        session.evaluate(GPT, CORPUS, protocol="rolling", length=512, limit=1)
        for name, data in (("own", CORPUS), ("apart", OTHER)):
            Path(f"{name}.toml").write_text(f'length = 32\n[[part]]\nname = "text"\nsource = "{data}"\nrows = 2')
            session.calibrate(f"{name}.toml", SMOL, overlap=CORPUS, name=name)
        session.register(W4, base=SMOL, calibration="apart")
    connection, waiting = lossbook.connect(), queries()

    def ask(page, heading, *parameters, names=()):
        (key,) = (key for key in waiting if key[0] == page and key[1].startswith(heading))
        query = waiting[key].pop(0)
        for shown, ours in names:
            query = query.replace(shown, ours)
        rows = select(connection, query, parameters)
        return [SimpleNamespace(**row) for row in rows]

    ask.left = lambda: {key for key, some in waiting.items() if some}
    ids = select(connection, "SELECT score_id, model, dataset, protocol, length FROM perplexity WHERE options = '{}'")
    ask.result = {row.pop("score_id"): tuple(row.values()) for row in ids}
    return ask


def test_every_documented_query_gives_the_right_answer(ask):
    for check in (training, rankings, domains, single_tokens, context, comparisons, history_and_lineage, calibration):
        check(ask)
    assert not ask.left(), "add a check for each new query"


def training(ask):
    own = [one for one in RESULTS if one[0] == W4]
    for rows in (curve := ask("docs/sql.md", "How is my run"), ask("docs/sql.md", "How is my run")):
        assert [(row.experiment, row.step) for row in rows] == [("tuning", 7)] * len(own)
    assert all(perplexity(plain(*one)) in [row.perplexity for row in curve] for one in own)
    ours, theirs = (plain(model, CORPUS, "documents", 512) for model in (W4, SMOL))
    differences = [(a.document, a.nll - b.nll) for a, b in zip(ours, theirs, strict=True)]
    ratios = sorted((math.exp(mean(nll for at, nll in differences if at == n)), n) for n in range(4))
    found = [(row.ratio, row.document) for row in ask("docs/sql.md", "Which documents suit")]
    assert found == [(approx(ratio, 1e-4), n) for ratio, n in ratios]


def rankings(ask):
    everything = [*RESULTS, *((SMOL, *how) for model, *how in RESULTS if model == W4)]
    assert sorted(ask.result.values()) == sorted(everything)
    expected = [(*one[:3], perplexity(plain(*one))) for one in everything]
    expected.append((GPT, CORPUS, "rolling", perplexity(one for one in plain(*RESULTS[4]) if one.document == 0)))
    board = ask("docs/sql.md", "A leaderboard")
    for rows in (board, ask("README.md", "")):
        found = [(row.model, row.dataset, row.protocol, row.perplexity) for row in rows]
        assert len(found) == len(expected) and all(one in found for one in expected)
    tokens = [
        *(token for one in everything for token in plain(*one)),
        *(t for t in plain(*RESULTS[4]) if not t.document),
    ]
    assert [row.nll for row in ask("README.md", "")] == approx(sorted((t.nll for t in tokens), reverse=True)[:10], 1e-4)
    rivals = [row for row in board if (row.dataset, row.protocol) == (CORPUS, "documents")]
    order = sorted((GPT, SMOL, W4), key=lambda model: mean(one.nll for one in plain(model, CORPUS, "documents", 512)))
    assert [(row.place, row.model) for row in rivals] == list(enumerate(order, 1))
    size = len("".join(TEXTS[CORPUS]).encode()) * math.log(2)
    bits = sorted(
        (sum(one.nll for one in plain(model, CORPUS, "rolling", 512)) / size, model) for model in (GPT, PYTHIA)
    )
    found = [(row.bits_per_byte, row.model) for row in ask("docs/sql.md", "Across tokenizers")]
    assert found == [(approx(value, 1e-4), model) for value, model in bits]
    warned = ask("docs/sql.md", "Results with warnings")
    assert [(row.model, row.dataset, row.protocol) for row in warned] == [
        (model, CORPUS, "documents") for model in sorted((GPT, SMOL, W4))
    ]
    assert all("1 of 4 documents were cut" in row.warning for row in warned)


def domains(ask):
    rows = [row for row in ask("docs/sql.md", "Where did it") if row.score_id in ask.result]
    by_document = [result for result in ask.result.values() if result[2] != "blocks"]
    assert len({(row.score_id, row.domain) for row in rows}) == len(rows) == 2 * len(by_document)
    for row in rows:
        assert row.model == ask.result[row.score_id][0]
        assert row.perplexity == perplexity(t for t in plain(*ask.result[row.score_id]) if t.domain == row.domain)


def single_tokens(ask):
    tokens = plain(GPT, CORPUS, "rolling", 512)
    worst = [(one.document, one.position) for one in sorted(tokens, key=lambda one: -one.nll)]
    assert [(row.document, row.position) for row in ask("docs/sql.md", "One model's 20")] == worst[:20]
    (score_id,) = (key for key, result in ask.result.items() if result == (GPT, CORPUS, "rolling", 512))
    assert [(row.document, row.position) for row in ask("docs/api.md", "", score_id)] == worst[:5]
    wrong = sorted((one for one in tokens if one.top != one.id), key=lambda one: one.entropy - one.nll)[:10]
    decode = AutoTokenizer.from_pretrained(GPT).decode
    for row, one in zip(ask("docs/sql.md", "Where a model was sure"), wrong, strict=True):
        passage = decode([t.id for t in tokens if t.document == one.document and 0 <= one.position - t.position <= 8])
        assert row.nll == approx(one.nll, 1e-4)
        assert row.passage == passage or not passage.isascii()


def context(ask):
    rows = ask("docs/sql.md", "Does more context")
    assert {ask.result[row.score_id] for row in rows} == set(RESULTS[:4])
    assert [row.from_context for row in rows if row.protocol == "blocks"] == [0, 64]
    for row in rows:
        some = [one for one in plain(*ask.result[row.score_id]) if 0 <= one.context - row.from_context < 64]
        assert (row.loss, row.accuracy) == approx((mean(t.nll for t in some), mean(t.top == t.id for t in some)), 1e-4)


def comparisons(ask):
    rows, tails = ask("docs/sql.md", "Where did it"), ask("docs/sql.md", "Where did it")
    p99 = {(row.score_id, row.domain): row.kl_p99 for row in tails}
    assert len(rows) == len(p99) == 6  # a stream has no domains
    for row in rows:
        _, kl, same = zip(*(one for one in paired(*ask.result[row.score_id][1:]) if one[0] == row.domain), strict=True)
        assert (row.kl_mean, row.same_top) == approx((mean(kl), mean(same)), 1e-3)
        assert p99[row.score_id, row.domain] == approx(float(torch.tensor(kl).quantile(0.99)), 1e-3)
    (row,), losses = ask("docs/sql.md", "Is A really"), (plain(one, CORPUS, "documents", 512) for one in (W4, SMOL))
    assert row.loss_difference == approx(mean(a.nll - b.nll for a, b in zip(*losses, strict=True)), abs=1e-4)
    kl = approx(sorted(mean(one[1] for one in paired(*how)) for _, *how in RESULTS[:4]), 1e-3)
    rows = ask("docs/compare.md", "Compare models", names=[("a.gguf", W4), ("b.gguf", W4)])
    assert [row.kl_difference for row in rows] == [0] * 4  # a row for each setting
    rows, size = ask("docs/sql.md", "The table for my"), Path(W4, "model.safetensors").stat().st_size
    assert sorted(row.kl_mean for row in rows) == kl and len({row.setting for row in rows}) == 4
    assert {(row.reference, row.model, row.size_bytes) for row in rows} == {(SMOL, W4, size)}
    rows = ask("docs/quantize.md", "From a base model")
    assert sorted(row.kl_mean for row in rows) == kl and {(row.model, row.size_bytes) for row in rows} == {(W4, size)}
    rows = ask("docs/compare.md", "Lineage across")
    assert sorted(row.kl_mean for row in rows) == kl and {row.recipe for row in rows} == {"apart.toml"}


def history_and_lineage(ask):
    rows = ask("docs/sql.md", "How a name's result")
    assert [row.perplexity for row in rows if row.dataset == OTHER] == [
        perplexity(plain(model, OTHER, "documents", 512)) for model in (W4, "draft", W4)
    ]
    assert [row.protocol for row in rows if row.dataset == CORPUS] == ["blocks", "documents", "rolling"]
    made_from = {(row.kind, row.name) for row in ask("docs/sql.md", "What a model's scores")}
    assert {one for one in made_from if one[0] != "tokenizer"} == {
        *(("model", name) for name in (W4, SMOL)),
        *(("source", name) for name in TEXTS),
        ("calibration", "apart"),
    }


def calibration(ask):
    rows = ask("docs/calibration.md", "Query it")
    assert [tuple(vars(row).values()) for row in rows] == [("apart", "text", 2, 1), ("own", "text", 2, 2)]
    ids = AutoTokenizer.from_pretrained(SMOL)("\n\n".join(TEXTS[CORPUS])).input_ids
    grams = {tuple(ids[at : at + 13]) for at in range(len(ids))}
    rows = lossbook.calibrate("own.toml", SMOL, name="own").lists()
    share = mean(tuple(row[at : at + 13]) in grams for row in rows for at in range(32 - 12))
    found = [tuple(vars(row).values()) for row in ask("docs/calibration.md", "Query it")]
    assert found == [("own", CORPUS, "text", approx(share))]
