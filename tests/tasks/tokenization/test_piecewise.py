"""However a text is cut, its ids are those of one call."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lossbook.store.errors import InputError
from lossbook.tasks.tokenization import decoder, pieces, split_points
from lossbook.tasks.tokenization.cuts import find_cut
from lossbook.tasks.tokenization.patterns import read_pattern
from lossbook.tasks.tokenization.split_points import SplitPoints

from tiny import prose
from tokenizer_zoo import CUTTABLE, FRAGMENTS, UNCUTTABLE, ZOO, encoder_of

# Drawn as bytes, which hypothesis makes many times faster than lists.
nasty_text = st.binary(min_size=30, max_size=150).map(
    lambda picks: "".join(FRAGMENTS[p % len(FRAGMENTS)] for p in picks)
)
EVERY_PAIR = "".join(f"{first}{second} a " for first in FRAGMENTS for second in FRAGMENTS)


@pytest.fixture(autouse=True)
def tiny_limits(monkeypatch):
    """Cut at every split point, and make every buffer overflow."""
    monkeypatch.setattr(pieces, "PIECE_CHARACTERS", 1)
    monkeypatch.setattr(split_points, "REACH", 1)
    monkeypatch.setattr(pieces, "BATCH_PIECES", 50)
    monkeypatch.setattr(decoder, "STEP_TOKENS", 5)


def one_call(encoder, text, plain=False):
    return encoder.tokenizer(text, add_special_tokens=False, split_special_tokens=plain).input_ids


def chunks_of(text):
    cuts = [0]
    while (cut := find_cut(text, cuts[-1] + 1)) is not None:
        cuts.append(cut)
    return [text[start:end] for start, end in pairwise([*cuts, len(text)])]


def test_a_cut_is_a_single_space_between_ascii_letters():
    text = "a  b\nc é d, e 1 f g h"
    assert find_cut(text, 0) == find_cut(text, 17) == 17
    assert find_cut(text, 18) == 19
    assert find_cut(text, 20) is None


@pytest.mark.parametrize("name", ZOO)
def test_a_tokenizer_is_cuttable_only_if_nothing_in_it_sees_across_a_cut(name):
    assert encoder_of(name).cuttable == (name not in UNCUTTABLE)


@pytest.mark.parametrize("name", ZOO)
@settings(max_examples=15)
@given(text=nasty_text, plain=st.booleans())
def test_documents_have_the_ids_of_one_call_and_all_their_bytes(name, text, plain):
    encoder = encoder_of(name)
    texts = [text, "", text[:20], " ", text[20:40]]
    for each, encoded in zip(texts, encoder.encode_documents(texts, plain_specials=plain), strict=True):
        assert encoded.ids.tolist() == one_call(encoder, each, plain)
        assert encoded.ids.dtype == encoded.sizes.dtype == np.int32
        assert (encoded.sizes >= 0).all()
        assert encoded.sizes.sum() == (len(each.encode()) if len(encoded.ids) else 0)


@pytest.mark.parametrize("name", CUTTABLE)
@settings(max_examples=10)
@given(text=nasty_text, plain=st.booleans())
@pytest.mark.usefixtures("in_ci")
def test_the_chunks_of_a_stream_have_the_ids_of_one_call(name, text, plain):
    encoder = encoder_of(name)
    text = f"{text} the cat{text[::-1]}a b{text[:9]}"
    chunks = [encoder.encode_stream(c, first=not at, plain_specials=plain) for at, c in enumerate(chunks_of(text))]
    assert np.concatenate([chunk.ids for chunk in chunks]).tolist() == one_call(encoder, text, plain)
    assert sum(chunk.sizes.sum() for chunk in chunks) == len(text.encode())


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.usefixtures("in_ci")
def test_no_pair_of_awkward_neighbours_changes_the_ids(name, monkeypatch):
    monkeypatch.setattr(split_points, "REACH", 1)
    monkeypatch.setattr(pieces, "BATCH_PIECES", 10_000)
    encoder = encoder_of(name)
    assert encoder.encode_stream(EVERY_PAIR).ids.tolist() == one_call(encoder, EVERY_PAIR)


@pytest.mark.parametrize("name", ["gpt2", "llama2", "metaspace-first-whole", "unigram", "wordpiece"])
@settings(max_examples=20)
@given(text=nasty_text, noise=st.binary(max_size=60), parts=st.integers(1, 9))
def test_streamed_decoding_equals_one_call_even_on_broken_characters(name, text, noise, parts):
    encoder = encoder_of(name)
    ids = one_call(encoder, text) + [pick % encoder.size for pick in noise]
    decoded = "".join(encoder.decode(np.array_split(np.array(ids, np.uint16), parts)))
    assert decoded == encoder.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def test_decoding_gives_text_before_it_has_read_all_the_ids():
    encoder = encoder_of("gpt2")
    chunks = iter([encoder.encode_stream(prose(50)).ids] * 3)
    assert next(encoder.decode(chunks))
    assert len(list(chunks)) == 2


@pytest.mark.parametrize("name", ["gpt2", "qwen"])
@pytest.mark.parametrize("line", ["東京東京，東京。", "x=1\n", "да нет "])
def test_text_without_english_words_is_still_cut_into_small_pieces(name, line):
    splits = SplitPoints(encoder_of(name).tokenizer.backend_tokenizer)
    assert max(len(piece) for _, piece in splits.pieces(line * 100, "", 20)) < 30


@pytest.mark.parametrize(
    ("source", "sees"),
    [(r" ?\p{L}+|\s+(?!\S)", False), (r"\w+\s?", True), (r"(?: ?a)+", True), ("a1* ", True), ("a1+ ", False),
     ("(?i:A) ", True), ("A ", False), ("a(?!b)", True), (r"[\p{L}&&[^a]] ", False), ("a(1|) ", True)],
)  # fmt: skip
def test_a_pattern_sees_across_when_one_match_could_take_both_characters(source, sees):
    assert read_pattern(source).sees_across("a", " ") == sees


@pytest.mark.parametrize("source", ["a*", "^a", r"a\b", "(?<=a)b", r"(a)\1", "(?x)a", "a(?=bc)"])
def test_a_pattern_that_is_not_understood_proves_nothing(source):
    assert read_pattern(source) is None


@pytest.mark.parametrize("name", ["gpt2", "llama3"])
def test_minified_json_is_cut_into_short_pieces(name):
    encoder, text = encoder_of(name), '{"id":1234,"tags":["cat","dog"],"x":-0.5},' * 50
    assert max(len(piece) for _, piece in encoder.splits.pieces(text, "", 20)) < 40
    assert encoder.encode_documents([text])[0].ids.tolist() == one_call(encoder, text)


def test_text_that_cannot_be_cut_is_refused_past_a_limit(monkeypatch):
    monkeypatch.setattr(split_points, "MAX_UNCUT", 1000)
    encoder = encoder_of("gpt2")
    assert encoder.encode_documents(["ACGT" * 200])[0].ids.tolist() == one_call(encoder, "ACGT" * 200)
    with pytest.raises(InputError, match="over 1,000 characters with no place"):
        encoder.encode_documents(["ACGT" * 300])
