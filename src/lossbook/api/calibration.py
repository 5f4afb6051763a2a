"""`calibrate`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Unpack

from lossbook.api.calls import InMemory, outcome_of, typed
from lossbook.api.display import Displayed
from lossbook.flows.options.declare import check_least, listed
from lossbook.flows.options.groups import CalibOptions, Spec, Tokenizer
from lossbook.flows.pipelines.calib import calib_pipeline
from lossbook.flows.process_globals import restore_globals
from lossbook.store.errors import InputError
from lossbook.store.exports import HeldObject

if TYPE_CHECKING:
    import datasets
    import torch
    from numpy.typing import NDArray


@dataclass(frozen=True, kw_only=True)
class CalibrationSet(Displayed):
    """A row of the view `calibrations`, with the ids in several forms. It is a path too, so `evaluate` takes it."""

    name: str
    recipe: str
    tokenizer: str
    rows: int
    length: int
    digest: str
    parts: list[dict[str, Any]]
    exports: list[dict[str, Any]]
    overlaps: list[dict[str, Any]]  # rows of `calibration_overlaps`, for the sources given as `overlap`
    path: Path  # `out`, or else the store's own read-only file
    cached: bool
    warnings: list[str] = field(default_factory=list, hash=False)

    _hidden = "parts exports digest"
    _held: ClassVar[HeldObject | None] = None  # no field: the bytes that `calibrate` checked

    def __fspath__(self) -> str:
        if self._held:
            self._held.restore(self.path)
        return str(self.path)

    def __len__(self) -> int:
        return self.rows

    @restore_globals()
    def tensor(self, device: "torch.device | str | None" = None) -> "torch.Tensor":
        """The ids as int64, of shape [rows, length]."""
        import torch

        return torch.tensor(self._ids(), device=device)

    @restore_globals()
    def lists(self) -> list[list[int]]:
        rows: list[list[int]] = self._ids().tolist()
        return rows

    @restore_globals()
    def dataset(self) -> "datasets.Dataset":
        """With the columns `input_ids` and `attention_mask`, as llm-compressor and GPTQModel take them."""
        import datasets
        import numpy as np

        ids = np.array(self._ids())
        return datasets.Dataset.from_dict({"input_ids": ids, "attention_mask": np.ones_like(ids)})

    @restore_globals()
    def batches(self, size: int = 1, device: "torch.device | str | None" = None) -> "Iterator[dict[str, torch.Tensor]]":
        """Up to `size` rows at a time, in order, ready for `model(**batch)`."""
        import torch

        check_least("size", size, 1)
        ids = self._ids()
        tensors = (torch.tensor(ids[start : start + size], device=device) for start in range(0, self.rows, size))
        return ({"input_ids": rows, "attention_mask": torch.ones_like(rows)} for rows in tensors)

    def _ids(self) -> "NDArray[Any]":
        from safetensors.numpy import load

        return load(self._held.content if self._held else self.path.read_bytes())["input_ids"]


def calibrate(
    recipe: Spec, tokenizer: Tokenizer, *, dataset: str | None = None, **options: Unpack[CalibOptions]
) -> CalibrationSet:
    """Build a calibration set from a built-in recipe's name or a TOML file.

    The options are those of `lossbook calib`, with underscores: `data=...`, `rows=128`, `out="set.safetensors"`.
    `exports` maps tools to files, as in `{"imatrix": "set.txt"}`, and `overlap` is a source or a list of them.
    """
    out = options.get("out")
    target = Path(out).expanduser().absolute() if out else None

    with InMemory() as objects:
        given: dict[str, Any] = {**options, "overlap": list(map(objects.data, listed(options.get("overlap"))))}
        if (data := options.get("data")) is not None:
            given["data"] = objects.data(data, dataset)
        elif dataset is not None:
            raise InputError("dataset is a name for data, and no data was given. Drop it.")
        outcome = outcome_of(calib_pipeline, recipe, objects.tokenizer(tokenizer), hand_out=True, **given)
    (result,), held = outcome.of_kind("calibration"), outcome.delivered
    found = typed(
        CalibrationSet, result, path=target or held.path, overlaps=[one.row for one in outcome.of_kind("overlap")]
    )
    object.__setattr__(found, "_held", held)
    return found
