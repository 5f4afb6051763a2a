"""CSV and TSV. Every cell stays the text that it is: `NA` and `007` too."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path

from lossbook.store.errors import InputError
from lossbook.tasks.sources.csv_header import HEADER_LINES, NO_SEPARATOR, Header, find_header
from lossbook.tasks.sources.fields import is_number
from lossbook.tasks.sources.options import MAX_ROW_CHARACTERS, Reading, Row, Tally, bad_row
from lossbook.tasks.sources.text_files import lines, open_text, too_long, undecodable

QUOTING_LINES = 1000  # from the first quote on, which must show whether quotes enclose cells
QUOTED = re.compile(r'"((?:[^"]|"")*+)"')
NOT_EXCEL = re.compile(r",|(?<!\r)\n")  # outside quotes
TOTALS = ("total", "totals", "subtotal", "grand total", "sum")
BROKEN_QUOTES = "a quoted cell is not closed, or has a quote in it that is not doubled (see --quoting none)"

Line = tuple[int, str]
Record = tuple[list[Line], list[str] | None]  # a row's lines, and its cells unless its quotes are broken


def csv_rows(path: Path, label: str, reading: Reading, tally: Tally, *, usual: str) -> Iterator[Row]:
    """`usual` is the separator that the extension promises."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS + 1))
    with open_text(path, label, reading, newline="") as file:
        numbered = lines(file, label)
        start = _head(numbered, (reading.header_line or 0) + HEADER_LINES)
        if not any(line.strip() for _, line in itertools.chain(start, numbered)):
            return
        header = find_header([line for _, line in start], label, reading)
        blank = " \t\r\n\x1a" + header.separator  # DOS ends a file with 0x1A
        titles = sum(bool(line.strip(blank)) for _, line in start[: header.line])
        tally.count("{line|lines} above the header {was|were} left out (see --header-line)", titles)
        if _is_padded(header):
            tally.note("The header has a space after each separator, so such spaces are not a part of the cells.")
        names: list[str] = []
        first: list[str] = []
        for taken, cells in _records(itertools.chain(start[header.line :], numbered), header, label, reading, usual):
            where, text = f"{label}, line {taken[0][0]}", "".join(line for _, line in taken)
            problem = undecodable(text, reading) or (BROKEN_QUOTES if cells is None else None)
            cells = cells or []
            if not names and reading.no_header:
                names = [f"column_{place}" for place in range(1, len(cells) + 1)]
            if not text.strip(blank):
                tally.count("{row|rows} of blank cells {was|were} left out", bool(text.strip("\r\n\x1a")))
            elif not names and not reading.no_header:
                if problem:
                    raise InputError(f"{where}: {problem}. Fix the header.")
                names, first = _names(cells, where), cells
            elif problem := problem or _misfit(cells, names):
                bad_row(where, problem, reading, tally)
            elif cells == first and len(first) > 1:  # files joined with `cat`
                tally.count("{row repeats|rows repeat} the header, and {was|were} left out")
            else:
                if cells[0].strip(" :").lower() in TOTALS and any(map(is_number, cells)):
                    tally.count("{row looks like a total, and is|rows look like totals, and are} read like any other")
                if not reading.raw:
                    cells = [cell.replace("\r\n", "\n") for cell in cells]
                yield Row(values=dict(zip(names, cells, strict=False)), where=where, is_csv=True)


def _head(numbered: Iterator[Line], count: int) -> list[Line]:
    """So many lines, or as many as the longest row could hold."""
    head, size = [], 0
    for line in itertools.islice(numbered, count):
        head.append(line)
        if (size := size + len(line[1])) > MAX_ROW_CHARACTERS:
            break
    return head


def _is_padded(header: Header) -> bool:
    return len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])


def _records(numbered: Iterator[Line], header: Header, label: str, reading: Reading, usual: str) -> Iterator[Record]:
    """Commas and semicolons come with CSV's quotes. Many writers of TSV never quote, so there the file must show it."""
    quoting = reading.quoting
    is_standard = (usual if header.separator == NO_SEPARATOR else header.separator) in ",;"
    while quoting is None and not is_standard and (line := next(numbered, None)):
        if '"' in line[1]:
            ahead = [line, *_head(numbered, QUOTING_LINES)]
            quoting, numbered = _quoting(ahead, header, label, reading), itertools.chain(ahead, numbered)
        else:
            yield [line], _split(line[1], header)
    if quoting == "none":
        yield from (([line], _split(line[1], header)) for line in numbered)
        return
    for taken, cells in _quoted(numbered, header, label):
        if quoting is None and cells:
            if len(taken) > 1 and _are_numbered_rows(taken, header):
                raise _doubt(label, taken)
            if len(_split(taken[0][1], header)) != len(cells) or len(taken) > 1:  # these quotes do enclose a cell
                quoting = "csv"
        yield taken, cells


def _quoting(ahead: list[Line], header: Header, label: str, reading: Reading) -> str:
    """A quote that CSV does not allow is text. A quoted header, a doubled quote or an enclosed separator is CSV."""
    if ahead[0][0] == header.line + 1 and ahead[0][1].startswith('"') and not reading.no_header:
        return "csv"
    ends = re.escape(header.separator) + r"\r\n"
    last_quote = r'(?:"|\Z)' if len(ahead) > QUOTING_LINES else '"'  # the cell may go on after these lines
    cell = rf'{" *" * _is_padded(header)}(?:"(?:[^"]|"")*+{last_quote}|[^"{ends}]*+)'
    is_csv = re.fullmatch(rf"(?:{cell}(?:[{ends}]|\Z))*+", text := "".join(line for _, line in ahead))
    is_plain = all(len(_split(line, header)) == len(header.cells) for _, line in ahead if '"' in line)
    quoted = QUOTED.findall(text)
    # Excel encloses every cell with a comma and no other. One or two could be quotations.
    as_excel = len(quoted) > 2 and all("," in one for one in quoted) and not NOT_EXCEL.search(QUOTED.sub("", text))
    if is_csv and (not is_plain or as_excel or any('""' in one for one in quoted)):
        return "csv"
    if is_plain and not is_csv:
        return "none"
    raise _doubt(label, ahead)


def _are_numbered_rows(taken: list[Line], header: Header) -> bool:
    """Whether each line of a quoted row would be a row too, with its numbers in the same columns."""
    rows = [_split(line, header) for _, line in taken if line.strip()]
    is_table = all(len(row) == len(header.cells) for row in rows)
    return is_table and any(all(map(is_number, column)) for column in zip(*rows, strict=True))


def _doubt(label: str, taken: list[Line]) -> InputError:
    return InputError(
        f"{label}, line {taken[0][0]}: the quotes here may enclose a cell, or be a part of the text. "
        "Pass --quoting csv if they enclose cells, or --quoting none if they are text."
    )


def _split(line: str, header: Header) -> list[str]:
    first, *others = line.rstrip("\r\n").split(header.separator)
    return [first, *((cell.lstrip(" ") for cell in others) if _is_padded(header) else others)]


def _quoted(numbered: Iterator[Line], header: Header, label: str) -> Iterator[Record]:
    """As CSV quotes them. Broken quotes cost only their line; the lines after it are read again."""
    taken: list[Line] = []
    again: deque[Line] = deque()

    def feed() -> Iterator[str]:
        size = 0
        while item := again.popleft() if again else next(numbered, None):
            size = len(item[1]) + (size if taken else 0)
            taken.append(item)
            if size > MAX_ROW_CHARACTERS:
                raise too_long(f"{label}, line {taken[0][0]}")
            yield item[1]

    padded = _is_padded(header)
    while True:
        try:
            for cells in csv.reader(feed(), delimiter=header.separator, skipinitialspace=padded, strict=True):
                yield taken.copy(), cells
                taken.clear()
            return
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            yield taken[:1], None
            taken.clear()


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
