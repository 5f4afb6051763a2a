"""Other tools' token files, through the commands."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from pyarrow import feather
from safetensors.numpy import load_file
from token_samples import documents, write_dolma, write_llmc, write_megatron
from transformers import AutoModelForCausalLM

import lossbook

import tiny
from hub_standin import HubStandIn

pytestmark = pytest.mark.usefixtures("project")
IDS = np.random.default_rng(0).integers(4, 320, 48).tolist()
DOCUMENTS = [IDS[:20], IDS[20:]]
MASK = [int(at % 5 > 1) for at in range(48)]
PACKED = {
    "input_ids": [*IDS, 0],
    "completion_mask": [*MASK, 1],
    "attention_mask": [1] * 48 + [0],
    "seq_lengths": [20, 28],
}


def perplexity(spans, mask=None):
    """By transformers alone."""
    model, losses = AutoModelForCausalLM.from_pretrained("alpha"), []
    for start, stop in spans:
        ids = torch.tensor(IDS[start:stop])
        nll = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        losses.append(nll if mask is None else nll[torch.tensor(mask[start + 1 : stop]).bool()])
    return pytest.approx(torch.cat(losses).mean().exp().item(), rel=1e-4)


def test_the_same_ids_are_one_score_in_every_layout(cli):
    np.array(IDS, "<u2").tofile("bare.npy")
    np.save("true.npy", IDS)
    write_llmc("llmc.bin", IDS)
    write_megatron("corpus", [[one] for one in DOCUMENTS], "<i4")
    write_dolma("dolma", DOCUMENTS)
    scores = [lossbook.evaluate("alpha", name, length=16) for name in ("bare.npy", "true.npy", "llmc.bin", "corpus")]
    assert len({score.score_id for score in scores}) == 1
    assert scores[0].perplexity == perplexity([(0, 16), (16, 32), (32, 48)])
    for name in ("corpus.idx", "dolma.npy"):
        assert lossbook.evaluate("alpha", name, protocol="documents").perplexity == perplexity([(0, 20), (20, 48)])
    assert "no documents" in cli.refuses("eval", "alpha", "--data", "llmc.bin", "--protocol", "documents")


@pytest.mark.usefixtures("in_ci")
def test_packed_documents_do_not_see_each_other_and_only_their_masks_count(cli):
    tiny.write_jsonl(Path("packed.jsonl"), [PACKED])
    write_dolma("input_ids", DOCUMENTS)
    np.array(MASK, bool).tofile("label_mask.npy")
    for name, protocol in (("packed.jsonl", None), ("input_ids.npy", "responses")):
        assert lossbook.evaluate("alpha", name, protocol=protocol).perplexity == perplexity([(0, 20), (20, 48)], MASK)
    assert lossbook.evaluate("alpha", "input_ids.npy", length=48).perplexity == perplexity([(0, 48)], MASK)
    assert "marked by completion_mask" in cli("eval", "alpha", "--data", "packed.jsonl").err
    assert cli.json("trace", "alpha", "--data", "packed.jsonl", "--index", 1)["steps"]["computed"]
    cli("compare", "alpha", "beta", "--data", "packed.jsonl")
    assert cli.sql("SELECT tokens FROM comparisons") == [{"tokens": sum(MASK)}]
    before = lossbook.evaluate("alpha", "input_ids.npy", length=48)
    np.ones(48, bool).tofile("label_mask.npy")
    assert lossbook.evaluate("alpha", "input_ids.npy", length=48).tokens == 47 > before.tokens


def test_only_scoring_refuses_labels_that_cannot_be_trusted(cli):
    tiny.write_jsonl(Path("a.jsonl"), [{"text": "a cat", "input_ids": IDS[:-1], "labels": IDS[1:]}])
    assert "--field input_ids" in cli.refuses("eval", "alpha", "--data", "a.jsonl")
    assert "shift_labels" in cli.refuses("eval", "alpha", "--data", "a.jsonl", "--field", "input_ids")
    cli("eval", "alpha", "--data", "a.jsonl", "--field", "text", "--protocol", "documents")
    assert cli.refuses("decode", "docs.jsonl", "--tokenizer", "alpha", "--out", "a.txt").endswith(
        "input_ids. Fix it, or pass --skip-bad to skip such rows.\n"
    )
    Path("b.jsonl").write_text('{"input_ids": [5, 6]}\n{"input_ids": "none"}\n')
    assert "skipped" in cli("decode", "b.jsonl", "--tokenizer", "alpha", "--out", "b.txt", "--skip-bad").err.lower()
    cli("decode", "a.jsonl", "--tokenizer", "alpha", "--out", "a.txt")
    assert Path("a.txt").read_bytes().decode() == tiny.make_tokenizer().decode(IDS[:-1])


def test_calibration_overlap_and_decode_take_the_ids_and_the_documents(cli):
    write_dolma("web", DOCUMENTS, "<u4")
    write_llmc("val.bin", IDS)
    Path("mix.toml").write_text('length = 16\n[[part]]\npacker = "aligned"\nrows = 2\n')
    command = ["calib", "mix.toml", "--tokenizer", "alpha", "--data", "web.npy", "--out", "set.safetensors"]
    assert "--token-dtype uint32" in cli.refuses(*command)
    assert "overlaps val.bin" in cli(*command, "--token-dtype", "uint32", "--overlap", "val.bin").err
    assert load_file("set.safetensors")["input_ids"].tolist() == [IDS[:16], [0, *IDS[20:35]]]  # 0 is BOS
    cli("decode", "web.npy", "--tokenizer", "alpha", "--token-dtype", "uint32", "--out", "web.jsonl")
    texts = [json.loads(line)["text"] for line in Path("web.jsonl").read_bytes().splitlines()]
    assert texts == tiny.make_tokenizer().batch_decode(DOCUMENTS)


@pytest.mark.usefixtures("in_ci")
def test_a_full_hit_on_token_ids_imports_nothing_heavy(cli):
    np.save("rows.npy", [IDS])
    write_megatron("corpus", [[IDS]])
    tiny.write_jsonl(Path("a.jsonl"), [PACKED])
    feather.write_feather(pa.Table.from_pylist([PACKED]), "a.arrow")
    commands = [
        ["eval", "alpha", "--data", name, "--length", "48"] for name in ("rows.npy", "corpus", "a.jsonl", "a.arrow")
    ]
    for command in commands:
        cli(*command)
    code = (
        f"import sys; from lossbook.cli.main import run; assert not any(map(run, {commands}));"
        "sys.exit(' '.join({'torch', 'transformers', 'prefect', 'pyarrow'} & set(sys.modules)) or 0)"
    )
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stderr


def test_tokenized_data_on_the_hub(tmp_path, monkeypatch):
    for name in ("table", "lines", "files"):
        Path(name).mkdir()
    pq.write_table(pa.Table.from_pylist([PACKED]), "table/train.parquet")
    tiny.write_jsonl(Path("lines/train.jsonl"), [PACKED])
    write_megatron("files/corpus", [[one] for one in DOCUMENTS], "<i4")
    for number, one in enumerate(DOCUMENTS):
        write_llmc(f"files/val_{number}.bin", one)
        tiny.write_jsonl(Path(f"files/{number}.jsonl"), [{"input_ids": one}])
    with HubStandIn(tmp_path / "hub") as hub:
        hub.use(monkeypatch)
        for name in ("table", "lines", "files"):
            hub.push(f"org/{name}", Path(name), kind="dataset")
        for spec in ("table", "lines", "files/corpus.bin", "files/corpus.*", "files/*.jsonl"):
            assert documents(f"hf:org/{spec}") == DOCUMENTS
        with pytest.raises(lossbook.InputError, match="hf download"):
            documents("hf:org/files/val_*.bin")


def test_a_score_of_a_token_table_names_its_columns(cli):
    tiny.write_jsonl(Path("a.jsonl"), [{"input_ids": IDS, "completion_mask": MASK}])
    assert "Columns of the ids: input_ids; mask: completion_mask" in cli("eval", "alpha", "--data", "a.jsonl").out
    assert lossbook.evaluate("alpha", "a.jsonl").columns == {"ids": ["input_ids"], "mask": ["completion_mask"]}


def test_tokenize_says_when_a_text_gets_a_second_bos(cli):
    tiny.make_tokenizer(adds_bos=True).save_pretrained("bos")
    tiny.write_jsonl(Path("a.jsonl"), [{"text": "<s>Q: a cat</s>"}, {"text": "a dog"}])
    for _ in ("computed", "cached"):
        assert "1 text starts with two BOS" in cli("tokenize", "a.jsonl", "--tokenizer", "bos", "--out", "a.bin").err
