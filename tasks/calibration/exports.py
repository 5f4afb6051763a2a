"""Writing a set in the forms that quantizers take. Each writer returns facts about its file."""

import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from lossbook.store.errors import InputError
from lossbook.tasks.formats.tables import list_column
from lossbook.tasks.formats.tensor_header import NOTE
from lossbook.tasks.tokenization.encoder import Encoder

ROWS_AT_ONCE = 256
SPARE = 0.05  # ExLlamaV2 fails if the text is one token short, and its tokenizer need not agree with ours


@dataclass(frozen=True)
class Exported:
    ids: NDArray[np.int64]
    note: dict[str, Any]
    encoder: Callable[[], Encoder]  # only text needs it


def columns(path: Path, rows: Exported) -> dict[str, int]:
    """Ids and a mask. A text column would make the tools tokenize that instead."""
    listed = pa.list_(pa.int64())
    schema = pa.schema({"input_ids": listed, "attention_mask": listed}, {NOTE: json.dumps(rows.note, sort_keys=True)})
    with pq.ParquetWriter(path, schema) as file:
        for start in range(0, len(rows.ids), ROWS_AT_ONCE):
            ids = rows.ids[start : start + ROWS_AT_ONCE]
            file.write_table(pa.table([list_column(list(one), pa.int64()) for one in (ids, np.ones_like(ids))], schema))
    return {}


def lists(path: Path, rows: Exported) -> dict[str, int]:
    with path.open("w", newline="") as file:
        for index, row in enumerate(rows.ids):
            file.write((",\n" if index else "[\n") + json.dumps(row.tolist(), separators=(",", ":")))
        file.write("\n]\n")
    return {}


def text_column(path: Path, rows: Exported) -> dict[str, int]:
    """The parts take turns, since ExLlamaV2 measures on the head of the file. The first rows come again as spares."""
    encoder, ids = rows.encoder(), rows.ids[interleaved([count for _, count in rows.note["parts"]])]
    texts = ["".join(encoder.decode([row])) for row in ids]
    again = [one.ids for one in encoder.encode_documents(texts)]
    if not (tokens := sum(map(len, again))):
        raise InputError("The set decodes to no text at all. Build it from a source with text in it.")
    spares = []
    for text, spare in itertools.cycle(zip(texts, again, strict=True)):
        if tokens >= ids.size * (1 + SPARE) + ids.shape[1]:
            break
        spares.append(text)
        tokens += len(spare)
    pq.write_table(pa.table({"text": pa.array(texts + spares, pa.string())}), path)
    return {"tokens": tokens, **come_back(ids, np.concatenate(again))}


def text(path: Path, rows: Exported) -> dict[str, int]:
    """Nothing goes between the rows, so that `llama-imatrix` cuts its chunks where they end, as far as it can."""
    encoder = rows.encoder()
    whole = "".join(encoder.decode(rows.ids))
    path.write_bytes(whole.encode())
    again = encoder.encode_stream(whole).ids
    return {"tokens": len(again), **come_back(rows.ids, again)}


WRITERS = {writer.__name__: writer for writer in (columns, lists, text_column, text)}


def interleaved(counts: list[int]) -> list[int]:
    """An order of the rows in which every head holds the parts in about their shares."""
    places = [Fraction(2 * row + 1, 2 * count) for count in counts for row in range(count)]
    return sorted(range(len(places)), key=places.__getitem__)


def come_back(ids: NDArray[np.int64], again: NDArray[np.int32]) -> dict[str, int]:
    """A token comes back if it is there again after the same token as before; a row, if it is there unbroken."""
    (ours, our_counts), (theirs, their_counts) = (_pairs(one.ravel()) for one in (ids, again))
    _, here, there = np.intersect1d(ours, theirs, assume_unique=True, return_indices=True)
    stream, whole_rows, cursor = again.astype(np.int32).tobytes(), 0, 0
    for row in ids.astype(np.int32):
        if (found := stream.find(row.tobytes(), cursor)) >= 0:
            whole_rows, cursor = whole_rows + 1, found + row.nbytes
    return {"tokens_back": int(np.minimum(our_counts[here], their_counts[there]).sum()), "rows_back": whole_rows}


def _pairs(ids: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
    padded = np.concatenate([[-1], ids]).astype(np.int64)
    return np.unique(padded[:-1] << 32 | padded[1:], return_counts=True)
