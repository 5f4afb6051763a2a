"""A project's models as they are now: globs are expanded, and under a schedule unfinished checkpoints wait."""

import glob
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from lossbook.flows.inputs import Inputs
from lossbook.store.errors import LossbookError
from lossbook.store.hashing import ChangingFileError
from lossbook.tasks.models.locate import IncompleteCheckpointError, ModelFiles

# A trainer writes the tokenizer after the weights. After this long without a write, what is missing will not come.
WRITING_SECONDS = 3600


@dataclass(frozen=True)
class Found:
    """What a key of [models] stands for. A single model takes the key as its name, and those of a glob their paths."""

    ready: list[ModelFiles] = field(default_factory=list)
    failed: dict[tuple[str, str], LossbookError] = field(default_factory=dict)  # by name and origin
    waiting: list[str] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not (self.ready or self.failed or self.waiting)


def find_models(inputs: Inputs, key: str, spec: str, *, needs_tokenizer: bool, may_wait: bool) -> Found:
    found, is_glob = Found(), not inputs.path(spec).exists() and any(character in spec for character in "*?[")
    for one in map(str, _matches(inputs, spec)) if is_glob else [spec]:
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
        elif isinstance(model, ModelFiles):
            found.ready.append(model if is_glob else replace(model, name=key))
        else:
            found.failed[name, inputs.origin_of(path)] = model
    return found


def _matches(inputs: Inputs, spec: str) -> list[Path]:
    """A broken link is a model that is missing, and not one less."""
    pattern = str(Path(spec).expanduser())
    matches = map(inputs.path, glob.glob(pattern, root_dir=inputs.base, recursive=True))  # noqa: PTH207
    return sorted(path for path in matches if path.is_dir() or path.suffix.lower() == ".gguf" or not path.exists())


def _is_fresh(path: Path) -> bool:
    try:
        return any(time.time() - one.stat().st_ctime < WRITING_SECONDS for one in (path, *path.glob("*")))
    except FileNotFoundError:
        return path.exists()  # a file in it was renamed this instant
