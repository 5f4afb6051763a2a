"""Encoding texts in small pieces, on all cores. One call on a long text takes 150 times its size in memory."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from lossbook.tasks.tokenization.bulk import bulk_encoder
from lossbook.tasks.tokenization.encoded import Encoded, EncodedTexts, concatenate, join, positions
from lossbook.tasks.tokenization.sizes import sizes_from_offsets
from lossbook.tasks.tokenization.split_points import SplitPoints
from lossbook.tasks.tokenization.stages import stages_of
from lossbook.tasks.tokenization.vocabulary import Vocabulary

PIECE_CHARACTERS = 2_000
BATCH_CHARACTERS = 250_000
BATCH_PIECES = 8_192


class PieceEncoder:
    """`backend` must have no post-processor, truncation or padding. Without `splits`, each text is one piece."""

    def __init__(self, backend: Tokenizer, vocabulary: Vocabulary, splits: SplitPoints | None) -> None:
        self._backend = backend
        self._vocabulary = vocabulary
        self._splits = splits
        self._bulk = bulk_encoder(backend, vocabulary) if splits else None
        self._anchor_tokens = {"": 0}
        normalizers = {stage["type"] for stage in stages_of(backend.normalizer)}
        adds_text = any(
            stage.get("add_prefix_space") or stage["type"] == "Metaspace" for stage in stages_of(backend.pre_tokenizer)
        )
        # Such a tokenizer can lose bytes but never gain any, so lengths that add up to the text's are all exact.
        self._keeps_bytes = (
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
            found = self._encode_pieces(anchors, pieces)
            parts.append(found.tokens)
            np.add.at(counts, list(owners), found.counts)
        return EncodedTexts.of(join(parts), counts)

    def _pieces(self, texts: Sequence[str], anchor: str) -> Iterator[tuple[int, str, str]]:
        """Each with the number of its text, and its anchor."""
        # fastokens adds no dummy space, so it can take over only at the first split point.
        first = 1 if self._bulk and self._bulk.family.adds_space and not anchor else PIECE_CHARACTERS
        for owner, text in enumerate(texts):
            if self._splits is None or len(text) <= first:
                yield owner, anchor, text
            else:
                for before, piece in self._splits.pieces(text, anchor, PIECE_CHARACTERS, first):
                    yield owner, before, piece

    def _encode_pieces(self, anchors: Sequence[str], pieces: Sequence[str]) -> EncodedTexts:
        found = self._bulk.encode(anchors, pieces) if self._bulk else None
        if found is None:
            return self._behind_anchors(anchors, pieces)
        left = np.flatnonzero(found.counts == 0).tolist()
        if not left:
            return found
        others = self._behind_anchors([anchors[at] for at in left], [pieces[at] for at in left])
        order = np.arange(len(pieces))
        order[left] = len(pieces) + np.arange(len(left))
        return concatenate([found, others]).take(order)

    def _behind_anchors(self, anchors: Sequence[str], pieces: Sequence[str]) -> EncodedTexts:
        tokens, found = self._encode_batch([anchor + piece for anchor, piece in zip(anchors, pieces, strict=True)])
        dropped = np.fromiter(map(self._count_anchor, anchors), np.int64)
        return EncodedTexts.of(tokens[positions(np.cumsum(found) - found + dropped, found - dropped)], found - dropped)

    def _count_anchor(self, anchor: str) -> int:
        if anchor not in self._anchor_tokens:
            self._anchor_tokens[anchor] = len(self._backend.encode(anchor))
        return self._anchor_tokens[anchor]

    def _encode_batch(self, pieces: Sequence[str]) -> tuple[Encoded, NDArray[np.int64]]:
        byte_counts = np.fromiter(map(len, map(str.encode, pieces)), np.int64)
        encode = self._backend.encode_batch_fast if self._keeps_bytes else self._backend.encode_batch
        encodings = encode(list(pieces))
        counts = np.fromiter(map(len, encodings), np.int64)
        ids = np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.int32)
        sizes = self._vocabulary.lengths[ids]
        ends = np.cumsum(counts)
        starts = ends - counts
        inexact = np.ones(len(pieces), bool)
        if self._keeps_bytes:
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
