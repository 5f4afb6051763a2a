"""The steps that choose each tensor's type for a size, and judge the result. Each keeps its answer as JSON."""

import json
from dataclasses import asdict
from functools import partial
from typing import Any

from lossbook.store.artifacts import Stored
from lossbook.store.errors import InputError
from lossbook.store.folder import Store
from lossbook.store.steps import Output, step
from lossbook.store.weights import work_folder
from lossbook.tasks.models import loaded
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.placement import Placement, ToolRun
from lossbook.tasks.quantizers.llama_cpp import programs
from lossbook.tasks.quantizers.llama_cpp.mixes import Mixes, find_mixes
from lossbook.tasks.quantizers.models import path_of
from lossbook.tasks.quantizers.tool import Pairs, Tool
from lossbook.tasks.steps.sets import read_rows


def read_json(store: Store, artifact: Stored) -> Any:
    return json.loads(store.path(artifact).read_bytes())


def _put_json(store: Store, value: object, kind: str) -> Stored:
    with store.temporary(".json") as path:
        path.write_text(json.dumps(value))
        return store.put(path, kind)


@step(version=1)
def list_mixes(
    store: Store,
    *,
    base: ModelFiles,
    importance: Stored,
    tool: Tool,
    tensor_types: Pairs,
    options: dict[str, Any],
    how: ToolRun,
) -> Output:
    programs.check_types([path_of(base)], tensor_types, options)
    with work_folder(store) as work:
        mixes = find_mixes(tool, path_of(base), store.path(importance), tensor_types, options, work, how)
    return Output(_put_json(store, asdict(mixes), "mixes"))


@step(version=1)
def list_candidates(store: Store, *, mixes: Stored, importance: Stored) -> Output:
    """The types that each free tensor can take."""
    from lossbook.tasks.engines.gguf_reader import Reader
    from lossbook.tasks.quantizers.llama_cpp.candidates import types_for

    known, matrix = Mixes(**read_json(store, mixes)), {one.name for one in Reader(store.path(importance)).tensors}
    found = {name: types_for(name, known.shapes[name][0], matrix) for name in known.free}
    return Output(_put_json(store, found, "candidates"))


@step(version=1, libraries=("transformers",))
def measure_sensitivity(
    store: Store,
    *,
    model: ModelFiles,
    converted: ModelFiles,
    mixes: Stored,
    importance: Stored,
    calibration: Stored,
    tool: Tool,
    dtype: str,
    placement: Placement,
    how: ToolRun,
) -> Output:
    """By tensor and type: the KL that quantizing that tensor alone is predicted to add. It serves every budget."""
    import torch

    from lossbook.store import progress
    from lossbook.tasks.engines.gguf_reader import Reader
    from lossbook.tasks.engines.transformers.sensitivity import predicted_kl
    from lossbook.tasks.engines.transformers.weight_rows import FileTensor, find_rows
    from lossbook.tasks.quantizers.llama_cpp.candidates import row_errors, values_of

    free, ids = set(read_json(store, mixes)["free"]), read_rows(store.path(calibration))
    tensors = {one.name: one for one in Reader(path_of(converted)).tensors if one.name in free}
    wanted = {
        name: FileTensor(one.shape.tolist(), partial(values_of, one, slice(None))) for name, one in tensors.items()
    }
    loaded.models.get().free()
    with torch.inference_mode(False), torch.enable_grad(), loaded.precision_for(model), work_folder(store) as work:
        module = loaded.module(model, dtype, placement)
        if not (rows := find_rows(module, wanted)):
            raise InputError(
                f"No tensor that llama.cpp can quantize has the values of a weight of {model.name}, so no type can be "
                "chosen. Give --scheme in place of --size."
            )
        errors_of = partial(row_errors, tool, tensors, matrix=store.path(importance), work=work, how=how)
        found = predicted_kl(module, rows, ids, errors_of, name=model.name, on_row=partial(progress.advance, 0))
    return Output(_put_json(store, found, "sensitivities"), facts={"tensors": len(found), "tokens": ids.size})


@step(version=1)
def choose_types(store: Store, *, mixes: Stored, sensitivities: Stored, room: int) -> Output:
    """The types with the least predicted KL, for the tensors that are free and measured, in `room` bytes."""
    from lossbook.tasks.quantizers.knapsack import solve

    known, predicted = Mixes(**read_json(store, mixes)), read_json(store, sensitivities)
    names = [name for name in known.free if name in predicted]
    options = [[(known.tensor_bytes(name, kind), kl) for kind, kl in predicted[name].items()] for name in names]
    chosen = {name: list(predicted[name])[index] for name, index in zip(names, solve(options, room), strict=True)}
    return Output(_put_json(store, chosen, "tensor_types"))


@step(version=1)
def judge_types(store: Store, *, divergences: list[Stored], sources: int) -> Output:
    """`divergences` are model by model, each on all the sources. The first model is held against each other."""
    import numpy as np

    from lossbook.tasks.formats.tables import table_rows
    from lossbook.tasks.scoring.paired_kl import paired_kl

    units = [np.array([(one["tokens"], one["kl_sum"]) for one in table_rows(store, kl)]) for kl in divergences]
    models = [units[start : start + sources] for start in range(0, len(units), sources)]
    models = [[*by_source, np.concatenate(by_source)] for by_source in models]
    figures = [[paired_kl(*pair) for pair in zip(models[0], model, strict=True)] for model in models]
    return Output(_put_json(store, figures, "paired_kl"), facts={"figures": figures})
