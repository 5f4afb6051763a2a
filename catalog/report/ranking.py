"""Putting rows in order, and keeping a table to a size that a page can carry."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable

from lossbook.catalog.report.labels import Row, conditions, engine, stem
from lossbook.catalog.report.remarks import gist

MAX_TABLES = 30  # in a section
MAX_ROWS = 200  # in a table


def grouped(rows: Iterable[Row], key: Callable[[Row], Hashable]) -> list[list[Row]]:
    """Groups in the order of their first rows."""
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return list(groups.values())


def with_aliases(same: list[Row]) -> Row:
    """One row for results of the same bytes, with the other names as `aliases`, and the warnings of all.

    A checkpoint's own name says more than that of a link or a copy, such as `latest`.
    """

    def preference(row: Row) -> tuple[bool, bool, int, str]:
        return row.get("step") is None, not re.search(r"\d", row["model"]), len(row["model"]), row["model"]

    first, *others = sorted(same, key=preference)
    warnings: dict[str, str] = {}
    for row in (first, *others):
        for text in row.get("warnings", ()):
            warnings.setdefault(gist(row, text), text)
    aliases = sorted({row["model"] for row in others} - {first["model"]})
    return first | {"aliases": aliases, "warnings": list(warnings.values())}


def ranked(rows: Iterable[Row], column: str) -> list[Row]:
    """Lowest first, each with a `rank` that equal values share, and `tags` where its name alone is ambiguous.

    The same bytes are listed once, whatever the names of the model and the dataset.
    """
    distinct = [
        with_aliases(same) for same in grouped(rows, lambda row: (row["score_id"], row.get("reference_score_id")))
    ]
    distinct.sort(key=lambda row: (row[column], row["model"]))
    shared, common = _shared_engine(distinct), stem([row["model"] for row in distinct])
    namesakes = Counter((row["model"], engine(row)) for row in distinct)

    def tags(row: Row) -> list[str]:
        is_ambiguous = namesakes[row["model"], engine(row)] > 1
        return [word for word in engine(row) if word not in shared] + [row["score_id"]] * is_ambiguous

    ranks: dict[float, int] = {}
    return [
        row | {"rank": ranks.setdefault(row[column], place), "tags": tags(row), "stem": common}
        for place, row in enumerate(distinct, 1)
    ]


def cut(rows: list[Row], chosen: Iterable[int] | None = None) -> list[Row]:
    """The first MAX_ROWS or those `chosen`, and up to as many more that have a warning which no other shows."""
    kept = set(range(min(len(rows), MAX_ROWS)) if chosen is None else chosen)
    shown = {gist(rows[index], text) for index in kept for text in rows[index]["warnings"]}
    for index, row in enumerate(rows):
        if (news := {gist(row, text) for text in row["warnings"]} - shown) and len(kept) < 2 * MAX_ROWS:
            kept.add(index)
            shown |= news
    return [rows[index] for index in sorted(kept)]


def common_conditions(rows: list[Row], *, without: tuple[str, ...] = ()) -> str:
    """For a table's heading. Where the engines or dtypes differ, `ranked` tags each row with its own instead."""
    return ", ".join([conditions(rows[0], without=without), *_shared_engine(rows)])


def _shared_engine(rows: list[Row]) -> list[str]:
    engines = {engine(row) for row in rows}
    return [word for word in engine(rows[0]) if all(word in other for other in engines)]
