"""How a job gets its steps done.

A job is a plain function that asks a runner for one step after another, and that is its only description. The
`Planner` runs it to check the cache and for `--dry-run`, and the `FlowRunner` to compute what is missing.
"""

import contextlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from lossbook.catalog.results import Result
from lossbook.flows.failures import explained, is_full_disk
from lossbook.flows.unusable import UnusableModels
from lossbook.store.artifacts import NamedFiles, Stored
from lossbook.store.cache import Cache
from lossbook.store.damage import damage_note, set_aside
from lossbook.store.errors import LossbookError
from lossbook.store.exports import export, export_model, is_copy
from lossbook.store.folder import DamagedError, GoneError, Store
from lossbook.store.records import Record
from lossbook.store.runs import Entry
from lossbook.store.steps import Call

T = TypeVar("T")
MAX_REBUILDS = 10  # of one object in one job
Follower = Callable[[list[Stored]], Call]  # gives the call that reads some outputs, once and in order


@dataclass(frozen=True, eq=False, kw_only=True)
class Job:
    """One thing that a run was asked for, such as one model's score."""

    label: str
    work: Callable[["Runner"], list[Entry]]
    slot: str | None = None  # the row that it is expected to fill, for a plan to say what has changed since
    inputs: dict[str, str] = field(default_factory=dict)  # digests by the names that they have in that row's entry
    # Gives the limits that its result exceeds, and adds the breakdown that was asked for to the result's row.
    # Its result is the last score or comparison among the entries that its work returns.
    breaches: Callable[[Store, Result], list[str]] | None = None
    is_dependent: bool = False  # it reads what the jobs before it found, so it cannot start ahead of them


class Runner(ABC):
    job: Job  # the one in hand

    def __init__(self, cache: Cache, records: dict[str, Record] | None = None) -> None:
        self.cache = cache
        self.records = {} if records is None else records  # by key: all that this run has used
        self.entries: list[Entry] = []  # of the jobs that are done
        self.made: dict[Job, list[Entry]] = {}  # the same, by job
        self.notes: list[str] = []  # all that the user is told
        self._warnings: list[str] = []  # those of them that are about the result of the job in hand
        self.repairs: list[str] = []  # notes about the store, which are no part of a result
        self.failures: dict[str, LossbookError] = {}  # by message, so that jobs with one cause say it once
        self.unusable = UnusableModels(cache)

    def __call__(self, call: Call) -> Record:
        (record,) = self.each(call)
        return record

    @abstractmethod
    def each(self, call: Call) -> list[Record]:
        """The records of a step's items, in order. In a plan they may be `pending`, and every fact is then None."""

    @abstractmethod
    def gather(self, branches: Iterable[Callable[[], T]]) -> list[T]:
        """Do branches that do not depend on one another."""

    def feeding(
        self, follower: Follower | None, answered: Call | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Say which call will take the outputs of the block's one step of many items, so that it can start early.

        With `answered`, it takes the outputs of that call, which the step makes as byproducts.
        """
        return contextlib.nullcontext()

    def alongside(self, cut: Callable[["Runner"], T], use: Callable[[list[Stored]], object]) -> T:
        """Do `cut`, which makes shards. Meanwhile `use` may be given the first of them, to start the device early.

        It must only ask for steps that the job asks for again afterwards.
        """
        return cut(self)

    def need(self, *artifacts: Stored) -> None:
        """Say that these will be handed out, so they must be there, and sound, even if `gc` took them."""
        self.cache.store.check(*artifacts)

    def has(self, call: Call) -> bool:
        """Whether a call of one item is cached, for a job that could use either of two."""
        return self._find(call) is not None

    def look_up(self, *calls: Call) -> None:
        """Bring in what the remote has, for a job that could use any of these calls for each of their items."""
        if self.cache.remote:
            self._look_up(*(call.split() for call in calls))

    def _look_up(self, *choices: list[Call]) -> None:
        rows = zip(*choices, strict=True) if self.cache.remote else ()
        left = [row for row in rows if not any(map(self._find, row))]
        for index in range(len(choices)):
            self.records.update(self.cache.look_up([row[index] for row in left]))
            left = [row for row in left if row[index].key not in self.records]

    def export(self, artifact: Stored, target: Path) -> None:
        if not is_copy(artifact, target):
            export(self.cache.store, artifact, target)

    def export_model(self, files: NamedFiles, target: Path, *, as_folder: bool) -> None:
        export_model(self.cache.store, files, target, as_folder=as_folder)

    def drop(self, *artifacts: Stored) -> None:  # noqa: B027 (a plan drops nothing)
        """Say that the job is done with these, so that their space is freed as by `gc`."""

    def note(self, *texts: str) -> None:
        """Tell the user something about the result in hand. It is kept with the result, as one of its warnings."""
        self.notes += texts
        self._warnings += texts

    def warnings(self, *more: str) -> dict[str, list[str]]:
        """For an entry's body: the notes of this job so far, and `more`. They are sorted, as branches take turns."""
        found = sorted({*self._warnings, *more})
        return {"warnings": found} if found else {}

    def is_hit(self, *records: Record) -> bool:
        return all(record.run_id != self.cache.run_id for record in records)

    def run(self, jobs: Sequence[Job]) -> None:
        """Do the jobs in order. One that fails stops no other."""
        waiting = list(reversed(jobs))
        while waiting:
            self.job = job = waiting.pop()
            rebuilds: Counter[str] = Counter()
            models = {key: one.output.digest for key, one in list(self.records.items()) if one.output.kind == "model"}
            try:
                while True:
                    try:
                        self._warnings = []
                        self.made[job] = self._attempt()
                        self.entries += self.made[job]
                        if self._has_remade(models):  # the jobs that are done have other weights under its name
                            self.entries, self.made, waiting = [], {}, list(reversed(jobs))
                        break
                    except GoneError as error:
                        rebuilds.update(error.files)
                        if max(rebuilds.values()) > MAX_REBUILDS:
                            raise
                        if self.rebuild(error):  # the jobs that are done may have been served what is now doubted
                            self.entries, self.made, waiting = [], {}, list(reversed(jobs))
                            break
            except Exception as error:
                failure = explained(error, self.cache.store, job.label)
                self.failures.setdefault(str(failure), failure)
                if is_full_disk(error):
                    break

    def _has_remade(self, models: dict[str, str]) -> bool:
        """Whether a quantizer ran again, and gave other bytes than `models` has for its key."""
        return any(key in self.records and self.records[key].output.digest != old for key, old in models.items())

    @abstractmethod
    def _attempt(self) -> list[Entry]:
        """Run the job in hand from its start."""

    def rebuild(self, error: GoneError) -> bool:
        """From now on, the steps that made these objects count as misses until the objects are back.

        Return whether records were doubted too.
        """
        store, doubted = self.cache.store, False
        if isinstance(error, DamagedError):
            doubts = set_aside(store, error.files)
            self.repairs += [damage_note(store, error.files), *doubts.notes]
            doubted = bool(doubts.records)
        self.cache = replace(self.cache, needed=self.cache.needed | error.files)
        for key, record in list(self.records.items()):
            if doubted or any(artifact.file in error.files for artifact in record.made):
                self.records.pop(key, None)
        return doubted

    def _find(self, call: Call) -> Record | None:
        if record := self.records.get(call.key) or self.cache.find(call):
            self.records[call.key] = record
        return record


def possible(record: Record, fact: str) -> list[bool]:
    """The values of a yes-or-no fact that a job must follow: its own, or in a plan that cannot know it yet, both."""
    return [True, False] if record.pending else [bool(record.facts[fact])]
