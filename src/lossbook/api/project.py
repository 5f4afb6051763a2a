"""`run`."""

from dataclasses import dataclass, field
from typing import Unpack

from lossbook.api.display import Displayed, Table
from lossbook.api.filters import Selection
from lossbook.api.scores import Comparison, Score, comparisons_of, scores_of
from lossbook.api.sweeps import Sweep, sweeps_of
from lossbook.flows.options.groups import Spec
from lossbook.flows.options.quantizers import RunProjectOptions
from lossbook.flows.pipelines.filter import selections_of
from lossbook.flows.process_globals import restore_globals
from lossbook.flows.project.pipeline import run_project


@dataclass(frozen=True, kw_only=True)
class Run(Displayed):
    """What came of a project's run."""

    run_id: str
    computed: int  # steps; in a dry run, those that are sure to be computed
    cached: int
    scores: list[Score]
    comparisons: list[Comparison]
    notes: list[str]
    failures: list[str]
    limits_exceeded: list[str]
    selections: list[Selection] = field(default_factory=list)
    sweeps: list[Sweep] = field(default_factory=list)


@restore_globals()
def run(path: Spec = "lossbook.toml", **options: Unpack[RunProjectOptions]) -> Run:
    """Bring a project up to date. The options are those of `lossbook run`, with underscores.

    A model that fails does not raise: it is in `failures`, and the others have their results.
    """
    outcome = run_project(path, **options)
    return Run(
        run_id=outcome.run_id,
        computed=outcome.computed,
        cached=outcome.cached,
        scores=scores_of(outcome),
        comparisons=comparisons_of(outcome),
        selections=Table(Selection(**one) for one in selections_of(outcome)),
        sweeps=sweeps_of(outcome),
        notes=outcome.notes,
        failures=[str(failure) for failure in outcome.failures],
        limits_exceeded=outcome.limits_exceeded,
    )
