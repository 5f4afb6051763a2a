"""Token files as torch datasets.

Rows are read by index from a memory map that each process opens for itself, so loader workers share no file offset
and copy no data, and rows come in file order however many workers there are.
"""

import bisect
import itertools
import math
import operator
import os
import tempfile
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from lossbook.store.errors import InputError
from lossbook.tasks.formats.tensor_header import TensorInfo
from lossbook.tasks.formats.tensors import map_tensor
from lossbook.tasks.formats.token_columns import IGNORED, MASKS, SCALARS, TokenRow
from lossbook.tasks.formats.token_layout import IDS
from lossbook.tasks.formats.token_reader import read_note, require_vocabulary
from lossbook.tasks.models import loaded
from lossbook.tasks.models.locate import locate_tokenizer
from lossbook.tasks.sources.locate import Source, files_named, locate_source
from lossbook.tasks.sources.token_rows import TokenReader, require_known
from lossbook.tasks.sources.tokenized import described
from lossbook.tasks.tokenization.encoder import Encoder

BATCH_TOKENS = 1 << 18


class _Mapped:
    """A flat array in a file, mapped on first use. It pickles as the file's name."""

    def __init__(self, path: Path, entry: TensorInfo) -> None:
        self._path, self._entry = path, TensorInfo(entry.dtype, (math.prod(entry.shape),), entry.offset)
        self._values: NDArray[Any] | None = None

    def __len__(self) -> int:
        return self._entry.shape[0]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_values": None}

    def __getitem__(self, span: slice) -> NDArray[np.int64]:
        if self._values is None:
            self._values = map_tensor(self._path, self._entry)
        return np.array(self._values[span], np.int64)


class _Spill(_Mapped):
    """Values that cannot be mapped where they are, as in parquet, copied to a temporary file."""

    def __init__(self) -> None:
        descriptor, name = tempfile.mkstemp(prefix="lossbook-", suffix=".bin")
        os.close(descriptor)
        super().__init__(Path(name), TensorInfo("<i4", (0,), 0))
        weakref.finalize(self, _remove, self._path, os.getpid())

    def extend(self, pieces: Iterable[NDArray[Any]]) -> None:
        with self._path.open("ab") as file:
            file.writelines(np.asarray(piece, "<i4").tobytes() for piece in pieces)
        self._entry = TensorInfo("<i4", (self._path.stat().st_size // 4,), 0)


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker has a copy of the finalizer
        path.unlink(missing_ok=True)


class TokenDataset(Dataset[torch.Tensor]):
    """Rows of `length` ids from token files or a tokenized dataset, taken as one stream. The tail is dropped.

    `length` may be left out where the data has rows of one length. Bare ids do not say how wide they are, so give
    `token_dtype`, or the `tokenizer` that wrote them; what `lossbook.tokenize` returns says so by itself.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        length: int | None = None,
        *,
        tokenizer: Any = None,
        token_dtype: str | None = None,
    ) -> None:
        reader = _reader(path, tokenizer, token_dtype)
        self._name, self._size = reader.file.name, reader.size
        arrays = [reader.arrays(shard) for shard in reader.file.shards]
        if arrays and not any("attention_mask" in one or one[IDS].entry.by_column for one in arrays):
            self._shards = [_Mapped(one[IDS].path, one[IDS].entry) for one in arrays]
            lengths, columns = set(reader.file.widths), {name for one in arrays for name in one}
        else:
            lengths, spill = set(), _Spill()
            for rows in _batches(reader.rows(ids_only=True)):
                spill.extend(row.ids for row in rows)
                lengths.update(None if reader.file.is_flat else len(row.ids) for row in rows)
            self._shards, columns = [spill], set(reader.found.unused)
        self._starts = [0, *itertools.accumulate(map(len, self._shards))]
        self.length = length if length is not None else (len(lengths) == 1 and lengths.pop()) or 0
        if self.length < 1:
            raise InputError(f"{self._name} has no one row length. Say how long a row is with length=.")
        if self._starts[-1] < self.length:
            raise InputError(
                f"{self._name} has {self._starts[-1]:,} tokens, fewer than one row. Give a smaller length."
            )
        if masks := " and ".join(name for name in MASKS if name in columns):
            warnings.warn(
                f"TokenDataset gives the ids of {self._name} without {masks}; ResponseDataset gives both.", stacklevel=2
            )

    def __len__(self) -> int:
        return self._starts[-1] // self.length

    def __getitem__(self, index: int) -> torch.Tensor:
        start = range(len(self))[operator.index(index)] * self.length
        stop = start + self.length
        held = range(bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop))
        ids = np.concatenate(
            [self._shards[at][max(start - self._starts[at], 0) : stop - self._starts[at]] for at in held]
        )
        require_known(ids, self._size, self._name)
        return torch.from_numpy(ids)


class ResponseDataset(Dataset[dict[str, torch.Tensor]]):
    """Supervised examples from token files or a tokenized dataset with a mask, or with rewards.

    An item is a document without its padding: `input_ids`, with `labels` made from the masks, and with `start`, `end`
    and `reward` where the data has them. One stream with no index of its documents is cut into rows of `length`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        length: int | None = None,
        *,
        tokenizer: Any = None,
        token_dtype: str | None = None,
    ) -> None:
        reader = _reader(path, tokenizer, token_dtype)
        file, no_mask = reader.file, "has neither labels nor rewards. Write it with --protocol responses."
        if any(shard.path.suffix.lower() != ".safetensors" and not shard.columns for shard in file.shards):
            raise InputError(f"{file.name} {no_mask}")
        if file.has_documents and length is not None:
            raise InputError(f"{file.name} has documents, and each is an item. Drop length=.")
        if not file.has_documents and (length or 0) < 1:
            raise InputError(f"{file.name} is one stream of ids. Say how long a row is with length=.")
        self._lists, facts = {IDS: _Spill(), "labels": _Spill()}, []
        for rows in _batches(reader.rows(by_document=file.has_documents)):
            self._lists[IDS].extend(row.ids for row in rows)
            self._lists["labels"].extend(row.labels for row in rows if row.labels is not None)
            facts += [(len(row.ids), row.start, row.end, row.reward) for row in rows]
        if reader.found.mask_problem:
            raise InputError(reader.found.mask_problem)
        total = len(self._lists[IDS])
        self._ends = np.arange(0, total + 1, length) if length else np.cumsum([0, *(fact[0] for fact in facts)])
        self._scalars = {
            name: torch.tensor([math.nan if fact[at] is None else fact[at] for fact in facts])
            for at, name in enumerate(SCALARS, 1)
            if any(fact[at] is not None for fact in facts)
        }
        if not len(self._lists["labels"]):
            del self._lists["labels"]
            if "reward" not in self._scalars:
                raise InputError(f"{file.name} {no_mask}")
        if not len(self):
            raise InputError(f"{file.name} has {total:,} tokens, fewer than one row. Give a smaller length.")

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        index = range(len(self))[operator.index(index)]
        span = slice(self._ends[index], self._ends[index + 1])
        lists = {name: torch.from_numpy(values[span]) for name, values in self._lists.items()}
        return lists | {name: values[index] for name, values in self._scalars.items()}

    @staticmethod
    def collate(items: Sequence[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        """For a DataLoader's `collate_fn`: pads on the right, and adds `attention_mask`."""
        batch = {
            name: pad_sequence(values, batch_first=True, padding_value=IGNORED if name == "labels" else 0)
            if values[0].ndim
            else torch.stack(values)
            for name in items[0]
            for values in [[item[name] for item in items]]
        }
        ones = [torch.ones_like(item["input_ids"]) for item in items]
        return batch | {"attention_mask": pad_sequence(ones, batch_first=True)}


def _reader(path: str | os.PathLike[str], tokenizer: Any, token_dtype: str | None) -> TokenReader:
    spec, token_dtype = os.fspath(path), token_dtype or getattr(path, "token_dtype", None)
    if token_dtype not in (None, "uint16", "uint32"):
        raise InputError(f"token_dtype is {token_dtype!r}. Give uint16 or uint32.")
    if spec.startswith("hf:"):
        source = locate_source(spec, base=Path.cwd(), purpose="calibrate")
    else:  # nothing is cached here, so nothing need be hashed
        files, notes = files_named(spec, Path.cwd(), "calibrate")
        source = Source(
            digest="", name=spec, files=tuple(files), notes=notes, labels=tuple(file.name for file in files)
        )
    for note in source.notes:
        warnings.warn(note, stacklevel=3)
    encoder = None if tokenizer is None else _encoder(tokenizer)
    if encoder:
        vocabulary = encoder.vocabulary_digest()
        for file in source.files:
            require_vocabulary(file.name, read_note(file)["vocabulary"], vocabulary)
    return TokenReader(described(source), encoder.size if encoder else None, token_dtype)


def _batches(rows: Iterator[TokenRow]) -> Iterator[list[TokenRow]]:
    held, size = [], 0
    for row in rows:
        held.append(row)
        if (size := size + len(row.ids) + 1) >= BATCH_TOKENS:
            yield held
            held, size = [], 0
    yield held


def _encoder(tokenizer: Any) -> Encoder:
    if isinstance(tokenizer, str | os.PathLike):
        return loaded.encoder(locate_tokenizer(os.fspath(tokenizer), base=Path.cwd()))
    return Encoder(tokenizer)
