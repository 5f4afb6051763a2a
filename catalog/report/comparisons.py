"""Models against a reference: verdicts, and the spread of KL. The records hold the quantiles, so no token is read."""

from collections import Counter
from dataclasses import dataclass

from lossbook.catalog.queries import Connection, select
from lossbook.catalog.report.axes import Axis, drawable, for_table, logarithmic
from lossbook.catalog.report.labels import Row, trimmed
from lossbook.catalog.report.ranking import common_conditions, cut, grouped, ranked

KL_FLOOR = 1e-7  # below this, a KL from float32 logits is rounding
# An `eval` of new weights under an old name replaces its row in the leaderboard, but not its comparison.
COMPARISONS = """
    SELECT c.*, m.size_bytes, m.bits_per_weight,
        (c.model, score_id) NOT IN (SELECT (model, score_id) FROM perplexity) AS is_superseded
    FROM internal.comparison_rows c LEFT JOIN models m USING (model_digest)
    WHERE is_current AND tokens > 0 AND entry_id IN (FROM internal.shown)
    ORDER BY run_at DESC, c.model, entry_id
"""


@dataclass(frozen=True, kw_only=True)
class Panel:
    """The models compared with one reference on one setting, or an experiment's checkpoints, each with its own."""

    reference: str | None
    dataset: str
    conditions: str
    setting: str
    rows: list[Row]  # the closest to the reference first, or else the last step
    everyone: list[Row]  # before the cut
    ratio_axis: Axis
    kl_axis: Axis


def panels(connection: Connection) -> list[Panel]:
    rows = select(connection, COMPARISONS)
    compared = Counter(reference for _, reference in {(row["score_id"], row["reference_score_id"]) for row in rows})
    stepped = {row["score_id"]: row["experiment"] for row in rows if row["step"] is not None}

    def panel_of(row: Row) -> tuple[str | None, ...]:
        """`compare previous` would otherwise make a table for each checkpoint."""
        if stepped.get(row["score_id"]) and compared[row["reference_score_id"]] == 1:
            return row["setting"], None, stepped[row["score_id"]]
        return row["setting"], row["reference_score_id"]

    return [_panel(group) for group in grouped(rows, panel_of)]


def _panel(comparisons: list[Row]) -> Panel:
    ranking = ranked(comparisons, "kl_mean")
    if is_chain := len({row["reference_score_id"] for row in ranking}) > 1:
        ranking.sort(key=lambda row: -row["step"])
    ranking = [row | {"tags": [*row["tags"], "earlier result"]} if row["is_superseded"] else row for row in ranking]
    rows, first = cut(ranking), comparisons[0]
    return Panel(
        reference=None if is_chain else first["reference"],
        dataset=first["dataset"],
        conditions=common_conditions(comparisons),
        setting=first["setting"],
        rows=rows,
        everyone=ranking,
        ratio_axis=_ratio_axis(rows),
        kl_axis=_kl_axis(rows),
    )


def _ratio_axis(rows: list[Row]) -> Axis:
    """It always takes in 1, since a verdict is about which side of 1 an interval lies."""
    axis = for_table(rows, "ratio", "ratio_low", "ratio_high", including=[1])
    if axis.log:
        return axis.relabelled(lambda tick: f"×{axis.ticks[tick]}")
    return axis.relabelled(lambda tick: "0" if tick == 1 else f"{'+' * (tick > 1)}{trimmed(100 * (tick - 1), 4)}%")


def _kl_axis(rows: list[Row]) -> Axis:
    ends = [max(end, KL_FLOOR) for row in rows if row["kl_max"] for end in (row["kl_percentiles"]["5"], row["kl_max"])]
    found = drawable(ends) or [KL_FLOOR, 1]
    return logarithmic(min(found), max(found))
