"""One execution of a request: its inputs and its cache, and the one run file that it writes however it ends."""

import contextlib
import logging
import platform
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from lossbook.catalog.publish import publish
from lossbook.catalog.results import results_of
from lossbook.flows.failures import explained
from lossbook.flows.inputs import Inputs
from lossbook.flows.options.groups import RunOptions
from lossbook.flows.planner import Planner
from lossbook.flows.request import Outcome, Request
from lossbook.flows.runner import Job, Runner
from lossbook.flows.sweep_notes import once_for_each_scheme
from lossbook.store import journal
from lossbook.store.cache import Cache
from lossbook.store.damage import trace_damage
from lossbook.store.errors import InputError, LossbookError
from lossbook.store.folder import GoneError, Store
from lossbook.store.records import all_records
from lossbook.store.remote.url import VARIABLE, RemoteUrl
from lossbook.store.runs import RunFile, new_run_id, write_run
from lossbook.store.steps import library_version

if TYPE_CHECKING:
    from lossbook.store.remote.cache import RemoteCache

log = logging.getLogger("lossbook")


class Run:
    def __init__(
        self, request: Request, needed: frozenset[str] = frozenset(), remote: "RemoteCache | None" = None
    ) -> None:
        self.request, options = request, request.options
        self.store = Store.find(options.get("store"), start=request.base)
        force, across_versions = options.get("force", False), options.get("reuse_across_versions", False)
        run_id = new_run_id()
        store = replace(self.store, run_id=run_id)
        self.remote = remote = remote or _remote_of(options, store)
        if remote:
            remote.store, store = store, replace(store, fetch=remote.fetch)
        self.cache = Cache(store, run_id, force, across_versions, needed, remote=remote)
        trust, pickle = options.get("trust_remote_code", False), bool(options.get("allow_pickle"))
        self.inputs = Inputs(self.store, request.base, trust_remote_code=trust, allow_pickle=pickle)
        self.jobs: list[Job] = []
        self.runner: Runner = Planner(self.cache, dry_run=True)  # the one whose work is recorded: so far, none
        self.flow_run_id: str | None = None
        self.schedule: str | None = None
        self._started_at, self._written = journal.now(), False
        self._file: str | None = None
        self._pins = contextlib.ExitStack()
        self._repairs: list[str] = []

    def again(self, error: GoneError) -> "Run":
        """The run that makes good an object which went missing, or bad, only as the results were being handed out."""
        self.runner.rebuild(error)
        run = Run(self.request, self.runner.cache.needed, self.remote)
        run.inputs, run.jobs = self.inputs, self.jobs
        run._repairs = [*self._repairs, *self.runner.repairs]
        return run

    def plan(self) -> Planner:
        self.jobs = self.jobs or list(self.request.jobs(self.inputs))
        dry_run = bool(self.request.options.get("dry_run"))
        self.inputs.paths.check()
        if not dry_run:
            self.store.create()
            self._pins.enter_context(self.cache.store.pinning())
            self._repairs += trace_damage(self.store).notes
        planner = Planner(self.cache, dry_run=dry_run)
        planner.run(self.jobs)
        self._repairs += planner.repairs
        if dry_run or not planner.unfinished:
            self.runner = planner
        return planner

    def dry_run(self, planner: Planner) -> Outcome:
        steps = list(planner.steps())
        return Outcome(
            run_id=self.cache.run_id,
            store=self.store,
            computed=sum(step.count or 0 for step in steps if step.state == "would run"),
            cached=len(planner.records),
            plan=steps,
            notes=self._notes(),
            failures=list(planner.failures.values()),
        )

    def publish(self) -> Outcome:
        file = self._write("failed" if self.runner.failures else "done")
        try:
            results = results_of(self.store, file)
        except KeyError:  # the catalog has no row for a record that went bad after this run had read or written it
            sound = {record.id for record in all_records(self.store)}
            if gone := {entry.record_id for entry in file.entries if entry.record_id} - sound:
                raise GoneError(frozenset(f"The record {name}" for name in gone)) from None
            raise
        by_slot = {result.entry.slot: result for result in results}
        warnings = (text for result in results for text in result.row.get("warnings", ()))  # the catalog adds some
        breaches: dict[str, list[str]] = {}
        for job, entries in self.runner.made.items():
            slots = [entry.slot for entry in entries if entry.kind in ("score", "comparison")]
            if job.breaches and slots and (exceeded := job.breaches(self.store, by_slot[slots[-1]])):
                breaches.setdefault(slots[-1], []).extend(exceeded)
        outcome = Outcome(
            run_id=file.id,
            store=replace(self.store, fetch=self.cache.store.fetch).watched(),
            computed=file.computed,
            cached=file.cached,
            entries=[entry for entry in file.entries if entry.kind != "failure"],
            results=results,
            records={record.id: record for record in self.runner.records.values()},
            notes=once_for_each_scheme(dict.fromkeys([*self._notes(), *warnings]), results),
            failures=list(self.runner.failures.values()),
            breaches=breaches,
        )
        try:
            delivered = self.request.deliver(outcome) if self.request.deliver else None
        finally:
            outcome.store.check_reads()
        return replace(outcome, store=self.store, delivered=delivered)

    @contextlib.contextmanager
    def recorded(self) -> Iterator[None]:
        """Write the run file also if the run fails as a whole, or is stopped."""
        try:
            with self._pins:
                yield
                self._share()
        except Exception as error:
            failure = explained(error, self.store, self.request.command)
            self._abandon(failure)
            with contextlib.suppress(Exception):
                self._share()
            raise failure from failure.__cause__
        except BaseException:
            self._abandon(None)
            if self.remote:
                self.remote.stop()
            raise

    def _share(self) -> None:
        if self.remote:
            if hits := sum(
                self.runner.is_hit(self.runner.records[key]) for key in self.remote.hits & self.runner.records.keys()
            ):
                log.info(f"Found {hits:,} steps in {self.remote.url}.")
            if self._file:
                self.remote.finish(list(self.runner.records.values()), self._file)

    def _abandon(self, failure: LossbookError | None) -> None:
        if self._written or self.request.options.get("dry_run") or not self.store.exists:
            return
        if failure:
            self.runner.failures.setdefault(str(failure), failure)
        with contextlib.suppress(Exception):  # the first fault is the one to tell of
            self.store.create()
            if self._write("failed" if failure else "stopped").entries:
                publish(self.store)

    def _notes(self) -> list[str]:
        return list(dict.fromkeys([*self.inputs.notes, *self._repairs, *self.runner.repairs, *self.runner.notes]))

    def _write(self, status: str) -> RunFile:
        records = list(self.runner.records.values())
        cached = sum(map(self.runner.is_hit, records))
        entries = [*self.runner.entries, *self.runner.unusable.entries]
        file = RunFile(
            id=self.cache.run_id,
            command=self.request.command,
            status=status,
            started_at=self._started_at,
            finished_at=journal.now(),
            computed=len(records) - cached,
            cached=cached,
            host=platform.node(),
            version=library_version("lossbook"),
            flow_run_id=self.flow_run_id,
            schedule=self.schedule,
            notes=[*self._notes(), *(self.remote.warnings if self.remote else ())],
            errors=list(self.runner.failures),
            entries=list({entry.slot: entry for entry in entries}.values()),
        )
        self._written = True
        self._file = write_run(self.store, file)
        return file


def _remote_of(options: RunOptions, store: Store) -> "RemoteCache | None":
    url, weights = RemoteUrl.chosen(options.get("remote")), options.get("upload_weights", False)
    upload, dry_run = weights or options.get("upload", False), options.get("dry_run", False)
    if url is None:
        if upload:
            raise InputError(f"There is no remote to upload to. Give --remote, or set {VARIABLE}.")
        return None
    from lossbook.store.remote.cache import RemoteCache

    url.require_apart(store)
    return RemoteCache(url, store, upload=upload and not dry_run, weights=weights, dry_run=dry_run)
