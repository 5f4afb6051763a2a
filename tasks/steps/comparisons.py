"""Steps that compare a model with a reference.

The reference's final hidden states are cached, not its logits, which are 30 to 80 times larger. With its output head
they give its whole distribution back exactly, so each further model is compared without running the reference.
Every pass also commits the model's own losses, so that `eval` afterwards computes nothing.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from lossbook.store.artifacts import Stored
from lossbook.store.errors import InputError
from lossbook.store.folder import Store
from lossbook.store.keys import digest_of
from lossbook.store.steps import Call, Deferred, Output, step
from lossbook.tasks.engines.scorer import DEFAULT_ENGINE, EngineSpec, Losses, Scorer, Window
from lossbook.tasks.models import loaded
from lossbook.tasks.models.gguf_header import PADDING_TOKEN
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.placement import Placement
from lossbook.tasks.steps.scores import score


@step(version=1, added=("padded",))
def match_vocabularies(store: Store, *, reference: Stored, other: Stored, padded: bool = False) -> Output:
    """How many ids mean different tokens. Added tokens are not counted, since fine-tunes rename the reserved ones.

    `padded` says that one is a GGUF file's, in which an id that the original does not use is called [PADn].
    """
    import pyarrow as pa

    from lossbook.tasks.formats.tables import put_table, table_rows

    def token(row: dict[str, Any] | None) -> str | None:
        text = row["token"] if row else None
        return None if padded and (not text or PADDING_TOKEN.fullmatch(text)) else text

    pairs = itertools.zip_longest(table_rows(store, reference), table_rows(store, other))
    differing = [
        index
        for index, pair in enumerate(pairs)
        if not any(row and row["added"] for row in pair) and token(pair[0]) != token(pair[1])
    ]
    listing = put_table(store, "vocabulary_match", pa.schema([("token_id", pa.int32())]), {"token_id": differing})
    return Output(listing, facts={"differing": len(differing)})


@step(version=1, libraries=(), added=("engine",))
def reference_head(
    store: Store, *, model: ModelFiles, dtype: str, placement: Placement, engine: EngineSpec = DEFAULT_ENGINE
) -> Output:
    """The reference's output head. It is not `usable` where it fails the engine's check."""
    from lossbook.tasks.engines.transformers.head_file import save_head
    from lossbook.tasks.formats.tensors import write_tensors

    head = loaded.engine(model, dtype, placement, engine).head
    with store.temporary(".safetensors") as path:
        if head:
            save_head(head, loaded.checkpoint_of(model), path)
        else:
            write_tensors(path, {})
        # The file may only name a tensor of the checkpoint, so its bytes alone do not stand for the head.
        saved = store.put(path, "head")
    return Output(replace(saved, digest=digest_of([saved.digest, model.digest])), facts={"usable": head is not None})


@step(version=1, libraries=(), each=("shards",), added=("engine",))
def reference_states(
    store: Store,
    *,
    shards: list[Stored],
    model: ModelFiles,
    dtype: str,
    trim: int | None,
    placement: Placement,
    engine: EngineSpec = DEFAULT_ENGINE,
) -> Iterator[Deferred]:
    """What the reference's head reads at each scored position."""
    from lossbook.tasks.scoring.states import put_states

    scorer = loaded.engine(model, dtype, placement, engine)
    if scorer.head is None:
        raise InputError(f"The head of {model.name} passed its check once, but not on this machine. Pass --force.")
    scoring = score(
        shards=shards, model=model, dtype=dtype, trim=trim, per_token=True, placement=placement, engine=engine
    )
    outputs = _passes(store, scorer, scoring, partial(scorer.score, vocabulary=trim, keep_hidden=True), put_states)

    def named(call: Call, write: Deferred) -> Output:
        # States differ in their last bits from one device to another. If they were known by their bytes, making them
        # again after `gc` would make every earlier comparison miss.
        output = write()
        return replace(output, artifact=replace(output.artifact, digest=digest_of(["states", call.key])))

    return (partial(named, *pair) for pair in zip(scoring.split(), outputs, strict=True))


@step(version=1, libraries=(), each=("shards", "states"), added=("engine",))
def diverge(
    store: Store,
    *,
    shards: list[Stored],
    states: list[Stored],
    head: Stored,
    reference: ModelFiles,
    model: ModelFiles,
    dtype: str,
    shared: int,
    trim: int | None,
    placement: Placement,
    engine: EngineSpec = DEFAULT_ENGINE,
) -> Iterator[Deferred]:
    """KL(reference ‖ model), top-token agreement and Δp for each scored token, over the first `shared` ids."""
    from lossbook.tasks.scoring.losses import put_divergences
    from lossbook.tasks.scoring.states import with_states

    scorer = loaded.engine(model, dtype, placement, engine)
    theirs = loaded.head(store, head, reference, scorer)

    def run(windows: Iterator[Window]) -> Iterator[Losses]:
        return scorer.compare(with_states(store, windows, states), theirs, shared=shared, vocabulary=trim)

    scoring = score(
        shards=shards, model=model, dtype=dtype, trim=trim, per_token=True, placement=placement, engine=engine
    )
    return _passes(store, scorer, scoring, run, put_divergences)


@step(version=1, libraries=(), each=("shards",), added=("engine", "reference_engine"))
def diverge_live(
    store: Store,
    *,
    shards: list[Stored],
    reference: ModelFiles,
    reference_dtype: str,
    model: ModelFiles,
    dtype: str,
    shared: int,
    trim: int | None,
    placement: Placement,
    engine: EngineSpec = DEFAULT_ENGINE,
    reference_engine: EngineSpec = DEFAULT_ENGINE,
) -> Iterator[Deferred]:
    """`diverge` for a reference that has no usable head, with both models in memory."""
    from lossbook.tasks.scoring.losses import put_divergences

    theirs = loaded.engine(reference, reference_dtype, placement, reference_engine, beside=model)
    scorer = loaded.engine(model, dtype, placement, engine, beside=reference)
    run = partial(scorer.compare_live, reference=theirs, shared=shared, vocabulary=trim)
    scoring = score(
        shards=shards, model=model, dtype=dtype, trim=trim, per_token=True, placement=placement, engine=engine
    )
    return _passes(store, scorer, scoring, run, put_divergences)


def _passes(
    store: Store,
    scorer: Scorer,
    scoring: Call,
    run: Callable[[Iterator[Window]], Iterator[Losses]],
    put: Callable[[Store, list[Losses]], Stored],
) -> Iterator[Deferred]:
    """An output for each shard of the call `scoring`, with the answer to that call as its byproduct."""
    from lossbook.tasks.scoring.losses import by_shard, put_losses

    def write(call: Call, windows: list[Losses]) -> Output:
        losses = Output(put_losses(store, windows, per_token=True), details=dict(scorer.details))
        return Output(put(store, windows), details=losses.details, byproducts=[(call, losses)])

    for call, windows in zip(scoring.split(), by_shard(store, scoring.arguments["shards"], run), strict=True):
        yield partial(write, call, windows)
