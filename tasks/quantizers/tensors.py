"""A tool's result, held against its base: no tensor goes missing unnamed, and no scale is left unset."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lossbook.store.errors import InputError
from lossbook.tasks.engines.transformers.extras import extra_kind
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.weights import NOT_PARAMETERS

HEAD = re.compile(r"(?:^|\.)(?:lm_head|embed_out|output_layer)\.weight$|^(?:model\.)?(?:output|head)\.weight$")
LAYER = re.compile(r"^.*?\.(\d+)\.")
WRAPPERS = ("model", "language_model", "transformer")  # which transformers adds, drops and swaps as it saves
SCALE = re.compile(r"[._]scales?$")
LARGEST_SCALE = 1e30
PACKED_BITS = {"I32": 32, "U32": 32, "U8": 8, "I8": 8}


@dataclass(frozen=True)
class Tensor:
    file: Path
    name: str
    size: int  # elements
    room: int  # the most weights that it can hold, if they are packed


def tensors_of(model: ModelFiles) -> list[Tensor]:
    """From the headers of its files, without masks, rotary tables and scales."""
    files = [*(file.path for file in model.hashed), *(model.folder / name for name, _ in model.stored)]
    return _weights_in(dict.fromkeys(files))


def check_result(base: ModelFiles, result: ModelFiles, files: list[Path]) -> list[str]:
    """Refuse a result that cannot be right, and return a warning for each kind of tensor that it lacks."""
    _check_scales(files)
    given = tensors_of(base)
    missing = _missing(given, _weights_in(files), _gguf_names(result) if result.gguf_file else lambda _: None)
    if head := own_head(given, among=missing):
        raise InputError(
            f"It lacks {head}, which in {base.name} is not tied to the embedding, so it would be another model"
        )
    kinds: dict[str | None, list[str]] = defaultdict(list)
    for tensor in missing:
        if not HEAD.search(tensor.name):
            kinds[extra_kind(tensor.name, {})].append(tensor.name)
    return [
        f"it lacks {len(names):,} of its base's tensors{f' ({kind})' if kind else ''}: {listed_names(names)}."
        for kind, names in kinds.items()
    ]


def own_head(tensors: list[Tensor], *, among: list[Tensor]) -> str | None:
    """The name of a head that is no mere copy of the embedding."""
    for head in (one for one in among if HEAD.search(one.name)):
        alike = [one for one in tensors if one.size == head.size and one != head and not LAYER.match(one.name)]
        if not any(_values(one).equal(_values(head)) for one in alike):
            return head.name
    return None


def _missing(given: list[Tensor], made: list[Tensor], in_gguf: Callable[[str], str | None]) -> list[Tensor]:
    """Tools rename, pack, split and stack tensors. What cannot be paired by name must fit into its layer's rest."""
    spare = {_plain(one.name): one for one in made}
    unpaired = [one for one in given if not spare.pop(_plain(in_gguf(one.name) or ""), None)]
    unpaired = [one for one in unpaired if not spare.pop(_plain(one.name), None)]
    room: dict[str | None, int] = defaultdict(int)
    for tensor in spare.values():
        room[_layer(tensor)] += tensor.room
    missing = []
    # What a tool is likeliest to drop comes last.
    for tensor in sorted(unpaired, key=lambda one: (bool(extra_kind(one.name, {})), bool(HEAD.search(one.name)))):
        if tensor.size <= room[_layer(tensor)]:
            room[_layer(tensor)] -= tensor.size
        else:
            missing.append(tensor)
    return missing


def _plain(name: str) -> str:
    unpacked = re.sub(r"\.(?:weight_packed|qweight)$", ".weight", name)
    return ".".join(part for part in unpacked.split(".") if part not in WRAPPERS)


def _layer(tensor: Tensor) -> str | None:
    found = LAYER.match(tensor.name)
    return found[1] if found else None


def listed_names(names: list[str]) -> str:
    """With each number as N, so that all layers are named in a few words."""
    patterns = defaultdict(list)
    for name in sorted(names):
        patterns[re.sub(r"\.\d+\.", ".N.", name)].append(name)
    return ", ".join(pattern if len(alike) > 1 else alike[0] for pattern, alike in patterns.items())


def _gguf_names(model: ModelFiles) -> Callable[[str], str | None]:
    """llama.cpp's name for a checkpoint's tensor, as far as the `gguf` package knows the architecture."""
    import gguf

    kinds = [kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == model.architecture]
    if not kinds or kinds[0] not in gguf.MODEL_TENSORS:
        return lambda _: None
    names = gguf.get_tensor_name_map(kinds[0], 256)  # more layers than any model has
    return lambda name: names.get_name(name.replace("language_model.", ""), try_suffixes=(".weight", ".bias"))


def _weights_in(files: Iterable[Path]) -> list[Tensor]:
    return [one for file in files for one in tensors_in(file) if not NOT_PARAMETERS.search(one.name)]


def tensors_in(file: Path) -> Iterator[Tensor]:
    if file.suffix.lower() == ".gguf":
        from lossbook.tasks.engines.gguf_reader import Reader

        for one in Reader(file).tensors:
            yield Tensor(file, one.name, int(one.n_elements), int(one.n_elements))
    elif file.suffix == ".safetensors":
        with _opened(file, "numpy") as content:
            for name in content.keys():  # noqa: SIM118 (it is no dict)
                part = content.get_slice(name)
                size = math.prod(part.get_shape())
                yield Tensor(file, name, size, size * PACKED_BITS.get(part.get_dtype(), 1))
    elif file.match("pytorch_model*.bin"):
        for name, tensor in _unpickled(file, "meta").items():
            yield Tensor(file, name, tensor.numel(), tensor.numel() * (1 if tensor.is_floating_point() else 32))


def _values(tensor: Tensor) -> Any:
    import torch

    if tensor.file.suffix == ".safetensors":
        with _opened(tensor.file, "pt") as content:
            return content.get_tensor(tensor.name)
    if tensor.file.suffix == ".bin":
        return _unpickled(tensor.file, "cpu")[tensor.name]
    from lossbook.tasks.engines.gguf_reader import Reader

    return torch.tensor(next(one.data for one in Reader(tensor.file).tensors if one.name == tensor.name))


def _opened(file: Path, framework: str) -> Any:
    import safetensors

    return safetensors.safe_open(file, framework)


def _unpickled(file: Path, device: str) -> Any:
    import torch

    return torch.load(file, map_location=device, weights_only=True)


def _check_scales(files: list[Path]) -> None:
    """A layer that calibration never reaches keeps whatever was in memory, which may be all zeros."""
    scales = (
        one for file in files if file.suffix == ".safetensors" for one in tensors_in(file) if SCALE.search(one.name)
    )
    for scale in scales:
        if not (values := _values(scale)).is_floating_point():
            continue
        values = values.float().abs()
        if not (values < LARGEST_SCALE).all() or (scale.name.endswith(".weight_scale") and not values.any()):
            raise InputError(
                f"Its {scale.name} was never set (it has {values.max():g}), as for a layer that text does not reach. "
                "Have the tool leave that layer, as with llm-compressor's --tool-option ignore=NAME"
            )
