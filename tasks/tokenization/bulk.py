"""Encoding large amounts of text with fastokens, up to thirty times as fast, where it is shown to be right."""

import itertools
import logging
import platform
import threading
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from lossbook.store.steps import library_version
from lossbook.tasks.tokenization.encoded import Encoded, EncodedTexts, count_bytes, positions
from lossbook.tasks.tokenization.families import Family, family_of, fastokens_settings
from lossbook.tasks.tokenization.vocabulary import Vocabulary

# What has passed the slow tests of test_bulk.py: a machine, a fastokens and a tokenizers.
TESTED_WITH = ("x86_64", "0.3.5", "0.23")
# Loading it takes about as long as `tokenizers` spends on this many characters for each token of the vocabulary.
CHARACTERS_PER_TOKEN = 15
SAMPLE_EVERY = 4  # batches. Of each such, `tokenizers` encodes one piece too.
_LONG_S = "'\u017f"  # For `tokenizers` this is 's in another letter case, and for fastokens it is not.

log = logging.getLogger("lossbook")


class BulkEncoder:
    def __init__(self, backend: Tokenizer, vocabulary: Vocabulary, family: Family) -> None:
        self._backend, self._vocabulary, self.family = backend, vocabulary, family
        self._loading = threading.Lock()
        self._characters = 0
        self._batches = itertools.count()

    def encode(self, anchors: Sequence[str], pieces: Sequence[str]) -> EncodedTexts | None:
        """A piece that fastokens cannot be trusted with gets no tokens. None if it takes no part in this batch."""
        with self._loading:
            self._characters += sum(map(len, pieces))
            if self._characters < CHARACTERS_PER_TOKEN * len(self._vocabulary.lengths) or not self._loaded:
                return None
            fast, doubtful = self._loaded
        if self.family.adds_space:
            pieces = [piece if anchor else "" for anchor, piece in zip(anchors, pieces, strict=True)]
        pieces = [piece if _LONG_S not in piece else "" for piece in pieces]
        if self.family.composes:
            pieces = [piece if unicodedata.is_normalized("NFC", piece) else "" for piece in pieces]
        try:
            flat, bounds = fast.encode_batch_flat(pieces, split_special_tokens=self._backend.encode_special_tokens)
        except ValueError:  # a byte that has no token, which `tokenizers` drops
            return None
        ids = np.frombuffer(flat, "<i4")
        found = EncodedTexts(Encoded(ids, self._vocabulary.lengths.take(ids)), np.frombuffer(bounds, "<i8"))
        found = _exact_only(found, pieces, doubtful)
        if next(self._batches) % SAMPLE_EVERY == 0 and not self._sample_agrees(anchors, pieces, found):
            self._loaded = None
            log.warning(
                "fastokens gave other ids than `tokenizers` on a sample, so it is not used for the rest of this text. "
                "To be sure of what came before, run `pip uninstall fastokens`, then this command with --force."
            )
            return None
        return found

    def _sample_agrees(self, anchors: Sequence[str], pieces: Sequence[str], found: EncodedTexts) -> bool:
        """On the piece that holds the middle token."""
        if not len(found.tokens.ids):
            return True
        at = int(np.searchsorted(found.bounds, len(found.tokens.ids) // 2, "right")) - 1
        anchor, whole = self._backend.encode_batch_fast([anchors[at], anchors[at] + pieces[at]])
        return bool(found.tokens.ids[found.bounds[at] : found.bounds[at + 1]].tolist() == whole.ids[len(anchor) :])

    @cached_property
    def _loaded(self) -> tuple[Any, list[int]] | None:
        from fastokens import Tokenizer as Fast

        if (found := fastokens_settings(self._backend, self.family, self._vocabulary.tokens)) is None:
            return None
        settings, doubtful = found
        try:
            return Fast.from_json_str(settings), doubtful
        except ValueError:  # such as a vocabulary with unused ids
            return None


def bulk_encoder(backend: Tokenizer, vocabulary: Vocabulary) -> BulkEncoder | None:
    here = (platform.machine(), library_version("fastokens"), library_version("tokenizers").rpartition(".")[0])
    family = family_of(backend) if here == TESTED_WITH else None
    return BulkEncoder(backend, vocabulary, family) if family else None


def _exact_only(found: EncodedTexts, pieces: Sequence[str], doubtful: list[int]) -> EncodedTexts:
    """Without the tokens of the pieces that have a doubtful one, or that they do not spell byte for byte."""
    exact: NDArray[np.bool_] = found.byte_counts() == np.fromiter(map(count_bytes, pieces), np.int64, len(pieces))
    if doubtful:
        exact[np.searchsorted(found.bounds, np.flatnonzero(np.isin(found.tokens.ids, doubtful)), "right") - 1] = False
    if exact.all():
        return found
    counts = found.counts * exact
    return EncodedTexts.of(found.tokens[positions(found.bounds[:-1], counts)], counts)
