"""What `--dry-run` says: for each job, whether it is cached, due and why, or waiting for another."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lossbook.catalog.results import current_bodies
from lossbook.store.cache import Cache
from lossbook.store.steps import Call

STATES = ("due", "waiting", "failed", "cached")


@dataclass
class JobProgress:
    """How far a job got on cached steps."""

    label: str
    slot: str | None = None  # the row that it was last at work on
    digests: dict[str, str] = field(default_factory=dict)  # of that row's inputs, by their names in its entry
    hits: Counter[str] = field(default_factory=Counter)  # by step
    misses: list[Call] = field(default_factory=list)
    unwritten: list[str] = field(default_factory=list)  # the files that a dry run left as they are
    waits_for: str | None = None
    has_failed: bool = False

    @property
    def is_stopped(self) -> bool:
        return bool(self.misses or self.waits_for)


@dataclass(frozen=True)
class PlannedStep:
    job: str
    step: str
    state: Literal["cached", "would run", "may run"]
    count: int | None = None
    reason: str | None = None


@dataclass(frozen=True)
class PlannedJob:
    job: str
    state: Literal["cached", "due", "waiting", "failed"]
    reason: str | None
    steps: list[PlannedStep]  # up to the first that is missing


def plan_of(jobs: Sequence[JobProgress], cache: Cache) -> list[PlannedJob]:
    """A pipeline may ask for one thing twice, as a score and again as a reference. The one with more to do stands."""
    found: dict[str, PlannedJob] = {}
    for job in _planned(_told_apart(jobs), cache):
        found[job.job] = min(found.get(job.job, job), job, key=lambda one: STATES.index(one.state))
    return list(found.values())


def _told_apart(jobs: Sequence[JobProgress]) -> list[JobProgress]:
    """Jobs of one label that differ in an option are numbered. One that names no row counts as the first."""
    slots: defaultdict[str, dict[str, int]] = defaultdict(dict)
    numbered = []
    for job in jobs:
        number = slots[job.label].setdefault(job.slot, len(slots[job.label]) + 1) if job.slot else 1
        numbered.append(replace(job, label=f"{job.label} ({number})") if number > 1 else job)
    return numbered


def _planned(jobs: Sequence[JobProgress], cache: Cache) -> Iterator[PlannedJob]:
    last = current_bodies(cache.store, [job.slot for job in jobs if job.slot and job.misses])
    counted: set[str] = set()  # a step that an earlier job would run is shared, and counts once
    makers: dict[tuple[str | None, str], str] = {}  # the first job that stopped at a step, on its way to a row
    for job in jobs:
        label = job.label
        steps = [PlannedStep(label, step, "cached", count) for step, count in job.hits.items() if count]
        first = next(iter(job.misses), None)
        if maker := job.waits_for or (first and makers.get((job.slot, first.key))):
            steps.append(PlannedStep(label, first.step.name if first else "", "may run", None, f"waiting for {maker}"))
            yield PlannedJob(label, "waiting", f"for {maker}", steps)
        elif first:
            makers[job.slot, first.key], keys = label, {call.key for call in job.misses}
            reason = cache.why_missing(first) or _change(job, last.get(job.slot or ""))
            steps.append(PlannedStep(label, first.step.name, "would run", len(keys - counted), reason))
            counted |= keys
            yield PlannedJob(label, "due", reason, steps)
        elif job.unwritten:
            yield PlannedJob(label, "due", f"it would write {' and '.join(dict.fromkeys(job.unwritten))}", steps)
        else:
            yield PlannedJob(label, "failed" if job.has_failed else "cached", None, steps)


def _change(job: JobProgress, last: dict[str, Any] | None) -> str:
    if last is None:
        return "it has not been asked for before" if job.slot else "it has not been made from these inputs"
    changed = [name.removesuffix("_digest") for name, digest in job.digests.items() if last.get(name) != digest]
    return f"the {' and the '.join(changed)} changed" if changed else "an option changed, or its result is gone"
