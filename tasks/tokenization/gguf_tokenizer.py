"""Where transformers tokenizes by a GGUF file otherwise than llama.cpp and the original model do, without a word.

The functions take the file's `tokenizer.ggml.*` entries, by the last part of their keys.
"""

from collections.abc import Mapping
from typing import Any

# Names in `pre`, which says how a byte-level vocabulary splits text. For an unknown one transformers splits as GPT-2.
LIKE_GPT2 = ("gpt-2", "phi-2", "mpt", "olmo", "jais", "trillion", "granite-docling", "exaone4", "mellum", "gigachat")
LLAMA3 = ("llama3", "llama-v3", "llama-bpe")
# fmt: off
IN_TRANSFORMERS = (
    *LLAMA3, "llama4", "falcon3", "falcon-h1", "tekken", "lfm2", "dbrx", "smaug-bpe", "midm-2.0", "qwen2", "qwen35",
    "deepseek-r1-qwen", "megrez", "gpt-4o", "minimax-m2",
)
# fmt: on
DIGITS_FIRST = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b")
SPLIT_AS = (
    {"pixtral": "tekken"}
    | dict.fromkeys(("stablelm2", "hunyuan", "solar-open", "grok-2"), "qwen2")
    | dict.fromkeys(("chatglm-bpe", "glm4", "glm5"), "llama3")
)
LIKE_DEEPSEEK_V3 = ("deepseek-v3", "hunyuan-dense", "joyai-llm")
DEEPSEEK_V3 = (  # applied one after another
    r"\p{N}{1,3}",
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)
WHOLE_WORDS = (*LLAMA3, "tekken", "pixtral", "glm4", "glm5")  # a word that is a token is taken whole
BOS_BY_DEFAULT = (*LLAMA3, "tekken", "pixtral", "falcon3", "falcon-h1", "midm-2.0", "lfm2")
GPT2_SIZED = 1 << 16  # Larger vocabularies came with splits of their own.


def corrections(entries: Mapping[str, Any], architecture: str) -> list[str]:
    pre = entries.get("pre") if entries.get("model") == "gpt2" else None
    spaced = entries.get("model") == "llama" and not architecture.startswith("gemma")
    needed = {
        "digits": pre in DIGITS_FIRST,
        "split": pre in SPLIT_AS,
        "splits": pre in LIKE_DEEPSEEK_V3,
        "whole words": pre in WHOLE_WORDS,
        "bos": pre in BOS_BY_DEFAULT and "add_bos_token" not in entries and "bos_token_id" in entries,
        "no space first": spaced and entries.get("add_space_prefix") is False,
        # transformers leaves the first space out if the text has one, and after a special token. Not so for Phi-3.
        "space first": spaced and entries.get("add_space_prefix") is not False and architecture != "phi3",
    }
    return [name for name, applies in needed.items() if applies]


def doubt(entries: Mapping[str, Any], size: int) -> str | None:
    """Why the ids may still differ from llama.cpp's."""
    if entries.get("model") != "gpt2":
        return None
    if (pre := entries.get("pre")) is None:
        return "it names no pre-tokenizer" if size > GPT2_SIZED else None
    known = pre in (*LIKE_GPT2, *IN_TRANSFORMERS, *DIGITS_FIRST, *SPLIT_AS, *LIKE_DEEPSEEK_V3)
    return None if known else f"transformers does not know its pre-tokenizer, {pre!r}"


def correct(tokenizer: Any, entries: Mapping[str, Any], architecture: str) -> None:
    from tokenizers import Regex, decoders, normalizers, pre_tokenizers
    from transformers.integrations.gguf.gguf_tokenizer_mapping import set_split_regex

    backend, needed = tokenizer.backend_tokenizer, corrections(entries, architecture)
    if "digits" in needed:  # This also changes how the spaces before a digit are grouped.
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    if "split" in needed:
        set_split_regex(tokenizer, {"pre_tokenizer_type": SPLIT_AS[entries["pre"]]})
    if "splits" in needed:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in DEEPSEEK_V3]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    if "whole words" in needed:
        backend.model.ignore_merges = True
    if "bos" in needed:
        tokenizer.add_bos_token = True
    if "space first" in needed:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.pre_tokenizer = None
    if "no space first" in needed:
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
