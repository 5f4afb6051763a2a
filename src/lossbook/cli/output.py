"""Printing. Results go to standard output and all else to standard error, and users' text always stays text."""

import json
import math
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from lossbook.store.formatting import CONTROL, MISSING, counted, visible

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

TABLE_ROWS = 1000
UNWRAPPED = 10_000  # columns: a pipe or a log gets each row on one line
PARTS = ("text", "ids", "prompt", "response", "mask", "documents")


def complain(message: str, *, label: str | None = "error") -> None:
    lines = visible(message, keep="\n")
    print(f"{label}: {lines}" if label else lines, file=sys.stderr)


def console() -> "Console":
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else UNWRAPPED)


def print_columns(columns: dict[str, list[str]] | None) -> None:
    """Which of a source's columns made each part of a result."""
    if parts := [f"{part}: {', '.join(columns[part])}" for part in PARTS if columns and columns.get(part)]:
        print(visible("Columns of the " + "; ".join(parts)))


def print_table(
    columns: Sequence[str],
    rows: Iterable[Sequence["str | Text"]],
    *,
    title: str | None = None,
    right: Iterable[str] = (),
) -> None:
    """The columns named in `right` hold numbers, which are aligned and never wrapped."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    numeric = set(right)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in columns:
        justify: Any = "right" if name in numeric else "left"
        table.add_column(Text(visible(name)), justify=justify, no_wrap=name in numeric, overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(visible(cell)) for cell in row))
    terminal = console()
    with terminal.capture() as drawn:
        if title:
            terminal.print(Text(visible(title), style="bold"))
        terminal.print(table)
    for line in drawn.get().splitlines():
        print(line.rstrip(" "))


def print_rows(rows: Sequence[Mapping[str, str]], *, title: str | None = None, left: Collection[str]) -> None:
    """Each row has its cells by their headings. The columns named in `left` hold words, and the others numbers."""
    columns = list(dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row))
    cells = ([row.get(name, MISSING) for name in columns] for row in rows)
    print_table(columns, cells, title=title, right=(name for name in columns if name not in left))


def held(runs: int, records: int, objects: int) -> str:
    return f"{counted(runs, 'run{|s}')}, {counted(records, 'record{|s}')} and {counted(objects, 'object{|s}')}"


def as_json(value: Any) -> str:
    text = json.dumps(_strict(value), ensure_ascii=False)
    return CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)  # JSON itself escapes only some of them


def _strict(value: Any) -> Any:
    """JSON has no infinity, dates or decimals."""
    if isinstance(value, dict):
        return {str(name): _strict(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
