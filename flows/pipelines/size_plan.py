"""For a size: the type of each tensor, and the stock mixes that this choice must beat."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from lossbook.flows.pipelines.quantization import Quantization
from lossbook.flows.pipelines.scores import Evaluation
from lossbook.flows.pipelines.sets import NamedSet
from lossbook.flows.run import Run
from lossbook.store.errors import InputError
from lossbook.store.formatting import size
from lossbook.tasks.quantizers.llama_cpp import programs
from lossbook.tasks.quantizers.llama_cpp.mixes import Mixes, Types
from lossbook.tasks.quantizers.llama_cpp.quantizer import prepare
from lossbook.tasks.quantizers.llama_cpp.size_steps import (
    choose_types,
    list_candidates,
    list_mixes,
    measure_sensitivity,
    read_json,
)
from lossbook.tasks.quantizers.tool import Pairs

Sensitivities = Mapping[str, Mapping[str, float]]  # by tensor and type
Candidates = Mapping[str, Iterable[str]]  # the types of each tensor that is to be chosen
CLOSE = 1.2  # predictions that are within this ratio cannot tell which stock mix is the stronger


@dataclass(frozen=True, kw_only=True)
class SizePlan:
    budget: int  # bytes
    scheme: str  # whose types the tensors keep that were not chosen
    chosen: Types
    unmatched: list[str]
    rivals: list[str]
    stock: Mapping[str, Types]  # by scheme
    sensitivities: Sensitivities


def plan_for(
    run: Run, quantization: Quantization, calibration: NamedSet, reference: Evaluation, asked: int | str
) -> SizePlan:
    """`asked` is a number of bytes, or a scheme. `reference` says how the base is run."""
    steps, setup, store = quantization.steps(run), quantization.setup, run.cache.store
    prepared = prepare(steps, setup, quantization.rows_of(run, calibration))
    assert prepared.importance
    common: dict[str, Any] = {"importance": prepared.importance.matrix, "tool": setup.tool, "how": steps.how}
    listing = partial(list_mixes, base=prepared.gguf, **common)
    plain = run.step(listing(tensor_types=(), options={})).output
    held = run.step(listing(tensor_types=setup.tensor_types, options=prepared.options)).output
    mixes, labels = Mixes(**read_json(store, held)), {**(setup.labels or {}), **prepared.importance.labels}
    schemes = [scheme for scheme in mixes.stock if scheme not in programs.FLOATS]

    def stock_bytes(types: Types, scheme: str, own: Pairs = ()) -> int:
        is_blind = programs.calibration_use(scheme, own, setup.options) == "ignored"
        return mixes.file_bytes(types, (setup.labels or {}) if is_blind else labels)

    def fixed_bytes(scheme: str, free: Candidates) -> int:
        return mixes.file_bytes({name: kind for name, kind in mixes.stock[scheme].items() if name not in free}, labels)

    def leanest(free: Candidates) -> str:
        """The scheme that leaves most room for these tensors. Raises if not even that leaves enough."""
        if not free:
            raise InputError("--tensor-type holds every tensor that could be chosen. Give --scheme in place of --size.")
        scheme = min(schemes, key=partial(fixed_bytes, free=free))
        least = fixed_bytes(scheme, free) + sum(min(map(partial(mixes.tensor_bytes, one), free[one])) for one in free)
        if least > budget:
            raise InputError(
                f"Nothing fits in {size(budget)}. The smallest file that {quantization.base.name} can give has "
                f"{least:,} bytes ({size(least)}). Give at least --size {least}."
            )
        return scheme

    budget = asked if isinstance(asked, int) else stock_bytes(read_json(store, plain)["stock"][asked], asked)
    candidates = run.step(list_candidates(mixes=held, importance=prepared.importance.matrix)).output
    leanest(read_json(store, candidates))  # before the long step. Only that finds the tensors that match no weight.

    measured = run.step(
        measure_sensitivity(
            model=reference.model,
            converted=prepared.gguf,
            mixes=plain,
            calibration=calibration.rows,
            dtype=reference.dtype,
            placement=reference.placement,
            **common,
        )
    ).output
    sensitivities = read_json(store, measured)
    free = {name: sensitivities[name] for name in mixes.free if name in sensitivities}
    sizes = {scheme: stock_bytes(mixes.stock[scheme], scheme, setup.tensor_types) for scheme in schemes}
    fitting = {
        scheme: mixes.stock[scheme] for scheme in sorted(sizes, key=sizes.__getitem__) if sizes[scheme] <= budget
    }
    predicted = _predicted(fitting, free)
    scheme = [leanest(free), *predicted][-1]
    chosen = run.step(choose_types(mixes=held, sensitivities=measured, room=budget - fixed_bytes(scheme, free)))
    best = sorted(predicted, key=predicted.__getitem__)[:2]
    rivals = [asked, scheme, *(one for one in best if predicted[one] <= CLOSE * predicted[best[0]])]
    return SizePlan(
        budget=budget,
        scheme=scheme,
        chosen=read_json(store, chosen.output),
        unmatched=[name for name in mixes.free if name not in free],
        rivals=[one for one in reversed(fitting) if one in rivals],
        stock=mixes.stock,
        sensitivities=sensitivities,
    )


def _predicted(mixes: Mapping[str, Types], free: Sensitivities) -> dict[str, float]:
    """The KL of each mix, but for those with older types that a newer one beats at their size, such as Q4_0."""
    return {
        scheme: sum(free[name][types[name]] for name in free)
        for scheme, types in mixes.items()
        if all(types[name] in free[name] for name in free)
    }
