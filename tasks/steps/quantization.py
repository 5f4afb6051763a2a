"""Steps that run a quantizer. Those that make a model give its files as pieces, and describe it in their facts."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lossbook.store.artifacts import Outside, Stored
from lossbook.store.exports import clone, require_room
from lossbook.store.folder import Store
from lossbook.store.steps import Output, step
from lossbook.store.weights import work_folder
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.placement import ToolRun
from lossbook.tasks.quantizers import command, llama_cpp, llm_compressor
from lossbook.tasks.quantizers.models import least_bytes, linked_folder, path_of, put_model
from lossbook.tasks.quantizers.process import run_tool
from lossbook.tasks.quantizers.tool import Pairs, Tool
from lossbook.tasks.steps.sets import read_rows


@step(version=1)
def convert_to_gguf(store: Store, *, base: ModelFiles, beside: Outside, tool: Tool, how: ToolRun) -> Output:
    require_room(store.root, min(base.size, 2 * (base.parameters or 0)), f"{base.name} as a GGUF file")
    with work_folder(store) as work:
        path = llama_cpp.convert(tool, linked_folder(base, beside, work), base.checkpoint_dtype, work, how)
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
            matrix = llama_cpp.measure(tool, model, store.path(text).read_bytes(), ids.shape, head, work, how)
            facts = llama_cpp.unseen_experts(matrix) | {"rows": len(ids), "tokens": ids.size}
            if (theirs := llama_cpp.tokens_read(tool, model, work, how)) is not None:
                facts |= come_back(ids, np.array(theirs[: ids.size], np.int32))
            output = Output(store.put(matrix, "importance"), facts=facts)
        yield output


@step(version=1)
def merge_importance(store: Store, *, parts: list[Stored], base: ModelFiles, tool: Tool, how: ToolRun) -> Output:
    with work_folder(store) as work:
        matrix = llama_cpp.merge(tool, path_of(base), [store.path(part) for part in parts], work, how)
        facts = llama_cpp.unseen_experts(matrix)
        return Output(store.put(matrix, "importance"), facts=facts)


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
    parts = [file.path for file in base.hashed if file.path.suffix.lower() == ".gguf"]  # it may be split
    llama_cpp.check_types(list(dict.fromkeys([path_of(base), *parts])), tensor_types, options)
    with work_folder(store) as work:
        matrix = store.path(importance) if importance else None
        path, warnings = llama_cpp.quantize(tool, path_of(base), scheme, matrix, tensor_types, options, work, how)
        return put_model(store, path, work, base, llama_cpp.QUANTIZE, warnings)


@step(version=1)
def compress(
    store: Store,
    *,
    base: ModelFiles,
    beside: Outside,
    calibration: Stored | None,
    tool: Tool,
    scheme: str,
    options: dict[str, Any],
    how: ToolRun,
) -> Output:
    """With llm-compressor."""
    require_room(store.root, least_bytes(base, scheme), f"{base.name} as {scheme}")
    with work_folder(store) as work:
        job = {
            "base": linked_folder(base, beside, work).name,
            "rows": calibration and str(store.path(calibration)),
            "scheme": scheme,
            "options": options,
            "trust_remote_code": base.trust_remote_code,
        }
        path, warnings = llm_compressor.quantize(tool, job, work, how)
        return put_model(store, path, work, base, "llm-compressor", warnings)


@step(version=1)
def quantize_by_command(
    store: Store,
    *,
    base: ModelFiles,
    beside: Outside,
    calibration: list[Stored],
    forms: list[str],
    tool: Tool,
    scheme: str,
    options: dict[str, Any],
    how: ToolRun,
) -> Output:
    """`calibration` is the set in each of the `forms` that the arguments ask for."""
    with work_folder(store) as work:
        (out := work / "result" / "model").parent.mkdir()
        (scratch := work / "scratch").mkdir()
        values = options | {
            "base": path_of(base),
            "out": out,
            "work": scratch,
            "scheme": scheme,
            "threads": how.threads or os.cpu_count(),
        }
        for form, one in zip(forms, calibration, strict=True):
            values[form] = copy = work / f"{form}{Path(one.file).suffix}"
            clone(store.path(one), copy)  # the tool may write to it
        arguments = [tool.paths["program"], *(command.filled(argument, values) for argument in tool.arguments)]
        run_tool(tool.name, arguments, work, how, cwd=Path(tool.paths["folder"]))
        path = out if out.exists() else out.with_suffix(".gguf")
        return put_model(store, path, work, base, tool.name, list(command.folder_warnings(tool)))
