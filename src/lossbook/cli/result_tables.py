"""Scores and comparisons as tables: in full for `eval` and `compare`, and in brief, a line for each, for `run`."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from lossbook.cli.output import TABLE_ROWS, complain, print_columns, print_rows, print_table
from lossbook.flows.quantities import spelled
from lossbook.store.formatting import MISSING, change, interval, number, percent

if TYPE_CHECKING:
    from lossbook.catalog.results import Result
    from lossbook.flows.outcome import Outcome

Row = dict[str, Any]
Cells = dict[str, str]  # by their headings
WORDS = ("model", "against", "engine", "verdict", "status")
MAX_BY_COLUMNS = 6  # in brief, so many values of `by` get a column each, and more get a table of their own


def describe(row: Row) -> str:
    given = {name: value for name, value in row["options"].items() if not name.endswith("engine_options")}
    shown = ", ".join([row["protocol"], f"length {row['length']}", *spelled(given)]).replace("_", "-")
    return ", ".join([f"{row['dataset']}: {shown}", *spelled(row["options"].get("engine_options", {}))])


def show_scores(outcome: "Outcome", *, brief: bool = False) -> None:
    for index, results in enumerate(_grouped(outcome.of_kind("score"), describe)):
        rows, first = [result.row for result in results], results[0].row
        has_one_engine = all(row["engine"] == first["engine"] for row in rows)
        is_folded = brief and _fits_in_columns(rows)
        table = [
            _score(result.row)
            | (_details(result.row, "perplexity", 5) if is_folded else {})
            | ({} if brief else {"tokens": f"{result.row['tokens']:,}", "score_id": result.row["score_id"]})
            | {"took": "cached" if result.entry.cached else f"{result.row['seconds']:,.1f} s"}
            | ({} if has_one_engine else {"engine": result.row["engine"]})
            for result in results
        ]
        print(end="\n" if index else "")
        print_rows(table, title=describe(first) + f"; under {first['engine']}" * has_one_engine, left=WORDS)
        print_columns(first["columns"])
        if len({row["setting"] for row in rows}) > 1:
            print("These models were scored on different tokens, so compare bits/byte rather than perplexity.")
        if not is_folded:
            print_breakdowns(rows)
        for row in rows:
            if row["protocol"] == "rows" and "by" not in row:
                _show_parts(outcome, row)


def _score(row: Row) -> Cells:
    return {
        "model": row["model"],
        "perplexity": number(row["perplexity"]),
        "95% interval": interval(row["ci_low"], row["ci_high"]),
        "bits/byte": number(row["bits_per_byte"], 4),
    }


def _show_parts(outcome: "Outcome", row: Row) -> None:
    from lossbook.catalog.lookups import perplexity_by_part

    if parts := perplexity_by_part(outcome.store, row["score_id"]):
        cells = [
            [part["part"], f"{part['rows']:,}", f"{part['tokens']:,}", number(part["perplexity"])] for part in parts
        ]
        columns = ["part", "rows", "tokens", "perplexity"]
        print()
        print_table(columns, cells, title=f"{row['model']}, by part", right=columns[1:])


def show_comparisons(outcome: "Outcome", *, brief: bool = False) -> None:
    for index, results in enumerate(_comparison_groups(outcome.of_kind("comparison"))):
        print(end="\n" if index else "")
        (_show_in_brief if brief else _show_in_full)(results)


def _comparison_groups(results: list["Result"]) -> Iterator[list["Result"]]:
    """Models that each have a reference of their own, as with `previous`, share a table."""
    for group in _grouped(results, lambda row: f"{describe(row)} {_reference_engine(row)}"):
        is_each_once = len({result.row["model"] for result in group}) == len(group)
        yield from [group] if is_each_once else _grouped(group, _reference)


def _show_in_full(results: list["Result"]) -> None:
    rows = [result.row for result in results]
    title, names = _titled(rows)
    divergences = [
        name
        | _kl(row)
        | {figure: number(row[f"kl_{figure}"], 3) for figure in ("median", "p90", "p99", "max")}
        | {"same top": percent(row["same_top"]), "Δp rms": percent(row["delta_p_rms"])}
        for name, row in zip(names, rows, strict=True)
    ]
    print_rows(divergences, title=title, left=WORDS)
    print()
    print_rows(list(map(_perplexity, results)), title="In perplexity alone", left=WORDS)
    print_columns(rows[0]["columns"])
    print_breakdowns(rows)


def _show_in_brief(results: list["Result"]) -> None:
    rows = [result.row for result in results]
    title, names = _titled(rows)
    is_folded = _fits_in_columns(rows)
    table = [
        name
        | _kl(result.row)
        | (_details(result.row, "kl_mean", 3) if is_folded else {})
        | {"perplexity": change(result.row["ratio"]), "verdict": result.row["verdict"], "status": _status(result)}
        for name, result in zip(names, results, strict=True)
    ]
    print_rows(table, title=title, left=WORDS)
    if not is_folded:
        print_breakdowns(rows)


def _titled(rows: list[Row]) -> tuple[str, list[Cells]]:
    """The title says what all the rows share, and each row's first cells say the rest."""
    first = rows[0]
    has_one_reference = len(set(map(_reference, rows))) == 1
    has_one_engine = all(row["engine"] == row["reference_engine"] for row in rows)
    against = _reference(first) if has_one_reference else f"each one's reference ({_reference_engine(first)})"
    names = [
        {"model": row["model"]}
        | ({} if has_one_reference else {"against": row["reference"]})
        | ({} if has_one_engine else {"engine": row["engine"]})
        for row in rows
    ]
    return f"{describe(first)}; against {against}", names


def _reference(row: Row) -> str:
    return f"{row['reference']} (perplexity {number(row['reference_perplexity'])}, {_reference_engine(row)})"


def _reference_engine(row: Row) -> str:
    own = row["options"].get("reference_engine_options")
    return ", ".join([row["reference_engine"], *([] if own is None else spelled(own) or ["default options"])])


def _kl(row: Row) -> Cells:
    return {"KL mean": number(row["kl_mean"], 3), "95% interval": interval(row["kl_low"], row["kl_high"], 3)}


def _perplexity(result: "Result") -> Cells:
    row = result.row
    bounds = MISSING if row["ratio_low"] is None else f"{change(row['ratio_low'])} to {change(row['ratio_high'])}"
    return {
        "model": row["model"],
        "perplexity": number(row["perplexity"]),
        "change": change(row["ratio"]),
        "95% interval": bounds,
        "verdict": row["verdict"],
        "tokens": f"{row['tokens']:,}",
        "status": _status(result),
    }


def _status(result: "Result") -> str:
    return "cached" if result.entry.cached else "new"


def _grouped(results: Iterable["Result"], title: Callable[[Row], str]) -> list[list["Result"]]:
    groups = defaultdict(list)
    for result in results:
        groups[title(result.row)].append(result)
    return list(groups.values())


def _fits_in_columns(rows: list[Row]) -> bool:
    return len({(row["by"], group["value"]) for row in rows for group in row.get("breakdown", ())}) <= MAX_BY_COLUMNS


def _details(row: Row, figure: str, digits: int) -> Cells:
    """The leading figure for each value of `by`, then each metric. The headings cannot clash with ours."""
    groups = {
        f"{row['by']}={'(missing)' if group['value'] is None else group['value']}": number(group[figure], digits)
        for group in row.get("breakdown", ())
    }
    return groups | {f"mean {name}": number(one["value"], 4) for name, one in row.get("metrics", {}).items()}


def print_breakdowns(rows: list[Row]) -> None:
    """With the metrics, which come first."""
    if any(row.get("metrics") for row in rows):
        from lossbook.api.model_cards import metric_table

        columns, metrics = metric_table(rows)
        print()
        print_table(columns, metrics, title="Metrics, with 95% intervals", right=columns[2:])
    for column in dict.fromkeys(row["by"] for row in rows if "by" in row):
        from lossbook.api.model_cards import breakdown_table

        columns, cells = breakdown_table([row for row in rows if row.get("by") == column])
        print()
        print_table(
            columns, itertools.islice(cells, TABLE_ROWS), title=f"By {column}, with 95% intervals", right=columns[2:]
        )
        if next(cells, None):
            complain(f"These are the first {TABLE_ROWS:,} values. --json has all.", label="note")
