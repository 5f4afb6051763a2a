"""Users' metrics, for the training curves."""

from lossbook.catalog.queries import Connection, select
from lossbook.catalog.report.axes import LARGEST
from lossbook.catalog.report.labels import Row
from lossbook.catalog.report.ranking import grouped

MAX_METRICS = 12  # charts for a setting

# A comparison's metric has a series for each reference, unless it needs none. With `previous`, each has its own.
VALUES = """
    WITH of_kl AS (
        SELECT entry_id FROM internal.entries JOIN internal.inputs i USING (record_id) WHERE i.kind = 'token_kl'
    ), found AS (
        SELECT m.score_id, metric, expression, value AS nll_mean, high - value AS margin, m.run_at,
            if(entry_id IN (FROM of_kl), reference, NULL) AS reference
        FROM internal.metric_rows m JOIN internal.of_results USING (entry_id)
        WHERE m.score_id IN (SELECT unnest(?)) AND abs(value) < ? AND coalesce(isfinite(high), true)
    )
    SELECT * EXCLUDE (reference), CASE
        WHEN count(DISTINCT score_id) OVER (PARTITION BY metric, expression, reference) > 1 THEN reference
        WHEN reference IS NOT NULL THEN 'each one''s own reference'
    END AS against
    FROM found ORDER BY metric, expression, against, run_at
"""


def series(connection: Connection, score_ids: list[str]) -> list[dict[str, Row]]:
    """Each metric's latest value for each score_id."""
    rows = select(connection, VALUES, [score_ids, LARGEST])
    found = grouped(rows, lambda row: (row["metric"], row["expression"], row["against"]))
    return [{row["score_id"]: row for row in group} for group in found[:MAX_METRICS]]
