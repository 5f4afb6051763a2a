"""Every limit's outcome, and the models that could not be scored or made."""

from collections import Counter
from dataclasses import dataclass

from lossbook.catalog.queries import Connection, select
from lossbook.catalog.report.labels import Row
from lossbook.catalog.report.ranking import grouped, with_aliases

GATES = """
    SELECT DISTINCT * EXCLUDE (entry_id), first_seen = run_at AS is_new
    FROM (SELECT *, unnest(entry_ids) AS entry_id FROM internal.gate_rows WHERE is_outgrown IS NOT true)
    WHERE entry_id IN (FROM internal.shown)
    ORDER BY status <> 'failed', first_seen DESC, model, dataset, metric, bound, by_value NULLS FIRST, key
"""


@dataclass(frozen=True)
class Gates:
    open: list[Row]  # the failed ones, newest first, and then the accepted
    passed: list[Row]
    limits: list[tuple[Row, Counter[str]]]  # a row of each, and how often it has each status
    counts: Counter[str]


def gates(connection: Connection) -> Gates | None:
    found = select(connection, GATES)
    same = grouped(found, lambda row: (row["key"] or row["model"], row["score_id"], row["value"], row["status"]))
    rows = [with_aliases(one) for one in same]
    if not rows:
        return None
    judged = (row for row in rows if row["bound"] is not None)
    limits = grouped(judged, lambda row: (row["dataset"], row["metric"], row["side"], row["bound"]))
    return Gates(
        open=[row for row in rows if row["status"] != "passed"],
        passed=[row for row in rows if row["status"] == "passed"],
        limits=[(group[0], Counter(row["status"] for row in group)) for group in limits],
        counts=Counter(row["status"] for row in rows),
    )
