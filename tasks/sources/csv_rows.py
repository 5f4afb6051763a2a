"""CSV and TSV. Every cell stays the text that it is: `NA` and `007` too."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from lossbook.store.errors import InputError
from lossbook.tasks.sources.csv_layout import find_layout
from lossbook.tasks.sources.csv_quoting import records
from lossbook.tasks.sources.fields import is_number, is_usual_name
from lossbook.tasks.sources.options import MAX_ROW_CHARACTERS, Reading, Row, Tally, bad_row
from lossbook.tasks.sources.text_files import lines, open_text, undecodable

SAMPLE_LINES = 200
SAMPLE_CHARACTERS = 1 << 20
TOTALS = ("total", "totals", "subtotal", "grand total", "sum")
BROKEN_QUOTES = "a quoted cell is not closed, or has a quote in it that is not doubled (see --quoting none)"


def csv_rows(path: Path, label: str, reading: Reading, tally: Tally, *, usual: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS + 1))
    with open_text(path, label, reading, newline="") as file:
        numbered = lines(file, label)
        sample = list(itertools.islice(numbered, reading.header_line or 0))
        size, wanted = 0, len(sample) + SAMPLE_LINES
        while len(sample) < wanted and size < SAMPLE_CHARACTERS and (item := next(numbered, None)):
            sample.append(item)
            size += len(item[1])
        layout = find_layout([line for _, line in sample], label, reading, usual)
        tally.count("{line|lines} above the header {was|were} left out (see --header-line)", layout.titles)
        if layout.padded:
            tally.note("The header has a space after each separator, so such spaces are not a part of the cells.")
        rest = itertools.chain(sample[layout.skip :], numbered)
        names: list[str] = []
        header: list[str] = []
        for record in records(
            rest, layout, label, quoting=reading.quoting, usual=usual, has_header=not reading.no_header
        ):
            where, text, cells = f"{label}, line {record.lines[0][0]}", record.text, record.cells or []
            problem = undecodable(text, reading) or (BROKEN_QUOTES if record.cells is None else None)
            if not text.strip(" \t\r\n\x1a" + layout.separator):
                if names and text.strip("\r\n\x1a"):
                    tally.count("{row|rows} of blank cells {was|were} left out")
                continue
            if not names and reading.no_header:
                names = [f"column_{place}" for place in range(1, len(cells) + 1)]
            if not names and not reading.no_header:
                if problem:
                    raise InputError(f"{where}: {problem}. Fix the header.")
                names, header = _names(cells, where), cells
                if len(names) == 1 and not (reading.field or reading.header_line or is_usual_name(names[0])):
                    tally.note(f"{names[0][:60]!r} was taken for the header. If it is data, pass --no-header.")
            elif problem := problem or _misfit(cells, names):
                bad_row(where, problem, reading, tally)
            elif cells == header and len(header) > 1:  # files joined with `cat`
                tally.count("{row repeats|rows repeat} the header, and {was|were} left out")
            else:
                if cells[0].strip(" :").lower() in TOTALS and any(map(is_number, cells)):
                    tally.count("{row looks like a total, and is|rows look like totals, and are} read like any other")
                if not reading.raw:
                    cells = [cell.replace("\r\n", "\n") for cell in cells]
                yield Row(values=dict(zip(names, cells, strict=False)), where=where, is_csv=True)


def _names(cells: list[str], where: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    while len(names) > 1 and not names[-1]:
        names.pop()
    names = [name or f"column_{place}" for place, name in enumerate(names, 1)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"{where}: {count} columns are named {name[:80]!r}. Rename all but one.")
    return names


def _misfit(cells: list[str], names: list[str]) -> str | None:
    if len(cells) >= len(names) and not any(cell.strip() for cell in cells[len(names) :]):
        return None
    return f"the row has {len(cells)} cells and the table {len(names)} (check its quotes, and --delimiter)"
