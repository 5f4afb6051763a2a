"""The kinds of tokenizer for which fastokens gives the ids of `tokenizers`, told by their structure.

Its merging is BPE for any table of merges, but its splitting is written by hand for each pattern. So the vocabulary
is free, and the split must be one that has passed the slow tests of test_bulk.py.
"""

import json
import unicodedata
from dataclasses import dataclass

from tokenizers import Tokenizer, models, pre_tokenizers

from lossbook.tasks.tokenization.stages import Stage, stages_of
from lossbook.tasks.tokenization.vocabulary import FALLBACK_BYTE

_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_SIGNS, _SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _split(*alternatives: str) -> Stage:
    return {"type": "Split", "pattern": {"Regex": "|".join(alternatives)}, "behavior": "Isolated", "invert": False}


_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
_CL100K = _split(_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SIGNS, _SPACES)
BYTE_LEVEL = {
    "GPT-2": [_BYTES | {"use_regex": True}],
    "SmolLM2": [{"type": "Digits", "individual_digits": True}, _BYTES | {"use_regex": True}],
    "Llama 3": [_CL100K, _BYTES],
    "Granite 4": [_CL100K | {"behavior": "Removed", "invert": True}, _BYTES],
    "Qwen 2": [_split(_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}", _SIGNS, _SPACES), _BYTES],
    "Qwen 3.5": [
        _split(_SUFFIX, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES),
        _BYTES,
    ],
    "o200k": [_split(*(f"{word}{_SUFFIX}?" for word in _CASED), r"\p{N}{1,3}", _SIGNS_AND_SLASHES, _SPACES), _BYTES],
    "DeepSeek 3": [
        _split(r"\p{N}{1,3}"),
        _split("[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"),
        _split(
            r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
            "[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
        ),
        _BYTES,
    ],
    "Tekken": [_split(*_CASED, r"\p{N}", _SIGNS_AND_SLASHES, _SPACES), _BYTES],
}

# SentencePiece's BPE does not split. These are the ways to write its space, and its dummy space at the start of a text.
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_NO_SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
_METASPACE = {"type": "Metaspace", "replacement": "▁", "split": False}
_UNSPACED = [([_MARK_SPACES], []), ([_MARK_SPACES], [_NO_SPLIT]), ([], [_METASPACE | {"prepend_scheme": "never"}])]
_SPACED = [
    ([{"type": "Prepend", "prepend": "▁"}, _MARK_SPACES], []),
    *(([], [_METASPACE | {"prepend_scheme": scheme}]) for scheme in ("first", "always")),
]


@dataclass(frozen=True)
class Family:
    """The stages that fastokens is given, and what it is not trusted with. Its Unicode tables are newer, for one."""

    normalizers: list[Stage]
    pre_tokenizers: list[Stage]
    composes: bool = False  # only text that is NFC already is for fastokens
    adds_space: bool = False  # the start of a text is not, nor is anything with an added token


def family_of(backend: Tokenizer) -> Family | None:
    model = backend.model
    if not isinstance(model, models.BPE) or model.dropout:
        return None
    if model.continuing_subword_prefix or model.end_of_word_suffix:
        return None
    normalizers = stages_of(backend.normalizer)
    splits = [{k: v for k, v in stage.items() if k != "trim_offsets"} for stage in stages_of(backend.pre_tokenizer)]
    if splits in BYTE_LEVEL.values() and normalizers in ([], [{"type": "NFC"}]) and not model.byte_fallback:
        return Family([], [stage | {"trim_offsets": False} for stage in splits], composes=bool(normalizers))
    if (normalizers, splits) in _UNSPACED + _SPACED and not model.ignore_merges:
        return Family([_MARK_SPACES], [], adds_space=(normalizers, splits) in _SPACED)
    return None


def fastokens_settings(backend: Tokenizer, family: Family, tokens: list[str]) -> tuple[str, list[int]] | None:
    """The tokenizer.json for fastokens, and the ids that show a text to be one for `tokenizers`.

    None for a vocabulary that fastokens may get wrong.
    """
    model, added = backend.model, backend.get_added_tokens_decoder()
    if _is_irregular(model, family, tokens):
        return None
    if family.composes and not all(unicodedata.is_normalized("NFC", token.content) for token in added.values()):
        return None
    # These depend on what stands round them. fastokens only finds their spellings, even those of special ones.
    doubtful = {
        id_
        for id_, token in added.items()
        if token.lstrip
        or token.rstrip
        or token.single_word
        or family.adds_space
        or (token.normalized and family.normalizers)
    }
    plain = {"lstrip": False, "rstrip": False, "single_word": False}
    stages = family.pre_tokenizers
    settings = {
        "added_tokens": [
            plain
            | {"id": id_, "content": token.content, "normalized": token.normalized}
            | {"special": token.special and id_ not in doubtful}
            for id_, token in sorted(added.items())
        ],
        # With no normalizer at all, it would look for both kinds of added token in one pass, where there must be two.
        "normalizer": {"type": "Sequence", "normalizers": family.normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": stages} if len(stages) > 1 else next(iter(stages), None),
    }
    if model.unk_token and (unknown := model.token_to_id(model.unk_token)) is not None:
        doubtful.add(unknown)
    return f'{json.dumps(settings)[:-1]}, "model": {model.__getstate__().decode()}}}', sorted(doubtful)


def _is_irregular(model: models.BPE, family: Family, tokens: list[str]) -> bool:
    """Whether a token holds a character that is no token, or a fallback byte and more.

    fastokens would take a word that spells the former for that token, and would cut the latter apart.
    """
    own = [token for token in tokens if model.token_to_id(token) is not None]
    characters = set("".join(own))
    if family.pre_tokenizers:
        characters &= set(pre_tokenizers.ByteLevel.alphabet())
    elif any(FALLBACK_BYTE.search(token) for token in own if len(token) > len("<0x00>")):
        return True
    return any(model.token_to_id(character) is None for character in characters)
