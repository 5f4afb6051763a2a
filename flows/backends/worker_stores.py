"""Dask workers that share no file system with the client. They have their own stores, and work through the remote."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from lossbook.store.artifacts import HashedFile, Outside, Stored
from lossbook.store.cache import Cache
from lossbook.store.damage import set_aside
from lossbook.store.errors import InputError
from lossbook.store.folder import DamagedError, GoneError, Store
from lossbook.store.hashing import file_digest
from lossbook.store.home import user_folder
from lossbook.store.keys import digest_of
from lossbook.store.migrations import migrate
from lossbook.store.pins import pin_file
from lossbook.store.remote import objects
from lossbook.store.remote.cache import RemoteCache
from lossbook.store.remote.files import RemoteError
from lossbook.store.remote.url import RemoteUrl
from lossbook.store.steps import Call
from lossbook.store.weights import WEIGHT_KINDS
from lossbook.tasks.models.locate import ModelFiles, TokenizerFiles
from lossbook.tasks.sources import hub

ON_HUB = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]{40})/(.+)")
WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin", ".pt", ".pth")
NO_WEIGHTS = "Give --upload-weights to send them through the remote, or put them on every worker."


def own_store(client: Path, run_id: str) -> Path | None:
    """On a worker: the store that it is to use, unless that is the client's. The same path may be another disk."""
    chosen = os.environ.get("LOSSBOOK_STORE") and Store.find().root
    if pin_file(client, run_id).exists() and chosen in (None, "", client):
        return None
    return chosen or user_folder() / "worker-store"


def not_here(files: list[HashedFile]) -> list[HashedFile]:
    return [file for file in files if not (file.path.is_file() and file_digest(file.path) == file.digest)]


def can_travel(call: Call) -> bool:
    """A program or a source stays with the client."""
    return all(isinstance(item, ModelFiles | TokenizerFiles) for item in _outside(call))


@dataclass(frozen=True)
class RemoteTask:
    """What a worker needs beside a task's cache and calls."""

    url: RemoteUrl
    sent: dict[HashedFile, Stored]  # models' and tokenizers' files, as the remote has them

    @classmethod
    def prepared(
        cls, cache: Cache, calls: list[Call], lacking: Callable[[list[HashedFile]], set[HashedFile]]
    ) -> "RemoteTask":
        """On the client: upload the inputs. `lacking` says which of some files are not on every worker."""
        link = cache.remote
        assert link
        store, remote = cache.store, link.remote
        files = [file for item in _outside(calls[0]) for file in item.hashed if not ON_HUB.fullmatch(str(file.path))]
        sent = {file: _as_object(file) for file in lacking(files)}
        inputs = list(filter(store.has, {one for call in calls for one in call.stored_inputs}))
        store.need(*inputs)
        remote.open(create=True)
        # A worker found that those which are needed could not be fetched, whatever they look like from here.
        wanted = {*objects.lacking(remote, store, [*inputs, *sent.values()])}
        wanted |= {one for one in (*inputs, *sent.values()) if one.file in cache.needed}
        paths = {one: file.path for file, one in sent.items() if one in wanted}
        if not link.weights:
            if weights := [path for path in paths.values() if path.suffix.lower() in WEIGHT_SUFFIXES]:
                raise InputError(f"A Dask worker lacks the weights {weights[0]}. {NO_WEIGHTS}")
            if any(one.kind in WEIGHT_KINDS for one in wanted):
                raise InputError("The workers need weights that were made here. Give --upload-weights.")
        stored = list(wanted - paths.keys())
        if not all(remote.each(functools.partial(objects.send_object, remote, store), stored)):
            store.check(*stored)
        for one, path in paths.items():
            remote.upload(one.file, path, lambda _: None)
        return cls(remote.url, sent)

    @contextlib.contextmanager
    def arrived(self, cache: Cache, calls: list[Call]) -> Iterator[tuple[Cache, list[Call]]]:
        """On the worker: the cache and the calls as they are here. The results are uploaded by the block's end."""
        client = cache.store.root
        link = _link(self.url, own_store(client, cache.run_id) or client, cache.run_id, cache.needed)
        cache = replace(cache, store=replace(link.store, fetch=link.fetch), remote=link)
        try:
            moved = {id(item): self._moved(item, client, cache.store) for item in _outside(calls[0])}
            names = {name: moved[id(value)] for name, value in calls[0].arguments.items() if id(value) in moved}
            yield cache, [Call(call.step, call.arguments | names, call.libraries) for call in calls]
            link.add(*filter(None, map(cache.find, calls)))  # it may have had some from an earlier run
        except DamagedError as error:
            set_aside(link.store, error.files)
            raise GoneError(error.files) from None
        finally:
            if not link.drained():
                _link.cache_clear()
                raise RemoteError(f"On a Dask worker: {link.problem}") from None

    def _moved(self, item: Outside, client: Path, store: Store) -> Any:
        """The model or tokenizer in a folder of links, each to a file that has the bytes which the client hashed."""
        absent = not_here(list(item.hashed))
        mirror = (
            store.root / "derived" / "inputs" / digest_of([(str(one.path), one.digest) for one in item.hashed])[:32]
        )

        def place(value: Any) -> Any:
            if isinstance(value, Path):
                if not item.hashed and value.is_relative_to(client):  # a model that a step made
                    return store.root / value.relative_to(client)
                return mirror / value.relative_to(value.anchor) if absent else value
            if isinstance(value, Outside):
                hashed = tuple(HashedFile(place(one.path), "", one.digest) for one in value.hashed)
                moved = {one.name: place(getattr(value, one.name)) for one in fields(value)}
                return replace(replace(value, **moved), hashed=hashed)
            return value

        for file in item.hashed if absent else ():
            if not (link := place(file.path)).exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                source = self._obtained(file, store) if file in absent else file.path
                with store.temporary() as temporary:
                    temporary.symlink_to(source)
                    temporary.replace(link)
        return place(item)

    def _obtained(self, file: HashedFile, store: Store) -> Path:
        if found := ON_HUB.fullmatch(str(file.path)):
            with hub.open_repo("model", found[1].replace("--", "/"), found[2]) as repo:
                return hub.download(repo, found[3])
        if file not in self.sent:
            raise InputError(f"A Dask worker that joined during the run lacks {file.path}. Run again.")
        return store.path(self.sent[file])


@functools.lru_cache(maxsize=1)
def _link(url: RemoteUrl, root: Path, run_id: str, needed: frozenset[str]) -> RemoteCache:
    """One connection for a run's tasks. With weights, as the other workers need a reference's head."""
    return RemoteCache(url, migrate(Store.find(root).create()), upload=True, weights=True, is_quiet=True)


def _outside(call: Call) -> list[Outside]:
    return [item for items in call.inputs.values() for item in items if isinstance(item, Outside)]


def _as_object(file: HashedFile) -> Stored:
    name = f"objects/input/{file.digest[:2]}/{file.digest}.file"
    return Stored(kind="input", digest=file.digest, file=name, size=file.path.stat().st_size)
