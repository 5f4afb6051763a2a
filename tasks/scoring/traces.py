"""One document's windows, position by position, with our loss beside the model's own."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lossbook.store.artifacts import Stored
from lossbook.store.errors import InputError
from lossbook.store.folder import Store
from lossbook.tasks.engines.scorer import LLAMA_CPP, EngineSpec, Window
from lossbook.tasks.formats.tables import read_table, table_writer
from lossbook.tasks.formats.token_columns import IGNORED
from lossbook.tasks.models import loaded
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.placement import Placement
from lossbook.tasks.scoring.protocols import PROTOCOLS, Cut, Dropped, Windowing
from lossbook.tasks.scoring.shards import cuts_of, window_of

POSITIONS = pa.schema(
    [
        ("window", pa.int64()),
        ("position", pa.int64()),
        ("token_id", pa.int64()),
        ("token", pa.string()),
        ("label_id", pa.int64()),
        ("label", pa.string()),
        ("counts", pa.bool_()),
        ("nll", pa.float64()),
    ]
)


def cuts_at(store: Store, chunks: Sequence[Stored], options: Windowing, index: int) -> tuple[list[Cut], list[str]]:
    """The windows, and what a user should know about them."""
    last = list(itertools.islice(enumerate(cuts_of(store, chunks, options), 1), index, index + 1))
    if not last:
        unit = "windows" if PROTOCOLS[options.protocol].reads == "stream" else "documents"
        count = sum(1 for _ in cuts_of(store, chunks, options))
        remedy = f"Give --index from 0 to {count - 1}." if count else "Give more text, or a smaller --length."
        raise InputError(f"There is no index {index}: the data has {count:,} {unit}. {remedy}")
    tokens, found = last[0][1]
    flags = [f"dropped: rows {cut.reason} are left out" for cut in found if isinstance(cut, Dropped)]
    cuts = [cut for cut in found if isinstance(cut, Cut)] or [Cut(tokens[: options.length], scored_from=len(tokens))]
    if any(cut.truncated for cut in cuts):
        flags.append(f"truncated: the document is longer than {options.length:,} tokens, and the rest is not scored")
    if options.bos is not None and cuts[0].tokens.ids[:2].tolist() == [options.bos, options.bos]:
        flags.append("double BOS: the text and the tokenizer each give one; --bos keeps only one")
    if not any(window_of(cut).scored.any() for cut in cuts):
        flags.append("empty mask: no position counts")
    return cuts, flags


def measure(
    model: ModelFiles, dtype: str, placement: Placement, spec: EngineSpec, cuts: Sequence[Cut], trim: int | None
) -> tuple[dict[int, NDArray[np.float32]], dict[str, Any]]:
    """The engine's losses by window, and their mean beside the loss that the untouched model gives for `labels=`."""
    windows = {index: window for index, cut in enumerate(cuts) if (window := window_of(cut)).scored.any()}
    if not windows:
        return {}, {}
    if spec.name == LLAMA_CPP:  # which computes no loss of its own
        scorer = loaded.engine(model, dtype, placement, spec)
        losses = {at: one.nll for at, one in zip(windows, scorer.score(windows.values(), vocabulary=trim), strict=True)}
        mean = float(np.concatenate(list(losses.values())).mean(dtype=np.float64))
        return losses, {"loss": mean, "notes": scorer.details.get("notes", [])}
    loaded.models.get().make_room(model)
    module = loaded.module(model, dtype, placement)
    # The last target of a full `rolling` window lies beyond the context, where `labels=` cannot reach.
    within = [Window(window.ids[: model.context], window.scored[: model.context]) for window in windows.values()]
    counts = [int(window.scored.sum()) for window in within]
    own = sum(_own_loss(module, window) * count for window, count in zip(within, counts, strict=True) if count)
    engine = loaded.engine_around(module, model, placement, spec)
    results = engine.score(windows.values(), vocabulary=trim)
    losses = {index: result.nll for index, result in zip(windows, results, strict=True)}
    ours = sum(float(nll[:count].sum(dtype=np.float64)) for nll, count in zip(losses.values(), counts, strict=True))
    compared = sum(counts)
    facts = {"compared": compared, "loss": ours / compared, "model_loss": own / compared} if compared else {}
    return losses, facts | ({"notes": notes} if (notes := engine.details.get("notes")) else {})


def put_positions(
    store: Store, cuts: Sequence[Cut], losses: dict[int, NDArray[np.float32]], vocabulary: Stored
) -> Stored:
    texts = read_table(store, vocabulary, ["token"])["token"].to_pylist()
    with table_writer(store, "trace", POSITIONS) as table:
        for index, cut in enumerate(cuts):
            ids, counts = cut.tokens.ids.tolist(), [*window_of(cut).scored[1:].tolist(), False]
            nll = iter(losses[index].tolist() if index in losses else ())
            for offset, (token, label) in enumerate(itertools.zip_longest(ids, ids[1:])):
                table.append(
                    window=index,
                    position=cut.start + offset,
                    token_id=token,
                    token=texts[token],
                    label_id=label,
                    label=None if label is None else texts[label],
                    counts=counts[offset],
                    nll=next(nll, None) if counts[offset] else None,
                )
        return table.finish()


def _own_loss(module: Any, window: Window) -> float:
    import torch

    from lossbook.tasks.engines.transformers.body import Body

    ids = torch.tensor(window.ids[None], dtype=torch.long)
    loss = Body(module).loss(ids, ids.masked_fill(~torch.tensor(window.scored[None]), IGNORED))
    if not np.isfinite(loss):
        raise InputError("The model's own loss is not finite here. Try --dtype float32, and check its weights for NaN.")
    return loss
