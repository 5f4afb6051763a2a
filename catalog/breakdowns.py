"""A run's results, broken down by a column of their source."""

from typing import Any

from lossbook.catalog.entries import entry_id
from lossbook.catalog.queries import connect_checked, select
from lossbook.store.folder import Store
from lossbook.store.pins import gc_paused
from lossbook.store.runs import Entry

FIGURES = {
    "score": "nll_sum, perplexity, ci_low, ci_high, bits_per_byte, word_perplexity",
    "comparison": "perplexity, reference_perplexity, ratio, ratio_low, ratio_high, kl_mean, kl_low, kl_high, "
    "kl_median, kl_p90, kl_p99, kl_max, same_top, same_top_low, same_top_high, delta_p_mean, delta_p_rms, verdict",
}


def breakdown(store: Store, entry: Entry, column: str) -> list[dict[str, Any]]:
    """What `perplexity_by` or `comparisons_by` says of each value, for one entry."""
    query = f"SELECT value, documents, tokens, {FIGURES[entry.kind]}, problem FROM internal.{entry.kind}_rows_by(?, ?)"
    with gc_paused(store.root), connect_checked(store, query) as connection:
        return select(connection, query, [column, entry_id(vars(entry))])
