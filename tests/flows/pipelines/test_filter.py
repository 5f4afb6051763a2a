"""`filter` by share, ratio and condition."""

import json
import math
import random
from pathlib import Path

import numpy as np
import pytest

import lossbook
from lossbook.catalog.conditions import rows_where
from lossbook.tasks.scoring.selection import select
from lossbook.tasks.sources.in_memory import source_in_memory
from lossbook.tasks.sources.options import Reading
from lossbook.tasks.sources.row_writer import write_rows

import tiny

pytestmark = pytest.mark.usefixtures("without_prefect")
CHAT = [{"role": "user", "content": "the cat"}]
JUNK = ["", "  ", "{broken", '{"text": null}', '{"text": ""}', '{"text": 5}', '{"n": -1}', '{"text": "a"}']
JUNK += [json.dumps({"messages": CHAT}), json.dumps({"messages": [{"role": "assistant", "content": 5}]})]


def kept(path="kept.jsonl"):
    return [json.loads(line)["n"] for line in Path(path).read_text().splitlines()]


def losses(score_id):
    query = f"SELECT meta, nll_sum, tokens FROM document_nll WHERE score_id = '{score_id}' AND tokens > 0"
    return {row["meta"]["n"]: (row["nll_sum"], row["tokens"]) for row in lossbook.sql(query)}


@pytest.mark.parametrize(
    ("perplexities", "rule", "expected"),
    [
        ([3, 1, 2], {"keep": 50}, [1, 2]),
        ([2, 2, 1, 2], {"keep": 50}, [0, 2]),
        ([math.nan, 5, math.nan, 4], {"keep": 50}, [3]),
        ([5, 4], {"keep": 0.001}, [1]),
        (range(100), {"keep": 7.0}, list(range(7))),
        ([1, 2, 3, 4], {"keep": 50, "min_perplexity": 3}, [2]),
    ],
)
def test_a_share_is_of_the_scored_rows_rounded_up_and_ties_go_to_the_earlier(perplexities, rule, expected):
    assert np.flatnonzero(select({"perplexity": np.array(perplexities, float)}, rule)).tolist() == expected


@pytest.mark.parametrize(
    ("seed", "protocol", "limit"), [(0, "documents", None), (1, "documents", 14), (2, "responses", 14)]
)
def test_empty_and_skipped_rows_never_shift_the_selection(project, request, seed, protocol, limit):
    if seed != 1:
        request.getfixturevalue("in_ci")
    texts = [tiny.prose(8, n) for n in range(20)]
    rows = [{"text": text} for text in texts]
    if protocol == "responses":
        rows = [{"messages": [*CHAT, {"role": "assistant", "content": text}]} for text in texts]
    lines = [json.dumps(row | {"n": n}) for n, row in enumerate(rows)]
    rng = random.Random(seed)
    for junk in JUNK * 2:
        lines.insert(rng.randrange(1, len(lines)), junk)
    Path("rows.jsonl").write_text("\n".join(lines))
    options = {"protocol": protocol, "limit": limit, "skip_bad": True}
    found = lossbook.filter("alpha", "rows.jsonl", "kept.jsonl", keep=50, where="n % 3 > 0", **options)
    scores = {n: nll / tokens for n, (nll, tokens) in losses(found.score_id).items() if n % 3}
    assert kept() == sorted(sorted(scores, key=scores.get)[: math.ceil(len(scores) / 2)]) and found.kept > 1
    assert ("With --limit" in str(found.warnings)) == bool(limit)


def test_the_ratio_holds_across_tokenizers_and_the_lineage_leads_back(project, cli):
    tiny.make_model(Path("coarse"), tokenizer=tiny.make_tokenizer(size=280))
    tiny.write_jsonl(Path("rows.jsonl"), [{"n": n, "text": tiny.prose(5 + n, n)} for n in range(10)])
    command = ("filter", "alpha", "--reference", "coarse", "--data", "rows.jsonl", "--keep", 30, "--out", "kept.jsonl")
    assert "Give --protocol rolling" in cli.refuses(*command)
    (row,) = cli.json(*command, "--protocol", "rolling")["results"]
    ours, theirs = losses(row["score_id"]), losses(row["reference_score_id"])
    ratios = {n: math.exp((nll - theirs[n][0]) / tokens) for n, (nll, tokens) in ours.items()}
    assert kept() == sorted(sorted(ratios, key=ratios.get)[:3])
    assert row["highest_ratio"] == pytest.approx(sorted(ratios.values())[2])
    lossbook.tokenize("kept.jsonl", "beta", "kept.bin")
    tree = cli("lineage", "kept.bin").out
    assert all(name in tree for name in (" kept.jsonl\n", " rows.jsonl\n", " alpha\n", " coarse\n")), tree


def test_a_project_writes_the_file_only_when_it_is_out_of_date(project, in_ci):
    Path("lossbook.toml").write_text(
        """
        datasets.docs = "docs.jsonl"
        models = { a = "alpha", b = "beta" }
        filters = [{ model = "a", reference = "b", data = "docs", where = "domain = 'b'", out = "b.jsonl" }]
        """
    )
    expected, out = Path("docs.jsonl").read_text().splitlines()[1::2], Path("b.jsonl")
    assert "Would write" in str(lossbook.run(dry_run=True).notes) and not out.exists()
    assert lossbook.run().failures == [] and out.read_text().splitlines() == expected
    before = out.stat()
    assert lossbook.run().computed == 0 and out.stat().st_mtime_ns == before.st_mtime_ns
    out.write_text("edited")
    assert lossbook.run().computed == 0 and out.read_text().splitlines() == expected


def test_a_condition_sees_columns_and_figures_and_nothing_else(tmp_path):
    rows = [{"Year": "999", "zip": "007", "tokens": "x", "a": {"b": 1}}, {"Year": "2001", "zip": "7"}, {"Year": ""}]
    figures = {"document": np.arange(3), "tokens": np.array([4, 5, 0]), "perplexity": np.array([9, 2, np.nan])}

    def where(condition):
        return sorted(rows_where(condition, rows, figures, is_typed=False))

    assert where("year > 1000 -- recent") == where("zip = '7'") == where("perplexity < 5") == [1]
    assert where("perplexity > 5") == where("a.b = 1") == where("(meta ->> 'zip') = '007'") == [0]
    assert where("figures.tokens = 5") == [1]
    (tmp_path / "own.txt").write_text("x")
    for condition, message in [
        ("tokens > 4", "Ambiguous"),
        ("zip > 4", "TRY_CAST"),
        ("yaer > 1", r"columns \(Year, a, tokens, zip\) and the figures"),
        (f"EXISTS (FROM read_text('{tmp_path}/own.txt'))", "read nothing else"),
    ]:
        with pytest.raises(lossbook.InputError, match=message):
            where(condition)


def test_a_condition_takes_mixed_values_as_text_and_never_one_column_for_another():
    rows = [{"Lang": "en", "id": 1, "share": ".7"}, {"lang": "de", "id": "a", "share": "0.5"}, {"lang": "en"}]

    def where(condition):
        return rows_where(condition, rows, {"document": np.arange(3)}, is_typed=False)

    assert where("id = '1'") == where("share > 0.6") == [0] and where("id = 'a'") == [1]
    assert where("(meta ->> 'lang') = 'en'") == [2]
    with pytest.raises(lossbook.InputError, match="cannot tell the columns Lang and lang apart"):
        where("lang = 'en'")


def test_a_text_file_says_which_columns_it_cannot_hold(tmp_path):
    notes, rows = [], [{"text": "a cat", "id": b"7", "image": [b"\xff"]}]
    with source_in_memory(rows) as source:
        for name in ("kept.parquet", "kept.jsonl"):
            write_rows(source, Reading(), lambda _: True, tmp_path / name, note=notes.append)
    assert notes == ["kept.jsonl has only the size of the binary cells in image. Write .parquet for them."]
