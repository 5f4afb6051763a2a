"""Markdown in which users' text stays text."""

import html
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from lossbook.store.formatting import visible

# An underscore within a word starts no emphasis. The last two would make a link of a bare address.
MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.IGNORECASE)


def escaped(text: object) -> str:
    """For a cell, or the middle of a line."""
    return MARKUP.sub(r"\\\g<0>", html.escape(visible(text), quote=False))


def table_lines(columns: Sequence[str], rows: Iterable[Sequence[str]], right: Collection[int] = ()) -> Iterator[str]:
    """`right` has the places of the columns that hold numbers."""

    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    yield line(map(escaped, columns))
    yield line("---:" if place in right else "---" for place in range(len(columns)))
    yield from (line(map(escaped, row)) for row in rows)


def fenced(command: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", command))])
    return f"{fence}sh\n{command}\n{fence}"
