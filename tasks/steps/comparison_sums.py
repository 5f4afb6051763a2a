"""The step that sums up a comparison. It runs no model."""

from lossbook.store.artifacts import Stored
from lossbook.store.folder import Store
from lossbook.store.steps import Output, step


@step(version=1)
def summarize_comparison(
    store: Store,
    *,
    score: Stored,
    reference_score: Stored,
    windows: Stored,
    shards: list[Stored],
    divergences: list[Stored],
    vocabulary: Stored,
) -> Output:
    """A comparison: the paired differences of the units, and as its pieces its tokens and its units' KL."""
    from lossbook.tasks.formats.tables import read_table
    from lossbook.tasks.scoring.divergence import put_differences, put_kl_sums
    from lossbook.tasks.scoring.sums import token_table

    differences, facts = put_differences(store, score, reference_score)
    with token_table(store, "token_kl", windows, shards, vocabulary) as table:
        for shard in divergences:
            table.add(read_table(store, shard))
        token_kl = table.finish()
    sums, kl_facts = put_kl_sums(store, token_kl)
    return Output(differences, [token_kl, sums], facts | kl_facts)
