"""Encoding each distinct word once.

Between two split points, a word has the same tokens wherever it stands. Most words of a text have been seen before, and
looking one up costs a small part of what the tokenizer spends on it.

Any tokenizer's words end at split points before a space. Those of a byte-level one also end at the others, such as
between a letter and a bracket, which leaves a tenth as much of a source file to be encoded.
"""

import re
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from lossbook.tasks.tokenization.bulk import BulkEncoder
from lossbook.tasks.tokenization.encoded import EncodedTexts, concatenate
from lossbook.tasks.tokenization.pieces import PieceEncoder
from lossbook.tasks.tokenization.split_points import ANCHOR, SplitPoints
from lossbook.tasks.tokenization.word_table import WordTable

ROUND_CHARACTERS = 500_000

# ASCII, then the Latin, Greek, Cyrillic, Hebrew and Arabic letters in common use.
_WORD_ENDS = [(0x21, 0x7F), (0xC0, 0x100), (0x3AC, 0x3CF), (0x430, 0x460), (0x5D0, 0x5EB), (0x621, 0x64B)]


class WordEncoder:
    def __init__(self, pieces: PieceEncoder, splits: SplitPoints, bulk: BulkEncoder | None) -> None:
        self._pieces, self._bulk = pieces, bulk
        self._splits = splits
        ends = "".join(chr(code) for span in _WORD_ENDS for code in range(*span) if splits.holds(chr(code) + " "))
        self._first_space = re.compile(f" (?<=[{re.escape(ends)}] )|\\Z")
        self._spaced = WordTable({end + " " for end in ends}.__contains__, partial(pieces.encode, anchor=ANCHOR))
        self._short = WordTable(splits.holds, pieces.encode_exactly) if pieces.keeps_bytes else None

    def encode(self, texts: Sequence[str], anchor: str) -> EncodedTexts:
        """With an anchor, each text follows a split point."""
        if self._bulk and (found := self._bulk.encode(texts)):
            return found
        rounds, counts = [], np.zeros(len(texts), np.int64)
        for before, pieces in self._rounds(texts, anchor):
            rounds.append(self._encode_round(list(pieces.values()), before))
            counts[list(pieces)] += rounds[-1].counts
        return EncodedTexts.of(concatenate(rounds).tokens, counts)

    def _encode_round(self, texts: list[str], anchor: str) -> EncodedTexts:
        if self._short is None:
            return self._between_spaces(texts, anchor)
        contents = [text.encode() for text in texts]
        found = self._short.encode(contents)
        # Bytes that no token spells are shared out within a word, so for such a text the words must be the usual ones.
        inexact = np.flatnonzero(found.byte_counts() != list(map(len, contents)))
        if not len(inexact):
            return found
        order = np.arange(len(texts))
        order[inexact] = len(texts) + np.arange(len(inexact))
        return concatenate([found, self._between_spaces([texts[at] for at in inexact], anchor)]).take(order)

    def _between_spaces(self, texts: list[str], anchor: str) -> EncodedTexts:
        cuts = [next(self._first_space.finditer(text)).start() for text in texts]
        heads = self._pieces.encode([text[:cut] for text, cut in zip(texts, cuts, strict=True)], anchor)
        rests = self._spaced.encode([text[cut:].encode() for text, cut in zip(texts, cuts, strict=True)])
        in_turn = concatenate([heads, rests]).take(np.arange(2 * len(texts)).reshape(2, -1).T.ravel())
        return EncodedTexts(in_turn.tokens, in_turn.bounds[::2])

    def _rounds(self, texts: Sequence[str], anchor: str) -> Iterator[tuple[str, dict[int, str]]]:
        """Bounded amounts of text under one anchor, by the number of their text: short ones together, long ones cut."""
        short: dict[int, str] = {}
        characters = 0
        for owner, text in enumerate(texts):
            is_long = len(text) > ROUND_CHARACTERS
            if short and (is_long or characters >= ROUND_CHARACTERS):
                yield anchor, short
                short, characters = {}, 0
            if is_long:
                for before, piece in self._splits.pieces(text, anchor, ROUND_CHARACTERS):
                    yield before, {owner: piece}
            else:
                short[owner] = text
                characters += len(text)
        if short:
            yield anchor, short
