"""Running jobs without computing: the cache check, and the plan that `--dry-run` prints.

A step that is missing gets a pending record, and the job goes on. From there to the end of its branch, arguments may
rest on stand-ins, so nothing more is looked up, and each step is one that may run.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from lossbook.catalog.results import current_bodies
from lossbook.flows.runner import Job, Runner
from lossbook.store.artifacts import NamedFiles, Stored
from lossbook.store.cache import Cache
from lossbook.store.exports import is_copy, is_model_copy
from lossbook.store.records import Record
from lossbook.store.runs import Entry
from lossbook.store.steps import Call

T = TypeVar("T")
PENDING = Stored(kind="pending", digest="pending", file="", size=0)


@dataclass(frozen=True)
class PlannedStep:
    job: str
    step: str
    state: Literal["cached", "would run", "may run"]  # a later step runs only if its inputs turn out to differ
    count: int | None = None
    reason: str | None = None


@dataclass
class JobPlan:
    hits: Counter[str] = field(default_factory=Counter)  # by step
    misses: list[Call] = field(default_factory=list)
    guesses: list[Call] = field(default_factory=list)


class Planner(Runner):
    def __init__(self, cache: Cache, *, dry_run: bool) -> None:
        super().__init__(cache)
        self.plans: dict[Job, JobPlan] = {}
        self._dry_run, self._guessing = dry_run, False

    @property
    def unfinished(self) -> dict[Job, JobPlan]:
        return {job: plan for job, plan in self.plans.items() if plan.misses or plan.guesses}

    def each(self, call: Call) -> list[Record]:
        plan, calls = self.plans[self.job], call.split()
        if self._guessing or PENDING in call.stored_inputs:
            self._guessing, records = True, [_pending(call)] * len(calls)
            plan.guesses += (missing := [call])
        else:
            self._look_up(calls)
            records = [self._find(one) or _pending(one) for one in calls]
            if missing := [one for one, record in zip(calls, records, strict=True) if record.pending]:
                self.unusable.refuse(call)
            plan.misses += missing
            plan.hits += {call.step.name: len(calls) - len(missing)}
            self._guessing = bool(missing)
        self._expect({artifact for one in missing for artifact in one.stored_inputs})
        return records

    def has(self, call: Call) -> bool:
        return not self._guessing and super().has(call)

    def look_up(self, *calls: Call) -> None:
        if not (self._guessing or PENDING in calls[0].stored_inputs):
            super().look_up(*calls)

    def gather(self, branches: Iterable[Callable[[], T]]) -> list[T]:
        results, before, after = [], self._guessing, self._guessing
        for branch in branches:
            results.append(branch())
            self._guessing, after = before, after or self._guessing
        self._guessing = after
        return results

    def need(self, *artifacts: Stored) -> None:
        if self._dry_run:  # it sets nothing aside, and fetches nothing
            self._expect(artifacts)
        else:
            super().need(*(artifact for artifact in artifacts if artifact != PENDING))

    def export(self, artifact: Stored, target: Path) -> None:
        if artifact != PENDING and not self._dry_run:
            super().export(artifact, target)
        elif artifact == PENDING or not is_copy(artifact, target):
            self.need(artifact)
            super().note(f"{'May' if artifact == PENDING else 'Would'} write {target}.")

    def export_model(self, files: NamedFiles, target: Path, *, as_folder: bool) -> None:
        artifacts = [artifact for _, artifact in files]
        if PENDING not in artifacts and not self._dry_run:
            super().export_model(files, target, as_folder=as_folder)
        elif PENDING in artifacts or not is_model_copy(files, target, as_folder=as_folder):
            self.need(*artifacts)
            super().note(f"{'May' if PENDING in artifacts else 'Would'} write {target}.")

    def note(self, *texts: str) -> None:
        super().note(*() if self._guessing else texts)

    def steps(self) -> Iterator[PlannedStep]:
        last = current_bodies(self.cache.store, [job.slot for job in self.plans if job.slot])
        counted: set[str] = set()  # a step that an earlier job would run is shared, and counts once
        for job, plan in self.plans.items():
            yield from (PlannedStep(job.label, step, "cached", count) for step, count in plan.hits.items())
            missed: dict[str, list[Call]] = {}
            for call in plan.misses:
                missed.setdefault(call.step.name, []).append(call)
            for step, calls in missed.items():
                reason = self.cache.why_missing(calls[0]) or _change(job, last.get(job.slot or ""))
                yield PlannedStep(job.label, step, "would run", len({call.key for call in calls} - counted), reason)
                counted |= {call.key for call in calls}
            guessed = dict.fromkeys(call.step.name for call in plan.guesses)
            yield from (PlannedStep(job.label, step, "may run") for step in guessed if step not in missed)

    def _expect(self, artifacts: Iterable[Stored]) -> None:
        """What the remote holds is fetched only when its step starts, which may be on a worker."""
        remote = self.cache.remote
        self.cache.store.need(*(one for one in artifacts if one != PENDING and not (remote and remote.holds(one))))

    def _attempt(self) -> list[Entry]:
        self.plans[self.job], self._guessing = JobPlan(), False
        return self.job.work(self)


def _pending(call: Call) -> Record:
    nothing: dict[str, Any] = {"inputs": {}, "parameters": {}, "libraries": {}, "details": {}, "seconds": 0}
    made: dict[str, Any] = {"output": PENDING, "pieces": [PENDING], "facts": defaultdict(lambda: None)}
    return Record(key="", step=call.step.name, version=call.step.version, run_id="", created_at="", **nothing, **made)


def _change(job: Job, last: dict[str, Any] | None) -> str:
    if last is None:
        return "it has not been asked for before"
    changed = [name.removesuffix("_digest") for name, digest in job.inputs.items() if last.get(name) != digest]
    return f"the {' and the '.join(changed)} changed" if changed else "an option changed, or its result is gone"
