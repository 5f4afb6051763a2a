"""WikiText as lm-evaluation-harness scores it: its word count, and its clean-up of the corpus's spaced punctuation."""

from collections.abc import Sequence

import numpy as np

_SLICE = 1 << 17  # characters, each of which takes a dozen bytes while it is counted
_IS_SPACE = np.array([chr(code).isspace() for code in range(0x3002)])  # the last space is U+3000
_BEFORE_PAIRS = [
    ("s '", "s'"),
    *((f" @{mark}@ ", mark) for mark in "-,."),
    *((f" {mark} ", f"{mark} ") for mark in ":;.!?,"),
]
_PAIRS = ["()", "[]", "{}", '""', "''"]
_AFTER_PAIRS = [
    *((" ".join("=" * run), "=" * run) for run in (4, 3, 2)),
    (" ° ", "°"),
    (" \n", "\n"),
    ("\n ", "\n"),
    (" N ", " 1 "),
    (" 's", "'s"),
]


def count_words(texts: Sequence[str]) -> list[int]:
    """Each text's pieces between runs of whitespace. Empty ones at either end count, so an empty text has one word."""
    joined = "x".join(["", *texts])
    starts = np.cumsum([0, *(len(text) + 1 for text in texts)])
    runs_before = np.zeros(len(starts), np.int64)
    for at in range(0, len(joined), _SLICE):
        codes = np.frombuffer(joined[at : at + _SLICE + 1].encode("utf-32-le", "surrogatepass"), "<u4")
        spaces, rare = codes == 0x20, np.flatnonzero(codes - 0x20 >= 0x60)  # all but printable ASCII
        spaces[rare] = _IS_SPACE.take(codes[rare], mode="clip")
        runs_before += np.searchsorted(np.flatnonzero(spaces[1:] > spaces[:-1]), starts - at)
    counts: list[int] = (np.diff(runs_before) + 1).tolist()
    return counts


def detokenize_wikitext(text: str) -> str:
    """`text` without the spaces that WikiText puts around punctuation. Each rule is one pass, and order matters."""
    for old, new in _BEFORE_PAIRS:
        text = text.replace(old, new)
    for pair in _PAIRS:
        text = _trim_inside(text, pair[0], pair[1])
    for old, new in _AFTER_PAIRS:
        text = text.replace(old, new)
    return text


def _trim_inside(text: str, opener: str, closer: str) -> str:
    parts = []
    done = 0
    while (start := text.find(opener, done)) >= 0 and (end := text.find(closer, start + 1)) >= 0:
        parts += [text[done : start + 1], text[start + 1 : end].strip(), closer]
        done = end + 1
    return "".join([*parts, text[done:]])
