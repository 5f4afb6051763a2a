"""Finding the words of a text and looking up their tokens, with no Python code run for a common word."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import count, islice

import numpy as np
from numpy.typing import NDArray

from lossbook.tasks.tokenization.encoded import Encoded, EncodedTexts, join

# Past either limit everything is forgotten, which holds the table to about 80 MB.
MAX_WORDS = 400_000
MAX_BYTES = 5_000_000
SLOT_BITS = 19

_NO, _YES, _UNKNOWN = range(3)
_TWO_BYTES = 0x800  # the characters below this take one or two bytes in UTF-8
_KEY_BYTES = 15  # A key is two numbers, which hold this much of a word and its length.
_LOW_MASKS = np.array([(1 << 8 * min(length, 8)) - 1 for length in range(_KEY_BYTES + 2)], np.uint64)
_HIGH_MASKS = np.array([(1 << 8 * min(max(length - 8, 0), 7)) - 1 for length in range(_KEY_BYTES + 2)], np.uint64)
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93], np.uint64)


class WordTable:
    """`splits(pair)` says whether a word ends between two characters, and `learn` encodes words that are new.

    It is asked only about a character of one or two bytes before an ASCII one, and never about two ASCII letters.
    """

    # A new word takes the next number as it is looked up. Word n has the tokens from bounds[n] to bounds[n + 1].
    _numbers: dict[bytes, int]
    _bounds: NDArray[np.int64]
    _tokens: Encoded
    _bytes: int
    # Faster than that dictionary: a word's key chooses a slot, whose number is the word's if it has the same key.
    _slots: NDArray[np.int32]
    _keys: NDArray[np.uint64]

    def __init__(self, splits: Callable[[str], bool], learn: Callable[[list[str]], EncodedTexts]) -> None:
        self._splits, self._learn = splits, learn
        self._pairs = np.full(_TWO_BYTES << 7, _UNKNOWN, np.uint8)  # by the left character, then the right one
        self._lock = threading.Lock()
        self._forget()

    def encode(self, texts: Sequence[bytes]) -> EncodedTexts:
        """The tokens of each text's words. The texts are UTF-8."""
        content = b"".join(texts)
        text_bounds = np.cumsum([0, *map(len, texts)])
        bounds = self._word_bounds(np.frombuffer(content, np.uint8), text_bounds)
        with self._lock:
            if len(self._numbers) > MAX_WORDS or self._bytes > MAX_BYTES:
                self._forget()
            try:
                numbers = self._look_up(content, bounds)
            except BaseException:
                self._forget()  # Some words have a number and no tokens.
                raise
            known = EncodedTexts(self._tokens, self._bounds)
        words = known.take(numbers)
        return EncodedTexts(words.tokens, words.bounds[np.searchsorted(bounds, text_bounds)])

    def _word_bounds(self, content: NDArray[np.uint8], text_bounds: NDArray[np.int64]) -> NDArray[np.int64]:
        letters = (content | 0x20) - ord("a") < 26
        at = np.flatnonzero((content[:-1] > 0x20) & (content[1:] < 0x80) & ~(letters[:-1] & letters[1:]))
        lefts = content[at].astype(np.intp)
        wide = np.flatnonzero(lefts >= 0x80)
        leads = content[at[wide] - 1].astype(np.intp)
        lefts[wide] = np.where(leads >= 0xC0, (leads & 0x1F) << 6 | lefts[wide] & 0x3F, ord(" "))  # no word ends in one
        pairs = lefts << 7 | content[1:][at]
        if (answers := self._pairs[pairs]).max(initial=_NO) == _UNKNOWN:
            for pair in set(pairs[answers == _UNKNOWN].tolist()):
                self._pairs[pair] = self._splits(chr(pair >> 7) + chr(pair & 0x7F))
            answers = self._pairs[pairs]
        is_bound = np.zeros(len(content) + 1, np.bool_)
        is_bound[1:][at] = answers == _YES
        is_bound[text_bounds] = True
        return np.flatnonzero(is_bound)

    def _look_up(self, content: bytes, bounds: NDArray[np.int64]) -> NDArray[np.int64]:
        low, high = _keys_of(content, bounds)
        slots = ((low * _MIXERS[0] + high * _MIXERS[1]) >> np.uint64(64 - SLOT_BITS)).view(np.int64)
        numbers: NDArray[np.int64] = self._slots[slots].astype(np.int64)
        missed = np.flatnonzero((self._keys[0][numbers] != low) | (self._keys[1][numbers] != high))
        starts, ends = bounds[missed], bounds[missed + 1]
        words = map(content.__getitem__, map(slice, starts.tolist(), ends.tolist()))
        numbers[missed] = np.fromiter(map(self._numbers.__getitem__, words), np.int64, len(missed))
        self._add_new_words()
        short = missed[ends - starts <= _KEY_BYTES]
        self._slots[slots[short]] = numbers[short]
        return numbers

    def _add_new_words(self) -> None:
        if unknown := len(self._numbers) - (len(self._bounds) - 1):
            words = list(islice(reversed(self._numbers), unknown))[::-1]
            new = self._learn(list(map(bytes.decode, words)))
            self._tokens = join([self._tokens, new.tokens])
            self._bounds = np.concatenate([self._bounds, self._bounds[-1] + new.bounds[1:]])
            bounds = np.cumsum([0, *map(len, words)])
            self._keys = np.concatenate([self._keys, _keys_of(b"".join(words), bounds)], axis=1)
            self._bytes += int(bounds[-1])

    def _forget(self) -> None:
        # Word 0 is the empty one, for the slots that are not in use.
        self._numbers = defaultdict(count(1).__next__, {b"": 0})
        self._bounds = np.zeros(2, np.int64)
        self._tokens = join([])
        self._bytes = 0
        self._slots = np.zeros(1 << SLOT_BITS, np.int32)
        self._keys = np.zeros((2, 1), np.uint64)


def _keys_of(content: bytes, bounds: NDArray[np.int64]) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
    """Words of up to `_KEY_BYTES` have the same key only if they are the same, and never that of a longer word."""
    eight_from = np.ndarray(len(content) + 8, "<u8", content + bytes(16), strides=(1,))
    starts, lengths = bounds[:-1], np.minimum(np.diff(bounds), _KEY_BYTES + 1)
    high = eight_from[8:][starts] & _HIGH_MASKS[lengths] | lengths.view(np.uint64) << np.uint64(56)
    return eight_from[starts] & _LOW_MASKS[lengths], high
