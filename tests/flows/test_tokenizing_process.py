"""A second process reads and tokenizes, and changes nothing but the time."""

import json
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lossbook.flows import tokenizing_process
from lossbook.store.folder import Store
from lossbook.store.records import all_records
from lossbook.tasks.sources import documents
from lossbook.tasks.steps import tokens

import tiny

pytestmark = pytest.mark.usefixtures("project", "without_prefect")


def tokenize(cli, file, store):
    cli("tokenize", file, "--tokenizer", "alpha", "--out", f"{store}.bin", "--store", store)
    return sorted(
        (one.step, one.key, one.output.digest, json.dumps(one.facts)) for one in all_records(Store.find(store))
    )


@pytest.fixture
def in_a_process(monkeypatch):
    return lambda: monkeypatch.setattr(tokenizing_process, "_is_worthwhile", lambda *_: True)


@pytest.mark.parametrize("file", ["long.jsonl", "long.txt"])
def test_its_outputs_become_the_records_of_a_run_without_it(cli, project, monkeypatch, in_a_process, file):
    texts = [tiny.prose(3000, seed) for seed in range(70)]
    tiny.write_jsonl(project / "long.jsonl", [{"text": text} for text in texts])
    (project / "long.txt").write_text("\n".join(texts))
    expected = tokenize(cli, file, "alone")
    assert len(expected) > 4
    in_a_process()
    monkeypatch.delattr(documents, "read_documents")
    monkeypatch.delattr(tokens, "_written")
    assert tokenize(cli, file, "early") == expected


def test_dates_in_parquet_are_read_as_in_a_run_without_it(cli, project, in_a_process):
    took = pa.array([1, 86_400 * 10**9], pa.duration("ns"))
    pq.write_table(
        pa.table({"text": ["one two", "three"], "took": took, "at": took.view("timestamp[ns]")}), "a.parquet"
    )
    expected = tokenize(cli, "a.parquet", "alone")
    in_a_process()
    assert tokenize(cli, "a.parquet", "early") == expected


def test_the_tasks_do_the_work_if_it_is_killed(cli, monkeypatch, in_a_process):
    expected, receive, started = tokenize(cli, "docs.jsonl", "alone"), tokenizing_process._receive, []

    class Noted(subprocess.Popen):
        def __enter__(self):
            started.append(self)
            return self

    in_a_process()
    monkeypatch.setattr(subprocess, "Popen", Noted)
    monkeypatch.setattr(tokenizing_process, "_receive", lambda *given: (started[0].kill(), receive(*given)))
    assert tokenize(cli, "docs.jsonl", "killed") == expected and started[0].returncode == -9


def test_a_bad_row_is_named_once_and_leaves_nothing_behind(cli, project, in_a_process):
    (project / "bad.jsonl").write_text('{"text": "one"}\n{"text": "two"}\n{"text": \n')
    in_a_process()
    assert "bad.jsonl, line 3" in cli.refuses("tokenize", "bad.jsonl", "--tokenizer", "alpha", "--out", "bad.bin")
    assert not list(Store.find().root.glob("tmp/*"))
