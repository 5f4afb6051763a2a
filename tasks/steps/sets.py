"""Steps that make a calibration set ready for a quantizer."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lossbook.store.artifacts import Outside, Stored
from lossbook.store.errors import InputError
from lossbook.store.exports import clone
from lossbook.store.folder import Store
from lossbook.store.steps import Output, step
from lossbook.tasks.formats.tensor_header import read_header
from lossbook.tasks.models import loaded
from lossbook.tasks.models.locate import TokenizerFiles
from lossbook.tasks.steps.tokens import LIBRARIES

if TYPE_CHECKING:
    from numpy.typing import NDArray


def read_rows(path: Path) -> "NDArray[Any]":
    from lossbook.tasks.formats.tensors import map_tensor

    return map_tensor(path, read_header(path)[0]["input_ids"])


@step(version=1)
def import_set(store: Store, *, file: Outside) -> Output:
    """A set that `calib` wrote for another store. It keeps its digest."""
    entries, note = read_header(path := file.hashed[0].path)
    rows = sum(count for _, count in note["parts"])
    if not (rows and note["vocabulary"] and "input_ids" in entries and entries["input_ids"].shape[:-1] == (rows,)):
        raise InputError(f"{path.name} is not a set that `lossbook calib` wrote. Give it as --data of a recipe.")
    with store.temporary(".safetensors") as copy:
        clone(path, copy)
        return Output(store.put(copy, "calibration", count=rows))


@step(version=1)
def split_set(store: Store, *, calibration: Stored) -> Output:
    """Each part's rows as a piece, which is known by those ids alone."""
    import json

    from lossbook.tasks.formats.tensors import Tensor, write_tensors

    ids, note = read_rows(store.path(calibration)), read_header(store.path(calibration))[1]
    pieces, start = [], 0
    for _, count in note["parts"]:
        with store.temporary(".safetensors") as path:
            write_tensors(path, {"input_ids": Tensor("I32", (count, ids.shape[1]), ids[start : start + count])})
            pieces.append(store.put(path, "part_ids"))
        start += count
    facts = {"names": [name for name, _ in note["parts"]], "length": ids.shape[1], "vocabulary": note["vocabulary"]}
    with store.temporary(".json") as path:
        path.write_text(json.dumps([calibration.digest, *(piece.digest for piece in pieces)]))
        return Output(store.put(path, "part_list"), pieces, facts)


@step(version=1, libraries=LIBRARIES, each=("parts",))
def decode_parts(store: Store, *, parts: list[Stored], tokenizer: TokenizerFiles) -> Iterator[Output]:
    """Each part as one text, for a tool that takes no ids."""
    encoder = loaded.encoder(tokenizer)
    for part in parts:
        ids = read_rows(store.path(part))
        # The tool puts a BOS of its own first. After one of ours, every later row would be a token out of place.
        has_bos = encoder.bos in encoder.prefix and bool((ids[:, 0] == encoder.bos).any())
        with store.temporary(".txt") as path:
            path.write_bytes("".join(encoder.decode([ids.ravel()[int(has_bos) :]])).encode())
            yield Output(store.put(path, "part_text"))
