"""Steps that score shards and sum them up."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from lossbook.store.artifacts import Stored
from lossbook.store.folder import Store
from lossbook.store.keys import digest_of
from lossbook.store.queues import read_ahead
from lossbook.store.steps import Deferred, Output, step
from lossbook.tasks.engines.scorer import DEFAULT_ENGINE, EngineSpec, Losses
from lossbook.tasks.models import loaded
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.placement import Placement

ID_LENGTH = 12


@step(version=1, libraries=(), each=("shards",), added=("engine",))
def score(
    store: Store,
    *,
    shards: list[Stored],
    model: ModelFiles,
    dtype: str,
    trim: int | None,
    per_token: bool,
    placement: Placement,
    engine: EngineSpec = DEFAULT_ENGINE,
) -> Iterator[Deferred]:
    """The loss of each scored token. With `trim`, the softmax is over that many ids only."""
    from lossbook.tasks.scoring.losses import by_shard, put_losses

    scorer = loaded.engine(model, dtype, placement, engine)

    def write(windows: list[Losses]) -> Output:
        return Output(put_losses(store, windows, per_token=per_token), details=dict(scorer.details))

    for windows in by_shard(store, shards, lambda windows: scorer.score(windows, vocabulary=trim)):
        yield partial(write, windows)


@step(version=1, added=("engine",))
def summarize(
    store: Store,
    *,
    model: ModelFiles,
    windows: Stored,
    shards: list[Stored],
    losses: list[Stored],
    documents: Stored | None,
    vocabulary: Stored,
    dtype: str,
    trim: int | None,
    per_token: bool,
    engine: EngineSpec = DEFAULT_ENGINE,
) -> Output:
    """A score: sums for each document or window, and as its piece the table of all its tokens."""
    from lossbook.tasks.formats.tables import read_table
    from lossbook.tasks.scoring.losses import SHARDS_AHEAD
    from lossbook.tasks.scoring.sums import SUMMED, put_sums, token_table

    identity = [model.digest, windows.digest, documents and documents.digest, dtype, trim]
    score_id = digest_of(identity if engine == DEFAULT_ENGINE else [*identity, engine])[:ID_LENGTH]
    if per_token:
        with token_table(store, "token_nll", windows, shards, vocabulary) as table:
            found = read_ahead(partial(read_table, store), losses, SHARDS_AHEAD)
            sums, facts = put_sums(store, windows, map(table.add, found), documents)
            pieces = [table.finish()]
    else:
        sums, facts = put_sums(store, windows, (read_table(store, one, SUMMED) for one in losses), documents)
        pieces = []
    # The digest starts with the id, so that an id finds the score wherever digests are listed, as in the lineage.
    return Output(replace(sums, digest=score_id + sums.digest[ID_LENGTH:]), pieces, {"score_id": score_id, **facts})
