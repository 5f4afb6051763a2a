"""A project's models as they are now: globs are expanded, and under a schedule unfinished checkpoints wait."""

import contextlib
import glob
import math
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from lossbook.catalog.experiments import checkpoint_of
from lossbook.flows.inputs import Inputs
from lossbook.flows.project.file import Model
from lossbook.store.errors import InputError, LossbookError
from lossbook.store.hashing import ChangingFileError
from lossbook.tasks.models.locate import IncompleteCheckpointError, ModelFiles
from lossbook.tasks.models.places import open_place
from lossbook.tasks.models.training import Training, training_of

# A trainer writes the tokenizer after the weights. After this long without a write, what is missing will not come.
WRITING_SECONDS = 3600


@dataclass(frozen=True)
class Found:
    """What a key of [models] stands for. A single model takes the key as its name, and those of a glob their paths."""

    ready: list[ModelFiles] = field(default_factory=list)
    failed: dict[tuple[str, str], LossbookError] = field(default_factory=dict)  # by name and origin
    waiting: list[str] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)  # by origin

    @property
    def is_empty(self) -> bool:
        return not (self.ready or self.failed or self.waiting)


def find_models(inputs: Inputs, key: str, table: Model, *, needs_tokenizer: bool, may_wait: bool) -> Found:
    spec, found = table.path, Found()
    specs: dict[str, str | None] = {spec: None}  # each with its training run, if `latest` goes by that
    if is_glob := not inputs.path(spec).exists() and any(character in spec for character in "*?["):
        unwanted = {path for pattern in table.exclude for path in (inputs.path(pattern), *_matches(inputs, pattern))}
        found.excluded.extend(map(inputs.origin_of, unwanted))
        paths = [path for path in _matches(inputs, spec) if path not in unwanted]
        specs = _newest_first(inputs, paths) if table.latest else dict.fromkeys(map(str, paths))
    elif table.latest or table.exclude:
        raise InputError(f"models.{key}: latest and exclude are for a glob, and {spec} is one model. Drop them.")
    taken = Counter[str | None]()
    for one, training in specs.items():
        if taken[training] == table.latest:
            continue
        path = inputs.path(one)
        name = inputs.name_of(path) if is_glob else key
        model: ModelFiles | LossbookError
        try:
            model = inputs.model(one)
            unfinished = needs_tokenizer and not model.tokenizer
        except LossbookError as error:
            model, unfinished = error, isinstance(error, IncompleteCheckpointError | ChangingFileError)
        if may_wait and unfinished and _is_fresh(path):
            found.waiting.append(name)
            inputs.notes.append(f"{inputs.name_of(path)} is still being written, and waits for the next run.")
            continue
        taken[training] += 1
        if isinstance(model, ModelFiles):
            found.ready.append(model if is_glob else replace(model, name=key))
        else:
            found.failed[name, inputs.origin_of(path)] = model
    if table.latest:
        found.ready.reverse()
    return found


def _matches(inputs: Inputs, spec: str) -> list[Path]:
    """A broken link is a model that is missing, and not one less."""
    pattern = str(Path(spec).expanduser())
    matches = map(inputs.path, glob.glob(pattern, root_dir=inputs.base, recursive=True))  # noqa: PTH207
    return sorted(path for path in matches if path.is_dir() or path.suffix.lower() == ".gguf" or not path.exists())


def _newest_first(inputs: Inputs, paths: list[Path]) -> dict[str, str | None]:
    """Each with the folder of its training run. One without a step, such as `final`, is newer than those with one."""
    steps: dict[Path, int] = {}
    for path in paths:
        training = Training()
        with contextlib.suppress(LossbookError), open_place(str(path), inputs.base) as place:
            training = training_of(place)
        known = {"step": training.step} if training.step is not None else {}
        if (step := checkpoint_of(path.name, str(path), known).step) is not None:
            steps[path] = step
    runs = {path.parent for path in steps}
    newest = sorted(paths, key=lambda path: (steps.get(path, math.inf), path.lstat().st_mtime), reverse=True)
    return {str(path): str(path.parent) if path.parent in runs else None for path in newest}


def _is_fresh(path: Path) -> bool:
    try:
        return any(time.time() - one.stat().st_ctime < WRITING_SECONDS for one in (path, *path.glob("*")))
    except FileNotFoundError:
        return path.exists()  # a file in it was renamed this instant
