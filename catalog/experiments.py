"""The columns `experiment` and `step`: what was said of a model when it was scored, or else what its name says."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import duckdb

from lossbook.catalog.places import Occurrence, names_of, places_of
from lossbook.catalog.schema import script

# The whole of a name, since `a-step100` and `b-step200` may be of two runs. A revision may go on, as OLMo's do.
_STEP = r"(?:checkpoint|ckpt|global_step|step|iter)[-_=]?([0-9]{1,18})"
_IN_PATH = re.compile(rf"(?:(.*)/)?{_STEP}(?:\.gguf)?", re.DOTALL)
_AS_REVISION = re.compile(rf"(.+)@{_STEP}(?:-tokens\w+)?", re.DOTALL)


@dataclass(frozen=True)
class Checkpoint:
    """An experiment has a `label` that the user gave, or else is known by its `home`: a folder, or `hf:` and an id."""

    step: int | None = None
    label: str | None = None
    home: str | None = None

    @property
    def experiment(self) -> str | None:
        if self.label or not self.home:
            return self.label
        return self.home.removeprefix("hf:") if self.home.startswith("hf:") else posixpath.basename(self.home)


def checkpoint_of(name: str, origin: str, training: Mapping[str, Any]) -> Checkpoint:
    """`training` has the fields of `Training`, in tasks/models/training.py."""
    on_hub, step, label = origin.startswith("hf:"), training.get("step"), training.get("experiment")
    home = origin.partition("@")[0] if on_hub else posixpath.dirname(origin)
    if step is None and not training.get("is_unreadable"):
        if found := _AS_REVISION.fullmatch(origin) or (not on_hub and _IN_PATH.fullmatch(origin)):
            step, home = int(found[2]), found[1] or ""
        elif not on_hub and (found := _AS_REVISION.fullmatch(name) or _IN_PATH.fullmatch(name)):
            step, label = int(found[2]), label or (None if home else found[1])
    home = training.get("folder") or home
    is_named = step is not None and not label and posixpath.basename(home).strip(".")
    return Checkpoint(step, label, home if is_named else None)


def name_experiments(connection: duckdb.DuckDBPyConnection) -> None:
    """Folders of one name get as much of their paths as tells them apart, as models do."""
    found: dict[int, Checkpoint] = {}
    homes: defaultdict[str, list[Occurrence]] = defaultdict(list)
    current = set()
    for training, is_current, *row in connection.execute(script("checkpoints.sql")).fetchall():
        one = Occurrence(*row)
        found[one.key] = checkpoint = checkpoint_of(one.name, one.origin, json.loads(training or "{}"))
        if checkpoint.home and (name := checkpoint.experiment):
            homes[name].append(replace(one, name=name, digest=f"{one.key:x}", origin=checkpoint.home))
        current |= {one.key} if is_current else set()
    names = {key: checkpoint.label for key, checkpoint in found.items()}
    taken = set(homes)
    for name, occurrences in homes.items():
        places = places_of(occurrences)
        chosen = names_of(places, current, taken) if len(places) > 1 else [name]
        taken.update(chosen)
        names |= {one.key: shown for place, shown in zip(places, chosen, strict=True) for one in place}
    rows = [{"key": key, "experiment": names[key], "step": checkpoint.step} for key, checkpoint in found.items()]
    connection.execute(script("experiments.sql"), [json.dumps(rows)])
