"""How each name's result moved from run to run, and the latest runs."""

from dataclasses import dataclass

from lossbook.catalog.queries import Connection, select
from lossbook.catalog.report.axes import Axis, fitted
from lossbook.catalog.report.labels import Row
from lossbook.catalog.report.ranking import grouped

MAX_TRENDS = 12
MAX_POINTS = 100
MAX_RUNS = 30
MAX_ERRORS = 50  # of a run

# A run that only repeats the result before it adds no point, or a nightly hit would push the changes off the chart.
CHANGES = """
    WITH changing AS (
        SELECT entry_id, row_id, score_id FROM internal.entries
        WHERE kind = 'score' AND entry_id IN (FROM internal.shown)
        WINDOW one AS (PARTITION BY row_id)
        QUALIFY bool_or(is_current) OVER one AND min(score_id) OVER one <> max(score_id) OVER one
    ), turns AS (
        SELECT list_id, finished_at FROM internal.runs
        QUALIFY list_id IS DISTINCT FROM lag(list_id) OVER (ORDER BY finished_at)
    ), changes AS (
        SELECT entry_id, finished_at AS run_at
        FROM changing JOIN internal.lists USING (entry_id) JOIN turns USING (list_id)
        QUALIFY score_id IS DISTINCT FROM lag(score_id) OVER (PARTITION BY row_id ORDER BY run_at)
    )
    SELECT row_id, changes.run_at, score_id, model, dataset, protocol, length, options, dtype, engine, setting,
        perplexity, ci_low, ci_high, count(*) OVER (PARTITION BY row_id) AS total
    FROM changes JOIN internal.score_rows USING (entry_id) WHERE tokens > 0
    QUALIFY total > 1 AND row_number() OVER (PARTITION BY row_id ORDER BY changes.run_at DESC) <= ?
    ORDER BY changes.run_at DESC, model, dataset, score_id
"""
# A later run of a command answers for the earlier ones' errors. Those that name a model's failure go with that failure.
RUNS = """
    WITH ours AS (
        FROM internal.runs WHERE getvariable('shown') IS NULL OR run_id = ? OR list_id IN (
            SELECT list_id FROM internal.lists JOIN internal.entries USING (entry_id)
            WHERE entry_id IN (FROM internal.shown) AND (record_id IS NOT NULL OR kind = 'failure')
        )
    ), latest AS (
        SELECT *, count(*) OVER () AS total, finished_at = max(finished_at) OVER (PARTITION BY command) AS is_last
        FROM ours ORDER BY finished_at DESC LIMIT ?
    ), causes AS (
        SELECT list_id, list(body ->> 'cause') AS causes FROM internal.lists JOIN internal.entries USING (entry_id)
        WHERE kind = 'failure' AND list_id IN (SELECT list_id FROM latest) GROUP BY list_id
    ),
    scored AS (
        SELECT list_id, list_sort(list(DISTINCT body ->> 'model')) AS models
        FROM internal.lists JOIN internal.entries USING (entry_id)
        WHERE kind = 'score' AND list_id IN (SELECT list_id FROM latest) GROUP BY list_id
    )
    SELECT run_id, command, status, finished_at, epoch(finished_at) - epoch(started_at) AS seconds, computed, cached,
        coalesce(models, []) AS models, total, [
            text FOR text IN coalesce(texts, [])
            IF is_last AND len([cause FOR cause IN coalesce(causes, []) IF contains(text, cause)]) = 0
        ] AS errors
    FROM latest LEFT JOIN scored USING (list_id) LEFT JOIN causes USING (list_id)
    LEFT JOIN internal.texts ON texts_id = errors_id
    ORDER BY finished_at DESC
"""


@dataclass(frozen=True)
class Trend:
    """The results of one row of `perplexity`, oldest first."""

    rows: list[Row]
    y: Axis

    def x(self, index: int) -> str:
        return f"{0.03 + 0.94 * index / (len(self.rows) - 1):.2%}"


def trends(connection: Connection) -> list[Trend]:
    """The one that changed last comes first."""
    return [_trend(rows) for rows in grouped(select(connection, CHANGES, [MAX_POINTS]), lambda row: row["row_id"])]


def latest_runs(connection: Connection, run_id: str | None = None) -> list[Row]:
    """Those that had a result that is shown, and this one."""
    runs = select(connection, RUNS, [run_id, MAX_RUNS])
    return [run | {"errors": run["errors"][:MAX_ERRORS]} for run in runs]


def _trend(newest_first: list[Row]) -> Trend:
    bounds = [row[end] for row in newest_first for end in ("ci_low", "ci_high")]
    return Trend(newest_first[::-1], fitted((row["perplexity"] for row in newest_first), bounds))
