"""`filter` by share, ratio and condition."""

import datetime
import json
import math
import random
from decimal import Decimal
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lossbook
from lossbook.catalog.conditions import mentions, rows_where
from lossbook.tasks.scoring.selection import select
from lossbook.tasks.sources.documents import document_rows
from lossbook.tasks.sources.in_memory import source_in_memory
from lossbook.tasks.sources.options import Reading, Row
from lossbook.tasks.sources.row_tables import stage
from lossbook.tasks.sources.row_writer import write_rows

import tiny
from input_samples import jsonl, put, source_at

CHAT = [{"role": "user", "content": "the cat"}]
JUNK = ["", "  ", "{broken", '{"text": null}', '{"text": ""}', '{"text": 5}', '{"n": -1}', '{"text": "a"}']
JUNK += [json.dumps({"messages": CHAT}), json.dumps({"messages": [{"role": "assistant", "content": 5}]})]


def kept(path="kept.jsonl"):
    return [json.loads(line)["n"] for line in Path(path).read_text().splitlines()]


def losses(score_id):
    query = f"SELECT meta, nll_sum, tokens FROM document_nll WHERE score_id = '{score_id}' AND tokens > 0"
    return {row["meta"]["n"]: (row["nll_sum"], row["tokens"]) for row in lossbook.sql(query)}


def meeting(condition, rows, figures, folder):
    """`rows` are those of a source, or the cells of a CSV file."""
    rows = [row if isinstance(row, Row) else Row(values=row, where="", is_csv=True) for row in rows]
    _, untyped = stage(lambda: iter(rows), folder / "staged.parquet", partial(mentions, condition))
    return sorted(rows_where(condition, folder / "staged.parquet", figures, untyped))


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
@pytest.mark.usefixtures("in_ci")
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
    assert lossbook.run(dry_run=True).computed and not out.exists()
    assert lossbook.run().failures == [] and out.read_text().splitlines() == expected
    before = out.stat()
    assert lossbook.run().computed == 0 and out.stat().st_mtime_ns == before.st_mtime_ns
    out.write_text("edited")
    assert "Would write" in str(lossbook.run(dry_run=True).notes) and out.read_text() == "edited"
    assert lossbook.run().computed == 0 and out.read_text().splitlines() == expected


def test_a_condition_sees_columns_and_figures_and_nothing_else(tmp_path):
    rows = [{"Year": "999", "zip": "007", "tokens": "x", "a": {"b": 1}}, {"Year": "2001", "zip": "7"}, {"Year": ""}]
    figures = {"document": np.arange(3), "tokens": np.array([4, 5, 0]), "perplexity": np.array([9, 2, np.nan])}

    def where(condition):
        return meeting(condition, rows, figures, tmp_path)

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


def test_a_condition_takes_mixed_values_as_text_and_never_one_column_for_another(tmp_path):
    rows = [{"Lang": "en", "id": 1, "share": ".7"}, {"lang": "de", "id": "a", "share": "0.5"}, {"lang": "en"}]

    def where(condition):
        return meeting(condition, rows, {"document": np.arange(3)}, tmp_path)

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


TYPED = pa.table(
    {
        "n": range(3),
        "text": ["a cat", "a dog", "the cat"],
        "score": pa.array([0.7, 0.5, None], pa.float32()),
        "verse": ["3:16", "4:12", "3:17"],
        "day": ["2024-01-02", "2024-11-02", "2025-01-02"],
        "loss": [math.inf, -math.inf, math.nan],
        "price": pa.array([Decimal("9.50"), Decimal("10.10"), None], pa.decimal128(5, 2)),
        "seen": pa.array([1, 2, 10**18], pa.timestamp("ns")),
        "on_day": [datetime.date(2024, 1, day) for day in (1, 2, 3)],
        "hash": [b"\xff", b"\xfe", b"a"],
        "info": pa.array([{"p": 0.7}, {"p": 0.1}, None], pa.struct([("p", pa.float32())])),
        "tags": pa.array([[("a", 1)], [("a", 2)], []], pa.map_(pa.string(), pa.int8())),
        "kind": pa.array(["x", "y", "x"]).dictionary_encode(),
    }
)
ON_TYPED = ["score >= 0.7", "verse::VARCHAR LIKE '3:%'", "day LIKE '2024%'", "loss > 5", "isinf(loss)", "price > 10"]
ON_TYPED += ["epoch_ns(seen) = 2", "day(on_day) = 2", r"hash = '\xFF'::BLOB", "info.p >= 0.7", "tags['a'] = 2"]
ON_TYPED += ["kind = 'x'", "COLUMNS('^sco') < 0.6"]
ON_TEXT = ["score >= 0.7", "year(day) = 2024", "seen > '2024-01-02 03:30:00'", "good", "tag IS NULL", "tag != 'a'"]
ON_TEXT += ["sent > '2024-01-02 01:30:00+00'"]


def test_a_condition_gives_the_rows_that_duckdb_gives_on_the_source(tmp_path):
    pq.write_table(TYPED, tmp_path / "a.parquet", row_group_size=2)
    names = ["n", "text", "score", "day", "seen", "good", "tag", "sent"]
    cells = [
        [0, "a", 0.7, "2024-01-02", "2024-01-02T03:00:00", True, "a", "2024-01-02T03:00:00+02:00"],
        [1, "b", 1, "2025-01-02", "2024-01-02T04:00:00", False, None, "2024-01-02T02:00:00Z"],
        [2, "c", None, None, None, None, "b", None],
    ]
    put(tmp_path / "a.jsonl", jsonl(dict(zip(names, row, strict=True)) for row in cells))
    duckdb.execute(f"COPY (FROM '{tmp_path}/a.jsonl') TO '{tmp_path}/a.csv'")
    for name, conditions in [("a.parquet", ON_TYPED), ("a.jsonl", ON_TEXT), ("a.csv", ON_TEXT)]:
        rows = list(document_rows(source_at(tmp_path / name), Reading()))
        for condition in conditions:
            expected = [n for (n,) in duckdb.sql(f"SELECT n FROM '{tmp_path / name}' WHERE {condition}").fetchall()]
            assert meeting(condition, rows, {"document": np.arange(3)}, tmp_path) == expected != [], (name, condition)


def test_text_that_looks_like_a_time_stays_text(tmp_path):
    for name, content in [("a.csv", "text,verse\na,3:16\n"), ("a.jsonl", '{"text": "a", "verse": "3:16"}')]:
        rows = document_rows(source_at(put(tmp_path / name, content)), Reading())
        assert meeting("verse::VARCHAR LIKE '3:%'", rows, {"document": np.arange(1)}, tmp_path) == [0]


def test_the_output_keeps_the_types_of_arrow_files_and_of_files_whose_columns_differ(tmp_path):
    table = TYPED.drop_columns("loss")
    with pa.ipc.new_file(put(tmp_path / "in/a.arrow", b""), table.schema) as file:
        file.write_table(table)
    pq.write_table(table.select(["text", "score"]), tmp_path / "in/b.parquet")
    write_rows(source_at(tmp_path / "in"), Reading(), lambda number: number < 4, tmp_path / "kept.parquet")
    written = pq.read_table(tmp_path / "kept.parquet")
    assert written.slice(0, 3).equals(table) and written["score"][3] == table["score"][0]


def test_a_partition_is_a_column_and_a_wrong_condition_is_refused_before_any_step(project, cli):
    table = TYPED.select(["n", "text", "score"]).append_column("lang", pa.array(["en", "pt/BR", None]))
    pq.write_to_dataset(table, "parts", partition_cols=["lang"])
    for condition in ("lng = 'en'", "lang + 1 > 2", "text::INT > 2", "ratio > 1"):
        refusal = cli.refuses("filter", "alpha", "--data", "parts", "--where", condition, "--out", "kept.parquet")
        assert "(lang, n, score, text)" in refusal
    assert not list(project.glob(".lossbook/records/*"))
    lossbook.filter("alpha", "parts", "kept.parquet", where="lang = 'en' AND score >= 0.7")
    assert pq.read_table("kept.parquet").equals(table.slice(0, 1))
    (row,) = cli.json("eval", "alpha", "--data", "parts", "--protocol", "documents", "--by", "lang")["results"]
    assert {group["value"] for group in row["breakdown"]} == {"en", "pt/BR", None}


def test_the_partitions_below_a_source_are_keyed_and_those_above_it_are_not(tmp_path):
    file = put(tmp_path / "lr=1/in/year=2024/a.jsonl", '{"body": "a cat"}')
    source = source_at(tmp_path / "lr=1/in")
    write_rows(source, Reading(), lambda _: True, tmp_path / "kept.jsonl")
    assert json.loads((tmp_path / "kept.jsonl").read_text()) == {"body": "a cat", "year": 2024}
    assert source_at(file).digest == source_at(put(tmp_path / "a.jsonl", file.read_text())).digest != source.digest
    file.parent.rename(file.parent.with_name("year=2025"))
    assert source_at(tmp_path / "lr=1/in").digest != source.digest
