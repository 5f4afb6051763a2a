"""The step that lays out one document, token by token."""

from lossbook.store.artifacts import Stored
from lossbook.store.folder import Store
from lossbook.store.steps import Output, step
from lossbook.tasks.engines.scorer import DEFAULT_ENGINE, EngineSpec
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.placement import Placement
from lossbook.tasks.scoring.protocols import Windowing


@step(version=1, libraries=(), added=("engine",))
def trace(
    store: Store,
    *,
    tokens: list[Stored],
    vocabulary: Stored,
    windowing: Windowing,
    index: int,
    model: ModelFiles | None,
    dtype: str | None,
    trim: int | None,
    placement: Placement,
    engine: EngineSpec = DEFAULT_ENGINE,
) -> Output:
    """The positions of document `index`, or in a stream of window `index`. Without a model there are no losses."""
    from lossbook.tasks.scoring import traces

    cuts, flags = traces.cuts_at(store, tokens, windowing, index)
    losses, facts = traces.measure(model, dtype, placement, engine, cuts, trim) if model and dtype else ({}, {})
    shapes = [[1, len(cut.tokens)] for cut in cuts]
    return Output(
        traces.put_positions(store, cuts, losses, vocabulary), facts=facts | {"flags": flags, "shapes": shapes}
    )
