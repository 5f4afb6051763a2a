"""The `gguf` package's reader, made to stop at the end of the file. Importing this does not import torch."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType

TOKENIZER = "tokenizer.ggml."


class CutShortError(ValueError):
    """The header promises more bytes than the file has."""


class Reader(GGUFReader):
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: object = None) -> Any:
        """The original reads empty arrays past the end, for ever if a length is damaged, and is slower."""
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        """The same as the original, which takes two seconds for every 100,000 tokens or merges."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        parts = [self._get(orig_offs, np.uint32), self._get(orig_offs + 4, np.uint64)]
        kind, count, start = GGUFValueType(parts[0][0]), int(parts[1][0]), orig_offs + 12
        if kind == GGUFValueType.ARRAY or not count:
            return super()._get_field_parts(orig_offs, raw_type)
        if kind != GGUFValueType.STRING:
            values = self._get(start, self.gguf_scalar_to_np[kind], count)
            return (
                12 + values.nbytes,
                [*parts, *values[:, None]],
                list(range(2, 2 + count)),
                [GGUFValueType.ARRAY, kind],
            )
        data = np.asarray(self.data)
        for _ in range(count):
            length = data[start : start + 8].view(np.uint64)
            end = start + 8 + length.item()
            parts += length, data[start + 8 : end]
            start = end
        return start - orig_offs, parts, list(range(3, len(parts), 2)), [GGUFValueType.ARRAY, kind]

    def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
        needed = 0
        for *_, shape, kind, offset in (field.parts for field in fields):
            block, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType(kind[0])]
            needed = max(needed, int(start_offs) + int(offset[0]) + math.prod(shape.tolist()) // block * block_bytes)
        if needed > len(self.data):
            raise CutShortError(f"it has {len(self.data):,} of its {needed:,} bytes")
        super()._build_tensors(start_offs, fields)

    def write_outline(self, path: Path) -> None:
        """The same file for a reader that wants only its settings: with no vocabulary, and a hole for its weights."""
        with path.open("wb") as file:
            file.write(b"GGUF")
            for field in (*self.fields.values(), *(tensor.field for tensor in self.tensors)):
                is_vocabulary = field.name.startswith(TOKENIZER) and field.types[0] == GGUFValueType.ARRAY
                parts = [*field.parts[:4], np.zeros(1, np.uint64)] if is_vocabulary else field.parts  # a length of 0
                file.writelines(part.tobytes() for part in parts)
            file.truncate(len(self.data))

    def settings(self) -> dict[str, Any]:
        """Every entry but the tokenizer's."""
        return {key: field.contents() for key, field in self.fields.items() if not key.startswith("tokenizer.")}

    def tokenizer_settings(self) -> dict[str, Any]:
        """The single values under `tokenizer.ggml.`, by the rest of their keys."""
        own = (one for one in self.fields.values() if one.name.startswith(TOKENIZER))
        return {one.name.removeprefix(TOKENIZER): one.contents() for one in own if one.types[0] != GGUFValueType.ARRAY}
