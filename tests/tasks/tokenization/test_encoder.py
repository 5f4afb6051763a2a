import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tokenizers import pre_tokenizers
from transformers import AutoTokenizer, ByT5Tokenizer

from lossbook.store.errors import InputError
from lossbook.tasks.models import loaded
from lossbook.tasks.models.locate import locate_tokenizer
from lossbook.tasks.tokenization.encoder import Encoder
from lossbook.tasks.tokenization.load import load_tokenizer
from lossbook.tasks.tokenization.sizes import sizes_from_offsets

from tiny import make_tokenizer, prose
from tokenizer_zoo import ZOO, encoder_of


def sources(encoder, text):
    """The bytes that each token stands for."""
    ends = np.cumsum(encoder.encode_stream(text).sizes).tolist()
    return [text.encode()[start:end] for start, end in zip([0, *ends], ends, strict=False)]


@pytest.mark.parametrize(
    ("name", "prefix", "suffix"), [("gpt2", (), ()), ("llama2", (1,), ()), ("wordpiece", (1,), (2,))]
)
def test_prefix_and_suffix_are_the_default_special_tokens(name, prefix, suffix):
    encoder = encoder_of(name)
    assert (encoder.prefix, encoder.suffix) == (prefix, suffix)
    assert [*prefix, *encoder.encode_stream("the cat").ids, *suffix] == encoder.tokenizer("the cat").input_ids


def test_saved_truncation_and_padding_are_ignored_and_left_in_place():
    tokenizer = make_tokenizer(adds_bos=True)
    expected = tokenizer(prose(50), add_special_tokens=False).input_ids
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.backend_tokenizer.enable_padding(length=500)
    before = tokenizer.backend_tokenizer.to_str()
    assert Encoder(tokenizer).encode_stream(prose(50), plain_specials=True).ids.tolist() == expected
    assert tokenizer.backend_tokenizer.to_str() == before
    assert not tokenizer.backend_tokenizer.encode_special_tokens


@pytest.mark.parametrize("name", ["gpt2", "prefix-space", "llama2", "metaspace-first-split"])
def test_each_byte_of_a_split_character_counts_for_its_own_token(name):
    assert [part for part in sources(encoder_of(name), "🌅") if part] == [bytes([byte]) for byte in "🌅".encode()]


def test_sizes_come_from_the_source_text_not_from_the_tokens():
    assert sources(encoder_of("wordpiece"), "The  CAT 🌅🌅\n") == [b"The", b"  CAT", " 🌅🌅\n".encode()]
    assert sources(encoder_of("gpt2"), "a  <left>a")[1] == b"  <left>"
    assert sources(encoder_of("neox"), "e\u0301 the")[-1] == b" the"


def test_a_word_keeps_the_bytes_that_its_offsets_miss_and_not_the_spaces_after_it():
    assert sizes_from_offsets("\x04< the", [(0, 1), (2, 6)], [1, 4]) == [2, 4]  # as SmolLM2 gives them
    assert sources(encoder_of("t5"), ". ") == [b"", b". "]


@pytest.mark.parametrize("name", ["gpt2", "llama2", "wordpiece"])
def test_token_texts_keep_the_leading_space(name):
    encoder = encoder_of(name)
    texts = encoder.token_texts()
    assert len(texts) == encoder.size
    assert "".join(texts[id_] for id_ in encoder.encode_stream("a cats</s>").ids).lstrip() == "a cats</s>"


@pytest.mark.parametrize("name", ["gpt2", "llama2"])
def test_token_texts_show_part_of_a_character_as_escapes(name):
    encoder = encoder_of(name)
    assert [encoder.token_texts()[id_] for id_ in encoder.encode_stream("🌅").ids[-2:]] == [r"\x8c", r"\x85"]


def test_the_vocabulary_digest_follows_the_meaning_of_the_ids_alone():
    digest = Encoder(make_tokenizer()).vocabulary_digest()
    assert Encoder(make_tokenizer(adds_bos=True)).vocabulary_digest() == digest
    assert Encoder(make_tokenizer(size=321)).vocabulary_digest() != digest


def test_threads_can_share_an_encoder():
    encoder = Encoder(ZOO["gpt2"]())
    jobs = [(f"{prose(200, seed)} </s> w{seed}", bool(seed % 2)) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda job: encoder.encode_stream(job[0], plain_specials=job[1]).ids.tolist(), jobs))
    assert results == [encoder.tokenizer(text, split_special_tokens=plain).input_ids for text, plain in jobs]


def test_a_python_tokenizer_takes_the_slow_path():
    encoder = Encoder(ByT5Tokenizer())
    encoded = encoder.encode_stream("Café 東</s>")
    assert not encoder.cuttable
    assert (encoder.bos, encoder.suffix) == (None, (encoder.eos,))
    assert encoded.ids.tolist() == encoder.tokenizer("Café 東</s>", add_special_tokens=False).input_ids
    assert encoded.sizes.tolist() == [1] * 9 + [4]
    assert "".join(encoder.decode([encoded.ids])) == "Café 東</s>"


def test_a_stage_written_in_python_takes_the_slow_path():
    class Unsplit:
        def pre_tokenize(self, text):
            pass

    tokenizer = ZOO["llama2"]()
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.PreTokenizer.custom(Unsplit())
    encoder = Encoder(tokenizer)
    assert not encoder.cuttable
    assert [1, *encoder.encode_stream("the cat").ids] == tokenizer("the cat").input_ids


def test_an_uncuttable_tokenizer_refuses_a_later_chunk():
    with pytest.raises(ValueError, match="not cuttable"):
        encoder_of("added-phrase").encode_stream(" on", first=False)


def test_half_a_surrogate_pair_is_bad_input():
    with pytest.raises(InputError, match="surrogate"):
        encoder_of("gpt2").encode_documents(["cut \ud83d off"])


def test_an_id_outside_the_vocabulary_is_refused_not_skipped():
    with pytest.raises(InputError, match="60000"):
        list(encoder_of("gpt2").decode([np.array([5, 60_000])]))


def test_a_saved_tokenizer_loads_quietly(tmp_path, capfd):
    make_tokenizer().save_pretrained(tmp_path)
    assert len(load_tokenizer(tmp_path, name="mine")) == 320
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("files", "remedy"),
    [
        ({}, "save_pretrained"),
        ({"config.json": '{"model_type": "gpt2"}'}, "save_pretrained"),
        ({"config.json": '{"model_type": "llama"}', "tokenizer.json": '{"version'}, "save_pretrained"),
        ({"tokenizer_config.json": json.dumps({"auto_map": {"AutoTokenizer": ["a.B", None]}})}, "--trust-remote-code"),
    ],
)
def test_a_tokenizer_that_cannot_load_is_named_with_the_remedy(tmp_path, files, remedy):
    for name, content in files.items():
        Path(tmp_path, name).write_text(content)
    with pytest.raises(InputError, match=f"mine.*{remedy}"):
        load_tokenizer(tmp_path, name="mine")


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"])
@pytest.mark.usefixtures("in_ci")
def test_real_tokenizers_are_cuttable_and_exact(name, reference_data):
    encoder = Encoder(AutoTokenizer.from_pretrained(name))
    text = "".join(file.read_text()[:15_000] for file in sorted((reference_data / "exl2").iterdir()))
    assert encoder.cuttable
    assert encoder.encode_stream(text).ids.tolist() == encoder.tokenizer(text, verbose=False).input_ids


@pytest.mark.hub
def test_wikitext_gives_the_reference_ids(reference_data):
    case = next(c for c in json.loads((reference_data / "expected.json").read_text()) if c["topic"] == "tokens")
    words = case["command"].split()
    encoder = loaded.encoder(locate_tokenizer(words[words.index("--tokenizer") + 1], base=reference_data))
    ids = encoder.encode_stream((reference_data / "wikitext-2" / "wiki.test.raw").read_text()).ids
    assert hashlib.sha256(ids.astype("<u2").tobytes()).hexdigest() == case["file"]["sha256"]
