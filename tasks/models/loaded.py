"""What this process has loaded: a few tokenizers, and the models of the session that is at work.

It lives in an importable module because that is the only place where a Dask worker keeps anything between tasks.
"""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
import weakref
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from lossbook.store.artifacts import Stored
from lossbook.store.folder import Store
from lossbook.store.hashing import ChangingFileError, stamp
from lossbook.store.watch import Watch
from lossbook.tasks.engines.checkpoint import Checkpoint
from lossbook.tasks.engines.scorer import DEFAULT_ENGINE, PLAIN, EngineSpec, Scorer
from lossbook.tasks.models.engine_table import engine_named
from lossbook.tasks.models.locate import ModelFiles, TokenizerFiles
from lossbook.tasks.models.placement import Placement, best_device
from lossbook.tasks.models.precision import full_precision
from lossbook.tasks.models.tokenizer_files import SETTINGS, VOCABULARY

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from lossbook.tasks.engines.transformers.engine import Engine
    from lossbook.tasks.engines.transformers.head import Head
    from lossbook.tasks.tokenization.encoder import Encoder

MAX_TOKENIZERS = 4

in_memory: dict[str, Any] = {}  # the caller's own models and tokenizers, by digest, for the length of a call
_encoders: dict[str, Encoder] = {}
_alive: weakref.WeakSet[Any] = weakref.WeakSet()  # the modules that we loaded and that have not been collected
_loading = threading.RLock()  # transformers imports lazily and changes global state while it loads


class _Held(NamedTuple):
    engine: Scorer
    size: int
    files: Watch  # weights may be mapped from their files, and would then change with them

    @property
    def is_stale(self) -> bool:
        """llama.cpp's process ends with a failure or a Ctrl-C."""
        return bool(self.files.touched()) or not getattr(self.engine, "is_running", True)


class Models:
    """Loaded models. Earlier ones are freed before the next one loads, unless they all fit within `max_bytes`."""

    def __init__(self, max_bytes: int = 0) -> None:
        self.max_bytes = max_bytes
        self.engines: dict[tuple[str, str, Placement, EngineSpec], _Held] = {}
        self.head: tuple[object, Head] | None = None  # the last reference's, for as long as no model is freed

    def make_room(self, model: ModelFiles, beside: ModelFiles | None = None, spec: EngineSpec = DEFAULT_ENGINE) -> None:
        if sum(held.size for held in self.engines.values()) + engine_named(spec.name).memory(model) >= self.max_bytes:
            self.free({key[0] for key in self.engines} - {beside and beside.digest})

    def free(self, digests: set[str] | None = None) -> None:
        with _loading:
            self.head = None
            unwanted, before = [key for key in self.engines if digests is None or key[0] in digests], len(_alive)
            for key in unwanted:
                del self.engines[key]
            if ours := sum(key[0] not in in_memory for key in unwanted):
                if len(_alive) > before - ours:  # a collection takes half a second, so only if a cycle holds one
                    gc.collect()
                torch = sys.modules["torch"]
                if torch.cuda.is_initialized():
                    torch.cuda.empty_cache()
                elif torch.backends.mps.is_available():
                    torch.mps.empty_cache()


models = ContextVar("models", default=Models())  # noqa: B039 (the default is a Dask worker's, which has no session)


def encoder(tokenizer: TokenizerFiles, *, vocabulary_only: bool = False) -> Encoder:
    if not vocabulary_only:
        tokenizer.require_split()
    if not (found := _encoders.get(tokenizer.digest)):
        with _loading:
            if not (found := _encoders.get(tokenizer.digest)):
                if len(_encoders) >= MAX_TOKENIZERS:
                    del _encoders[next(iter(_encoders))]
                found = _encoders[tokenizer.digest] = _new_encoder(tokenizer)
    found.load = partial(_load_tokenizer, tokenizer, found.class_name)  # the files that it came from may be gone
    return found


def engine(
    model: ModelFiles, dtype: str, placement: Placement, spec: EngineSpec, *, beside: ModelFiles | None = None
) -> Scorer:
    """The model, ready to score. Making room for it never frees `beside`."""
    held, key = models.get(), (model.digest, dtype, placement, spec)
    with _loading:
        if key in held.engines and held.engines[key].is_stale:
            held.free({model.digest})
        if key not in held.engines:
            # A reference that runs beside its model takes that one's placement, and must not be held twice.
            if any(at[:2] == key[:2] and at[3] == spec for at in held.engines):
                held.free({model.digest})
            held.make_room(model, beside, spec)
            watch = Watch(model.hashed)
            made, weights = engine_named(spec.name).load(model, dtype, placement, spec)
            watch.check()
            held.engines[key] = _Held(made, engine_named(spec.name).memory(model), watch)
            if model.digest not in in_memory:
                _alive.add(weights)
                gc.collect(0)  # imports leave cycles that hold the loader's frames, and so the model
        return held.engines[key].engine


def head(store: Store, stored: Stored, reference: ModelFiles, scorer: Scorer) -> Head:
    """A reference's output head, on the scorer's device. It is kept between tasks: an 8B model's takes 1 GB."""
    from lossbook.tasks.engines.transformers.head_file import load_head

    files = [stored, *(one for _, one in reference.stored)]
    store.need(*files)
    # It may be mapped from these files, and would then change with them.
    stamps = {one.file: stamp(store.root / one.file) for one in files}
    device, held = str(scorer.device), models.get()
    key = (device, stamps, [stamp(file.path) for file in reference.hashed], stored.digest)
    if not held.head or held.head[0] != key:
        held.head = None
        held.head = key, load_head(store.path(stored), checkpoint_of(reference), device=device)
    elif store.reads is not None:
        store.reads[stored.file] = stamps[stored.file]
    return held.head[1]


def precision_for(model: ModelFiles) -> contextlib.AbstractContextManager[None]:
    """The caller's autocast and matmul precision are in the key of a model in memory, and must reach no other."""
    return contextlib.nullcontext() if model.digest in in_memory else full_precision()


def forget(digest: str, successor: Any = None) -> None:
    """The caller may change an object of theirs once the call is over, so nothing that refers to it is kept.

    `successor` is the equal object of a call that is still open.
    """
    with _loading:
        models.get().free({digest})
        if successor is None:
            del in_memory[digest]
        else:
            in_memory[digest] = successor
        _encoders.pop(digest, None)


def checkpoint_of(model: ModelFiles) -> Checkpoint | None:
    """Where the engine finds the model's files. None for a model in memory."""
    if model.digest in in_memory:
        return None
    return Checkpoint(
        name=model.name,
        folder=str(model.folder),
        gguf_file=model.gguf_file,
        adapter=str(model.adapter) if model.adapter else None,
        trust_remote_code=model.trust_remote_code,
        allow_pickle=model.allow_pickle,
        allow_hub_kernels=model.allow_hub_kernels,
    )


def module(model: ModelFiles, dtype: str, placement: Placement) -> Any:
    """The model as transformers gives it, before an engine has tuned it. It is not kept."""
    from lossbook.tasks.engines.transformers.load import load_model

    checkpoint = checkpoint_of(model)
    if checkpoint is None:
        return in_memory[model.digest]
    device = placement.device or best_device(probe_again=True)
    return load_model(checkpoint, device=device, dtype=dtype, max_memory=dict(placement.max_memory) or None)


def engine_around(loaded: Any, model: ModelFiles, placement: Placement, spec: EngineSpec) -> Engine:
    from lossbook.tasks.engines.transformers.engine import Engine, Shortcut

    owned, allowed = model.digest not in in_memory, Shortcut.NONE if PLAIN in spec.settings else Shortcut.ALL
    return Engine(loaded, name=model.name, batch_tokens=placement.batch_tokens, owned=owned, allowed=allowed)


def _new_encoder(files: TokenizerFiles) -> Encoder:
    from lossbook.tasks.tokenization.encoder import Encoder
    from lossbook.tasks.tokenization.snapshot import recall_snapshot, remember_snapshot, snapshot_of

    if files.digest in in_memory:
        return Encoder(in_memory[files.digest])
    _refuse_new_files(files)
    if snapshot := recall_snapshot(files.digest):
        return Encoder(snapshot.without_json())
    tokenizer = _load_tokenizer(files)
    if (snapshot := snapshot_of(tokenizer)) is None:
        return Encoder(tokenizer)
    made = Encoder(snapshot.without_json())
    if not files.gguf_file:  # It only spares chat data a second load, and beside llama.cpp memory counts for more.
        made.tokenizer = tokenizer
    remember_snapshot(files.digest, snapshot)
    return made


def _load_tokenizer(files: TokenizerFiles, class_name: str | None = None) -> PreTrainedTokenizerBase:
    from lossbook.tasks.tokenization.load import load_tokenizer

    with _loading:
        watch = Watch(files.hashed)
        tokenizer = load_tokenizer(
            files.folder,
            name=files.name,
            gguf_file=files.gguf_file,
            trust_remote_code=files.trust_remote_code,
            class_name=class_name,
        )
        watch.check()
        _refuse_new_files(files)
        return tokenizer


def _refuse_new_files(tokenizer: TokenizerFiles) -> None:
    """A file that has come since the hashing, such as a chat template, was loaded too."""
    hashed = {file.path.name for file in tokenizer.hashed if file.path.parent == tokenizer.folder}
    for path in tokenizer.folder.iterdir() if hashed and not tokenizer.gguf_file else ():
        if (
            path.name not in hashed
            and path.is_file()
            and (VOCABULARY.fullmatch(path.name) or SETTINGS.fullmatch(path.name))
        ):
            raise ChangingFileError(f"{path} appeared during the run, so the tokenizer was not used. Run again.")
