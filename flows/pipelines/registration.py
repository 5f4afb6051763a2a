"""The entries that say what a model was made from."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lossbook.catalog.lookups import current_of_kind
from lossbook.flows.inputs import model_entries, name_entry
from lossbook.flows.run import Run
from lossbook.store.artifacts import Artifact
from lossbook.store.errors import InputError
from lossbook.store.folder import Store
from lossbook.store.keys import digest_of
from lossbook.store.runs import Entry
from lossbook.tasks.models.locate import ModelFiles


def registration(
    run: Run,
    model: ModelFiles,
    *,
    name: str | None,
    base: ModelFiles | None,
    calibration: tuple[str, str] | None,
    tags: Mapping[str, str],
    corrects: bool,
) -> list[Entry]:
    """`calibration` is a set's digest and name. What is not given stays as it was last registered.

    A project names a base and a set, and says nothing of the bytes that they had when the model was made. So it only
    adds what is not known yet. Just a registration that `corrects` replaces a parent.
    """
    earlier = last_registration(run, model)
    body: dict[str, Any] = earlier | {
        "name": name or earlier.get("name", model.name),
        "tags": earlier.get("tags", {}) | dict(tags),
    }
    parents = {"base": (base.digest, base.name)} if base else {}
    if calibration is not None:
        parents["calibration"] = calibration
    entries, out_of_date = model_entries(replace(model, name=body["name"])), dict(body.pop("out_of_date", {}))
    for role, (digest, parent) in parents.items():
        out_of_date.pop(role, None)
        if (known := earlier.get(f"{role}_digest", digest)) != digest:
            was = f"the {'base' if role == 'base' else 'calibration set'} {earlier[role]} ({known[:12]})"
            if not corrects:
                now = "which has changed since" if parent == earlier[role] else f"and the project now names {parent}"
                out_of_date[role] = f"It was made with {was}, {now} ({digest[:12]})."
                continue
            body["corrections"] = earlier.get("corrections", 0) + 1
            run.note(f"{body['name']} was registered with {was}. The view `registrations` keeps that.")
        body |= {role: parent, f"{role}_digest": digest}
        if role == "base" and base:
            _check_base(run, model, base)
            entries += model_entries(base)
        else:
            entries.append(name_entry(Artifact(kind="calibration", digest=digest), parent))
    if out_of_date:
        body["out_of_date"] = out_of_date
        run.warn(
            f"{body['name']} is out of date. {' '.join(out_of_date.values())} Make it again; "
            "or, if it was not made so, correct that with `lossbook register`."
        )
    return [*entries, Entry(kind="registration", slot=_slot(model), digest=model.digest, body=body)]


def _check_base(run: Run, model: ModelFiles, base: ModelFiles) -> None:
    if base.digest == model.digest:
        raise InputError(f"{model.name} has the same bytes as its base, {base.name}. Give --base another model.")
    if last_registration(run, base).get("base_digest") == model.digest:
        raise InputError(f"{base.name} is registered as made from {model.name}, so it cannot also be its base.")


def _slot(model: ModelFiles) -> str:
    return digest_of(["registration", model.digest])


def last_registration(run: Run, model: ModelFiles) -> dict[str, Any]:
    slot = _slot(model)
    in_this_run = {entry.slot: entry.body for entry in run.done.entries if entry.kind == "registration"}
    return in_this_run.get(slot) or _published(run.cache.store, run.cache.run_id).get(slot, {})


@functools.lru_cache(maxsize=1)
def _published(store: Store, run_id: str) -> dict[str, dict[str, Any]]:
    """One query for all the models of a run."""
    return current_of_kind(store, "registration")
