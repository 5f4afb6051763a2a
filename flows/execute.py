"""From a pipeline to its outcome. Commands, the API, projects and the public flows all come through here."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lossbook.flows.backends.launcher import Launcher
from lossbook.flows.inputs import Inputs
from lossbook.flows.options.declare import checked, pick
from lossbook.flows.options.groups import ReadOptions, RunOptions
from lossbook.flows.outcome import Outcome
from lossbook.flows.process_globals import restore_globals
from lossbook.flows.run import MAX_REBUILDS, Done, Run
from lossbook.flows.run_file import Deliver, RunWriter
from lossbook.flows.session import current_session
from lossbook.flows.transforms import Transforms
from lossbook.store.cache import Cache
from lossbook.store.errors import InputError, refuse_secrets
from lossbook.store.folder import GoneError, Store
from lossbook.store.migrations import migrate
from lossbook.store.remote.url import VARIABLE, RemoteUrl
from lossbook.store.runs import new_run_id
from lossbook.tasks.sources.options import Reading

if TYPE_CHECKING:
    from lossbook.store.remote.cache import RemoteCache


@dataclass(frozen=True)
class Pipeline:
    """A function `(run, options, ...)`. Calling this with its other arguments, and any options, executes it."""

    function: Callable[..., Deliver | None]
    command: str
    group: type

    def __call__(self, *values: Any, **given: Any) -> Outcome:
        names = list(inspect.signature(self.function).parameters)[2:]
        arguments = dict(zip(names, values, strict=False)) | {name: given.pop(name) for name in names if name in given}
        options: Any = checked(given, self.group)
        return execute(self.command, lambda run: self.function(run, options, **arguments), options, arguments)


def pipeline(command: str, group: type) -> Callable[[Callable[..., Deliver | None]], Pipeline]:
    """Declare a command's pipeline, which takes the options of `group`. It refuses what it can before its first job."""
    return lambda function: Pipeline(function, command, group)


@restore_globals()
def execute(
    command: str,
    function: Callable[[Run], Deliver | None],
    options: RunOptions,
    arguments: Mapping[str, Any],
    base: Path | None = None,
) -> Outcome:
    """`arguments` are only shown, with the flow run. Relative paths start from `base`."""
    refuse_secrets(arguments)
    if options.get("dask") and options.get("workers"):
        raise InputError("--dask joins a cluster and --workers starts one. Give only one of them.")
    base, last = base or Path.cwd(), None
    store = migrate(Store.find(options.get("store"), start=base))
    remote = _remote_of(options, store)
    for attempt in range(MAX_REBUILDS + 1):
        with current_session() as session:
            launcher = Launcher(command, arguments, options, session)
            inputs = Inputs(store, base, options)
            run = Run(_cache(store, remote, options), inputs, launcher.backend, dry_run=options.get("dry_run", False))
            inputs.transformed = Transforms(run, Reading(**pick(options, ReadOptions))).source
            if last:
                run.cache, run.notes = replace(run.cache, needed=last.cache.needed), last.notes
            try:
                return _execute(function, run, RunWriter(run, command, launcher.identity), launcher)
            except GoneError as error:  # it went missing, or bad, only as the results were being handed out
                if attempt == MAX_REBUILDS:
                    raise
                (last := run).rebuild(error)
    raise AssertionError


def _execute(function: Callable[[Run], Deliver | None], run: Run, writer: RunWriter, launcher: Launcher) -> Outcome:
    with writer.recording(), launcher:
        for attempt in range(MAX_REBUILDS + 1):
            if attempt:
                run.done = Done()
                run.inputs.paths.outputs.clear()
            deliver = None
            with run.stoppable():
                deliver = function(run)
            if not run.done.is_stale:
                break
        run.begin()
        if run.dry_run:
            return writer.dry_run()
        return launcher.publish(lambda: writer.publish(deliver), run.done.jobs)


def _cache(store: Store, remote: "RemoteCache | None", options: RunOptions) -> Cache:
    store = replace(store, run_id=(run_id := new_run_id()))
    if remote:
        remote.store, store = store, replace(store, fetch=remote.fetch)
    return Cache(store, run_id, options.get("force", False), options.get("reuse_across_versions", False), remote=remote)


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
