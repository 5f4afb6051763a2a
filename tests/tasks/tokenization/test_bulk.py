"""fastokens gives the ids of `tokenizers`. To trust another split or release, run the slow tests."""

import itertools
import json
import platform
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

from lossbook.tasks.models import loaded
from lossbook.tasks.models.locate import locate_tokenizer
from lossbook.tasks.tokenization import bulk, pieces
from lossbook.tasks.tokenization.encoder import Encoder
from lossbook.tasks.tokenization.families import BYTE_LEVEL
from lossbook.tasks.tokenization.load import load_tokenizer
from lossbook.tasks.tokenization.snapshot import Snapshot
from lossbook.tasks.tokenization.vocabulary import spell_bytes

from tokenizer_zoo import FRAGMENTS, encoder_of

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="fastokens is used only on x86-64")
ON_THE_HUB = [
    *("openai-community/gpt2", "EleutherAI/pythia-70m"),
    *("HuggingFaceTB/SmolLM2-135M", "ibm-granite/granite-4.0-350m"),
]
REAL = [*ON_THE_HUB, "llama-bpe", "qwen2", "gemma-4", "llama-spm"]  # the others are llama.cpp's
SENTENCEPIECE = ["gemma", "llama2", "metaspace-first-whole", "metaspace-always-whole", "metaspace-never-whole"]
ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
RUNS = [character * length for character in " \n-aA1é東" for length in (2, 17, 70)]
AWKWARD = [*FRAGMENTS, *"' \t\r\n\x0b\x85\xa0\u3000/sStdm<|>\u017f\u01c5\u02b0\u0663", "'LL", "'re", "'Ve", "<0x41>"]
PROSE = "It's the 2nd café  of 東京, they're told.\n\n\tx = f(y) <|endoftext|> Да"


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(bulk, "CHARACTERS_PER_TOKEN", 0)


def encoder_from(backend):
    facts = {"bos_token_id": None, "eos_token_id": None, "split_special_tokens": False, "load_notes": []}
    return Encoder(Snapshot(class_name="", backend_json=backend.to_str(), **facts))


def byte_level(split, merges, **options):
    tokens = dict.fromkeys([*ALPHABET, *map("".join, merges)])
    model = {"type": "BPE", "vocab": {token: id_ for id_, token in enumerate(tokens)}, "merges": merges, **options}
    stages = [stage | {"trim_offsets": True} for stage in BYTE_LEVEL[split]]
    return Tokenizer.from_str(
        json.dumps({"pre_tokenizer": {"type": "Sequence", "pretokenizers": stages}, "model": model})
    )


def sentencepiece(family):
    settings = json.loads(encoder_of(family)._backend.to_str()) | {"added_tokens": []}
    vocabulary = settings["model"]["vocab"]
    for character in sorted(set("".join(vocabulary)) - set(vocabulary)):
        vocabulary[character] = len(vocabulary)
    return settings


def mixtures(parts, count, seed=0):
    draw = random.Random(seed)
    return ["".join(draw.choices(parts, k=draw.randint(0, 20))) for _ in range(count)]


def differential(encoder, texts, plain_specials=False, *, sizes=False):
    """The share of the characters that fastokens took. The ids are those of one call of `tokenizers`."""
    route, taken = encoder._route(plain_specials), []
    real = route._bulk.encode

    def counted(anchors, parts):
        found = real(anchors, parts)
        taken.extend(map(len, itertools.compress(parts, found.counts if found else ())))
        return found

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(route._bulk, "encode", counted)
        found = encoder.encode_batch(texts, plain_specials=plain_specials)
        assert route._bulk._loaded
        for text, ours, theirs in zip(texts, found.split(), route._backend.encode_batch_fast(texts), strict=True):
            assert ours.ids.tolist() == theirs.ids, ascii(text[:500])
        if sizes:
            patch.setattr(route, "_bulk", None)
            expected = encoder.encode_batch(texts, plain_specials=plain_specials)
            assert np.array_equal(found.tokens.sizes, expected.tokens.sizes)
    return sum(taken) / sum(map(len, texts))


def edited(family, seed):
    """A tokenizer with merges in any order, tokens that no merge makes, and added tokens of all kinds that overlap."""
    draw = random.Random(seed)
    if family in BYTE_LEVEL:
        merges = {}
        for text in mixtures([*AWKWARD, *RUNS[::3]], 60, seed) * 3:
            symbols = list(spell_bytes(text))
            while len(symbols) > len(text) // 2 + 1:
                at = draw.randrange(len(symbols) - 1)
                merges[symbols[at], symbols[at + 1]] = None
                symbols[at : at + 2] = [symbols[at] + symbols[at + 1]]
        settings = json.loads(byte_level(family, list(merges), ignore_merges=draw.random() < 0.5).to_str())
        settings["normalizer"] = draw.choice([None, {"type": "NFC"}])
    else:
        settings = sentencepiece(family)
    merges = [merge for merge in settings["model"]["merges"] if draw.random() < 0.95]
    settings["model"]["merges"] = draw.sample(merges, len(merges)) if seed % 2 else merges
    backend = Tokenizer.from_str(json.dumps(settings))
    for content in draw.sample(["<s>", "s>", "<left>", "t><", "cat>", "\n\n", "  ", "▁▁", "東京", "é", ".,"], 5):
        flags = {flag: draw.random() < 0.1 for flag in ("lstrip", "rstrip", "single_word")}
        backend.add_tokens([AddedToken(content, normalized=draw.random() < 0.5, special=draw.random() < 0.5, **flags)])
    return encoder_from(backend)


@pytest.mark.parametrize("family", [*BYTE_LEVEL, *SENTENCEPIECE])
@pytest.mark.parametrize("seeds", [[1], pytest.param(range(2, 16), marks=pytest.mark.slow)], ids=["one", "many"])
def test_any_vocabulary_of_a_family_has_the_same_ids_and_sizes(family, seeds, monkeypatch):
    shares = []
    for seed in seeds:
        monkeypatch.setattr(pieces, "PIECE_CHARACTERS", 2000 if seed % 3 else 10)
        encoder, texts = edited(family, seed), mixtures([*AWKWARD * 3, *RUNS], 150, seed)
        shares += [differential(encoder, texts, plain_specials, sizes=True) for plain_specials in (False, True)]
    assert np.mean(shares) > 0.1


@pytest.mark.parametrize("split", BYTE_LEVEL)
@pytest.mark.parametrize("count", [30, pytest.param(15_000, marks=pytest.mark.slow)])
def test_any_run_of_kinds_of_character_is_split_alike(split, count):
    """Each short word is a token here, so the ids show the splits."""
    kinds, draw = "asSlLreé\u00c9\u01c5東\u0301'1\u0663./\u2026🌅\u30fb\x00 \t\n\r\xa0", random.Random(0)
    texts = []
    for _ in range(count):
        some = draw.sample(kinds + "'' ", draw.randint(3, 12))
        texts.append("".join(draw.choices(some, k=draw.randint(1, 200))))
    texts.append("it'\u017fa")
    settings = json.loads(byte_level(split, [], ignore_merges=True).to_str())
    vocabulary = settings["model"]["vocab"]
    for word in sorted({text[at : at + length] for text in texts for at in range(len(text)) for length in (1, 2, 3)}):
        vocabulary.setdefault(spell_bytes(word), len(vocabulary))
    assert differential(encoder_from(Tokenizer.from_str(json.dumps(settings))), texts) > 0.99


def test_added_tokens_that_are_not_normalized_are_found_first():
    backend = byte_level("GPT-2", [])
    backend.add_tokens([AddedToken("<a>", normalized=True), AddedToken("a>", normalized=False)])
    assert differential(encoder_from(backend), ["<a>"]) == 1


@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word"])
def test_only_a_text_with_a_token_that_looks_round_it_is_left_to_tokenizers(flag):
    backend = byte_level("Llama 3", [])
    backend.add_tokens([AddedToken("<a>", **{flag: True})])
    assert differential(encoder_from(backend), ["x <a> x<a>", "0123456789"]) == 0.5


def test_only_a_text_that_needs_normalizing_is_left_to_tokenizers():
    backend = byte_level("Qwen 2", [])
    backend.normalizer = normalizers.NFC()
    assert differential(encoder_from(backend), ["e\u0301", "\U00011382\U000113c9", "cafés"], sizes=True) >= 0.5


@pytest.mark.parametrize(
    ("token", "merges", "text"), [("🌅🌅", [], "a 🌅🌅."), ("<0x85><0xF0>", [["<0x85>", "<0xF0>"]], "🌅🌅")]
)
def test_a_vocabulary_that_fastokens_gets_wrong_is_left_to_tokenizers(token, merges, text):
    settings = sentencepiece("gemma")
    settings["model"]["vocab"][token] = len(settings["model"]["vocab"])
    settings["model"]["merges"] += merges
    encoder = encoder_from(backend := Tokenizer.from_str(json.dumps(settings)))
    assert encoder.encode_stream(text).ids.tolist() == backend.encode(text).ids
    assert encoder._route(False)._bulk._loaded is None


@pytest.mark.parametrize("name", ["prefix-space", "falcon", "llama3", "metaspace-first-split", "t5", "drops-spaces"])
def test_another_structure_is_not_trusted(name):
    assert encoder_of(name)._route(False)._bulk is None


def test_another_release_is_not_trusted(monkeypatch):
    monkeypatch.setattr(bulk, "library_version", lambda _: "0.23.99")
    assert encoder_from(byte_level("GPT-2", []))._route(False)._bulk is None


def test_a_sample_that_differs_ends_its_use_with_a_warning(monkeypatch):
    encoder, warned = encoder_from(byte_level("GPT-2", [])), []
    real, _ = encoder._route(False)._bulk._loaded
    wrong = SimpleNamespace(encode_batch_flat=lambda texts, **_: real.encode_batch_flat([t.lower() for t in texts]))
    monkeypatch.setattr(encoder._route(False)._bulk, "_loaded", (wrong, []))
    monkeypatch.setattr(bulk.log, "warning", warned.append)
    for _ in range(2):
        assert encoder.encode_batch(["Some Words"]).tokens.ids.tolist() == encoder._backend.encode("Some Words").ids
    assert len(warned) == 1


def from_gguf(name, tools):
    backend = load_tokenizer(
        tools / "llama.cpp" / "models", name=name, gguf_file=f"ggml-vocab-{name}.gguf"
    ).backend_tokenizer
    if name == "qwen2":  # as in its tokenizer.json
        backend.normalizer = normalizers.NFC()
    return encoder_from(backend)


@pytest.fixture(scope="module", params=REAL)
def real(request):
    if request.param in ON_THE_HUB:
        return loaded.encoder(locate_tokenizer(request.param, base=Path()))
    return from_gguf(request.param, request.getfixturevalue("tools"))


def edge_cases(encoder, count):
    added = [token.content for token in encoder._backend.get_added_tokens_decoder().values()]
    return mixtures([*AWKWARD, *RUNS, *added[:10], *added[-10:]], count)


@pytest.mark.parametrize("real", ON_THE_HUB, indirect=True)
@pytest.mark.usefixtures("in_ci")
def test_a_real_tokenizer_goes_through_fastokens(real):
    assert differential(real, [PROSE]) == 1
    assert differential(real, edge_cases(real, 200), sizes=True) > 0.5


def led(encoder, texts):
    """Where there is a dummy space, fastokens gets only what follows a text's first word."""
    return [f"a b{text}" for text in texts] if encoder._route(False)._bulk.family.adds_space else texts


def all_of_unicode(form):
    """In batches of texts, each of which has `form` filled in with a few characters."""
    codes = [code for code in range(0x110000) if not 0xD800 <= code < 0xE000]
    texts = ["".join(form.format(chr(code)) for code in codes[at : at + 16]) for at in range(0, len(codes), 16)]
    return [texts[at : at + 4096] for at in range(0, len(texts), 4096)]


@pytest.mark.slow
@pytest.mark.parametrize("split", BYTE_LEVEL)
def test_all_of_unicode_is_split_alike(split):
    """A real vocabulary hides most splits. Here a character merges with its neighbours, unless a split parts them."""
    encoder = encoder_from(
        byte_level(split, [*itertools.product("a1.'", ALPHABET), *itertools.product(ALPHABET, "zZ")])
    )
    assert all(differential(encoder, texts) > 0.999 for texts in all_of_unicode("a{0}Z1{0}z.{0}a'{0}z"))


@pytest.mark.slow
def test_all_of_unicode_has_the_same_ids(real):
    shares = [differential(real, led(real, texts)) for texts in all_of_unicode("{0}{0} {0}a")]
    assert shares[0] > 0.9 and shares[1] > 0.9  # some have no token for the later planes


@pytest.mark.slow
def test_every_token_has_the_same_ids_alone_and_among_others(real):
    tokens = [content.decode(errors="ignore") for content in real._vocabulary.contents]
    assert differential(real, [f"a {token}" if token[:1] != " " else f"a{token}" for token in tokens]) > 0.8
    assert differential(real, led(real, [f"a\n{token}" for token in tokens])) > 0.8
    for parts in ([" ", *(token.strip() for token in tokens)], [token for token in tokens if not token.isascii()]):
        assert differential(real, led(real, [f"a\n{text}" for text in mixtures(parts, 10_000)])) > 0.8
    for plain_specials in (False, True):
        assert differential(real, edge_cases(real, 2_000), plain_specials, sizes=True) > 0.2


@pytest.mark.slow
def test_very_long_runs_have_the_same_ids(real):
    runs = [f"a {part * (300_000 // len(part.encode()))}x" for part in [*" \n1a-東", " \n", "ACGT"]]
    assert differential(real, runs) > 0.9


@pytest.mark.slow
def test_the_reference_corpora_have_the_same_ids(real, reference_data):
    files = [file for file in sorted(reference_data.rglob("*")) if file.suffix in (".utf8", ".raw")]
    assert differential(real, [file.read_text("utf-8") for file in files], sizes=True) > 0.95
    rows = (reference_data / "mixed.jsonl").read_text("utf-8").split("\n")
    assert differential(real, [json.loads(row)["text"] for row in rows if row], sizes=True) > 0.95
