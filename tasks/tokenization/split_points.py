"""Where a text can be cut without changing its ids, shown from the tokenizer's structure.

A split point is a place between two characters that no stage of the tokenizer can see across. The text before one is
encoded as it is. The text after it is encoded behind an *anchor*, one character whose tokens are then dropped, so
that whatever the tokenizer does at the start of a text (add a space, strip one) happens to the anchor.

The check follows the two characters through the stages: added tokens, normalizers, pre-tokenizers, model. It passes
at the first pre-tokenizer that always splits them, or at a BPE model with no token that holds both. Any stage that is
not understood fails it, which costs only speed.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import cached_property

from tokenizers import Tokenizer, models

from lossbook.store.errors import InputError
from lossbook.tasks.tokenization.patterns import Pattern, literal, read_pattern
from lossbook.tasks.tokenization.stages import Stage, normalizer_of, stages_of
from lossbook.tasks.tokenization.vocabulary import spell_bytes

# What follows a split point before a space does not depend on what came before it, so one anchor serves for them all.
ANCHOR = "a"

# Only these may follow a split point: none of them combines with a neighbour under Unicode normalization.
_CANDIDATE = re.compile(r"\S[ \n，。、]")
_ANY_CANDIDATE = re.compile(r"\S(?=[ -~\n，。、])")  # for text such as minified JSON. These take longer to check.
REACH = 2_000  # characters in which one of the first kind is looked for
MAX_UNCUT = 10_000_000  # characters. One call of a tokenizer takes over 100 bytes of memory for each.
_BY_CHARACTER = {"NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "BertNormalizer", "Nmt", "Precompiled"}
_AT_THE_ENDS = {"Prepend", "Strip"}
_AT_WHITESPACE = {"Whitespace", "WhitespaceSplit", "BertPreTokenizer"}
# The split that is built into the ByteLevel pre-tokenizer.
_BYTE_LEVEL_SPLIT = r"'(?:s|t|re|ve|m|ll|d)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


class SplitPoints:
    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend
        self._model = backend.model
        self._normalizers = [(stage, normalizer_of(stage)) for stage in stages_of(backend.normalizer)]
        self._pre_tokenizers = stages_of(backend.pre_tokenizer)
        self._known: dict[str, bool] = {}
        added = list(backend.get_added_tokens_decoder().values())
        # Added tokens are looked for twice: some in the raw text, and the others in the normalized text.
        self._raw = _AddedTokens([(t.content, t.rstrip, t.single_word) for t in added if not t.normalized])
        normalize = backend.normalizer.normalize_str if self._normalizers else str
        self._normalized = _AddedTokens(
            [(normalize(t.content), t.rstrip, t.single_word) for t in added if t.normalized]
        )

    def holds(self, pair: str) -> bool:
        """Whether there is a split point between these two characters, wherever they stand."""
        if pair not in self._known:
            self._known[pair] = self._check(pair[0], pair[1]) and (pair[1] != " " or self._check(ANCHOR, " "))
        return self._known[pair]

    def pieces(self, text: str, anchor: str, length: int, first: int | None = None) -> Iterator[tuple[str, str]]:
        """`text` in pieces of `length` characters or as few more as the split points allow, each with its anchor.

        `first` is another length for the first piece.
        """
        start, wanted = 0, first or length
        while len(text) > wanted and (end := self.find(text, wanted)) is not None:
            yield anchor, text[start:end]
            anchor, start, wanted = text[end - 1], end, end + length
        yield anchor, text[start:]

    def find(self, text: str, start: int) -> int | None:
        """A split point at the index `start`, or soon after it. None if the text ends first."""
        for candidates, reach in ((_CANDIDATE, REACH), (_ANY_CANDIDATE, MAX_UNCUT)):
            for found in candidates.finditer(text, start - 1, start + reach):
                if self.holds(text[found.start() : found.start() + 2]):
                    return found.start() + 1
        if len(text) - start > MAX_UNCUT:
            raise InputError(
                f"The text from {text[start : start + 20]!r} on has over {MAX_UNCUT:,} characters with no place where "
                "this tokenizer allows a cut, and would take gigabytes of memory. Divide it into shorter documents, "
                "and take them one by one, as --protocol documents or rolling does."
            )
        return None

    def _check(self, left: str, right: str) -> bool:
        if not _is_inert(left):
            return False
        treats_ends = any(stage["type"] in _AT_THE_ENDS for stage, _ in self._normalizers)
        if self._raw.see_across(left, right, starts_matter=treats_ends or right != " "):
            return False
        pairs = self._normalize(left, right)
        return bool(pairs) and all(
            not self._normalized.see_across(*pair, starts_matter=right != " ") and self._is_split(*pair)
            for pair in pairs
        )

    def _normalize(self, left: str, right: str) -> list[tuple[str, str]]:
        """Every pair of characters that may meet here after normalization; none if a normalizer may see across."""
        rights = {right}
        for stage, normalizer in self._normalizers:
            if stage["type"] in _BY_CHARACTER:
                left = normalizer.normalize_str(left)
                rights = {normalizer.normalize_str(each)[:1] for each in rights}
            elif stage["type"] == "Replace":
                pattern = _pattern_of(stage)
                if pattern is None or pattern.peeks or any(map(pattern.touches, left)):
                    return []
                replaced = {stage["content"][:1] for each in rights if pattern.touches(each)}
                rights = replaced | {each for each in rights if not pattern.matches(each)}
            elif stage["type"] not in _AT_THE_ENDS:
                return []
            if not left or left[-1].isspace() or "" in rights:
                return []
        return [(left[-1], each) for each in rights]

    def _is_split(self, left: str, right: str) -> bool:
        for stage in self._pre_tokenizers:
            kind = stage["type"]
            if kind == "ByteLevel" and not stage["use_regex"]:
                left, right = spell_bytes(left)[-1], spell_bytes(right)[0]
            elif kind == "ByteLevel":
                return _always_splits(read_pattern(_BYTE_LEVEL_SPLIT), left, right)
            elif kind == "Split":
                pattern = _pattern_of(stage)
                if pattern is None or pattern.touches(left) or pattern.touches(right):
                    return stage["behavior"] in ("Isolated", "Removed") and _always_splits(pattern, left, right)
            elif kind == "Metaspace":
                right = right.replace(" ", stage["replacement"])
                if stage["split"] and right == stage["replacement"]:
                    return True
            elif kind in _AT_WHITESPACE:
                return right.isspace()
            elif not (kind == "Digits" or (kind == "Punctuation" and left.isalnum())):
                return False
        return self._never_merged(left, right)

    def _never_merged(self, left: str, right: str) -> bool:
        # Only BPE qualifies: Unigram breaks ties by rounded sums of scores that run from the start of the text.
        model = self._model
        return (
            isinstance(model, models.BPE)
            and not (model.ignore_merges or model.continuing_subword_prefix or model.end_of_word_suffix)
            and all(model.token_to_id(character) is not None for character in (left, right))
            and left + right not in self._pairs_in_tokens
        )

    @cached_property
    def _pairs_in_tokens(self) -> set[str]:
        tokens = self._backend.get_vocab(with_added_tokens=False)
        return {token[at : at + 2] for token in tokens for at in range(len(token) - 1)}


class _AddedTokens:
    """Added tokens as (spelling, swallows the whitespace after it, must be a whole word)."""

    def __init__(self, tokens: list[tuple[str, bool, bool]]) -> None:
        self._inner = {text[at : at + 2] for text, _, _ in tokens for at in range(len(text) - 1)}
        self._ends = {text[-1:] for text, _, _ in tokens}
        self._swallowing_ends = {text[-1:] for text, swallows, _ in tokens if swallows}
        self._word_starts = {text[:1] for text, _, whole_word in tokens if whole_word}

    def see_across(self, left: str, right: str, *, starts_matter: bool) -> bool:
        # What follows an added token is treated as the start of a text, which it is not behind an anchor.
        ends = self._ends if starts_matter else self._swallowing_ends
        return left + right in self._inner or left in ends or right in self._word_starts


def _is_inert(character: str) -> bool:
    """Whether the character is visible, and stays itself whatever precedes it. Hangul jamo join into syllables."""
    if character.isascii():
        return "!" <= character <= "~"
    return (
        unicodedata.category(character) in ("Lu", "Ll", "Lo", "Po")
        and unicodedata.is_normalized("NFKC", character)
        and not "\u1100" <= character <= "\u11ff"
    )


def _pattern_of(stage: Stage) -> Pattern | None:
    pattern = stage["pattern"]
    return read_pattern(pattern["Regex"] if "Regex" in pattern else literal(pattern["String"]))


def _always_splits(pattern: Pattern | None, left: str, right: str) -> bool:
    """Whether some match always ends at `left` or begins at `right`, and none depends on the other side."""
    if pattern is None or pattern.sees_across(left, right):
        return False
    return pattern.matches(left) or (pattern.matches(right) and not pattern.peeks)
