"""`accept`: the user's answer to the present failures of some weights."""

import contextlib
from typing import Any

from lossbook.catalog.lookups import MIN_PREFIX, failed_gates
from lossbook.flows.execute import pipeline
from lossbook.flows.inputs import Inputs, text_of
from lossbook.flows.options.groups import RegisterOptions, Spec
from lossbook.flows.run import Run
from lossbook.flows.unusable import files_digest
from lossbook.flows.verdicts import unusable_key
from lossbook.store.errors import InputError, LossbookError
from lossbook.store.keys import digest_of
from lossbook.store.runs import Entry

LISTING = "List them with: lossbook sql \"SELECT model, dataset, metric, status FROM gates WHERE status <> 'passed'\""
TOLD = ("model", "dataset", "reference", "metric", "side", "bound", "by_column", "by_value", "value")


@pipeline("accept", RegisterOptions)
def accept_pipeline(run: Run, options: RegisterOptions, model: Spec, reason: str | None, undo: bool = False) -> None:
    if not undo and not (reason and reason.strip()):
        raise InputError("Say why with --reason. It is kept with the failures, for whoever looks at them later.")
    name = text_of(model)
    rows = _failures_of(run.inputs, name)
    if not (rows := [row for row in rows if not undo or row["status"] == "accepted"]):
        what = "accepted failure" if undo else "failure on record, with the weights that it has now"
        raise InputError(f"{name} has no {what}. {LISTING}")
    if not (rows := [row for row in rows if row["key"]]):
        raise InputError(f"{name} has no files, so there are no weights to accept. Mend it, or leave it out.")
    rows = [row for row in rows if row["status"] == "failed"] or rows  # earlier ones keep their reasons
    entries = [
        Entry(
            kind="acceptance",
            slot=digest_of(["acceptance", row["key"]]),
            digest=row["model_digest"] or "",
            body={"key": row["key"], "reason": None if undo else reason, "failure": {key: row[key] for key in TOLD}},
        )
        for row in rows
    ]
    run.job(f"accept {name}", lambda: run.add(*entries))


def _failures_of(inputs: Inputs, name: str) -> list[dict[str, Any]]:
    """A path stands for the bytes that are there now, and a name for the weights that last failed under it."""
    rows, path = failed_gates(inputs.store.require(), catch_up=True), inputs.path(name)
    named = [row for row in rows if name in (row["model"], row["given_model"])]
    if path.exists():
        keys = {unusable_key(files_digest(path))} if files_digest(path) else set()
        digests = set()
        with contextlib.suppress(LossbookError):
            digests.add(inputs.model(path).digest)
        if digests or keys:  # else a project's key happens to be the name of some other folder
            here = [row for row in rows if row["key"] in keys or row["model_digest"] in digests]
            if here and (others := [row for row in named if row not in here and _weights(row)]):
                raise InputError(
                    f"{name} is a path, and the name of other weights. For those at the path, give "
                    f"{_weights(here[0])[:12]}; for the others, {_weights(others[0])[:12]}."
                )
            return here
    if not named and len(name) >= MIN_PREFIX:
        named = [row for row in rows if _weights(row).startswith(name.lower())]
        if len(set(map(_weights, named))) > 1:
            raise InputError(f"Several models have a digest that starts with {name}. Give more of it.")
    elif len(shown := {row["model"] for row in named}) > 1 and name not in shown:
        raise InputError(f"{name} may be {' or '.join(sorted(shown))}. Give one of those names.")
    newest = max((row for row in named if row["model"] == name), key=lambda row: row["run_at"], default=None)
    chosen = newest or next(iter(named), None)
    if chosen and not _weights(chosen):
        return [chosen]
    return [row for row in rows if chosen and _weights(row) == _weights(chosen)]


def _weights(row: dict[str, Any]) -> str:
    """Files that are no model have only the digest in their key."""
    return str(row["model_digest"] or (row["key"] or "").removeprefix(unusable_key("")))
