"""A reference's final hidden states in the store: one tensor for each shard, with a row for each scored token.

The files are safetensors. That library would copy a shard's 60 MB three times, holding the interpreter's lock, which
the thread that drives the device needs.
"""

import json
import mmap
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch

from lossbook.store.artifacts import Stored
from lossbook.store.folder import Store
from lossbook.store.queues import read_ahead
from lossbook.tasks.engines.scorer import Losses, Window

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
SHARDS_AHEAD = 3


def put_states(store: Store, windows: Sequence[Losses]) -> Stored:
    states = [losses.hidden for losses in windows if losses.hidden is not None]
    dtype = next(name for name, known in DTYPES.items() if known == states[0].dtype)
    shape, size = [sum(map(len, states)), states[0].shape[1]], sum(rows.nbytes for rows in states)
    header = json.dumps({"states": {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}}, separators=(",", ":"))
    header += " " * (-len(header) % 8)
    with store.temporary(".safetensors") as path:
        with path.open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header.encode())
            file.writelines(rows.contiguous().view(torch.uint8).numpy().data for rows in states)
        return store.put(path, "states", count=shape[0])


def read_states(store: Store, stored: Stored) -> torch.Tensor:
    with store.path(stored).open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))["states"]
        mapped = np.memmap(file, np.uint8, "c", file.tell())  # checking it has brought it into the file cache
        mapped[:: mmap.PAGESIZE].max(initial=0)  # so that this thread takes the page faults, and not the device's
        return torch.from_numpy(mapped).view(DTYPES[entry["dtype"]]).view(entry["shape"])


def with_states(
    store: Store, windows: Iterator[Window], states: Sequence[Stored]
) -> Iterator[tuple[Window, torch.Tensor]]:
    """Each window of some shards with its rows of those shards' states."""
    for rows in read_ahead(partial(read_states, store), states, SHARDS_AHEAD):
        while len(rows):
            window = next(windows)
            scored = int(window.scored.sum())
            yield window, rows[:scored]
            rows = rows[scored:]
