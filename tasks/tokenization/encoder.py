"""One tokenizer's ids, exactly as one call gives them, but fast and in bounded memory."""

from __future__ import annotations

import copy
import string
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lossbook.store.errors import InputError
from lossbook.store.keys import digest_of
from lossbook.tasks.tokenization.backends import copy_backend
from lossbook.tasks.tokenization.decoder import decode_stream
from lossbook.tasks.tokenization.encoded import Encoded, EncodedTexts, count_bytes, join
from lossbook.tasks.tokenization.pieces import PieceEncoder
from lossbook.tasks.tokenization.sizes import sizes_from_search
from lossbook.tasks.tokenization.snapshot import PROBE, Snapshot
from lossbook.tasks.tokenization.split_points import ANCHOR, SplitPoints
from lossbook.tasks.tokenization.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = ["Encoded", "Encoder"]

_LEADS = "\n\ue000§0"


class Encoder:
    """Works on a copy of `tokenizer`, so the original is never altered. Safe to use from several threads.

    `prefix` and `suffix` are the default special tokens: `tokenizer(text).input_ids` is prefix + ids + suffix.
    `cuttable` says that it is shown that chunks cut at `find_cut`'s places give the ids of one call.
    A snapshot is taken over rather than copied. Chat templates need transformers' own tokenizer, which `load` gives.
    """

    load: Callable[[], PreTrainedTokenizerBase]

    def __init__(self, tokenizer: PreTrainedTokenizerBase | Snapshot) -> None:
        self.class_name = tokenizer.class_name if isinstance(tokenizer, Snapshot) else None
        if not isinstance(tokenizer, Snapshot):
            self.tokenizer = tokenizer
        self.size = len(tokenizer)
        self.bos: int | None = tokenizer.bos_token_id
        self.eos: int | None = tokenizer.eos_token_id
        self._lock = threading.RLock()
        self.added_ids = frozenset(tokenizer.added_tokens_decoder)
        self.notes: Sequence[str] = getattr(tokenizer, "load_notes", ())
        self._own: Any = tokenizer if isinstance(tokenizer, Snapshot) else _private_copy(tokenizer)
        self.prefix, self.suffix = self._default_specials()
        self._backend = self._bare_backend()
        self._vocabulary = Vocabulary(self._own, self._backend)
        self.splits = self._checked_splits()
        self.cuttable = self.splits is not None and all(self.splits.holds(c + " ") for c in string.ascii_letters)
        self._routes: dict[bool, PieceEncoder] = {}

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.load()

    def encode_documents(self, texts: Sequence[str], *, plain_specials: bool = False) -> list[Encoded]:
        """Each text on its own, without prefix and suffix. `plain_specials` reads special tokens' spellings as text."""
        return self._encode(texts, "", plain_specials).split()

    def encode_batch(self, texts: Sequence[str], *, plain_specials: bool = False) -> EncodedTexts:
        """As `encode_documents`, end to end, which is cheaper for short texts."""
        return self._encode(texts, "", plain_specials)

    def encode_continuations(self, texts: Sequence[str], *, plain_specials: bool = False) -> list[Encoded]:
        """As `encode_documents`, without the dummy space that some tokenizers put at the start of a text."""
        if not (texts and self._adds_space):
            return self.encode_documents(texts, plain_specials=plain_specials)
        found: dict[int, Encoded] = {}
        for lead in _LEADS:  # The space goes to a character in front, whose tokens are dropped.
            left = [at for at in range(len(texts)) if at not in found]
            alone, *led = self._encode([lead, *(lead + texts[at] for at in left)], "", plain_specials).split()
            for at, tokens in zip(left, led, strict=True):
                if np.array_equal(tokens.ids[: len(alone.ids)], alone.ids):
                    found[at] = tokens[len(alone.ids) :]
                    found[at].sizes[:1] += count_bytes(texts[at]) - int(found[at].sizes.sum())
            if len(found) == len(texts):
                return [found[at] for at in range(len(texts))]
        raise InputError("The tokenizer cannot encode a response apart from its prompt. Give the data as messages.")

    def encode_stream(
        self, text: str, *, first: bool = True, anchor: str = ANCHOR, plain_specials: bool = False
    ) -> Encoded:
        """A chunk of one long string, without prefix and suffix.

        All but the first begin at a `find_cut` place, or at a split point after the character `anchor`.
        """
        if not (first or self.cuttable):
            raise ValueError("This tokenizer is not cuttable, so its text must be encoded as one chunk.")
        return self._encode([text], "" if first else anchor, plain_specials).tokens

    def token_texts(self) -> list[str]:
        r"""Readable text for each id, with its leading space. Part of a character is shown as escapes such as \xe3."""
        return [content.decode(errors="backslashreplace") for content in self._vocabulary.contents[: self.size]]

    def vocabulary_digest(self) -> str:
        """Equal for two tokenizers exactly when every id is the same token in both."""
        return digest_of(self._vocabulary.tokens)

    def decode(self, chunks: Iterable[NDArray[Any]]) -> Iterator[str]:
        """The text of the chunks' ids, in parts. Special tokens are kept, and spaces are not cleaned up."""
        return decode_stream(chunks, self._decode, self._vocabulary)

    @cached_property
    def _adds_space(self) -> bool:
        (tokens,) = self.encode_documents(["a"])
        return bool(len(tokens.ids)) and self._vocabulary.contents[tokens.ids[0]].startswith(b" ")

    def _encode(self, texts: Sequence[str], anchor: str, plain_specials: bool) -> EncodedTexts:
        byte_counts = np.fromiter(map(count_bytes, texts), np.int64, len(texts))
        plain_specials = plain_specials or bool(getattr(self._own, "split_special_tokens", False))
        if self._backend is None:
            each = [self._encode_slowly(text, plain_specials) for text in texts]
            return EncodedTexts.of(join(each), [len(one.ids) for one in each])
        found = self._route(plain_specials).encode(texts, anchor)
        filled = found.counts > 0  # Their last tokens take the bytes of pieces that gave no token.
        found.tokens.sizes[found.bounds[1:][filled] - 1] += (byte_counts - found.byte_counts())[filled]
        return found

    def _route(self, plain_specials: bool) -> PieceEncoder:
        with self._lock:
            if plain_specials not in self._routes:
                # The setting belongs to the Rust object, so each value of it needs an object of its own.
                backend = self._backend
                if backend.encode_special_tokens != plain_specials:
                    backend = copy_backend(backend)
                    backend.encode_special_tokens = plain_specials
                self._routes[plain_specials] = PieceEncoder(backend, self._vocabulary, self.splits)
            return self._routes[plain_specials]

    def _encode_slowly(self, text: str, plain_specials: bool) -> Encoded:
        ids = self._call(text, add_special_tokens=False, split_special_tokens=plain_specials)
        contents = self._vocabulary.contents
        sizes = sizes_from_search(text, [contents[id_] for id_ in ids])
        return Encoded(np.array(ids, np.int32), np.array(sizes, np.int32))

    def _call(self, text: str, **options: bool) -> list[int]:
        with self._lock:
            return list(self._own(text, verbose=False, **options)["input_ids"])

    def _decode(self, ids: list[int]) -> str:
        with self._lock:
            return str(self._own.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def _default_specials(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        bare = self._call(PROBE, add_special_tokens=False)
        whole = self._call(PROBE)
        for start in range(len(whole) - len(bare) + 1):
            if whole[start : start + len(bare)] == bare:
                return tuple(whole[:start]), tuple(whole[start + len(bare) :])
        raise InputError(
            "The tokenizer gives other ids for the same text from call to call, or when it adds special tokens. "
            "If it samples (BPE dropout), switch that off in its tokenizer.json."
        )

    def _bare_backend(self) -> Any:
        """The Rust tokenizer, set to add nothing; None if there is none, or if Python code changes what it gives."""
        backend = getattr(self._own, "backend_tokenizer", None)
        if backend is None or (not isinstance(self._own, Snapshot) and backend is self.tokenizer.backend_tokenizer):
            return None
        expected = self._call(PROBE, add_special_tokens=False)  # This also clears saved truncation and padding.
        if backend.encode(PROBE, add_special_tokens=False).ids != expected:
            return None
        backend.post_processor = None  # It would trim the spaces off the offsets.
        return backend

    def _checked_splits(self) -> SplitPoints | None:
        """The split points, if a probe cut at every one of them keeps its ids."""
        if self._backend is None:
            return None
        splits = SplitPoints(self._backend)
        ids = []
        for anchor, piece in splits.pieces(PROBE, "", 1):
            anchor = ANCHOR if anchor and piece.startswith(" ") else anchor
            ids += self._backend.encode(anchor + piece).ids[len(self._backend.encode(anchor)) :]
        return splits if ids == self._backend.encode(PROBE).ids else None


def _private_copy(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Calling a Rust tokenizer through transformers resets its truncation and padding; a Python one keeps no state."""
    if getattr(tokenizer, "backend_tokenizer", None) is None:
        return tokenizer
    try:
        backend = tokenizer.backend_tokenizer
        return copy.deepcopy(tokenizer, {id(backend): copy_backend(backend)})
    except Exception:  # A stage written in Python cannot be copied, and the Rust library raises bare Exception.
        return tokenizer
