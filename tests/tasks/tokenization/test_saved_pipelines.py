"""A checkpoint's tokenizer.json says how text is split, whatever class it names."""

import json

import pytest
import transformers
from tokenizers import Tokenizer, normalizers, pre_tokenizers
from transformers.models.auto.tokenization_auto import (
    MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS,
    TOKENIZER_MAPPING_NAMES,
)

from lossbook.tasks.models import loaded
from lossbook.tasks.models.locate import locate_tokenizer
from lossbook.tasks.models.rebuilt_tokenizers import CHOSEN, PIPELINES, pipeline_of
from lossbook.tasks.tokenization.chat.masks import Report, encode_examples
from lossbook.tasks.tokenization.encoder import Encoder

import tiny
from input_samples import put

TEXT = "The CAT sat  42 times, cafe\u0301 <|im_end|> it's\n    42"
RULE = ("Title\n-------\nBody", [11029, 3, 18, 14817, 14817, 8501])


def saved(folder, class_name, family="llama", *, plain=False, **settings):
    tokenizer = tiny.make_tokenizer()
    backend = tokenizer.backend_tokenizer
    if not plain:
        backend.normalizer = normalizers.Lowercase()
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), backend.pre_tokenizer])
    tokenizer.save_pretrained(folder)
    given = json.loads((folder / "tokenizer_config.json").read_text())
    put(folder / "tokenizer_config.json", given | {"tokenizer_class": class_name} | settings)
    put(folder / "config.json", {"model_type": family})
    return locate_tokenizer(str(folder), base=folder)


@pytest.mark.parametrize(
    ("class_name", "family"),
    [
        ("GPT2Tokenizer", "llama"),
        ("GPTNeoXTokenizerFast", "gpt_neox"),
        ("PreTrainedTokenizerFast", "qwen2"),
        ("GemmaTokenizer", "gemma"),
        ("BloomTokenizerFast", "bloom"),
        ("CodeLlamaTokenizer", "llama"),
    ],
)
def test_the_file_decides_for_text_and_chats_on_the_first_load_and_from_a_snapshot(tmp_path, class_name, family):
    files = saved(tmp_path, class_name, family)
    own = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    chat = [{"role": "user", "content": "A 42"}, {"role": "assistant", "content": "the 42"}]
    for _ in range(2):
        loaded._encoders.clear()
        encoder = loaded.encoder(files)
        ids = encoder.encode_documents([TEXT])[0].ids
        assert ids.tolist() == own.encode(TEXT).ids
        assert "".join(encoder.decode([ids])) == TEXT.lower()
        (found,) = encode_examples(encoder, [{"messages": chat}], report=Report(False))
        expected = own.encode(encoder.tokenizer.apply_chat_template(chat, tokenize=False)).ids
        assert found.ids.tolist() == expected[: len(found.ids)] and len(found.ids) >= len(expected) - 1
    assert files.files_digest and files.digest != files.files_digest


@pytest.mark.parametrize(
    ("class_name", "settings", "kept"),
    [
        ("GPT2Tokenizer", {"plain": True}, True),
        ("GPT2Tokenizer", {"plain": True, "add_prefix_space": True}, False),
        ("GPT2Tokenizer", {"family": "granite"}, True),
        ("TokenizersBackend", {}, True),
        ("LlamaTokenizer", {}, True),
    ],
)
def test_the_digest_is_that_of_the_files_where_transformers_gives_the_same_ids(tmp_path, class_name, settings, kept):
    files = saved(tmp_path, class_name, **settings)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXT).input_ids
    assert (loaded.encoder(files).encode_documents([TEXT])[0].ids.tolist() == theirs) == kept
    assert (files.files_digest is None) == kept


def test_the_tables_of_classes_agree_with_transformers():
    for name, pipeline in PIPELINES.items():
        assert pipeline_of(json.loads(getattr(transformers, name)().backend_tokenizer.to_str())) == pipeline
    for family, name in CHOSEN.items():
        assert TOKENIZER_MAPPING_NAMES.get(family, name).replace("MistralCommon", "Tokenizers") == name
    for family in MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS - {"siglip2", *CHOSEN}:
        assert TOKENIZER_MAPPING_NAMES[family] == "TokenizersBackend"


@pytest.mark.hub
def test_smollm2_splits_digits_off_first(tmp_path):
    encoder = loaded.encoder(locate_tokenizer("HuggingFaceTB/SmolLM2-135M", base=tmp_path))
    assert encoder.encode_documents(["x = [\n    1,\n    22,\n]\n"])[0].ids[:5].tolist() == [104, 446, 933, 2367, 33]


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "EleutherAI/pythia-70m", "ibm-granite/granite-4.0-350m"])
def test_real_tokenizers_that_their_classes_rebuild_exactly_keep_the_digest_of_their_files(tmp_path, name):
    assert locate_tokenizer(name, base=tmp_path).files_digest is None


@pytest.mark.hub
def test_unigram_scores_keep_their_last_digit_in_a_snapshot_and_in_a_copy(tmp_path):
    files, encoders = locate_tokenizer("google-t5/t5-small", base=tmp_path), []
    for _ in range(2):
        loaded._encoders.clear()
        encoders.append(loaded.encoder(files))
    for encoder in (*encoders, Encoder(encoders[0].tokenizer)):
        for plain in (False, True):
            assert encoder.encode_documents([RULE[0]], plain_specials=plain)[0].ids.tolist() == RULE[1]
    assert files.files_digest
