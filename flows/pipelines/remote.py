"""`push` and `pull`."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lossbook.catalog.entries import Stager
from lossbook.catalog.lookups import forgotten_scores, results_without_records
from lossbook.catalog.publish import publish
from lossbook.flows.failures import explained
from lossbook.flows.options.declare import checked
from lossbook.flows.options.groups import Spec
from lossbook.flows.options.transfers import PullOptions, PushOptions, TransferOptions
from lossbook.flows.progress import Meter
from lossbook.store.errors import InputError
from lossbook.store.folder import Store
from lossbook.store.migrations import migrate, readable
from lossbook.store.remote import transfer
from lossbook.store.remote.files import Remote
from lossbook.store.remote.transfer import Push, Transfer
from lossbook.store.remote.url import VARIABLE, RemoteUrl
from lossbook.store.runs import new_run_id

PATIENCE_SECONDS = 30  # longer than a run's, since there is nothing to go on with


def push(url: Spec | RemoteUrl | None, **given: Any) -> Transfer:
    options = checked(given, PushOptions)
    store, remote = _ends(url, options)
    with _pinning(readable(store.require()), options, "push") as store:
        return Push(
            store=store,
            remote=remote,
            weights=options.get("weights", False),
            force=options.get("force", False),
            dry_run=options.get("dry_run", False),
            progress=Meter(quiet=options.get("quiet", False)).bar,
        ).everything(options.get("only") or ())


def pull(url: Spec | RemoteUrl | None, **given: Any) -> Transfer:
    options = checked(given, PullOptions)
    store, remote = _ends(url, options)
    if not remote.open():
        raise InputError(f"Nothing has been pushed to {remote.url}. Check the URL. If it is a store, use `merge`.")
    dry_run, stager = options.get("dry_run", False), Stager(set())
    with _pinning(store if dry_run else migrate(store), options, "pull") as store:
        before = set() if dry_run else forgotten_scores(store)
        done = transfer.pull(
            store,
            remote,
            lambda run: list(stager.rows(run)),
            only=options.get("only") or (),
            light=options.get("light", False),
            dry_run=dry_run,
            progress=Meter(quiet=options.get("quiet", False)).bar,
        )
        if not dry_run:
            publish(store)
            done.notes += _surprises(store, before)
    return done


def _surprises(store: Store, forgotten_before: set[str]) -> Iterator[str]:
    """Rows that a pull has brought back, hidden, or been unable to bring."""
    forgotten = forgotten_scores(store)
    if back := sorted(forgotten_before - forgotten):
        yield (
            f"Forgotten scores are current again, because a colleague has asked for them since: {', '.join(back)}. "
            "`lossbook forget` hides them again."
        )
    if hidden := sorted(forgotten - forgotten_before):
        yield f"These scores are hidden, because a colleague forgot them: {', '.join(hidden)}."
    if lacking := results_without_records(store):
        yield (
            f"The views lack {len(lacking):,} results, such as {lacking[0]!r}, because their records are damaged or "
            "missing. Push again from the store that made them, or compute them again."
        )


def _ends(url: Spec | RemoteUrl | None, options: TransferOptions) -> tuple[Store, Remote]:
    chosen = RemoteUrl.chosen(url)
    if chosen is None:
        raise InputError(f"No remote was given. Name one, as in s3://bucket/prefix, or set {VARIABLE} or run.remote.")
    store = Store.find(options.get("store"))
    chosen.require_apart(store)
    return store, Remote(chosen, PATIENCE_SECONDS)


@contextlib.contextmanager
def _pinning(store: Store, options: TransferOptions, command: str) -> Iterator[Store]:
    try:
        with contextlib.ExitStack() as stack:
            if not options.get("dry_run") and (command == "pull" or store.is_writable):
                store = replace(store.create(), run_id=new_run_id())
                stack.enter_context(store.pinning())
            yield store
    except OSError as error:
        raise explained(error, store, command) from error
