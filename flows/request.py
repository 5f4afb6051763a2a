"""What a command asks for, and what came of it."""

import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lossbook.catalog.results import Result
from lossbook.flows.inputs import Inputs
from lossbook.flows.options.groups import RunOptions
from lossbook.flows.planner import PlannedStep
from lossbook.flows.runner import Job
from lossbook.flows.terminal import visible
from lossbook.store.errors import InputError, LossbookError, refuse_secrets
from lossbook.store.folder import Store
from lossbook.store.records import Record
from lossbook.store.runs import Entry

log = logging.getLogger("lossbook")


@dataclass(frozen=True, kw_only=True)
class Outcome:
    run_id: str
    store: Store
    computed: int  # steps; in a dry run, those that are sure to be computed
    cached: int
    entries: list[Entry] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)  # of those entries that are rows of a view
    records: dict[str, Record] = field(default_factory=dict)  # by id
    plan: list[PlannedStep] | None = None  # of a dry run
    notes: list[str] = field(default_factory=list)
    failures: list[LossbookError] = field(default_factory=list)
    breaches: dict[str, list[str]] = field(default_factory=dict)  # the limits that were exceeded, by slot
    delivered: Any = None  # what the request's `deliver` returned

    @property
    def limits_exceeded(self) -> list[str]:
        return [text for texts in self.breaches.values() for text in texts]

    @property
    def problems(self) -> list[str]:
        """Either kind fails the flow, so that Prefect's automations can act on it."""
        return [*map(str, self.failures), *self.limits_exceeded]

    def of_kind(self, kind: str) -> list[Result]:
        return [result for result in self.results if result.entry.kind == kind]

    def record(self, result: Result) -> Record:
        return self.records[str(result.entry.record_id)]

    def summary(self, results: list[dict[str, Any]] | None = None) -> dict[str, Any]:
        """What `--json` prints and a public flow returns."""
        rows = [result.row for result in self.results] if results is None else results
        plan = {} if self.plan is None else {"plan": [asdict(step) for step in self.plan]}
        return {"steps": {"computed": self.computed, "cached": self.cached}, "results": rows, **plan}

    def or_raise(self) -> "Outcome":
        """For Python callers, who get notes through the log and failures as exceptions."""
        for note in self.notes:
            log.warning(visible(note))
        if self.failures:
            raise self.failures[0]
        return self


@dataclass(frozen=True, kw_only=True)
class Request:
    command: str
    options: RunOptions  # and the command's others
    jobs: Callable[[Inputs], Iterable[Job]]
    arguments: dict[str, Any] = field(default_factory=dict)  # only to be shown
    base: Path = field(default_factory=Path.cwd)  # of relative paths
    # Writes or returns what is made from the published results, while their objects are still safe from `gc`.
    deliver: Callable[[Outcome], Any] | None = None

    def __post_init__(self) -> None:
        refuse_secrets(self.arguments)
        if self.options.get("dask") and self.options.get("workers"):
            raise InputError("--dask joins a cluster and --workers starts one. Give only one of them.")

    @property
    def parameters(self) -> dict[str, Any]:
        """As Prefect shows them with the flow run."""
        return {name: _shown(value) for name, value in {**self.arguments, **self.options}.items() if value is not False}


def _shown(value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        return [_shown(item) for item in (value.values() if isinstance(value, dict) else value)]
    if isinstance(value, int | float):
        return value
    text = os.fspath(value) if isinstance(value, os.PathLike) else getattr(value, "name", value)
    return str(text).encode(errors="replace").decode()  # a file's name need not be UTF-8
