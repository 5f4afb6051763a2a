"""A run's results, broken down by a column of their source."""

from pathlib import Path
from typing import Any

from lossbook.catalog.entries import entry_id
from lossbook.catalog.queries import connect_checked, scratch, select
from lossbook.catalog.results import Result
from lossbook.store.folder import Store
from lossbook.store.pins import gc_paused
from lossbook.store.runs import Entry

FIGURES = {
    "score": "nll_sum, perplexity, ci_low, ci_high, bits_per_byte, word_perplexity",
    "comparison": "perplexity, reference_perplexity, ratio, ratio_low, ratio_high, kl_mean, kl_low, kl_high, "
    "kl_median, kl_p90, kl_p99, kl_max, same_top, same_top_low, same_top_high, delta_p_mean, delta_p_rms, verdict",
}
# As internal.units_by has it. The parameters are from `pointers`.
VALUE_OF_COLUMN = "coalesce(json_extract_string(meta, $own), json_extract_string(meta, $nested))"


def pointers(column: str) -> dict[str, str]:
    own = "/" + column.replace("~", "~0").replace("/", "~1")
    return {"own": own, "nested": own.replace(".", "/")}


def sums_by(column: str, sums: Path, differences: Path | None = None, kl: Path | None = None) -> list[dict[str, Any]]:
    """For each value, the totals that limits are about. From its files, as a result is judged unpublished."""
    import pyarrow.parquet as pq

    table = pq.read_table(sums, columns=["tokens", "nll_sum", "meta"], partitioning=None)
    query = f"SELECT {VALUE_OF_COLUMN} AS value, sum(tokens)::BIGINT AS tokens, sum(nll_sum) AS nll_sum"
    with scratch() as connection:
        connection.from_arrow(table).project("*, row_number() OVER () - 1 AS unit").create("units")
        if differences and kl:
            for name, file in {"differences": differences, "kl": kl}.items():
                connection.from_arrow(pq.read_table(file, partitioning=None)).create(name)
            query += """, sum(nll_sum - difference) AS reference_nll_sum, sum(kl_sum) AS kl_sum
                FROM units JOIN (SELECT document AS unit, difference FROM differences) USING (unit)
                LEFT JOIN (SELECT unit, kl_sum FROM kl) USING (unit)"""
        else:
            query += " FROM units"
        return select(connection, f"{query} GROUP BY value ORDER BY try_cast(value AS DOUBLE), value", pointers(column))


def add_breakdown(store: Store, result: Result, column: str) -> None:
    groups = breakdown(store, result.entry, column)
    for name, metric in result.row.get("metrics", {}).items():
        by_value = {one.pop("by_value"): one for one in metric.pop("breakdown", ())}
        for group in groups:
            group.setdefault("metrics", {})[name] = by_value.get(group["value"])
    result.row.update(by=column, breakdown=groups)


def breakdown(store: Store, entry: Entry, column: str) -> list[dict[str, Any]]:
    """What `perplexity_by` or `comparisons_by` says of each value, for one entry."""
    query = f"SELECT value, documents, tokens, {FIGURES[entry.kind]}, problem FROM internal.{entry.kind}_rows_by(?, ?)"
    with gc_paused(store.root), connect_checked(store, query) as connection:
        return select(connection, query, [column, entry_id(vars(entry))])
