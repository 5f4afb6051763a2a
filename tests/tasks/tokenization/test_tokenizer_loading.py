import base64

import gguf
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from lossbook.store.errors import InputError
from lossbook.tasks.models import loaded
from lossbook.tasks.models.locate import locate_tokenizer
from lossbook.tasks.tokenization import gguf_tokenizer, load

from gguf_models import write_gguf
from input_samples import put


@pytest.mark.parametrize(("start", "packages"), [(b"\n\x0e", "sentencepiece protobuf"), (b"IQ== 0\n", "tiktoken")])
def test_a_lone_tokenizer_model_names_the_package_that_reads_it(tmp_path, monkeypatch, start, packages):
    put(tmp_path / "tokenizer.model", start + b"\xff")
    put(tmp_path / "config.json", {"model_type": "llama"})
    monkeypatch.setattr(load, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=f"only in tokenizer.model.*pip install {packages}$"):
        load.load_tokenizer(tmp_path, name="tiny")


def test_a_lone_tekken_file_loads_with_bos_or_names_its_package(tmp_path):
    vocabulary = [{"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode()} for byte in range(256)]
    config = {"pattern": r"\S+|\s", "default_vocab_size": 276, "default_num_special_tokens": 20, "version": "v3"}
    put(tmp_path / "tekken.json", {"config": config, "vocab": vocabulary})
    put(tmp_path / "config.json", {"model_type": "mistral"})
    if load.find_spec("mistral_common"):
        assert load.load_tokenizer(tmp_path, name="tiny")("a").input_ids == [1, 20 + ord("a")]
    else:
        with pytest.raises(InputError, match=r"pip install mistral-common$"):
            load.load_tokenizer(tmp_path, name="tiny")


def test_a_ggufs_pre_tokenizer_is_applied_or_refused(tmp_path, saved_models):
    model, tokenizer = (kind.from_pretrained(saved_models / "alpha") for kind in (AutoModelForCausalLM, AutoTokenizer))
    files = {}
    for pre in ("gpt-2", "smollm", "unheard-of"):
        path = write_gguf(tmp_path / f"{pre}.gguf", model, tokenizer=tokenizer, pre=pre)
        files[pre] = locate_tokenizer(path.name, base=tmp_path)
    tokens = [loaded.encoder(files[pre]).tokenizer.tokenize("a 42") for pre in ("gpt-2", "smollm")]
    assert tokens == [["a", "Ġ42"], ["a", "Ġ", "4", "2"]]
    with pytest.raises(InputError, match=r"'unheard-of'.*--tokenizer"):
        loaded.encoder(files["unheard-of"])
    assert loaded.encoder(files["unheard-of"], vocabulary_only=True).token_texts()[:2] == ["<s>", "</s>"]
    assert set(gguf_tokenizer.IN_TRANSFORMERS) <= set(GGUF_PRE_TOKENIZER_SPLITS)


def vocabulary_file(path, kind, tokens, **entries):
    writer = gguf.GGUFWriter(path, "llama")
    entries |= {"model": kind, "tokens": ["<s>", *tokens], "token_type": [3] + [1] * len(tokens), "bos_token_id": 0}
    for key, value in entries.items():
        writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return load.load_tokenizer(path.parent, name="tiny", gguf_file=path.name)


@pytest.mark.parametrize(
    ("entries", "ids"),
    [
        ({"pre": "gpt-2"}, [4, 3]),
        ({"pre": "llama-bpe"}, [0, 5]),
        ({"pre": "llama-bpe", "add_bos_token": False}, [5]),
        ({"pre": "pixtral"}, [0, 5]),
    ],
)
def test_a_gguf_of_llama_3s_kind_adds_bos_and_takes_whole_words(tmp_path, entries, ids):
    tokenizer = vocabulary_file(tmp_path / "a.gguf", "gpt2", ["a", "b", "c", "ab", "abc"], merges=["a b"], **entries)
    assert tokenizer("abc").input_ids == ids


@pytest.mark.parametrize(("spaced", "ids"), [(True, [0, 3, 3]), (False, [0, 2, 3])])
def test_a_gguf_says_whether_a_space_goes_before_the_text(tmp_path, spaced, ids):
    entries = {"scores": [0.0] * 4, "add_space_prefix": spaced}
    assert vocabulary_file(tmp_path / "a.gguf", "llama", ["▁", "a", "▁a"], **entries)("a a").input_ids == ids


def test_a_large_vocabulary_that_names_no_pre_tokenizer_has_no_known_split():
    assert gguf_tokenizer.unknown_split({"model": "gpt2"}, 128_256)
    assert not gguf_tokenizer.unknown_split({"model": "gpt2"}, 50_257)


@pytest.mark.parametrize(("kind", "remedy"), [("gpt2", r"tokenizer\.ggml\.pre"), ("gemma4", "--bos")])
def test_ids_that_are_the_originals_and_not_llama_cpps_are_refused_for_its_protocol(tmp_path, kind, remedy):
    vocabulary_file(tmp_path / "a.gguf", kind, ["a", "b", "c", "ab", "abc"], merges=["a b"])
    with pytest.raises(InputError, match=remedy):
        locate_tokenizer("a.gguf", base=tmp_path).require_llama_cpps_ids(bos=False)
