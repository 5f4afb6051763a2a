"""Looking after a store: `verify`, `gc`, `merge` and `forget`."""

import contextlib
from pathlib import Path

from lossbook.catalog.lookups import score_named
from lossbook.catalog.publish import publish
from lossbook.flows.execute import pipeline
from lossbook.flows.options.groups import StoreOptions
from lossbook.flows.quantities import parse_duration, parse_size
from lossbook.flows.run import Run
from lossbook.store.artifacts import Stored
from lossbook.store.errors import InputError
from lossbook.store.folder import DEFAULT_NAME, Store
from lossbook.store.gc import Collection
from lossbook.store.gc import collect as collect_garbage
from lossbook.store.keys import digest_of
from lossbook.store.merge import Merged
from lossbook.store.merge import merge as merge_stores
from lossbook.store.migrations import migrate
from lossbook.store.runs import Entry, distinct_runs
from lossbook.store.verify import Verdict
from lossbook.store.verify import verify as verify_store
from lossbook.store.weights import WEIGHT_KINDS

# Small, and either read by the views or a model's work.
ALWAYS_KEPT = ("score", "comparison", "kl_sums", "windows", "loss_sums", "calibration_rows", "overlap", "metric")
PER_TOKEN = ("losses", "token_nll", "divergences", "token_kl")
COSTLY = ("importance", "sensitivities")  # small, and each took passes of a model, so they go after the rest


def verify(store: Store) -> Verdict:
    verdict = verify_store(migrate(store.require(), again=True))
    publish(store, rebuild=True)
    return verdict


def collect(
    store: Store, *, older_than: str | None, max_size: str | None, per_token: bool, dry_run: bool, weights: bool = False
) -> Collection:
    age = None if older_than is None else parse_duration(older_than, "--older-than")
    size = None if max_size is None else parse_size(max_size)
    if weights and per_token:
        raise InputError("--weights takes nothing but weights. Drop it, or --per-token.")
    age = 0 if weights and age is None and size is None else age
    if per_token and age is None and size is None:
        raise InputError("--per-token needs --older-than or --max-size. To take all, give --older-than 0.")
    with contextlib.suppress(OSError):  # on a full disk it has to wait
        migrate(store)
    # From the run files, because the catalog cannot catch up on a full disk.
    entries = (entry for run in distinct_runs(store.require()) for entry in run.entries if entry.kind == "registration")
    registered = {entry.body.get("calibration_digest") for entry in entries}

    def rank(artifact: Stored) -> int | None:
        if artifact.kind in ALWAYS_KEPT or artifact.digest in registered:
            return None
        if weights:
            return 0 if artifact.kind in WEIGHT_KINDS else None
        if artifact.kind in PER_TOKEN:
            return 2 if per_token else None
        return 1 if artifact.kind in COSTLY else 0

    return collect_garbage(store, rank, older_than=age, max_bytes=size, dry_run=dry_run)


def merge(store: Store, folder: Path) -> Merged:
    other = Store.find(folder / DEFAULT_NAME if (folder / DEFAULT_NAME).is_dir() else folder)
    if not other.exists:
        raise InputError(f"{folder} is not a store: it has no store.json. Give the other machine's .lossbook folder.")
    if other == store:
        raise InputError(f"{folder} is the store that you are merging into. Give another, or choose with --store.")
    merged = merge_stores(store.create(), other)
    publish(store)
    return merged


@pipeline("forget", StoreOptions)
def forget_pipeline(run: Run, options: StoreOptions, score_id: str) -> None:
    found = score_named(run.inputs.store, score_id)
    entry = Entry(kind="forget", slot=digest_of(["forget", found["score_id"]]), digest=found["score_id"], body=found)
    run.job(f"forget {score_id}", lambda: run.add(entry))
