"""Data in memory, and results as tables."""

import json
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import lossbook
from lossbook.api.display import Table
from lossbook.tasks.sources.in_memory import source_in_memory
from lossbook.tasks.sources.options import Reading, Tally
from lossbook.tasks.sources.rows import read_rows

import tiny

ROWS = [{"text": tiny.prose(9, n) if n else None, "domain": "ab"[n % 2], "ids": [n, 1]} for n in range(5)]


def seen(data):
    with source_in_memory(data) as source:
        return source.digest, source.name, [row.values for row in read_rows(source, Reading(), Tally())]


def test_the_same_rows_are_one_source_in_every_form():
    table, frame, backwards = pa.Table.from_pylist(ROWS), pd.DataFrame(ROWS), datasets.Dataset.from_list(ROWS[::-1])
    forms = [table, pa.concat_tables([table[:2], table[2:]]), pl.DataFrame(ROWS), frame, table.to_pandas()]
    forms += [frame.astype({"domain": "category"}).set_axis([9, 7, 5, 3, 1]), frame.set_index("text")]
    forms += [backwards.select([4, 3, 2, 1, 0]).with_format("numpy", columns=["ids"])]
    expected = seen(ROWS)
    assert expected[2] == ROWS and [seen(form) for form in forms] == [expected] * len(forms)
    assert seen(shuffled := backwards.shuffle(seed=0))[2] == list(shuffled)
    texts = [row["text"] for row in ROWS]
    columns = [tuple(texts), frame["text"], frame[["text"]], table["text"], np.array(texts), pl.Series(texts)]
    columns += [frame["text"].unique(), pd.Index(texts), forms[-1].with_format(None)["text"]]
    assert [seen(form) for form in columns] == [seen(texts)] * 9
    frame.loc[1, "domain"] = "c"
    assert {*seen(frame)[:2]}.isdisjoint(expected[:2])


def test_cells_that_arrow_would_change_stay_as_they_are():
    rows = [{"call": {"x": 1, "y": "a"}, "mixed": 1}, {"call": {"z": [2], "x": 1.5}, "mixed": "one"}]
    assert json.dumps(seen(pd.DataFrame(rows))[2]) == json.dumps(seen(rows)[2]) == json.dumps(rows)
    numbers = [{"n": 1.5}, {"n": 1}, {"n": True}]
    assert json.dumps(seen(numbers)[2]) == json.dumps(numbers)
    frame = pd.DataFrame({"month": pd.period_range("2020-01", periods=1, freq="M"), "bin": pd.cut([1], [0, 5])})
    assert seen(frame)[2] == [{"month": "2020-01", "bin": "(0, 5]"}]


def test_what_is_not_text_is_refused_with_the_remedy(project):
    dataset = datasets.Dataset.from_list(ROWS)
    for data, message in [
        (["story.txt", "a cat"], "'story.txt' names a source"),
        ([Path("gone")], "'gone' names a source"),
        (["gone.jsonl", "hf:a/b", "alpha"], "names a source"),
        (["a cat", 3], "Item 2 of the data is a int"),
        (["a \ud800"], "not Unicode"),
        ([], "has no rows"),
        (dataset.select([]), "has no rows"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns with one name"),
        (dataset.with_transform(lambda rows: rows), "has a transform"),
        (datasets.DatasetDict(test=dataset), "Give one split"),
        (pl.DataFrame(ROWS).lazy(), "collect"),
        (pd.DataFrame(index=pd.MultiIndex.from_tuples([(1, 2)], names=["a", "a"])), "two columns with one name"),
        ([{"text": "a cat", "counts": {(1, 2): 3}}], "not plain data"),
        ({"a cat"}, "A set cannot be used as data"),
    ]:
        with pytest.raises(lossbook.InputError, match=message):
            seen(data)
    assert len(seen(["alpha", "see story.txt"])[2]) == 2


def test_they_score_as_from_a_file_and_keep_their_rows_and_columns(project):
    frame = pd.read_json("docs.jsonl", lines=True)
    expected = lossbook.evaluate("alpha", "docs.jsonl", protocol="documents")
    score = lossbook.evaluate("alpha", frame, protocol="documents")
    assert score.cached and score.score_id == expected.score_id
    chat = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "a dog"}]
    chats = lossbook.evaluate("alpha", pl.DataFrame({"messages": [chat]}), protocol="responses")
    ids = lossbook.evaluate(
        "alpha", datasets.Dataset.from_dict({"input_ids": [[5, 6, 7]], "labels": [[-100, -100, 7]]})
    )
    assert (chats.columns["response"], ids.tokens) == (["messages"], 1)
    assert len(lossbook.sql("FROM perplexity")) == 4
    query = "SELECT meta ->> 'domain' AS domain FROM document_nll WHERE score_id = ? ORDER BY document"
    assert lossbook.sql(query.replace("?", repr(score.score_id))) == frame[["domain"]].to_dict("records")
    assert f"<td>{score.perplexity:.6g}</td>" in score._repr_html_()


def test_every_function_that_takes_data_takes_them(project, in_ci):
    texts = [tiny.prose(40, n) for n in range(3)]
    assert lossbook.trace(None, texts, tokenizer="alpha", protocol="documents", index=2).scored > 0
    assert lossbook.tokenize(texts, "alpha", "ids.parquet").rows == 3
    lossbook.decode(pd.read_parquet("ids.parquet"), "alpha", "texts.jsonl")
    assert pd.read_json("texts.jsonl", lines=True)["text"].tolist() == texts
    found = lossbook.calibrate("gptq", "alpha", data=texts, rows=2, length=16, overlap=pd.DataFrame({"text": texts}))
    assert found.rows == 2 and "overlaps data " in found.overlaps[0]["warnings"][0]


def test_a_table_keeps_names_as_text_and_says_what_it_leaves_out():
    shown = Table([{"<b>": "<script>$a$\x1b", "warnings": ["<i>", "&"], "none": None}] * 201)._repr_html_()
    assert "<th>&lt;b&gt;</th>" in shown and "The first 200 of 201 rows" in shown
    assert shown.count("<td>&lt;script&gt;$a$\\x1b</td><td>&lt;i&gt;<br>&amp;</td><td></td>") == 200
