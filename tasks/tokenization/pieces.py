"""Encoding texts in small pieces, on all cores. One call on a long text takes 150 times its size in memory."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from lossbook.tasks.tokenization.encoded import Encoded, EncodedTexts, join, positions
from lossbook.tasks.tokenization.sizes import sizes_from_offsets
from lossbook.tasks.tokenization.split_points import SplitPoints
from lossbook.tasks.tokenization.stages import stages_of
from lossbook.tasks.tokenization.vocabulary import Vocabulary

PIECE_CHARACTERS = 2_000
BATCH_CHARACTERS = 250_000
BATCH_PIECES = 8_192
WORDS_AT_ONCE = 64
MAX_WORD_CHARACTERS = 2_000


class PieceEncoder:
    """`backend` must have no post-processor, truncation or padding. Without `splits`, each text is one piece."""

    def __init__(self, backend: Tokenizer, vocabulary: Vocabulary, splits: SplitPoints | None) -> None:
        self._backend = backend
        self._vocabulary = vocabulary
        self._splits = splits
        self._anchor_tokens = {"": 0}
        normalizers = {stage["type"] for stage in stages_of(backend.normalizer)}
        adds_text = any(
            stage.get("add_prefix_space") or stage["type"] == "Metaspace" for stage in stages_of(backend.pre_tokenizer)
        )
        # Such a tokenizer can lose bytes but never gain any, so lengths that add up to the text's are all exact.
        self.keeps_bytes = (
            vocabulary.byte_level
            and normalizers <= {"NFC"}
            and not adds_text
            and not getattr(backend.model, "unk_token", None)
        )
        self._composes = "NFC" in normalizers

    def encode(self, texts: Sequence[str], anchor: str) -> EncodedTexts:
        """With an anchor, each text follows a split point."""
        parts = []
        counts = np.zeros(len(texts), np.int64)
        for batch in _batches(self._pieces(texts, anchor)):
            owners, anchors, pieces = zip(*batch, strict=True)
            tokens, found = self._encode_batch(pieces)
            dropped = np.fromiter(map(self._count_anchor, anchors), np.int64)
            parts.append(tokens[positions(np.cumsum(found) - found + dropped, found - dropped)])
            np.add.at(counts, list(owners), found - dropped)
        return EncodedTexts.of(join(parts), counts)

    def encode_exactly(self, words: Sequence[str]) -> EncodedTexts:
        """For a tokenizer that `keeps_bytes`. A word gets no tokens if they would not spell it, or if it is long."""
        taken = [word if len(word) <= MAX_WORD_CHARACTERS else "" for word in words]
        if self._composes:
            taken = [word if unicodedata.is_normalized("NFC", word) else "" for word in taken]
        byte_counts = np.fromiter(map(len, map(str.encode, taken)), np.int64, len(taken))
        # One result for many words costs a third less than one for each, and their lengths say where each word ends.
        groups = [taken[start : start + WORDS_AT_ONCE] for start in range(0, len(taken), WORDS_AT_ONCE)]
        encodings = self._backend.encode_batch_fast(groups, is_pretokenized=True)
        ids = np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.int32)
        tokens = Encoded(ids, self._vocabulary.lengths[ids])
        if tokens.sizes.sum() == byte_counts.sum():
            return EncodedTexts(
                tokens, np.searchsorted(np.cumsum(tokens.sizes), np.append(0, np.cumsum(byte_counts)), "right")
            )
        each = self.encode(taken, "")
        each.tokens.sizes[:] = self._vocabulary.lengths[each.tokens.ids]
        counts = each.counts * (each.byte_counts() == byte_counts)
        return EncodedTexts.of(each.tokens[positions(each.bounds[:-1], counts)], counts)

    def _pieces(self, texts: Sequence[str], anchor: str) -> Iterator[tuple[int, str, str]]:
        for owner, text in enumerate(texts):
            if self._splits is None or len(text) <= PIECE_CHARACTERS:
                yield owner, anchor, anchor + text
            else:
                for before, piece in self._splits.pieces(text, anchor, PIECE_CHARACTERS):
                    yield owner, before, before + piece

    def _count_anchor(self, anchor: str) -> int:
        if anchor not in self._anchor_tokens:
            self._anchor_tokens[anchor] = len(self._backend.encode(anchor))
        return self._anchor_tokens[anchor]

    def _encode_batch(self, pieces: Sequence[str]) -> tuple[Encoded, NDArray[np.int64]]:
        byte_counts = np.fromiter(map(len, map(str.encode, pieces)), np.int64)
        encode = self._backend.encode_batch_fast if self.keeps_bytes else self._backend.encode_batch
        encodings = encode(list(pieces))
        counts = np.fromiter(map(len, encodings), np.int64)
        ids = np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.int32)
        sizes = self._vocabulary.lengths[ids]
        ends = np.cumsum(counts)
        starts = ends - counts
        inexact = np.ones(len(pieces), bool)
        if self.keeps_bytes:
            totals = np.concatenate([[0], np.cumsum(sizes)])
            inexact = totals[ends] - totals[starts] != byte_counts
            if self._composes:
                inexact |= [not unicodedata.is_normalized("NFC", piece) for piece in pieces]
            encodings = self._backend.encode_batch([pieces[index] for index in np.flatnonzero(inexact).tolist()])
        for index, encoding in zip(np.flatnonzero(inexact).tolist(), encodings, strict=True):
            own = sizes[starts[index] : ends[index]]
            own[:] = sizes_from_offsets(pieces[index], encoding.offsets, own.tolist())
        return Encoded(ids, sizes), counts


def _batches(pieces: Iterable[tuple[int, str, str]]) -> Iterator[list[tuple[int, str, str]]]:
    batch = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece[2])
        if characters >= BATCH_CHARACTERS or len(batch) >= BATCH_PIECES:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
