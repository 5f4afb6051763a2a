"""Loss against step: a card for each setting, with a curve for each experiment."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import duckdb

from lossbook.catalog.queries import Connection
from lossbook.catalog.report import breakdowns, metrics
from lossbook.catalog.report.axes import MAX_STEPS, Axis, fitted, linear
from lossbook.catalog.report.labels import Row, counted, engine
from lossbook.catalog.report.ranking import MAX_ROWS, cut, grouped, with_aliases

MAX_CURVES = 6  # in a chart, which has that many colours
MAX_COLUMNS = 3
GONE = "are gone from the store or damaged. Run `lossbook verify`, then score again."


@dataclass(frozen=True)
class Curve:
    rows: list[Row]  # by step, each with `nll_mean` and `margin`
    total: int  # rows before they were thinned
    colour: int = 0

    @property
    def line(self) -> list[Row]:
        """A step can have two results, as the callback's and the saved checkpoint's. The line takes the newer."""
        return list({row["step"]: row for row in self.rows}.values())

    @property
    def remarked(self) -> list[Row]:
        """Its rows, and one for the checkpoints that failed, which have no step and are known by their names."""
        found = (re.fullmatch(r"(.*\D)\d+(?:\.gguf)?", row["model"]) for row in self.rows)
        return [*self.rows, {"kin": tuple({one[1] for one in found if one})}]


@dataclass(frozen=True)
class Chart:
    curves: list[Curve]
    x: Axis
    y: Axis


@dataclass(frozen=True)
class Card:
    chart: Chart
    alone: list[Chart]  # each curve on axes of its own
    columns: dict[str, list[Chart]]  # a chart for each value, whose rows have `value`, `share` and `total`
    notes: list[str]
    metrics: list[Chart]  # whose rows have `metric`, `expression` and `against`, and the value as `nll_mean`


def with_earlier(scores: list[Row], excluded: Collection[str]) -> list[Row]:
    """Those that are shown, and the rest of their curves, which `latest = 5` or a trainer must not cut off."""

    def curve_of(row: Row) -> tuple[object, ...]:
        return row["setting"], row["dataset"], row["experiment"]

    curves = {curve_of(row) for row in scores if row["is_shown"] and row["experiment"]}
    steps = {(curve_of(row), row["step"]) for row in scores if row["is_shown"]}
    earlier = (row for row in scores if curve_of(row) in curves and (curve_of(row), row["step"]) not in steps)
    return [*(row for row in scores if row["is_shown"]), *(row for row in earlier if row["origin"] not in excluded)]


def settings(scores: list[Row]) -> list[list[Curve]]:
    """The curves of each card. A curve never joins results that differ in more than their checkpoint."""
    stepped = [row for row in scores if row["step"] is not None]
    found = []
    for rows in grouped(stepped, lambda row: (row["setting"], row["dataset"])):
        groups = grouped(rows, lambda row: (row["experiment"], engine(row), row["quantization"]))
        curves = [_curve(one) for one in _without_copies(groups)]
        found += [curves[start : start + MAX_CURVES] for start in range(0, len(curves), MAX_CURVES)]
    return found


def card(connection: Connection, curves: list[Curve]) -> Card:
    by_name = sorted(curves, key=lambda curve: (curve.rows[0]["experiment"] or "", engine(curve.rows[0])))
    curves = [replace(curve, colour=colour) for colour, curve in enumerate(by_name)]
    try:
        columns, notes = _by_column(connection, curves)
    except duckdb.Error:  # the rest of the report stands without these files
        columns, notes = {}, [f"There is no breakdown, because the documents' sums {GONE}"]
    measured = list(_metric_charts(connection, curves))
    return Card(_chart(curves), [_chart([curve]) for curve in curves], columns, notes, measured)


def _without_copies(curves: list[list[Row]]) -> list[list[Row]]:
    """A copy of a checkpoint in another folder is no experiment of its own. It joins the curve that has its bytes."""
    kept: list[list[Row]] = []
    for rows in sorted(curves, key=len, reverse=True):
        ids = {row["score_id"] for row in rows}
        whole = next((other for other in kept if ids <= {row["score_id"] for row in other}), None)
        if whole is None:
            kept.append(rows)
        else:
            whole += [row | {"experiment": whole[0]["experiment"]} for row in rows]
    return kept


def _metric_charts(connection: Connection, curves: list[Curve]) -> Iterator[Chart]:
    for values in metrics.series(connection, [row["score_id"] for curve in curves for row in curve.line]):
        lines = []
        for curve in curves:
            points = [row | values[row["score_id"]] for row in curve.line if row["score_id"] in values]
            lines += [Curve(points, len(points), curve.colour)] if points else []
        ends = [row["nll_mean"] + side * (row["margin"] or 0) for row in values.values() for side in (-1, 1)]
        yield Chart(lines, _step_axis(curves), linear(min(ends), max(ends)))


def _curve(scores: list[Row]) -> Curve:
    """Of many checkpoints, some at even distances and the best."""
    distinct = map(with_aliases, grouped(scores, lambda row: (row["score_id"], row["step"])))
    rows = sorted(distinct, key=lambda row: (row["step"], row["run_at"], row["model"]))
    best = min(range(len(rows)), key=lambda index: rows[index]["nll_mean"])
    even = (round(index * (len(rows) - 1) / (MAX_ROWS - 1)) for index in range(MAX_ROWS))
    return Curve(cut(rows, [best, *even]), len(rows))


def _chart(curves: list[Curve], x: Axis | None = None) -> Chart:
    """An untrained model or a spike would flatten the rest, so what lies far above its curve is left off the axis."""
    near = []
    for curve in curves:
        losses = sorted(row["nll_mean"] for row in curve.rows)
        most = losses[math.ceil(0.9 * (len(losses) - 1))]
        near += [row for row in curve.rows if row["nll_mean"] <= most + 2 * (most - losses[0])]
    bounds = (row["nll_mean"] + side * (row["margin"] or 0) for row in near for side in (-1, 1))
    return Chart(curves, x or _step_axis(curves), fitted((row["nll_mean"] for row in near), bounds))


def _step_axis(curves: list[Curve]) -> Axis:
    low = min(curve.rows[0]["step"] for curve in curves)
    high = max(low + MAX_STEPS, *(curve.rows[-1]["step"] for curve in curves))  # so that the ticks are whole
    power = min(4, max(0, len(str(high)) - 2) // 3)
    axis = linear(low / 1000**power, high / 1000**power).times(1000**power)
    return axis.relabelled(lambda tick: axis.ticks[tick] + ("", "k", "M", "B", "T")[power] if tick else "0")


def _by_column(connection: Connection, curves: list[Curve]) -> tuple[dict[str, list[Chart]], list[str]]:
    rows = sorted((row for curve in curves for row in curve.rows), key=lambda row: row["run_at"], reverse=True)
    if rows[0]["is_stream"]:
        why = "the windows of this protocol cross documents. Score with --protocol documents or rolling."
        return {}, [f"There is no breakdown by domain, because {why}"]
    # The same tokens can come from a file whose columns were edited since.
    alike = [row for row in rows if row["dataset_digest"] == rows[0]["dataset_digest"]]
    names = breakdowns.columns(connection, alike)
    if not names:
        why = f"the documents' sums {GONE}" if names is None else "the source has no column with a few values."
        return {}, [f"There is no breakdown by domain, because {why}"]
    sums = {name: breakdowns.by_value(connection, alike, name) for name in names[:MAX_COLUMNS]}
    notes = []
    if other := len(rows) - len(alike):
        notes.append(f"The breakdown leaves out {counted(other, 'result')} on an earlier version of the source.")
    if lost := sum(row["score_id"] not in sums[names[0]] for row in alike):
        notes.append(f"The breakdown leaves out {counted(lost, 'result')} whose documents' sums {GONE}")
    if rest := names[MAX_COLUMNS:]:
        notes.append(f"perplexity_by(COLUMN) also breaks it down by {', '.join(rest)}.")
    wanted = {row["entry_id"] for row in alike}
    return {name: list(_by_value(curves, wanted, found)) for name, found in sums.items() if found}, notes


def _by_value(curves: list[Curve], wanted: set[int], sums: dict[str, list[Row]]) -> Iterator[Chart]:
    points = [
        one | {"step": row["step"], "nll_mean": one["mean"], "colour": curve.colour}
        for curve in curves
        for row in curve.line
        if row["entry_id"] in wanted
        for one in sums.get(row["score_id"], ())
    ]
    values = grouped(points, lambda point: point["value"])
    for value in sorted(values, key=lambda rows: (-rows[0]["share"], rows[0]["value"] or "")):
        lines = grouped(value, lambda point: point["colour"])
        yield _chart([Curve(rows, len(rows), rows[0]["colour"]) for rows in lines], _step_axis(curves))
