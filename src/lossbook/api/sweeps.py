"""`sweep`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Unpack

from lossbook.api.calls import InMemory, outcome_of, typed
from lossbook.api.display import Displayed, Table
from lossbook.flows.options.declare import listed
from lossbook.flows.options.groups import Data, Spec
from lossbook.flows.options.sweeps import SweepOptions
from lossbook.flows.outcome import Outcome
from lossbook.flows.pipelines.sweep import sweep_pipeline


@dataclass(frozen=True, kw_only=True)
class Sweep(Displayed):
    """A row of the view `sweeps`."""

    _hidden = "builds"

    base: str
    tool: str
    scheme: str
    recipe: str
    dataset: str
    seeds: int
    kl_mean: float
    kl_sd: float | None
    kl_low: float | None
    kl_high: float | None
    perplexity: float
    size: int
    bits_per_weight: float | None
    verdict: str
    too_few_seeds: bool  # for a verdict
    engine: str
    within_limits: bool  # with every seed
    cached: bool
    builds: list[dict[str, Any]] = field(default_factory=list, hash=False)
    warnings: list[str] = field(default_factory=list, hash=False)


def sweep(
    base: Spec,
    tool: str,
    schemes: str | Sequence[str],
    recipes: Spec | Sequence[Spec],
    data: Data,
    *,
    dataset: str | None = None,
    **options: Unpack[SweepOptions],
) -> list[Sweep]:
    """Quantize with each scheme, recipe and seed, and compare with the base. The recipe "none" is no calibration.

    The options are those of `compare` and of the quantizer, with `seeds` and `drop_weights`.
    """
    with InMemory() as objects:
        grid, given = (listed(schemes), listed(recipes), [objects.data(data, dataset)]), objects.options(options)
        return sweeps_of(outcome_of(sweep_pipeline, base, tool, *grid, **given))


def sweeps_of(outcome: Outcome) -> list[Sweep]:
    over = {one.row["score_id"] for one in outcome.of_kind("comparison") if one.entry.slot in outcome.breaches}
    return Table(
        typed(Sweep, one, within_limits=over.isdisjoint(build["score_id"] for build in one.row["builds"]))
        for one in outcome.of_kind("sweep")
    )
