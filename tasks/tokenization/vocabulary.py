"""What each id of a tokenizer stands for."""

import re
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lossbook.tasks.tokenization.stages import stages_of

# Byte-level tokenizers spell a visible Latin-1 byte as itself, and the others, in order, from U+0100 on.
_HIDDEN_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_SPELL = {byte: 0x100 + rank for rank, byte in enumerate(_HIDDEN_BYTES)}
_UNSPELL = {code: byte for byte, code in _SPELL.items()}
FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def spell_bytes(text: str) -> str:
    """`text` in the alphabet of byte-level tokenizers."""
    return text.encode().decode("latin-1").translate(_SPELL)


class Vocabulary:
    """Tables indexed by id, of a tokenizer or its snapshot. `backend` is its Rust side, if it is used."""

    def __init__(self, tokenizer: Any, backend: Any) -> None:
        self._tokenizer = tokenizer
        if backend is None:
            self.byte_level = "".join(map(str, tokenizer.tokenize("é"))).endswith(spell_bytes("é"))
            self._inside_word = ""
        else:
            stages = stages_of(backend.pre_tokenizer) + stages_of(backend.normalizer)
            self.byte_level = any(stage["type"] == "ByteLevel" for stage in stages)
            self._inside_word = getattr(backend.model, "continuing_subword_prefix", None) or ""

    @cached_property
    def tokens(self) -> list[str]:
        """Each id's token as the tokenizer spells it; empty for an id that is not in use."""
        ids: dict[Any, int] = self._tokenizer.get_vocab()
        tokens = [""] * max(len(self._tokenizer), max(ids.values(), default=-1) + 1)
        # Wrappers of tiktoken spell tokens in bytes.
        spelled = {t.decode("latin-1").translate(_SPELL) if isinstance(t, bytes) else t: id_ for t, id_ in ids.items()}
        for token, id_ in spelled.items():
            tokens[id_] = max(tokens[id_], token)  # An id with two spellings gets the same one on every run.
        return tokens

    @cached_property
    def contents(self) -> list[bytes]:
        """The bytes that each id usually stands for."""
        contents = [self._content(token) for token in self.tokens]
        for id_, added in self._tokenizer.added_tokens_decoder.items():
            if not self._is_fallback_byte(added.content):
                contents[id_] = (added.content if self.byte_level else added.content.replace("▁", " ")).encode()
        return contents

    @cached_property
    def lengths(self) -> NDArray[np.int32]:
        return np.fromiter(map(len, self.contents), np.int32)

    def begins_character(self, id_: int) -> bool:
        """Whether the token is decoded apart from any bytes before it. A run of fallback bytes is decoded as one."""
        content = self.contents[id_]
        return bool(content) and not 0x80 <= content[0] < 0xC0 and not self._is_fallback_byte(self.tokens[id_])

    def _is_fallback_byte(self, token: str) -> bool:
        return not self.byte_level and FALLBACK_BYTE.fullmatch(token) is not None

    def _content(self, token: str) -> bytes:
        if self.byte_level:
            try:
                return token.translate(_UNSPELL).encode("latin-1")
            except UnicodeEncodeError:
                return token.encode()
        if self._is_fallback_byte(token):
            return bytes([int(token[3:5], 16)])
        if self._inside_word and token:
            inside = token.startswith(self._inside_word)
            return (token.removeprefix(self._inside_word) if inside else " " + token).encode()
        return token.replace("▁", " ").encode()
