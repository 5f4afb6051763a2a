"""Whether a tokenizer's ids may differ from those of the pipeline that transformers builds from its class.

Such a tokenizer says so in its digest. A wrong yes only costs tokenizing again, since later steps go by the ids.
The answer takes no import of transformers, so that a full hit stays quick.
"""

from typing import Any

from lossbook.store.memo import remembered
from lossbook.tasks.models.places import IncompleteCheckpointError, Place
from lossbook.tasks.tokenization.stages import flatten

GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")  # these read tokenizer.json as it is
# Model types whose class `AutoTokenizer` chooses, whatever the files name.
# fmt: off
CHOSEN = {"qwen2": "Qwen2Tokenizer", "hyperclovax_vision_v2": "GPT2Tokenizer"} | dict.fromkeys(
    ("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp"), "Qwen3_5Tokenizer"
) | dict.fromkeys(
    (
        "ernie4_5", "ernie4_5_moe", "glm", "glm4", "glm4_moe", "gpt_bigcode", "granite", "granitemoe",
        "granitemoehybrid", "jamba", "ministral", "mistral", "mixtral", "nemotron", "olmo2", "olmo3", "phi3",
        "phimoe", "stablelm",
    ),
    "TokenizersBackend",
)
# fmt: on
UNLESS_NAMED = {"gpt2": "GPT2Tokenizer", "gpt_neox": "GPTNeoXTokenizer", None: "TokenizersBackend"}

_NFC, _BPE = {"type": "NFC"}, {"type": "BPE"}
_BYTES, _WORDS = {"type": "ByteLevel", "use_regex": False}, {"type": "ByteLevel"}
_PIECES = _BPE | {"fuse_unk": True, "byte_fallback": True}
_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_QWEN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?%s+|\p{N}| ?[^\s%s\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def _split(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}


# What the commonest classes build, as `pipeline_of` gives it.
PIPELINES: dict[str, list[dict[str, Any]]] = {
    "GPT2Tokenizer": [_WORDS, _BPE],
    "GPTNeoXTokenizer": [_NFC, _WORDS, _BPE],
    "Qwen2Tokenizer": [_NFC, _split(_QWEN % (r"\p{L}", r"\p{L}")), _BYTES, _BPE],
    "Qwen3_5Tokenizer": [_NFC, _split(_QWEN % (r"[\p{L}\p{M}]", r"\p{L}\p{M}")), _BYTES, _BPE],
    "LlamaTokenizer": [{"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}, _PIECES],
    "GemmaTokenizer": [
        _SPACES,
        {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"},
        _PIECES,
    ],
}


def differs_from_class(place: Place, config: dict[str, Any], settings: dict[str, Any]) -> bool:
    """`config` and `settings` are those of config.json and tokenizer_config.json."""
    kind = _class_of(config, settings)
    if "tokenizer.json" not in place.files:  # A SentencePiece model of another class may be a Unigram.
        return kind not in PIPELINES and any(file.endswith((".model", ".spm")) for file in place.files)
    try:
        subject = ["tokenizer pipeline", 1, place.digest("tokenizer.json")]
        pipeline = remembered(subject, lambda: pipeline_of(place.settings("tokenizer.json")))
    except (IncompleteCheckpointError, LookupError, TypeError, AttributeError):  # Loading says what is wrong with it.
        return False
    if pipeline[-1]["type"] == "Unigram":
        return True
    if kind in GENERIC_CLASSES:
        return False
    if kind == "LlamaTokenizer":
        if any(stage["type"] == "ByteLevel" for stage in pipeline):  # `AutoTokenizer` then takes a generic class
            return "auto_map" in settings
        usual = not settings.get("legacy") and settings.get("add_prefix_space") is not False
    else:
        usual = not settings.get("add_prefix_space")
    return not (usual and pipeline == PIPELINES.get(str(kind)))


def pipeline_of(saved: dict[str, Any]) -> list[dict[str, Any]]:
    """The stages of a tokenizer.json from text to ids, each with those of its settings that are not the default."""
    stages = [stage for name in ("normalizer", "pre_tokenizer") if saved.get(name) for stage in flatten(saved[name])]
    model = saved["model"]
    kind = model.get("type") or ("Unigram" if isinstance(model["vocab"], list) else "BPE")
    # A vocabulary that falls back on bytes never needs its unknown token.
    unused = ("vocab", "merges", "trim_offsets", "unk_token" if model.get("byte_fallback") else "")
    return [
        {
            name: value
            for name, value in stage.items()
            if name not in unused and bool(value) != (name in ("use_regex", "split"))
        }
        for stage in (*stages, model | {"type": kind})
    ]


def _class_of(config: dict[str, Any], settings: dict[str, Any]) -> str | None:
    family, named = config.get("model_type"), settings.get("tokenizer_class") or config.get("tokenizer_class")
    if str(family) in CHOSEN and "auto_map" not in settings:
        return CHOSEN[str(family)]
    if named:
        return str(named) if named in GENERIC_CLASSES else str(named).removesuffix("Fast")
    return UNLESS_NAMED.get(family and str(family))
