"""Tokenizers from GGUF files, against llama.cpp's own."""

import json

import gguf
import pytest

from lossbook.tasks.engines.llama_cpp.process import ask_once
from lossbook.tasks.tokenization.encoder import Encoder
from lossbook.tasks.tokenization.gguf_tokenizer import KNOWN
from lossbook.tasks.tokenization.load import load_tokenizer

import tiny


def vocabulary_file(path, architecture, **entries):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in entries.items():
        writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Encoder(load_tokenizer(path.parent, name="tiny", gguf_file=path.name))


@pytest.mark.parametrize("architecture", ["llama", "unheard-of"])
def test_sentencepiece_puts_a_space_before_every_text_and_after_a_special_token(tmp_path, architecture):
    entries = {"tokens": ["<s>", "▁", "a", "▁a"], "scores": [0.0] * 4, "token_type": [3, 1, 1, 1], "bos_token_id": 0}
    encoder = vocabulary_file(tmp_path / "a.gguf", architecture, model="llama", **entries)
    found = encoder.encode_documents(["a", " a", "a<s>a"])
    assert [one.ids.tolist() for one in found] == [[3], [1, 3], [3, 0, 3]] and encoder.prefix == (0,)
    assert "".join(encoder.decode([found[1].ids])) == " a"


@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "falcon", "deepseek-coder", "mpt", "starcoder"])
def test_a_real_vocabulary_gives_llama_cpps_ids_for_its_test_strings(tools, name):
    path = tools / "llama.cpp" / "models" / f"ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    encoder = Encoder(load_tokenizer(path.parent, name="llama", gguf_file=path.name))
    assert [one.ids.tolist() for one in encoder.encode_documents(texts)] == expected and len(texts) > 40


def test_added_tokens_outside_the_byte_alphabet_keep_their_ids(tmp_path):
    entries = {"tokens": ["a", "Ġ", "ĠĠ", "  ", "<▁>"], "token_type": [1, 1, 1, 4, 3], "merges": ["Ġ Ġ"]}
    entries |= {"model": "gpt2", "pre": "olmo", "bos_token_id": 4, "add_bos_token": True}
    encoder = vocabulary_file(tmp_path / "a.gguf", "llama", **entries)
    assert encoder.encode_documents(["a   a<▁>"])[0].ids.tolist() == [0, 3, 1, 0, 4] and encoder.prefix == (4,)


@pytest.mark.parametrize("pre", KNOWN)
def test_text_is_split_as_llama_cpp_splits_it(compiled, tmp_path, pre):
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    text = (
        tiny.prose(300)
        + " It'S 12345,678 x.y(z) $a+=1;\r\n\n  \tひらがなカタカナ東京abc e\u0301 [_] \\n `a`|~ Да \n 7  " * 20
    )
    unsplit, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    unsplit.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    # Its merges reach across every kind of boundary, so a wrong split shows.
    unsplit.train_from_iterator(
        [text], trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    )
    saved = json.loads(unsplit.to_str())["model"]
    tokens, merges = sorted(saved["vocab"], key=saved["vocab"].get), [" ".join(pair) for pair in saved["merges"]]
    encoder = vocabulary_file(tmp_path / "a.gguf", "llama", model="gpt2", pre=pre, tokens=tokens, merges=merges)
    theirs = ask_once("tokenize", "tokenize", path=str(tmp_path / "a.gguf"), text=text)
    assert encoder.encode_documents([text])[0].ids.tolist() == theirs["ids"]
