"""SFT rows and text with no ASCII words, through whole commands."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

import lossbook
from lossbook.store.folder import Store
from lossbook.store.records import all_records
from lossbook.tasks.sources.locate import locate_source
from lossbook.tasks.sources.options import Reading
from lossbook.tasks.steps.documents import read

import tiny

CHAT = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "a dog"}]
CALL = {"id": "c1", "type": "function", "function": {"name": "see", "arguments": '{"a":1,"b":null}'}}
TOOL = {"type": "function", "function": {"name": "see", "parameters": {"default": None}}}
RESPONSES = ("--protocol", "responses")
SPELLINGS = [
    {"id": 1, "system": "Be", "conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
    {"messages": [CHAT[0] | {"content": [{"type": "text", "text": "a"}]}, CHAT[1] | {"weight": 1}]},
    {"messages": [CHAT[0], {"role": "assistant", "content": None, "tool_calls": [CALL]}], "tools": [TOOL]},
    {"messages": CHAT, "tools": json.dumps([TOOL]), "chat_template_kwargs": {"unread": 1}},
    {"prompt": "the cat", "messages": CHAT, "chosen": CHAT, "label": True},
    {"prompt": [*CHAT, CHAT[0]], "completion": CHAT[1:], "tools": []},
    {"input": "a", "output": "b", "reward": "0.5", "system": ""},
]


def test_the_table_that_a_score_id_covers_is_the_one_that_format_1_wrote(tmp_path):
    tiny.write_jsonl(tmp_path / "rows.jsonl", SPELLINGS)
    source, store = locate_source("rows.jsonl", base=tmp_path), Store.find(tmp_path / "store").create()
    assert (
        read.function(store, source=source, reading=Reading(), exchanges=True).artifact.digest[:16]
        == "b9a1d017f7e052a5"
    )


def test_a_score_names_its_columns_and_repeats_its_notes_when_cached(project, cli):
    thought = [CHAT[0], CHAT[1] | {"reasoning_content": "far"}]
    tiny.write_jsonl(
        project / "rows.jsonl", [{"instruction": "the", "input": "a", "output": "cat"}, {"messages": thought}]
    )
    for _ in range(2):
        ran = cli("eval", "alpha", "--data", "rows.jsonl", *RESPONSES)
        assert "prompt: instruction, input, messages; response: output, messages" in ran.out
        assert "in 1 conversation the chat template leaves out reasoning" in ran.err


@pytest.mark.parametrize(
    ("row", "options", "columns", "printed"),
    [
        ({"id": 1, "body": tiny.prose(60, 0)}, (), {"text": ["body"]}, "text: body"),
        (
            {"prompt": "the cat", "completion": "a dog", "label": True},
            RESPONSES,
            {"prompt": ["prompt"], "response": ["completion"], "mask": ["label"]},
            "prompt: prompt; response: completion; mask: label",
        ),
    ],
)
@pytest.mark.usefixtures("in_ci")
def test_each_result_names_its_columns(project, cli, row, options, columns, printed):
    tiny.write_jsonl(project / "rows.jsonl", [row])
    data = ("--data", "rows.jsonl", "--length", 16, *options)
    for command in (
        ("eval", "alpha", *data),
        ("compare", "alpha", "beta", *data),
        ("trace", "alpha", *data),
        ("tokenize", "rows.jsonl", "--tokenizer", "alpha", "--out", "rows.parquet", *options),
    ):
        assert f"Columns of the {printed}\n" in cli(*command).out
        assert cli.json(*command)["results"][0]["columns"] == columns


def test_the_reference_text_that_spells_out_its_bos_gets_a_note(project, cli, reference_data):
    tiny.make_tokenizer(adds_bos=True).save_pretrained("bos")
    data = reference_data / "faults/double_bos_tokenize_silent/data.jsonl"
    for out in ("a.bin", "a.parquet", "a.safetensors"):
        assert "two BOS tokens" in cli("tokenize", data, "--tokenizer", "bos", "--out", out).err


@pytest.mark.usefixtures("in_ci")
def test_a_conversation_that_the_template_cuts_is_refused_everywhere_or_skipped(project, cli):
    rows = [
        {"messages": CHAT},
        {"messages": [CHAT[0], CHAT[1] | {"tool_calls": [CALL]}]},
        {"messages": CHAT, "label": False},
    ]
    tiny.write_jsonl(project / "rows.jsonl", rows)
    Path("mine.toml").write_text("length = 4\n[[part]]\nsource = 'rows.jsonl'\nchat = true")
    data = ("alpha", "--data", "rows.jsonl", *RESPONSES)
    for command in (
        ("eval", *data),
        ("trace", *data, "--index", 1),
        ("tokenize", "rows.jsonl", "--tokenizer", "alpha", *RESPONSES, "--out", "sft.parquet"),
        ("calib", "mine.toml", "--tokenizer", "alpha"),
    ):
        assert "rows.jsonl, example 2: The chat template leaves out tool call 1" in cli.refuses(*command)
    assert "skipped 1 conversation" in cli("calib", "mine.toml", "--tokenizer", "alpha", "--skip-bad").err
    ran = cli("filter", *data, "--skip-bad", "--bos", "--eos", "--max-percentile", 100, "--out", "kept.jsonl")
    assert "skipped 1 conversation. The first is example 2" in ran.err
    assert list(map(json.loads, Path("kept.jsonl").read_text().splitlines())) == rows[:1]


def test_the_nulls_that_parquet_pads_with_are_no_arguments(project, cli):
    Path("alpha/chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{{ m.tool_calls[0].function | tojson if m.tool_calls }}</s>{% endfor %}"
    )
    calls = [{"function": {"name": "see", "arguments": {key: 1}}} for key in "ab"]
    rows = [{"messages": [CHAT[0], {"role": "assistant", "tool_calls": [call]}]} for call in calls]
    pq.write_table(pa.Table.from_pylist(rows), "rows.parquet")
    tiny.write_jsonl(project / "rows.jsonl", rows)
    one, other = (lossbook.evaluate("alpha", f"rows.{kind}", protocol="responses") for kind in ("parquet", "jsonl"))
    assert (one.tokens, one.perplexity) == (other.tokens, other.perplexity)
    assert "2 rows have null arguments" in cli("eval", "alpha", "--data", "rows.parquet", *RESPONSES).err


def test_chats_overlap_by_their_own_words_only(project, cli):
    template = Path("alpha/chat_template.jinja")
    template.write_text(
        "<|im_start|>system\nYou are a model that answers in few words.<|im_end|>\n" + template.read_text()
    )
    for name, seed in (("mine", 0), ("other", 100)):
        turns = [
            [one | {"content": tiny.prose(15, seed + 2 * n + at)} for at, one in enumerate(CHAT)] for n in range(8)
        ]
        tiny.write_jsonl(project / f"{name}.jsonl", [{"messages": messages} for messages in turns])
    Path("mine.toml").write_text("length = 64\n[[part]]\nsource = 'mine.jsonl'\nchat = true")
    ran = cli("calib", "mine.toml", "--tokenizer", "alpha", "--overlap", "mine.jsonl", "--overlap", "other.jsonl")
    assert "overlaps mine.jsonl" in ran.err and "overlaps other.jsonl" not in ran.err


def test_text_without_ascii_words_is_tokenized_in_chunks_to_the_ids_of_one_call(project, monkeypatch):
    monkeypatch.setattr("lossbook.tasks.tokenization.chunks.CHUNK_CHARACTERS", 400)
    Path("zh.txt").write_text(text := "東京，да нет。" * 600)
    lossbook.tokenize("zh.txt", "alpha", "zh.bin")
    assert np.fromfile("zh.bin", "<u2").tolist() == AutoTokenizer.from_pretrained("alpha")(text).input_ids
    assert max(len(record.pieces) for record in all_records(Store.find())) >= 3
