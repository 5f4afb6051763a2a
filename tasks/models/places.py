"""Where a model's files are: a folder, or a Hub repository whose files are fetched as they are asked for."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blake3 import blake3

from lossbook.store.errors import InputError
from lossbook.store.hashing import ChangingFileError, file_digest
from lossbook.tasks.sources import hub
from lossbook.tasks.sources.paths import absolute, shown

TEMPLATES = "additional_chat_templates"
# Settings that record where files once were. They must not spoil a hit after a move.
WHEREABOUTS = re.compile(
    rb'"(?:_?name_or_path|base_model_name_or_path|special_tokens_map_file|tokenizer_file)"\s*:\s*"(?:[^"\\]|\\.)*"'
)
GGUF_PART = re.compile(r"-\d{5}(-of-(\d{5})\.gguf)$")  # as llama-gguf-split names them


class IncompleteCheckpointError(InputError):
    """The checkpoint is still being written, or was copied in part. A schedule leaves it for its next run."""

    @classmethod
    def of(cls, name: str, problem: str) -> "IncompleteCheckpointError":
        return cls(f"{name} is incomplete: {problem}. If it is still being written, wait; else copy it again.")


@dataclass(frozen=True, kw_only=True)
class Place:
    name: str
    location: str
    folder: Path
    files: frozenset[str]
    gguf_file: str | None = None
    repo: hub.Repo | None = None

    @property
    def notes(self) -> tuple[str, ...]:
        return self.repo.notes if self.repo else ()

    def has(self, file: str) -> bool:
        """Unlike `files`, this also finds what is deep in a local folder."""
        return file in self.files or (self.repo is None and os.path.isfile(self.folder / file))  # noqa: PTH113

    def path(self, file: str) -> Path:
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise InputError(f"{self.name} refers to {file}, which is outside its folder. Fix the reference.")
        if not self.has(file):
            raise IncompleteCheckpointError.of(self.name, f"{file} is missing")
        return hub.download(self.repo, file) if self.repo else self.folder / file

    def digest(self, file: str) -> str:
        whole = file_digest(self.path(file))  # for a config too, so that a change during the run is noticed
        if file.endswith("config.json"):
            return blake3(WHEREABOUTS.sub(b"", self.path(file).read_bytes())).hexdigest()
        return whole

    def settings(self, file: str) -> dict[str, Any]:
        """The object in a JSON file; an empty one if there is no such file."""
        if file not in self.files:
            return {}
        try:
            # Decoded as transformers does, so that what passes here loads there.
            value = json.loads(self.path(file).read_text(encoding="utf-8"))
        except (ValueError, RecursionError) as error:
            raise IncompleteCheckpointError.of(self.name, f"{file} is not valid JSON ({error})") from None
        if not isinstance(value, dict):
            raise InputError(f"{file} of {self.name} is not a JSON object. Save the model again.")
        return value


@contextlib.contextmanager
def open_place(spec: str, base: Path) -> Iterator[Place]:
    """The place that `spec` names. A path that exists wins over a Hub id, unless the id starts with `hf:`."""
    if not spec.strip():
        raise InputError("The model's name is empty. Give a Hub id, a folder or a .gguf file.")
    path = absolute(spec, base)
    try:
        if not spec.startswith("hf:") and os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a long name)
            yield _local(path, base)
        else:
            with _on_hub(spec, path) as place:
                yield place
    except ChangingFileError as error:
        raise IncompleteCheckpointError(str(error)) from None
    except FileNotFoundError as error:
        raise IncompleteCheckpointError.of(spec, f"{error.filename} is gone") from None
    except (PermissionError, IsADirectoryError) as error:
        raise InputError(f"{error.filename} cannot be used: {error.strerror}. Check it and its permissions.") from None


def _local(path: Path, base: Path) -> Place:
    name = shown(path, base)
    if path.is_dir():
        entries = [*path.iterdir(), *(path / TEMPLATES).glob("*")]
        files = frozenset(entry.relative_to(path).as_posix() for entry in entries if entry.is_file())
        return Place(name=name, location=name, folder=path, files=files, gguf_file=_only_gguf(name, files))
    if path.suffix.lower() != ".gguf":
        raise InputError(f"{name} is a file, but not a .gguf file. Give the folder that holds the model.")
    return Place(
        name=name, location=name, folder=path.parent, files=frozenset([path.name]), gguf_file=gguf_parts(path.name)[0]
    )


@contextlib.contextmanager
def _on_hub(spec: str, path: Path) -> Iterator[Place]:
    name = spec.removeprefix("hf:")
    repo_id, _, revision = name.partition("@")
    gguf_file = None
    if repo_id.lower().endswith(".gguf") and repo_id.count("/") >= 2:
        owner, repository, gguf_file = repo_id.split("/", 2)
        repo_id = f"{owner}/{repository}"
    if not hub.NAME.fullmatch(repo_id) or ("/" not in repo_id and repo_id.lower().endswith(".gguf")):
        raise InputError(f"There is no model at {path}. Give a folder, a .gguf file, or a Hub id such as org/name.")
    try:
        with hub.open_repo("model", repo_id, revision) as repo:
            files = frozenset(repo.files)
            if gguf_file and gguf_file not in files:
                offered = ", ".join(file for file in repo.files if file.endswith(".gguf")) or "none"
                raise InputError(f"{repo_id} has no file {gguf_file}. Its GGUF files: {offered}.")
            gguf_file = gguf_parts(gguf_file)[0] if gguf_file else _only_gguf(repo_id, files)
            location = f"hf:{repo_id}{f'/{gguf_file}' if gguf_file else ''}@{repo.commit}"
            yield Place(name=name, location=location, folder=repo.folder, files=files, gguf_file=gguf_file, repo=repo)
    except (hub.NotOnHubError, hub.UnreachableError, hub.OfflineError) as error:
        if spec.startswith("hf:") or revision:
            raise
        # `checkpoints/step-10` is a good Hub id too, so say where we looked; with such a parent, it is a typing error.
        mistyped = "/" in spec and path.parent.is_dir()
        raise (InputError if mistyped else type(error))(f"{error} Nor is there a model at {path}.") from None


def gguf_parts(file: str) -> list[str]:
    """The names of all the parts of a split file, from that of any. The first stands for the whole."""
    count = int(found[2]) if (found := GGUF_PART.search(file)) else 0
    return [GGUF_PART.sub(rf"-{number:05}\1", file) for number in range(1, count + 1)] or [file]


def _only_gguf(name: str, files: frozenset[str]) -> str | None:
    """The GGUF file of a folder that holds no other model."""
    found = sorted({gguf_parts(file)[0] for file in files if file.lower().endswith(".gguf")})
    has_weights = any(file.endswith((".safetensors", ".bin", ".index.json")) for file in files)
    if not found or has_weights:
        return None
    if len(found) > 1:
        raise InputError(f"{name} holds {len(found)} GGUF files. Name one, such as {name}/{found[0]}.")
    return found[0]
