"""One run of a pipeline: it looks each step up, and computes those that are missing.

A pipeline is a plain function that asks its run for one step after another, and sees only real records. Until the first
miss nothing but the store is touched, so a full hit imports neither torch nor Prefect. A dry run stops each job there.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TypeVar

from lossbook.flows.failures import explained, is_full_disk
from lossbook.flows.inputs import Inputs
from lossbook.flows.plan import JobProgress
from lossbook.flows.trust import UntrustedError
from lossbook.flows.unusable import UnusableModels
from lossbook.flows.verdicts import Problem, Verdicts, to_accept, unusable_key
from lossbook.store.artifacts import NamedFiles, Stored
from lossbook.store.cache import Cache
from lossbook.store.damage import damage_note, set_aside
from lossbook.store.errors import InputError, LossbookError
from lossbook.store.exports import export, export_model, is_copy, is_model_copy
from lossbook.store.folder import DamagedError, GoneError
from lossbook.store.gc import drop
from lossbook.store.keys import digest_of
from lossbook.store.records import Record
from lossbook.store.runs import Entry
from lossbook.store.steps import Call
from lossbook.tasks.quantizers.process import ToolError
from lossbook.tasks.sources.locate import Source
from lossbook.tasks.sources.tokenized import TokenFile

if TYPE_CHECKING:
    from lossbook.flows.backends.direct import Backend

T = TypeVar("T")
MAX_REBUILDS = 10  # of one object in one job


class _DueError(Exception):
    """Ends a job of a dry run, or whatever cannot go on without another job's result."""

    def __init__(self, waits_for: str | None = None) -> None:
        self.waits_for = waits_for


@dataclass
class Done:
    """What a run's jobs have come to so far."""

    jobs: list[JobProgress] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    gates: dict[str, Entry] = field(default_factory=dict)  # by slot, since several jobs may judge one result
    breakdowns: dict[str, str] = field(default_factory=dict)  # by a result's slot: the column to give it by
    problems: dict[str, Problem] = field(default_factory=dict)  # by their words, so one cause is told once
    accepted: list[LossbookError] = field(default_factory=list)  # why some models have no result; they fail no run
    is_stale: bool = False  # a step that was made again gave other weights, so the pipeline must start over


class Run:
    def __init__(self, cache: Cache, inputs: Inputs, backend: Callable[[Call], "Backend"], *, dry_run: bool) -> None:
        """`backend` starts the one that computes, if it has not started yet."""
        self.cache, self.inputs, self.dry_run, self._backend = cache, inputs, dry_run, backend
        self.records: dict[str, Record] = {}  # by key: all that this run has used
        self.notes: list[str] = []  # all that the user is told
        self.done, self.unusable, self.verdicts = Done(), UnusableModels(cache), Verdicts(inputs.store)
        self.project: str | None = None  # the name of its file
        self.pins = contextlib.ExitStack()
        self.compute: Callable[[Backend, list[Call], str], None] = self._compute_now  # but see `side_by_side`
        self._job, self._entries, self._warnings = JobProgress(""), list[Entry](), list[str]()  # of the job in hand
        self._refused: dict[str, LossbookError] = {}  # by key: it would only fail again
        self._weights: dict[str, str] = {}  # by key: the digests of the models that earlier jobs were given
        self._has_begun = self._is_open = self._is_disk_full = False

    # Steps

    def step(self, call: Call) -> Record:
        (record,) = self.steps(call)
        return record

    def steps(self, call: Call) -> list[Record]:
        """The records of a step's items, in order."""
        calls = call.split()
        for attempt in range(MAX_REBUILDS):  # more than twice only if a result is deleted as soon as it is made
            self._look_up(calls)
            missing = list({one.key: one for one in calls if not self._find(one)}.values())
            if not attempt:
                self._job.hits[call.step.name] += len(calls) - len(missing)
            if not missing:
                return [self.records[one.key] for one in calls]
            with self.unusable.remembering(call):
                self._compute(missing)
        raise LossbookError(f"The result of {call.step.name} keeps vanishing from the store. Run `lossbook verify`.")

    def _compute(self, calls: list[Call]) -> None:
        for one in calls[0].arguments.values():
            if isinstance(source := one.source if isinstance(one, TokenFile) else one, Source) and source.provide:
                source.provide()
        self._expect({artifact for call in calls for artifact in call.stored_inputs})
        if calls[0].key in self._refused:
            raise self._refused[calls[0].key]
        self._job.misses += calls
        if self.dry_run:
            raise _DueError
        if not self.cache.force and (reason := self.cache.why_missing(calls[0])):
            self.note(f"Computing again, because {reason}.")
        try:
            self.compute(self._backend(calls[0]), calls, self._job.label)
        except (InputError, ToolError) as error:
            if len(calls) == 1:
                self._refused[calls[0].key] = error
            raise

    def _compute_now(self, backend: "Backend", calls: list[Call], label: str) -> None:
        backend.compute(self.cache, calls, label)

    def has(self, call: Call) -> bool:
        """Whether a call of one item is cached, for a job that could use either of two."""
        return self._find(call) is not None

    def look_up(self, *calls: Call) -> None:
        """Bring in what the remote has, for a job that could use any of these calls for each of their items."""
        if self.cache.remote:
            self._look_up(*(call.split() for call in calls))

    def is_hit(self, *records: Record) -> bool:
        return all(record.run_id != self.cache.run_id for record in records)

    def _find(self, call: Call) -> Record | None:
        if record := self.records.get(call.key) or self.cache.find(call):
            self.records[call.key] = record
            if record.output.kind == "model":
                self.done.is_stale |= self._weights.get(call.key, record.output.digest) != record.output.digest
                self._weights[call.key] = record.output.digest
        return record

    def _look_up(self, *choices: list[Call]) -> None:
        rows = zip(*choices, strict=True) if self.cache.remote else ()
        left = [row for row in rows if not any(map(self._find, row))]
        for index in range(len(choices)):
            self.records.update(self.cache.look_up([row[index] for row in left]))
            left = [row for row in left if row[index].key not in self.records]

    # Objects

    def need(self, *artifacts: Stored) -> None:
        """Say that these will be handed out, so they must be there, and valid, even if `gc` took them."""
        if self.dry_run:  # it sets nothing aside, and fetches nothing
            self._expect(set(artifacts))
        else:
            self.cache.store.check(*artifacts)

    def export(self, artifact: Stored, target: Path) -> None:
        if not is_copy(artifact, target) and self.may_write(target, artifact):
            export(self.cache.store, artifact, target)

    def export_model(self, files: NamedFiles, target: Path, *, as_folder: bool) -> None:
        artifacts = [artifact for _, artifact in files]
        if not is_model_copy(files, target, as_folder=as_folder) and self.may_write(target, *artifacts):
            export_model(self.cache.store, files, target, as_folder=as_folder)

    def may_write(self, target: Path, *artifacts: Stored) -> bool:
        """Whether to write a file from these objects. A dry run only says that it would."""
        if self.dry_run:
            self.need(*artifacts)
            self.note(f"Would write {target}.")
            self._job.unwritten.append(self.inputs.name_of(target))
        return not self.dry_run

    def drop(self, *artifacts: Stored) -> None:
        """Free the space of objects that the pipeline is done with, as `gc` would."""
        if not self.dry_run:
            drop(self.cache.store, artifacts)

    def _expect(self, artifacts: set[Stored]) -> None:
        """What the remote holds is fetched only when its step starts, which may be on a worker."""
        remote = self.cache.remote
        self.cache.store.need(*(one for one in artifacts if not (remote and remote.holds(one))))

    def rebuild(self, error: GoneError) -> None:
        """From now on, the steps that made these objects count as misses until the objects are back."""
        if isinstance(error, DamagedError):
            set_aside(self.cache.store, error.files)
            self.note(damage_note(self.cache.store, error.files))
        self.cache = replace(self.cache, needed=self.cache.needed | error.files)
        for key, record in list(self.records.items()):
            if any(artifact.file in error.files for artifact in record.made):
                del self.records[key]

    # Jobs

    def begin(self) -> None:
        """By the first job, a pipeline has named its inputs and outputs. Nothing is written before they are checked."""
        if self._has_begun:
            return
        self.inputs.paths.check()
        if not (self.dry_run or self._is_open):
            self.inputs.store.create()
            self.pins.enter_context(self.cache.store.pinning())
        self._has_begun = self._is_open = True

    def job(self, label: str, work: Callable[[], T], *, is_needed: bool = False) -> T | None:
        """Do one thing that the run was asked for, such as one model's score. If it fails, the pipeline goes on.

        None if it failed, or is due in a dry run. If an object turns out to be gone, `work` starts again.
        If it `is_needed`, for a file or for other jobs, it fails the run even on a model whose failure was accepted.
        """
        self.begin()
        if self._is_disk_full:
            return None
        self.done.jobs.append(job := JobProgress(label))
        self._job, rebuilds, named = job, Counter[str](), len(self.unusable.entries)
        try:
            while True:
                self._entries, self._warnings, job.hits = [], [], Counter()
                try:
                    result = work()
                except GoneError as error:
                    rebuilds.update(error.files)
                    if max(rebuilds.values()) > MAX_REBUILDS:
                        raise
                    self.rebuild(error)
                else:
                    self.done.entries += self._entries
                    return result
        except _DueError as due:
            job.waits_for = due.waits_for
        except Exception as error:
            job.has_failed, self._is_disk_full = True, is_full_disk(error)
            blamed = next(reversed(self.unusable.entries[named:]), None)
            self.fail(error, label, None if is_needed else blamed, job.digests.get("model_digest"))
        return None

    def side_job(self, label: str, work: Callable[[], T]) -> tuple[T | None, bool]:
        """A job that makes an input for others, so it may come within one, or before all outputs are named.

        It must write only to the store. Gives its result, and whether it failed.
        """
        in_hand = self._job, self._entries, self._warnings, self._has_begun
        try:
            return self.job(label, work), self._job.has_failed or self._is_disk_full
        finally:
            self._job, self._entries, self._warnings, self._has_begun = in_hand

    def stop(self, waits_for: str | None = None) -> NoReturn:
        """End what is in hand, because a side job is due in a dry run, or has failed and said so."""
        raise _DueError(waits_for)

    @contextlib.contextmanager
    def stoppable(self) -> Iterator[None]:
        try:
            yield
        except _DueError as due:
            if due.waits_for:
                self.done.jobs.append(JobProgress("what reads it", waits_for=due.waits_for))

    @contextlib.contextmanager
    def tolerating(self) -> Iterator[None]:
        """For what is prepared outside any job, and must stop nothing else if it is refused."""
        try:
            with self.stoppable():
                yield
        except UntrustedError:
            raise
        except LossbookError as error:
            self.fail(error)

    def fail(self, error: Exception, label: str = "", blamed: Entry | None = None, subject: str | None = None) -> None:
        """`blamed` names the model at fault. If that was accepted, it spares no other `subject` its limits."""
        failure = explained(error, self.cache.store, label)
        # What is not the input's fault may be worded differently each time.
        cause = str(failure) if isinstance(failure, InputError) else label or str(failure).partition("\n")[0]
        problem = Problem(keys=(digest_of(cause),), text=str(failure))
        if blamed and (digest := blamed.digest or blamed.body.get("files")):
            name, key = blamed.body["model"], unusable_key(digest)
            if not (reason := self.verdicts.reason(key)):
                problem = replace(problem, keys=(key,), model=to_accept(name, digest))
            elif subject in (None, digest):
                self.done.accepted.append(failure)
                return self.note(f"{name} cannot be scored, and that was accepted: {reason}")
        self.done.problems.setdefault(problem.text, replace(problem, error=failure))
        return None

    @property
    def last_job_failed(self) -> bool:
        return self._job.has_failed

    def wait_for(self, labels: Sequence[str]) -> None:
        """For a job that goes by what these earlier ones found. In a dry run, they may not have found it yet."""
        due = (job.label for job in self.done.jobs if self.dry_run and job.label in labels and job.is_stopped)
        if label := next(due, None):
            self.stop(label)

    def asking(self, slot: str | None, digests: dict[str, str] | None = None) -> None:
        """Say which row the next steps are for, and from which inputs, so that a dry run can tell what has changed."""
        self._job.slot, self._job.digests = slot, digests or {}

    def add(self, *entries: Entry) -> None:
        """Name results, unless the job fails later."""
        self._entries += entries

    # Notes

    def note(self, *texts: str) -> None:
        self.notes += texts

    def warn(self, *texts: str) -> None:
        """A note about the result in hand, which is kept with it."""
        self.notes += texts
        self._warnings += texts

    def warnings(self, *more: str) -> dict[str, list[str]]:
        """For an entry's body: the warnings of this job so far, and `more`."""
        found = sorted({*self._warnings, *more})
        return {"warnings": found} if found else {}
