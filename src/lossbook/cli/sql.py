"""The command `sql`."""

import csv
import itertools
import sys
from collections.abc import Iterator
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lossbook.api.markdown import table_lines
from lossbook.cli.options import StoreFolder
from lossbook.cli.output import TABLE_ROWS, as_json, complain, print_table
from lossbook.flows.options.declare import check_choice
from lossbook.store.formatting import trimmed, visible

if TYPE_CHECKING:
    from lossbook.store.folder import Store

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def command(
    query: Annotated[
        str | None,
        typer.Argument(metavar="[QUERY]", help="One SELECT, or - for standard input. Without one, list the views."),
    ] = None,
    format: Annotated[str, typer.Option(metavar="table|csv|json|markdown", help="How to print the rows.")] = "table",
    exact: Annotated[
        bool,
        typer.Option("--exact", help="In CSV, do not escape control characters or text that looks like a formula."),
    ] = False,
    store: StoreFolder = None,
) -> None:
    """Query the results with SQL.

    A query cannot change the store.

    \b
    Examples:
      lossbook sql "SELECT model, dataset, perplexity FROM perplexity ORDER BY perplexity"
      lossbook sql
    """
    from lossbook.store.folder import Store

    check_choice("format", format, ["table", "csv", "json", "markdown"])
    if query is None:
        _print_meanings(format)
    else:
        print_query(Store.find(store), sys.stdin.read() if query == "-" else query, format, exact=exact)


def print_query(store: "Store", query: str, form: str, *, exact: bool = False) -> None:
    from lossbook.catalog.queries import users_rows

    with users_rows(store, query) as (names, rows):
        _print_as(form, names, rows, exact=exact)


def _print_meanings(form: str) -> None:
    from lossbook.catalog.meanings import meanings

    if form != "table":
        _print_as(form, ["view", "column", "comment"], map(list, meanings()))
        return
    for index, (view, rows) in enumerate(itertools.groupby(meanings(), lambda row: row[0])):
        (_, _, about), *columns = rows
        alike = itertools.groupby(columns, lambda row: row[2])
        cells = [[", ".join(str(row[1]) for row in group), comment] for comment, group in alike]
        print(end="\n" if index else "")
        print_table(["columns", "meaning"], cells, title=f"{view}: {about}")


def _print_as(form: str, names: list[str], rows: Iterator[list[Any]], *, exact: bool = False) -> None:
    if form == "json":
        print("[", end="")
        for index, row in enumerate(rows):
            print(",\n" if index else "", as_json(dict(zip(names, row, strict=True))), sep="", end="")
        print("]")
    elif form == "csv":
        # Without a carriage return among the line ends, the writer would leave one in a cell unquoted.
        writer = csv.writer(sys.stdout, lineterminator="\r\n")
        writer.writerows([_csv_cell(value, exact) for value in row] for part in ([names], rows) for row in part)
    else:
        _print_rows(names, rows, form)


def _print_rows(names: list[str], rows: Iterator[list[Any]], form: str) -> None:
    shown = list(itertools.islice(rows, TABLE_ROWS))
    numeric = [place for place in range(len(names)) if any(type(row[place]) in (int, float, Decimal) for row in shown)]
    if form == "markdown":
        cells = ([_table_cell(value) for value in row] for row in itertools.chain(shown, rows))
        sys.stdout.writelines(f"{line}\n" for line in table_lines(names, cells, numeric))
    else:
        print_table(
            names, ([_table_cell(value) for value in row] for row in shown), right=[names[at] for at in numeric]
        )
    if next(rows, None) is not None:
        complain(f"These are the first {TABLE_ROWS:,} rows. --format csv or json prints all.", label="note")


def _table_cell(value: Any) -> str:
    if isinstance(value, list | dict):
        return as_json(value)
    return "NULL" if value is None else trimmed(value, 7) if isinstance(value, float) else str(value)


def _csv_cell(value: Any, exact: bool) -> Any:
    if isinstance(value, list | dict):
        return as_json(value)
    if not isinstance(value, str):
        return value
    is_formula = value.startswith(FORMULA_STARTS) or value.lstrip().startswith(FORMULA_STARTS)
    text = f"'{value}" if is_formula and not exact else value
    if sys.stdout.isatty():
        return visible(text, keep="\t\n")
    return text if exact else visible(text, keep="\t\n\r")
