"""Questions that flows ask of the catalog."""

from typing import Any

from lossbook.catalog.querying import connect, select
from lossbook.store.folder import Store


def facts_of(store: Store, digest: str) -> dict[str, Any]:
    """The facts of the newest step that made this artifact. Empty if it was not made here."""
    if not store.exists:
        return {}
    with connect(store) as connection:
        query = "SELECT facts FROM internal.records WHERE digest = ? ORDER BY created_at DESC LIMIT 1"
        return next((dict(row["facts"]) for row in select(connection, query, [digest])), {})


def perplexity_by_part(store: Store, score_id: str) -> list[dict[str, Any]]:
    """For the score of a calibration set."""
    query = """
        SELECT meta ->> 'part' AS part, count(*) AS rows, sum(tokens) AS tokens,
            exp(sum(nll_sum) / sum(tokens)) AS perplexity
        FROM document_nll WHERE score_id = ? AND part IS NOT NULL GROUP BY part ORDER BY min(document)
    """
    with connect(store, catch_up=False) as connection:
        return select(connection, query, [score_id])
