"""Where transformers tokenizes by a GGUF file otherwise than llama.cpp and the original model do, without a word.

The functions take the file's `tokenizer.ggml.*` entries, by the last part of their keys.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

# Names in `pre`, which says how a byte-level vocabulary splits text. By default transformers splits as GPT-2.
# fmt: off
LIKE_GPT2 = (
    "gpt-2", "phi-2", "mpt", "olmo", "jais", "trillion", "granite-docling", "exaone4", "mellum", "gigachat", "a.x-4.0",
)
LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "lfm2")
IN_TRANSFORMERS = (
    *LLAMA3, "llama4", "tekken", "dbrx", "smaug-bpe", "qwen2", "qwen35", "deepseek-r1-qwen", "megrez", "kormo",
    "gpt-4o", "kanana2", "talkie", "minimax-m2",
)
# fmt: on
DIGITS_FIRST = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b", "mellum2")
SPLIT_AS = (
    {"pixtral": "tekken"}
    | dict.fromkeys(("stablelm2", "hunyuan", "solar-open", "grok-2"), "qwen2")
    | dict.fromkeys(("chatglm-bpe", "glm4", "glm5"), "llama3")
)
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_BLOOM = r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)
SPLITS = {  # patterns that are applied one after another
    "default": (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]"),
    "falcon": (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9][0-9][0-9]"),
    "deepseek-coder": (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", r"[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}"),
    "viking": (_BLOOM, r"\p{N}"),
    **dict.fromkeys(("bloom", "poro-chat", "gpt3-finnish"), (_BLOOM,)),
    **dict.fromkeys(("deepseek-v3", "hunyuan-dense", "joyai-llm"), _DEEPSEEK_V3),
}
KNOWN = (*LIKE_GPT2, *IN_TRANSFORMERS, *DIGITS_FIRST, *SPLIT_AS, *SPLITS)
BOS_BY_DEFAULT = (*LLAMA3, "tekken", "pixtral")
WHOLE_WORDS = (*BOS_BY_DEFAULT, "glm4", "glm5")  # a word that is a token is taken whole
GPT2_SIZED = 1 << 16  # Larger vocabularies came with splits of their own.
CONTROL, USER_DEFINED = 3, 4  # types of token
_NO_BYTE = re.compile("[^!-~\xa1-\xac\xae-\u0143]")  # not among the characters that stand for bytes


def literal_tokens(tokens: Sequence[str], types: Sequence[int]) -> list[int]:
    """Added tokens such as a run of spaces, which transformers respells in a byte-level vocabulary, and so loses."""
    typed = enumerate(zip(tokens, types, strict=False))
    return [id_ for id_, (token, kind) in typed if kind in (CONTROL, USER_DEFINED) and _NO_BYTE.search(token)]


def corrections(entries: Mapping[str, Any], architecture: str) -> list[str]:
    pre = entries.get("pre") if entries.get("model") == "gpt2" else None
    pieces, spaced = entries.get("model") == "llama", entries.get("add_space_prefix") is not False
    needed = {
        "digits": pre in DIGITS_FIRST,
        "split": pre in SPLIT_AS,
        "splits": pre in SPLITS,
        "whole words": pre in WHOLE_WORDS,
        "bos": pre in BOS_BY_DEFAULT and "add_bos_token" not in entries and "bos_token_id" in entries,
        "no space first": pieces and not spaced and not architecture.startswith("gemma"),
        # transformers leaves the first space out if the text has one, and after a special token. Not so for Phi-3.
        "space first": pieces and spaced and architecture != "phi3",
        "literal tokens": entries.get("model") == "gpt2" and entries.get("has_literal_tokens"),
        "exact scores": entries.get("model") == "t5",
    }
    return [name for name, applies in needed.items() if applies]


def unknown_split(entries: Mapping[str, Any], size: int) -> str | None:
    """Why the file does not tell how its model's text was split."""
    if entries.get("model") != "gpt2":
        return None
    if not (pre := entries.get("pre")):
        return "it names no pre-tokenizer" if size > GPT2_SIZED else None
    return None if pre in KNOWN else f"lossbook does not know its pre-tokenizer, {pre!r}"


def unlike_llama_cpp(entries: Mapping[str, Any]) -> str | None:
    """Where the ids are the original model's, and llama.cpp gives others: "split" or "bos"."""
    if entries.get("model") == "gpt2" and not entries.get("pre"):
        return "split"
    return "bos" if entries.get("model") == "gemma4" else None


def correct(tokenizer: Any, entries: Mapping[str, Any], architecture: str) -> None:
    from tokenizers import Regex, decoders, normalizers, pre_tokenizers
    from transformers.integrations.gguf.gguf_tokenizer_mapping import set_split_regex

    literal = literal_tokens(entries["tokens"], entries.get("token_type", ()))
    needed = corrections({**entries, "has_literal_tokens": bool(literal)}, architecture)
    if "literal tokens" in needed:
        _restore(tokenizer, entries, literal)
    backend = tokenizer.backend_tokenizer
    if "digits" in needed:  # This also changes how the spaces before a digit are grouped.
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    if "split" in needed:
        set_split_regex(tokenizer, {"pre_tokenizer_type": SPLIT_AS[entries["pre"]]})
    if "splits" in needed:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS[entries["pre"]]]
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


def _restore(tokenizer: Any, entries: Mapping[str, Any], literal: list[int]) -> None:
    from tokenizers import AddedToken, Tokenizer

    saved, tokens, types = json.loads(tokenizer.backend_tokenizer.to_str()), entries["tokens"], entries["token_type"]
    # A respelled token may have displaced the ordinary one of that spelling.
    as_given = {id_ for id_, token in enumerate(tokens) if not _NO_BYTE.search(token)} | set(literal)
    respelled = {token: id_ for token, id_ in saved["model"]["vocab"].items() if id_ not in as_given}
    saved["model"]["vocab"] = respelled | {tokens[id_]: id_ for id_ in sorted(as_given)}
    added = [token for _, token in sorted(tokenizer.added_tokens_decoder.items())]
    added += [AddedToken(tokens[id_], normalized=False, special=types[id_] == CONTROL) for id_ in literal]
    tokenizer._tokenizer = Tokenizer.from_str(json.dumps(saved | {"added_tokens": []}))
    tokenizer.backend_tokenizer.add_tokens(added)
    tokenizer.update_post_processor()
