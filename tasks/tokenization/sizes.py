"""How many bytes of a source text each of its tokens stands for."""

import re
from collections.abc import Sequence
from itertools import accumulate
from unicodedata import combining

# How far ahead a token's text is looked for, past source text that the tokenizer dropped or rewrote.
_REACH = 32
# Offsets fall short after a dropped byte. A word's bytes stay with its own tokens all the same.
# These are ASCII, then the Latin, Greek, Cyrillic, Hebrew and Arabic letters in common use.
_WORD_END = re.compile("(?<=[!-~\xc0-\xff\u03ac-\u03ce\u0430-\u045f\u05d0-\u05ea\u0621-\u064a]) ")


def sizes_from_offsets(text: str, offsets: Sequence[tuple[int, int]], lengths: Sequence[int]) -> list[int]:
    """From the tokens' character spans. `lengths`, their usual byte lengths, divide a character that several share."""
    if not offsets:
        return []
    byte_at = range(len(text) + 1) if text.isascii() else [0, *accumulate(map(len, map(str.encode, text)))]
    sizes = [0] * len(offsets)
    last = _WORD_END.search(text, offsets[-1][1])
    covered = end = byte_at[last.start() if last else -1]
    for index in range(len(offsets) - 1, 0, -1):
        earlier_start, earlier_end = offsets[index - 1]
        while earlier_end < offsets[index][0] and combining(text[earlier_end]):
            earlier_end += 1  # An accent that was composed with its letter, or stripped, is in neither token's span.
        if earlier_end < offsets[index][0] and (word := _WORD_END.search(text, earlier_end, offsets[index][0] + 1)):
            earlier_end = word.start()
        start = byte_at[earlier_end]
        if earlier_end > offsets[index][0]:
            start = min(start, max(end - lengths[index], byte_at[earlier_start]))
        start = min(start, end)
        sizes[index] = end - start
        end = start
    sizes[0] = end
    sizes[-1] += byte_at[-1] - covered
    return sizes


def sizes_from_search(text: str, contents: Sequence[bytes]) -> list[int]:
    """For tokenizers without offsets: find each token's bytes in the text. The next one found covers any not found."""
    source = text.encode().lower()
    sizes = []
    done = 0
    for content in contents:
        wanted = content.lower()
        if not source.startswith(wanted, done):
            wanted = wanted.strip().removeprefix(b"##")
        found = source.find(wanted, done, done + len(wanted) + _REACH)
        if found < 0:  # An unknown token, or rewritten text: keep moving, so that later tokens stay within reach.
            end = min(done + 1, len(source))
            while end < len(source) and 0x80 <= source[end] < 0xC0:
                end += 1
        else:
            end = found + len(wanted)
        sizes.append(end - done)
        done = end
    if sizes:
        sizes[-1] += len(source) - done
    return sizes
