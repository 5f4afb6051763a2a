"""The steps that run llama.cpp. Those that make a model give its files as pieces, and describe it in their facts."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lossbook.store.artifacts import Outside, Stored
from lossbook.store.errors import InputError
from lossbook.store.exports import clone, require_room
from lossbook.store.folder import Store
from lossbook.store.steps import Output, step
from lossbook.store.weights import work_folder
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.placement import ToolRun
from lossbook.tasks.quantizers.llama_cpp import converter, header, programs
from lossbook.tasks.quantizers.llama_cpp.labels import without_folders
from lossbook.tasks.quantizers.models import least_bytes, linked_folder, path_of, put_model
from lossbook.tasks.quantizers.tool import Pairs, Tool
from lossbook.tasks.steps.sets import read_rows


@step(version=1)
def convert_to_gguf(store: Store, *, base: ModelFiles, beside: Outside, tool: Tool, how: ToolRun) -> Output:
    require_room(store.root, min(base.size, 2 * (base.parameters or 0)), f"{base.name} as a GGUF file")
    with work_folder(store) as work:
        path = converter.convert(tool, linked_folder(base, beside, work), base.checkpoint_dtype, work, how)
        return put_model(store, path, work, base, tool.name)


@step(version=1, each=("texts", "parts"))
def measure_importance(
    store: Store, *, texts: list[Stored], parts: list[Stored], base: ModelFiles, tool: Tool, head: bool, how: ToolRun
) -> Iterator[Output]:
    """The importance matrix of each part. Its facts say how much of the part's ids the tool made of its text."""
    import numpy as np

    from lossbook.tasks.calibration.exports import come_back

    for text, part in zip(texts, parts, strict=True):
        with work_folder(store) as work:
            ids, model = read_rows(store.path(part)), path_of(base)
            matrix = programs.measure(tool, model, store.path(text).read_bytes(), ids.shape, head, work, how)
            facts = programs.unseen_experts(matrix) | {"rows": len(ids), "tokens": ids.size}
            if (theirs := programs.tokens_read(tool, model, work, how)) is not None:
                facts |= come_back(ids, np.array(theirs[: ids.size], np.int32))
            output = Output(store.put(matrix, "importance"), facts=facts)
        yield output


@step(version=1)
def merge_importance(store: Store, *, parts: list[Stored], base: ModelFiles, tool: Tool, how: ToolRun) -> Output:
    with work_folder(store) as work:
        matrix = programs.merge(tool, path_of(base), [store.path(part) for part in parts], work, how)
        facts = programs.unseen_experts(matrix)
        return Output(store.put(matrix, "importance"), facts=facts)


@step(version=1)
def import_importance(store: Store, *, file: Outside, base: ModelFiles) -> Output:
    """Somebody else's matrix, if it is one for a model of this shape."""
    from lossbook.tasks.engines.gguf_reader import Reader

    path = file.hashed[0].path
    try:
        matrix = Reader(path)
        datasets, chunks = (matrix.fields[f"imatrix.{key}"].contents() for key in ("datasets", "chunk_count"))
        sums = {one.name.removesuffix(".in_sum2"): one for one in matrix.tensors if one.name.endswith(".in_sum2")}
    except (ValueError, LookupError):
        sums = {}
    if not sums:
        raise InputError(
            f"{path.name} is not a whole importance matrix in the GGUF format. Convert an older .dat file: "
            f"{programs.IMATRIX} -m MODEL.gguf --in-file {path.name} -o imatrix.gguf"
        )
    shapes = {one.name: one.shape.tolist() for part in _parts(base) for one in Reader(part).tensors}
    shapes.setdefault("output.weight", shapes.get("token_embd.weight", [0, 0]))  # a tied head
    for name, one in sums.items():
        width, _, *experts = shapes.get(name, [0, 0])
        if one.n_elements != width * math.prod(experts):
            raise InputError(f"{path.name} is for another model: its {name} does not fit {base.name}. Give its own.")
    facts = programs.unseen_experts(path) | {"dataset": without_folders([*datasets, ""][0]), "chunks": chunks}
    with store.temporary(".gguf") as copy:
        clone(path, copy)
        return Output(store.put(copy, "importance"), facts=facts)


@step(version=1)
def label_importance(store: Store, *, importance: Stored, labels: dict[str, Any]) -> Output:
    with store.temporary(".gguf") as path:
        header.relabel(store.path(importance), path, labels)
        return Output(store.put(path, "importance"))


@step(version=1)
def label_gguf(store: Store, *, model: ModelFiles, labels: dict[str, Any]) -> Output:
    """The same tensors, with these entries in the header."""
    require_room(store.root, model.size, f"{model.name} with its metadata")
    with work_folder(store) as work:
        header.relabel(path_of(model), work / "out.gguf", labels)
        return put_model(store, work / "out.gguf", work, model, "lossbook")


@step(version=1)
def quantize_gguf(
    store: Store,
    *,
    base: ModelFiles,
    importance: Stored | None,
    tool: Tool,
    scheme: str,
    tensor_types: Pairs,
    options: dict[str, Any],
    how: ToolRun,
) -> Output:
    require_room(store.root, least_bytes(base, scheme), f"{base.name} as {scheme}")
    files = _parts(base)
    programs.check_types(files, tensor_types, options)
    with work_folder(store) as work:
        matrix = store.path(importance) if importance else None
        if matrix:
            for option in options.keys() & programs.FILTERS:
                programs.check_filter(option, options[option], matrix)
        path, warnings = programs.quantize(tool, files, scheme, matrix, tensor_types, options, work, how)
        return put_model(store, path, work, base, programs.QUANTIZE, warnings)


def _parts(base: ModelFiles) -> list[Path]:
    """It may be split. The first part comes first."""
    parts = [file.path for file in base.hashed if file.path.suffix.lower() == ".gguf"]
    return list(dict.fromkeys([path_of(base), *parts]))
