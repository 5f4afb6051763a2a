"""fastokens gives the ids of `tokenizers`. To trust another tokenizer, add it here and run the slow tests."""

import functools
import itertools
import json
import platform
import random
import unicodedata
from pathlib import Path
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from lossbook.tasks.models import loaded
from lossbook.tasks.models.locate import locate_tokenizer
from lossbook.tasks.tokenization import bulk

from tokenizer_zoo import FRAGMENTS, encoder_of

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="fastokens is used only on x86-64")
NAMES = ["openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"]
UNICODE = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
PROSE = "It's the 2nd café  of 東京, they're told.\n\n\tx = f(y) <|endoftext|> Да"


@functools.cache
def encoder_for(name):
    return loaded.encoder(locate_tokenizer(name, base=Path()))


def fast_of(encoder):
    return encoder._route(False)._bulk


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(bulk, "MIN_CHARACTERS", 1)


def differential(encoder, texts, plain_specials=False, at_once=50):
    """The share of the batches that fastokens took. Each has the ids of the reference."""
    route, taken = encoder._route(plain_specials)._bulk, []
    for start in range(0, len(texts), at_once):
        found = route.encode(batch := texts[start : start + at_once])
        taken.append(found is not None)
        if found:
            expected = [one.ids for one in route._backend.encode_batch_fast(batch)]
            assert [one.ids.tolist() for one in found.split()] == expected
    assert route._fast is not None
    return sum(taken) / len(taken)


def mixtures(encoder, pieces, count):
    """Seeded runs of pieces, without what fastokens is not given: text that is not NFC, and bytes with no token."""
    draw = random.Random(0)
    pieces = [piece for piece in pieces if encoder._backend.decode(encoder._backend.encode(piece).ids, False) == piece]
    return [unicodedata.normalize("NFC", "".join(draw.choices(pieces, k=draw.randint(0, 40)))) for _ in range(count)]


def edge_cases(encoder, count):
    added = [token.content for token in encoder._backend.get_added_tokens_decoder().values()]
    runs = [character * length for character in " \n-a1é東" for length in (2, 17, 70, 300)]
    return mixtures(encoder, [*FRAGMENTS, *added, *runs, *"' \t\r\n\xa0\u3000sStdm<|>", "'ll", "'re"], count)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.usefixtures("in_ci")
def test_a_tested_tokenizer_goes_through_fastokens_with_the_same_ids_and_sizes(name, monkeypatch):
    encoder = encoder_for(name)
    texts = edge_cases(encoder, 200)
    assert differential(encoder, texts) == 1
    texts += [PROSE, "cafe\u0301 x", "a\x04b", "\U00011382\U000113c9"]
    found = [encoder.encode_batch(some).tokens for some in (texts[:-3], *([one] for one in texts[-3:]))]
    later = encoder.encode_stream(" " + PROSE, first=False)
    monkeypatch.setattr(bulk, "MIN_CHARACTERS", 1e9)
    expected = [encoder.encode_batch(some).tokens for some in (texts[:-3], *([one] for one in texts[-3:]))]
    for ours, theirs in zip([*found, later], [*expected, encoder.encode_stream(" " + PROSE, first=False)], strict=True):
        assert ours.ids.tolist() == theirs.ids.tolist() and ours.sizes.tolist() == theirs.sizes.tolist()


def test_special_tokens_can_be_read_as_text():
    assert differential(encoder_for(NAMES[0]), [PROSE], plain_specials=True) == 1


def test_another_tokenizer_or_release_is_not_trusted(monkeypatch):
    assert fast_of(encoder_of("gpt2")).encode([PROSE]) is None
    monkeypatch.setattr(bulk, "library_version", lambda _: "0.23.99")
    tested = fast_of(encoder_for(NAMES[0]))
    assert bulk.BulkEncoder(tested._backend, tested._vocabulary, tested._splits).encode([PROSE]) is None


def test_a_sample_that_differs_ends_its_use_with_a_warning(monkeypatch):
    encoder, warned = encoder_for(NAMES[0]), []
    real = fast_of(encoder)._fast
    wrong = SimpleNamespace(encode_batch_flat=lambda texts, **_: real.encode_batch_flat([t.lower() for t in texts]))
    monkeypatch.setattr(fast_of(encoder), "_fast", wrong)
    monkeypatch.setattr(bulk.log, "warning", warned.append)
    for _ in range(2):
        assert encoder.encode_batch(["Some Words"]).tokens.ids.tolist() == encoder._backend.encode("Some Words").ids
    assert len(warned) == 1


@pytest.mark.slow
def test_all_of_unicode_is_split_alike():
    """A real vocabulary hides most splits. Here a character merges with the one before, unless a split parts them."""
    from fastokens import Tokenizer as Fast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = list(itertools.product("a1.", alphabet))
    reference = Tokenizer(models.BPE({t: n for n, t in enumerate([*alphabet, *map("".join, merges)])}, merges))
    reference.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    fast = Fast.from_json_str(reference.to_str())
    for start in range(0, len(UNICODE), 256):
        text = "".join(f"a{one}\n1{one}\n.{one}\n" for one in UNICODE[start : start + 256])
        assert fast.encode(text).ids == reference.encode_batch_fast([text])[0].ids, hex(ord(UNICODE[start]))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_all_of_unicode_has_the_same_ids(name):
    encoder = encoder_for(name)
    texts = [f"{one}{one} {one}a" for one in UNICODE]
    assert differential(encoder, texts[:0x10000], at_once=1) > 0.95  # alone, so that a refusal hides no other
    assert differential(encoder, texts[0x10000:], at_once=64) > 0.1  # some have no token for the later planes


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_token_has_the_same_ids_alone_and_among_others(name):
    encoder = encoder_for(name)
    tokens = [content.decode(errors="ignore") for content in encoder._vocabulary.contents]
    assert differential(encoder, tokens, at_once=10) > 0.95
    assert differential(encoder, mixtures(encoder, [token.strip() for token in tokens], 10_000)) == 1
    assert differential(encoder, mixtures(encoder, [token for token in tokens if not token.isascii()], 5_000)) == 1
    for plain_specials in (False, True):
        assert differential(encoder, edge_cases(encoder, 3_000), plain_specials) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_the_reference_corpora_have_the_same_ids(name, reference_data):
    files = [file for file in sorted(reference_data.rglob("*")) if file.suffix in (".utf8", ".raw")]
    texts = [file.read_text("utf-8") for file in files]
    texts = [text[at : at + 200_000] for text in texts for at in range(0, len(text), 200_000)]
    assert differential(encoder_for(name), texts, at_once=1) > 0.7
    rows = (reference_data / "mixed.jsonl").read_text("utf-8").split("\n")
    assert differential(encoder_for(name), [json.loads(row)["text"] for row in rows if row], at_once=1) > 0.95
