import contextlib
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from torch.utils.data import DataLoader

import lossbook
from lossbook.tasks.formats.token_reader import read_note
from lossbook.tasks.sources.token_rows import read_token_rows

import tiny


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.make_tokenizer()


def test_a_text_file_is_one_call_of_the_tokenizer_and_round_trips(project, cli, monkeypatch):
    monkeypatch.setattr("lossbook.tasks.tokenization.chunks.CHUNK_CHARACTERS", 200)
    monkeypatch.setattr("lossbook.tasks.formats.token_reader.FRAGMENT_TOKENS", 7)
    tokenizer, text = tiny.make_tokenizer(adds_bos=True), (project / "story.txt").read_text()
    tokenizer.save_pretrained("bos")
    cli("tokenize", "story.txt", "--tokenizer", "bos", "--out", "ids.bin")
    assert np.fromfile("ids.bin", "<u2").tolist() == tokenizer(text).input_ids
    cli("decode", "ids.bin", "--tokenizer", "bos", "--out", "back.txt")
    assert (project / "back.txt").read_text() == text
    assert "story.txt" in cli("lineage", "back.txt").out
    written = (project / "ids.bin").read_bytes()
    (project / "ids.bin").write_bytes(b"edited")
    assert cli.json("tokenize", "story.txt", "--tokenizer", "bos", "--out", "ids.bin")["steps"]["computed"] == 0
    assert (project / "ids.bin").read_bytes() == written


def test_a_limit_tokenizes_only_the_head_of_a_stream(project, cli, monkeypatch, tokenizer):
    monkeypatch.setattr("lossbook.tasks.tokenization.chunks.CHUNK_CHARACTERS", 100)
    (project / "long.txt").write_text(text := tiny.prose(5000))
    cli("eval", "alpha", "--data", "long.txt", "--length", 64, "--limit", 10)
    ids = tokenizer(text).input_ids
    assert all(row["token_id"] == ids[row["position"]] for row in cli.sql("FROM token_nll"))
    (counted,) = cli.sql("SELECT sum(count) AS n FROM artifacts WHERE kind = 'tokens'")
    assert 640 <= counted["n"] < 800 < len(ids) / 5


def test_documents_in_every_layout(project, tokenizer):
    rows = [tokenizer(json.loads(line)["text"]).input_ids for line in (project / "docs.jsonl").read_text().splitlines()]
    flat = [token for row in rows for token in [*row, tokenizer.eos_token_id]]
    blocks = np.reshape(flat[: len(flat) // 8 * 8], (-1, 8)).tolist()
    files = {name: lossbook.tokenize("docs.jsonl", tokenizer, name) for name in ("a.bin", "a.parquet", "a.safetensors")}
    assert np.fromfile("a.bin", "<u2").tolist() == load_file("a.safetensors")["input_ids"].tolist() == flat
    assert pq.read_table("a.parquet")["input_ids"].to_pylist() == rows
    packed = [lossbook.tokenize("docs.jsonl", "alpha", name, length=8) for name in ("b.parquet", "b.safetensors")]
    datasets = [
        *map(lossbook.TokenDataset, packed),
        *(lossbook.TokenDataset(files[name], 8) for name in files if "parquet" not in name),
    ]
    assert [[row.tolist() for row in dataset] for dataset in datasets] == [blocks] * 4
    scores = [lossbook.evaluate("alpha", name, length=8) for name in ("a.bin", "b.parquet")]
    assert [score.protocol for score in scores] == ["blocks", "rows"]
    assert scores[0].setting == scores[1].setting


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_another_tools_flat_file_comes_in_file_order_under_several_workers(tmp_path, dtype):
    np.arange(1003, dtype=dtype).tofile(tmp_path / "theirs.bin")
    dataset = lossbook.TokenDataset(tmp_path / "theirs.bin", 10, token_dtype=dtype)
    assert dataset[-1].tolist() == list(range(990, 1000))
    assert len(pickle.dumps(dataset)) < 1000
    assert torch.cat(list(DataLoader(dataset, batch_size=7, num_workers=2))).flatten().tolist() == list(range(1000))
    with pytest.raises(lossbook.InputError, match="token_dtype"):
        lossbook.TokenDataset(tmp_path / "theirs.bin", 10)


def test_ids_above_65535_get_uint32_and_a_forced_uint16_is_refused(project, cli):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({f"w{index}": index for index in range(70_000)}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained("wide")
    (project / "wide.txt").write_text("w1 w69999")
    cli("tokenize", "wide.txt", "--tokenizer", "wide", "--out", "ids.bin")
    assert lossbook.TokenDataset("ids.bin", 2, tokenizer="wide")[0].tolist() == [1, 69_999]
    assert "65,535" in cli.refuses(
        "tokenize", "wide.txt", "--tokenizer", "wide", "--out", "x.bin", "--token-dtype", "uint16"
    )
    assert "no EOS" in cli.refuses("tokenize", "docs.jsonl", "--tokenizer", "wide", "--out", "x.bin")


def test_token_files_that_do_not_fit_are_refused(project, cli):
    tiny.make_tokenizer(seed=5, size=300).save_pretrained("other")
    for name in ("ids.bin", "ids.parquet"):
        cli("tokenize", "story.txt", "--tokenizer", "other", "--out", name)
        assert "another vocabulary" in cli.refuses("eval", "alpha", "--data", name)
    with pytest.raises(lossbook.InputError, match="another vocabulary"):
        lossbook.TokenDataset("ids.parquet", 8, tokenizer="alpha")
    np.arange(100, dtype="<u4").tofile("wide.bin")
    assert "--token-dtype uint32" in cli.refuses("eval", "alpha", "--data", "wide.bin")
    (project / "odd.bin").write_bytes(b"\x01\x00\x02")
    assert "3 bytes" in cli.refuses("decode", "odd.bin", "--tokenizer", "alpha", "--out", "x.txt")
    np.array([1, 5000], "<u2").tofile("big.bin")
    assert "id 5000" in cli.refuses("decode", "big.bin", "--tokenizer", "alpha", "--out", "x.txt")
    assert "input_ids" in cli.refuses("eval", "alpha", "--data", "alpha/model.safetensors")


@pytest.mark.parametrize("suffix", [".parquet", ".safetensors"])
@pytest.mark.usefixtures("in_ci")
def test_supervised_files_hold_the_labels_that_eval_scores(project, cli, tokenizer, suffix):
    long = tiny.prose(60)
    replies = [("cat", 1.0), ("dog", 0.0), (long, 1.0), (long, 1.0), ("big red tree", -1.0)]
    tiny.write_jsonl(
        project / "log.jsonl", [{"input": "a\nb\nBot:", "output": text, "reward": r} for text, r in replies]
    )
    file = lossbook.tokenize("log.jsonl", "alpha", f"sft{suffix}", protocol="responses", length=32)
    assert file.dropped == {"rows with reward 0": 1, "rows longer than 32 tokens": 2}
    items = list(lossbook.ResponseDataset(file))
    assert [item["reward"].item() for item in items] == [1.0, -1.0]
    for item, reply in zip(items, (" cat\n", " big red tree\n"), strict=True):
        assert tokenizer.decode(item["labels"][item["labels"] != -100]) == reply
        assert tokenizer.decode(item["input_ids"][item["start"] : item["end"] + 1]) == reply
    batch = lossbook.ResponseDataset.collate(items)
    assert batch["attention_mask"].sum() == file.tokens
    scores = [lossbook.evaluate("alpha", data, protocol="responses", length=32) for data in ("log.jsonl", file)]
    assert scores[0].setting == scores[1].setting
    assert scores[0].tokens == (batch["labels"] != -100).sum()
    rewards = lossbook.ResponseDataset(
        lossbook.tokenize("log.jsonl", "alpha", f"rm{suffix}", reward_model=True, length=32)
    )
    assert [item["reward"].item() for item in rewards] == [reward for _, reward in replies]
    assert (tokenizer.decode(rewards[1]["input_ids"]), len(rewards[2]["input_ids"])) == ("b\nBot: dog", 32)


@given(
    st.sampled_from([".safetensors", ".parquet"]),
    st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 255))),
    st.integers(0, 2000),
)
def test_a_mangled_token_file_is_read_or_refused_and_nothing_else(tmp_path_factory, suffix, edits, keep):
    path, ids = tmp_path_factory.getbasetemp() / f"mangled{suffix}", np.arange(12).reshape(3, 4)
    if suffix == ".parquet":
        pq.write_table(pa.table({"input_ids": ids.tolist(), "labels": ids.tolist(), "reward": [1.0] * 3}), path)
    else:
        save_file({"input_ids": ids, "labels": ids.copy()}, path, {"lossbook": '{"parts": [["a", 3]]}'})
    content = bytearray(path.read_bytes())
    for at, value in edits:
        content[at % len(content)] = value
    path.write_bytes(content[: keep if keep % 5 == 0 else None])
    with contextlib.suppress(lossbook.InputError):
        assert set(read_note(path)) == {"vocabulary", "parts"}
        assert all(row.ids.ndim == 1 for row in read_token_rows(path))


def test_a_note_with_an_infinite_number_is_refused(tmp_path):
    note, table = {"lossbook": '{"parts": [["a", 1e999]]}'}, pa.table({"input_ids": [[1, 2]]})
    save_file({"input_ids": np.arange(2)}, tmp_path / "set.safetensors", note)
    pq.write_table(table.replace_schema_metadata(note), tmp_path / "set.parquet")
    for name in ("set.safetensors", "set.parquet"):
        with pytest.raises(lossbook.InputError, match=name):
            read_note(tmp_path / name)
