"""Results of the first release that a corrected fault may have touched are marked, until they are asked for again."""

import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from lossbook.catalog.queries import connect, select
from lossbook.store import journal
from lossbook.store.artifacts import Artifact
from lossbook.store.folder import Store
from lossbook.store.records import all_records, write_record
from lossbook.store.runs import Entry, all_runs, write_run

CASES = {  # what differs from the fixture's clean score, and the words of its mark
    "clean": ({}, None),
    "chat": ({"protocol": "responses"}, "a column or a message of docs.jsonl"),
    "table": ({"dataset": "rows.CSV.gz"}, "the header or the quotes of rows.CSV.gz"),
    "keyed table": ({"options": {"delimiter": ";"}}, "the header or the quotes"),
    "array": ({"dataset": "shards/*.npy"}, "token ids of shards/*.npy as text"),
    "own token file": ({"dataset": "pairs.safetensors", "protocol": "responses"}, None),
    "foreign token file": ({"dataset": "ids.parquet", "vocabulary": 320}, "a mask or packing in ids.parquet"),
    "plain ids": ({"dataset": "small.bin", "vocabulary": 50257}, None),
    "perhaps llm.c": ({"dataset": "large.bin", "vocabulary": 64000}, "a header"),
    "gguf": ({"quantization": "gguf F16", "architecture": "llama"}, "RoPE scaling, when it loaded gguf"),
    "gpt-2 gguf": ({"quantization": "gguf F16", "architecture": "gpt2"}, None),
    "adapted fp8": ({"quantization": "fp8 + lora"}, "whether it dequantized adapted fp8"),
    "rounded": ({"dtype": "bfloat16", "score_id": "rounded"}, "could round logits to bfloat16"),
    "gptq": ({"quantization": "gptq"}, None),
    "surplus": ({"engine": {"name": "transformers", "settings": [["checkpoint", "whole"]]}}, "a tensor or a setting"),
}


@pytest.fixture
def store(tmp_path):
    return Store(shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "store")).create()


def write_as_first_release(store, run):
    journal.append(store, "runs/2026-12", asdict(run))
    store.write("store.json", b'{"format": 1}')


def warnings(store, query="SELECT model, warnings FROM perplexity"):
    with connect(store) as connection:
        return dict(tuple(row.values()) for row in select(connection, query))


def entries_for(store, name, changes, score):
    made = {record.step: record for record in all_records(store)}
    entries = [
        Entry(kind="model", slot=name, digest=name, body={"name": name, **changes}),
        replace(score, slot=name, digest=name, body=score.body | {"model": name, "model_digest": name, **changes}),
    ]
    if "vocabulary" in changes:
        read, file = made["read_token_file"], Artifact(kind="token_file", digest=f"file of {name}")
        parameters = read.parameters | {"size": changes["vocabulary"]}
        write_record(store, name, replace(read, parameters=parameters, inputs={"file": [file]}))
        entries.append(Entry(kind="input", slot=file.digest, digest=file.digest, body={"name": changes["dataset"]}))
    if "engine" in changes:
        inputs = {"model": [Artifact(kind="model", digest=name)]}
        write_record(store, name, replace(made["summarize"], parameters=changes, inputs=inputs))
    if "dtype" in changes:
        write_record(store, name, replace(made["summarize"], parameters=changes, facts={"score_id": name}))
    return entries


def test_only_what_a_fault_may_have_touched_is_marked_until_it_is_asked_for_again(store):
    (run,) = (run for run in all_runs(store) if run.command == "eval")
    assert not any(warnings(store).values())
    assert (
        "a message of pairs.jsonl" in warnings(store, "SELECT name, warnings FROM calibrations")["set.safetensors"][0]
    )
    entries = {name: entries_for(store, name, changes, run.entries[-1]) for name, (changes, _) in CASES.items()}
    write_as_first_release(
        store, replace(run, id="old", entries=[entry for some in entries.values() for entry in some])
    )
    found = warnings(store)
    for name, (_, words) in CASES.items():
        assert [words in text for text in found[name]] == [True] * bool(words), name
    again = entries["chat"][1]
    again = replace(again, body=again.body | {"origins": {"model": "/p/chat", "dataset": "/p/docs.jsonl"}})
    write_run(store, replace(run, id="new", finished_at=journal.now(), entries=[again]))
    assert warnings(store) == found | {"chat": []}
    assert warnings(store, "SELECT run_id, warnings FROM perplexity_history WHERE model = 'chat'") == {
        "old": [],
        "new": [],
    }
