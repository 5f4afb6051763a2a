"""A tokenizer that has been loaded once serves without transformers, and gives the same ids."""

import json
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
from transformers import ByT5Tokenizer, CodeLlamaTokenizer, PreTrainedTokenizerFast

import lossbook
from lossbook.store import memo
from lossbook.tasks.models import loaded
from lossbook.tasks.models.locate import locate_tokenizer
from lossbook.tasks.tokenization import snapshot
from lossbook.tasks.tokenization.encoder import Encoder
from lossbook.tasks.tokenization.snapshot import Snapshot, snapshot_of

import tiny
from tokenizer_zoo import FRAGMENTS, ZOO, encoder_of

TEXTS = ["".join(FRAGMENTS), " ".join(reversed(FRAGMENTS)), ""]
FRESH_PROCESS = """
import os, sys, lossbook
os.environ["LOSSBOOK_BACKEND"] = "direct"
lossbook.tokenize("docs.jsonl", "alpha", "fresh.bin", store="fresh")
lossbook.decode("fresh.bin", "alpha", "fresh.txt", store="fresh")
lossbook.calibrate("gptq", "alpha", data="story.txt", rows=2, length=16, out="fresh.safetensors", store="fresh")
assert not {"torch", "transformers"} & set(sys.modules)
lossbook.tokenize("chat.jsonl", "alpha", "fresh-chat.parquet", protocol="responses", store="fresh")
assert "torch" not in sys.modules
"""


def facts(encoder):
    found = [encoder.encode_documents(TEXTS, plain_specials=plain) for plain in (False, True)]
    return (
        [(one.ids.tolist(), one.sizes.tolist()) for results in found for one in results],
        [getattr(encoder, name) for name in ("size", "bos", "eos", "prefix", "suffix", "cuttable", "added_ids")],
        (encoder.token_texts(), encoder.vocabulary_digest(), "".join(encoder.decode([found[0][0].ids]))),
    )


def through_json(tokenizer):
    return Encoder(Snapshot(**json.loads(json.dumps(asdict(snapshot_of(tokenizer))))))


@pytest.fixture
def new_home(tmp_path, monkeypatch):
    monkeypatch.setenv("LOSSBOOK_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(loaded, "_encoders", {})


@pytest.mark.parametrize("name", ZOO)
def test_a_snapshot_gives_all_that_its_tokenizer_gives(name):
    assert facts(through_json(encoder_of(name).tokenizer)) == facts(encoder_of(name))


def test_a_snapshot_keeps_settings_that_are_not_in_the_rust_side_and_drops_saved_truncation():
    tokenizer = ZOO["llama3"]()
    tokenizer.split_special_tokens = True
    tokenizer.backend_tokenizer.enable_truncation(5)
    tokenizer.backend_tokenizer.enable_padding(length=900)
    expected = facts(Encoder(tokenizer))
    assert facts(through_json(tokenizer)) == expected != facts(encoder_of("llama3"))


def test_a_tokenizer_with_python_code_of_its_own_has_no_snapshot():
    class Own(PreTrainedTokenizerFast):
        pass

    own = Own(tokenizer_object=encoder_of("gpt2").tokenizer.backend_tokenizer)
    assert [snapshot_of(one) for one in (own, ByT5Tokenizer(), CodeLlamaTokenizer())] == [None] * 3


def test_a_damaged_snapshot_or_one_of_other_versions_is_not_used(new_home, monkeypatch):
    snapshot.remember_snapshot("files", kept := snapshot_of(encoder_of("gpt2").tokenizer))
    assert snapshot.recall_snapshot("files") == kept
    with monkeypatch.context() as patch:
        patch.setattr(snapshot, "library_version", lambda name: "99")
        assert snapshot.recall_snapshot("files") is None
    note = memo._note(snapshot._subject("files"))
    note.write_text(note.read_text().replace('"eos_token_id": 2', '"eos_token_id": 3'))
    assert snapshot.recall_snapshot("files") is None


def test_the_template_comes_from_the_files_in_hand_when_equal_ones_are_gone(project, new_home):
    first, second = (locate_tokenizer(name, base=project) for name in ("alpha", "beta"))
    expected = loaded.encoder(first).tokenizer.chat_template
    loaded._encoders.clear()
    loaded.encoder(first)
    shutil.rmtree("alpha")
    assert expected and loaded.encoder(second).tokenizer.chat_template == expected


def test_tokenizing_and_calibrating_import_no_torch_once_the_tokenizer_has_been_loaded(project, new_home):
    turns = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat on"}]
    tiny.write_jsonl(Path("chat.jsonl"), [{"messages": turns}])
    lossbook.tokenize("docs.jsonl", "alpha", "first.bin")
    lossbook.tokenize("chat.jsonl", "alpha", "first-chat.parquet", protocol="responses")
    lossbook.calibrate("gptq", "alpha", data="story.txt", rows=2, length=16, out="first.safetensors")
    ran = subprocess.run([sys.executable, "-c", FRESH_PROCESS], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    for ending in (".bin", "-chat.parquet", ".safetensors"):
        assert Path(f"fresh{ending}").read_bytes() == Path(f"first{ending}").read_bytes()
