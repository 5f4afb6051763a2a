"""Models that cannot be scored: named in the run file, and not loaded again for a question that they have failed."""

import contextlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from lossbook.catalog.lookups import current_of_kind
from lossbook.flows.outputs import MODEL_FILE
from lossbook.store.cache import Cache
from lossbook.store.errors import InputError, LossbookError
from lossbook.store.hashing import file_digest, require_unchanged
from lossbook.store.keys import digest_of
from lossbook.store.runs import Entry
from lossbook.store.steps import Call, library_version
from lossbook.tasks.engines.scorer import UnusableModelError
from lossbook.tasks.models import loaded
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.placement import best_device, runs_a_model
from lossbook.tasks.models.training import STATE


class UnusableModels:
    def __init__(self, cache: Cache) -> None:
        self._store, self._force = cache.store, cache.force
        self.entries: list[Entry] = []

    def name(self, model: str, origin: str, cause: str, *, digest: str = "", **more: str) -> Entry:
        """Put a model in the view `failures`.

        Only with a `question` does that spare a later run anything. `files` stands for the digest of what is no model.
        """
        body = {"model": model, "origins": {"model": origin}, "cause": cause, "question": None, **more}
        self.entries.append(Entry(kind="failure", slot=digest_of(["failure", body]), digest=digest, body=body))
        return self.entries[-1]

    def _refuse(self, call: Call) -> None:
        """Raise what this call raised in an earlier run."""
        if (model := _model_of(call)) and self._causes and (cause := self._causes.get(question := _question(call))):
            self.name(model.name, model.origin, cause, digest=model.digest, question=question)
            raise InputError(
                f"{model.name} failed in an earlier run and has not changed, so it was not loaded; "
                f"--force tries it again. {cause}"
            )

    @contextlib.contextmanager
    def remembering(self, call: Call) -> Iterator[None]:
        self._refuse(call)
        try:
            yield
        except UnusableModelError as error:
            if model := _model_of(call):
                for file in model.hashed:  # else the fault may be that of other bytes than the digest names
                    require_unchanged(file)
                self.name(model.name, model.origin, error.args[0], digest=model.digest, question=_question(call))
            raise

    @cached_property
    def _causes(self) -> dict[Any, str]:
        earlier = {} if self._force else current_of_kind(self._store, "failure")
        return {body["question"]: body["cause"] for body in earlier.values()}


def files_digest(path: Path) -> str:
    """Of a checkpoint's files, whether or not they make a model. Empty if it has none, or they cannot be read."""
    with contextlib.suppress(OSError, LossbookError):
        files = [one for one in (sorted(path.iterdir()) if path.is_dir() else [path]) if MODEL_FILE.fullmatch(one.name)]
        if digests := [file_digest(one) for one in files if one.is_file() and one.name != STATE]:
            return digest_of(digests)
    return ""


def _model_of(call: Call) -> ModelFiles | None:
    """A model in memory costs nothing to try again."""
    model = call.arguments.get("model") if runs_a_model(call) else None
    return model if model and model.digest not in loaded.in_memory else None


def _question(call: Call) -> str:
    """The call's key, and what else can turn a failure into a result."""
    model, device = call.arguments["model"], call.arguments["placement"].device or best_device()
    permissions = [model.trust_remote_code, model.allow_pickle, model.allow_hub_kernels]
    return digest_of([call.key, device, permissions, library_version("torch"), library_version("lossbook")])
