"""Encoding large batches with fastokens, ten times as fast, for the tokenizers on which it is shown to be right.

It has shortcuts that depend on the table of merges, so a tokenizer of the same kind as a tested one is not tested.
"""

import logging
import platform
import threading
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from blake3 import blake3
from tokenizers import Tokenizer

from lossbook.store.steps import library_version
from lossbook.tasks.tokenization.encoded import Encoded, EncodedTexts
from lossbook.tasks.tokenization.split_points import MAX_UNCUT, SplitPoints
from lossbook.tasks.tokenization.vocabulary import Vocabulary

# What has passed the slow tests of test_bulk.py: a machine, a fastokens and a tokenizers, then the tokenizers' digests.
TESTED_WITH = ("x86_64", "0.3.5", "0.23")
TESTED = {
    "d11c3edf20604e1a3a2b803cb42bf29b": "GPT-2",
    "7e36c611ec97b0d437ff699a71830c73": "GPT-NeoX",
    "cd1490d198b7e2cb62b3e49965128f37": "SmolLM2",
}
MIN_CHARACTERS = 100_000  # Smaller batches would seldom pay for loading it.
SAMPLE_CHARACTERS = 1_000  # of each batch, which `tokenizers` encodes too
_NFC = '"normalizer":{"type":"NFC"}'

log = logging.getLogger("lossbook")


class BulkEncoder:
    """For a tokenizer that `keeps_bytes`, so a text after a split point needs no anchor."""

    def __init__(self, backend: Tokenizer, vocabulary: Vocabulary, splits: SplitPoints) -> None:
        self._backend, self._vocabulary, self._splits = backend, vocabulary, splits
        self._loading = threading.Lock()

    def encode(self, texts: Sequence[str]) -> EncodedTexts | None:
        """None for a batch that is small, that has a text too long for one call, or that it cannot be trusted with."""
        if sum(map(len, texts)) < MIN_CHARACTERS or max(map(len, texts)) > MAX_UNCUT:
            return None
        with self._loading:
            fast = self._fast
        # Its Unicode tables are newer than those of `tokenizers`, so it is given only text that needs no normalizer.
        if fast is None or (self._backend.normalizer and not all(unicodedata.is_normalized("NFC", t) for t in texts)):
            return None
        try:
            flat, bounds = fast.encode_batch_flat(texts, split_special_tokens=self._backend.encode_special_tokens)
        except ValueError:  # a byte that has no token, which `tokenizers` drops
            return None
        ids = np.frombuffer(flat, "<i4").astype(np.int32)
        found = EncodedTexts(
            Encoded(ids, self._vocabulary.lengths.take(ids)), np.frombuffer(bounds, "<i8").astype(np.int64)
        )
        if found.tokens.sizes.sum() != sum(len(text) if text.isascii() else len(text.encode()) for text in texts):
            return None
        if not self._sample_agrees(texts, found):
            self._fast = None
            log.warning(
                "fastokens gave other ids than `tokenizers` on a sample, so it is not used for the rest of this text. "
                "To be sure of what came before, run `pip uninstall fastokens`, then this command with --force."
            )
            return None
        return found

    def _sample_agrees(self, texts: Sequence[str], found: EncodedTexts) -> bool:
        """On the start of the text that holds the middle token."""
        at = int(np.searchsorted(found.bounds, len(found.tokens.ids) // 2, "right")) - 1
        _, piece = next(self._splits.pieces(texts[at], "", SAMPLE_CHARACTERS))
        expected: list[int] = self._backend.encode_batch_fast([piece])[0].ids
        return bool(found.tokens.ids[found.bounds[at] :][: len(expected)].tolist() == expected)

    @cached_property
    def _fast(self) -> Any:
        here = (platform.machine(), library_version("fastokens"), library_version("tokenizers").rpartition(".")[0])
        if here != TESTED_WITH or fingerprint(settings := self._backend.to_str()) not in TESTED:
            return None
        from fastokens import Tokenizer as Fast

        return Fast.from_json_str(settings.replace(_NFC, '"normalizer":null', 1))


def fingerprint(settings: str) -> str:
    return blake3(settings.encode()).hexdigest()[:32]
