"""A byte-level tokenizer's text is looked up in short words. Its ids and sizes are those of the long ones."""

import itertools
import json

import pytest
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from lossbook.tasks.tokenization.encoder import Encoder

from tokenizer_zoo import FRAGMENTS, ZOO, encoder_of

SHORT = ["gpt2", "digits", "falcon", "neox", "llama3", "qwen", "several-splits"]
ASCII_PAIRS = ["".join(f"{chr(left)}{chr(right)}" for right in range(128)) for left in range(128)]
WIDE_ENDS = [f"a{chr(code)} a{chr(code)}," for code in range(0x80, 0x900, 3)]
TRIPLES = ["".join(picks) for picks in itertools.product(["a", "'", "s", "1", " ", "\n", "<", "\u0338"], repeat=4)]
TEXTS = [*ASCII_PAIRS, *WIDE_ENDS, *TRIPLES, *map("".join, itertools.product(FRAGMENTS, repeat=2)), "x" * 3000 + " a"]


def without_a_byte():
    """As SmolLM2, it has no token for some bytes, and drops them."""
    settings = json.loads(ZOO["gpt2"]().backend_tokenizer.to_str())
    vocabulary = settings["model"]["vocab"]
    vocabulary["unused"] = vocabulary.pop("~")
    return Encoder(PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(settings))))


@pytest.mark.parametrize("name", [*SHORT, "without a byte"])
@pytest.mark.usefixtures("in_ci")
def test_short_words_change_neither_ids_nor_sizes(name, monkeypatch):
    encoder = encoder_of(name) if name in SHORT else without_a_byte()
    short = encoder.encode_batch(TEXTS)
    assert len(encoder._route(False)._short._numbers) > 1
    expected = encoder.tokenizer.backend_tokenizer.encode_batch_fast(TEXTS, add_special_tokens=False)
    assert [one.ids.tolist() for one in short.split()] == [one.ids for one in expected]
    monkeypatch.setattr(encoder._route(False), "_short", None)
    assert short.tokens.sizes.tolist() == encoder.encode_batch(TEXTS).tokens.sizes.tolist()
