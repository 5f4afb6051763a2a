"""What came of a run."""

import logging
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from lossbook.catalog.results import Result
from lossbook.flows.plan import PlannedJob
from lossbook.flows.verdicts import Problem
from lossbook.store.errors import LossbookError
from lossbook.store.folder import Store
from lossbook.store.formatting import visible
from lossbook.store.records import Record
from lossbook.store.runs import Entry

log = logging.getLogger("lossbook")


@dataclass(frozen=True, kw_only=True)
class Outcome:
    command: str
    run_id: str
    store: Store
    computed: int  # steps; in a dry run, those that are sure to be computed
    cached: int
    entries: list[Entry] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)  # of those entries that are rows of a view
    records: dict[str, Record] = field(default_factory=dict)  # by id
    plan: list[PlannedJob] | None = None  # of a dry run
    notes: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)  # new ones first; any fails the flow
    accepted: list[LossbookError] = field(default_factory=list)  # why some models have no result
    is_gated: bool = False  # whether it held some result to a limit
    delivered: Any = None  # what the pipeline made of the published results

    @property
    def failures(self) -> list[LossbookError]:
        return [problem.error for problem in self.problems if problem.error]

    @property
    def limits_exceeded(self) -> list[str]:
        return [problem.text for problem in self.problems if not problem.error]

    @property
    def is_news(self) -> bool:
        return bool(self.computed) or any(problem.is_new for problem in self.problems)

    @cached_property
    def breaches(self) -> set[str | None]:
        """The slots of the results that are beyond a limit, unless that was accepted."""
        return {problem.slot for problem in self.problems if not problem.error}

    def of_kind(self, kind: str) -> list[Result]:
        return [result for result in self.results if result.entry.kind == kind]

    def record(self, result: Result) -> Record:
        return self.records[str(result.entry.record_id)]

    def summary(self, results: list[dict[str, Any]] | None = None) -> dict[str, Any]:
        """What `--json` prints and a public flow returns."""
        rows = [result.row for result in self.results] if results is None else results
        rows = [row | {"scored_at": row["scored_at"].isoformat()} if "scored_at" in row else row for row in rows]
        summary = {"steps": {"computed": self.computed, "cached": self.cached}, "results": rows}
        if self.plan is not None:
            summary["jobs"] = [{"job": job.job, "state": job.state, "reason": job.reason} for job in self.plan]
            summary["plan"] = [asdict(step) for job in self.plan for step in job.steps]
        return summary

    def or_raise(self) -> "Outcome":
        """For Python callers, who get notes through the log and failures as exceptions."""
        for note in self.notes:
            log.warning(visible(note))
        if failures := [*self.failures, *self.accepted]:  # the caller expects a result for each model
            raise failures[0]
        return self
