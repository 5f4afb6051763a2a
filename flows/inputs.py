"""The models, tokenizers and sources of one run. Each is resolved and hashed once, and afresh in every run."""

import copy
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from lossbook.flows.options.groups import Spec
from lossbook.flows.outputs import Paths
from lossbook.store.artifacts import Artifact
from lossbook.store.errors import InputError, LossbookError
from lossbook.store.folder import DEFAULT_NAME, Store
from lossbook.store.hashing import noting_files
from lossbook.store.keys import digest_of
from lossbook.store.runs import Entry
from lossbook.tasks.models.locate import ModelFiles, TokenizerFiles, locate_model, locate_tokenizer
from lossbook.tasks.sources.locate import Source, locate_source
from lossbook.tasks.sources.options import Reading
from lossbook.tasks.sources.paths import absolute, escaped
from lossbook.tasks.sources.splits import Purpose
from lossbook.tasks.user_code.transforms import Transformed, load_transform

T = TypeVar("T", ModelFiles, TokenizerFiles, Source)
SourceSpec = Spec | Source | Transformed


class Inputs:
    transformed: Callable[[Transformed, Purpose], Source]  # the run's, since it takes a job

    def __init__(self, store: Store, base: Path, options: Mapping[str, Any]) -> None:
        self.store, self.base = store, base
        self._trust, self._pickle = bool(options.get("trust_remote_code")), bool(options.get("allow_pickle"))
        self._project = store.root.parent if store.root.name == DEFAULT_NAME else base
        self._found: dict[tuple[object, ...], Any] = {}
        self._origins: dict[str, str] = {}  # by name
        self.paths = Paths(store, base)
        self.notes: list[str] = []
        self.is_trusted = bool(options.get("allow_commands"))

    def model(self, spec: Spec | ModelFiles) -> ModelFiles:
        if isinstance(spec, ModelFiles):
            return spec
        text = text_of(spec)
        model = self._once(
            ("model", text),
            lambda: locate_model(text, base=self.base, trust_remote_code=self._trust, allow_pickle=self._pickle),
        )
        model = replace(model, base=model.base and self._placed(model.base))
        return replace(
            model,
            tokenizer=model.tokenizer
            and replace(model.tokenizer, name=model.name, hashed=model.hashed, origin=model.origin),
        )

    def tokenizer(self, spec: Spec | TokenizerFiles) -> TokenizerFiles:
        if isinstance(spec, TokenizerFiles):
            return spec
        text = text_of(spec)
        return self._once(
            ("tokenizer", text), lambda: locate_tokenizer(text, base=self.base, trust_remote_code=self._trust)
        )

    def tokenizer_for(self, model: ModelFiles, spec: Any) -> TokenizerFiles:
        found = self.tokenizer(spec) if spec else model.tokenizer
        if found is None:
            raise InputError(f"{model.name} has no tokenizer files. Name a model that has them with --tokenizer.")
        return found

    def source(self, spec: SourceSpec, purpose: Purpose = "score") -> Source:
        """A transform is run now, unless it is cached."""
        if isinstance(spec, Source):
            return spec
        if isinstance(spec, Transformed):
            return self.transformed(spec, purpose)
        text = text_of(spec)
        return self._once(("source", text, purpose), lambda: locate_source(text, base=self.base, purpose=purpose))

    def declared(
        self, place: str, folder: Path, data: SourceSpec, table: Any, reading: Reading, name: str | None = None
    ) -> SourceSpec:
        """The data, through the `transform` of a project's or a recipe's table. That file must be trusted by now."""
        if table.transform is None:
            return data
        if (key := ("transform", place, folder, getattr(data, "digest", data), reading)) not in self._found:
            transform = load_transform(table.transform, folder)
            arguments = transform.bound((), copy.deepcopy(table.arguments or {}))
            self._found[key] = Transformed(
                transform, data, arguments, name=name, place=place, folder=folder, reading=reading
            )
        found: Transformed = self._found[key]
        return found

    def path(self, spec: Spec) -> Path:
        return absolute(os.fspath(spec), self.base)

    def output(self, spec: Spec) -> Path:
        """A path that the run will write. It is checked once all inputs are known."""
        self.paths.outputs.append(self.path(spec))
        return self.paths.outputs[-1]

    def name_of(self, path: Path) -> str:
        """A path within the project, so that a name does not depend on the folder that a command is typed in."""
        root = next((root for root in (self._project, self.base) if path.is_relative_to(root) and path != root), None)
        return escaped(path.relative_to(root) if root else path)

    def origin_of(self, path: Path) -> str:
        """Links below the base are kept, so that `checkpoints/latest` is one place whatever it points to."""
        base = absolute(".", self.base)
        return escaped(self.base.resolve() / path.relative_to(base) if path.is_relative_to(base) else path)

    def _placed(self, found: T) -> T:
        path = self.path(found.name)
        on_hub = not path.exists() if isinstance(found, TokenizerFiles) else found.location.startswith("hf:")
        return replace(found, origin=f"hf:{found.name.removeprefix('hf:')}" if on_hub else self.origin_of(path))

    def _once(self, key: tuple[object, ...], locate: Callable[[], T]) -> T:
        if key not in self._found:
            (self.paths.sources if key[0] == "source" else self.paths.models).add(str(key[1]))
            try:
                with noting_files() as hashed:
                    found = locate()
            except LossbookError as error:
                self._found[key] = error
            else:
                self.notes += getattr(found, "notes", ())
                self.paths.files.update(file.path for file in hashed)
                path = self.path(found.name)
                name = self.name_of(path) if path.exists() else found.name
                found = self._placed(found)
                # A path from the project and one from the working folder can read alike.
                name = name if self._origins.setdefault(name, found.origin) == found.origin else found.origin
                self._found[key] = replace(found, name=name, hashed=tuple(hashed))
        if isinstance(self._found[key], LossbookError):
            raise self._found[key]
        result: T = self._found[key]
        return result


def text_of(spec: Spec) -> str:
    if not isinstance(spec, str | os.PathLike):
        raise InputError(f"A {type(spec).__name__} cannot be used here. Save it, and give its path.")
    return os.fspath(spec)


def name_entry(artifact: Artifact, name: str) -> Entry:
    """Says what an input was called, for the lineage."""
    slot = digest_of(["input", artifact.digest, name])
    return Entry(kind="input", slot=slot, digest=artifact.digest, body={"name": name})


def model_entries(model: ModelFiles) -> list[Entry]:
    """The model's row of `models`, and its base's if it is an adapter."""
    facts = ("name", "location", "architecture", "quantization", "checkpoint_dtype", "context", "parameters", "size")
    body = {name: getattr(model, name) for name in facts} | {"origins": {"name": model.origin}}
    if model.bits_per_weight:
        body["bits_per_weight"] = model.bits_per_weight
    if model.base:
        body |= {"base": model.base.name, "base_digest": model.base.digest}
    entry = Entry(kind="model", slot=digest_of(["model", model.digest, model.name]), digest=model.digest, body=body)
    return [*(model_entries(model.base) if model.base else []), entry]
