"""The header of a CSV file is its first line that names a column we know, and the separator is what sets that apart.

`csv.Sniffer` counts characters, so prose with its commas misleads it, and it always has an answer.
"""

import csv
from dataclasses import dataclass

from lossbook.store.errors import InputError
from lossbook.tasks.sources.fields import folded, is_number, is_usual_name
from lossbook.tasks.sources.options import Reading

SEPARATORS = (",", "\t", ";", "|")
SPELLED = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " ", "pipe": "|"}
NO_SEPARATOR = "\ud800"  # for a table of one column; decoded text that holds it is refused anyway
HEADER_LINES = 40  # searched for the header


@dataclass(frozen=True)
class Header:
    line: int  # from 0
    separator: str
    cells: list[str]


def find_header(lines: list[str], label: str, reading: Reading) -> Header:
    """`lines` are the first of a file that is not blank. With --no-header, the first row stands in for the header."""
    separators = [SPELLED.get(reading.delimiter.lower(), reading.delimiter)] if reading.delimiter else [*SEPARATORS]
    if len(separators[0]) != 1 or separators[0] in '"\r\n':
        raise InputError(f"{separators[0]!r} cannot separate cells. Give --delimiter one character, or `tab`.")
    if lines[0].startswith("```"):
        raise InputError(f"{label} is a Markdown code block, not a table. Remove the ``` lines around it.")
    filled = [at for at, line in enumerate(lines) if line.strip(" \r\n" + "".join(separators))] or [0]
    if reading.header_line and reading.header_line - 1 not in filled:
        raise InputError(f"{label} has no header on line {reading.header_line}. Check --header-line; it counts from 1.")

    def readings(at: int) -> list[Header]:
        found = [Header(at, one, _cells(lines[at], one)) for one in separators]
        return [one for one in found if len(one.cells) > 1] or [Header(at, NO_SEPARATOR, found[0].cells)]

    if reading.no_header:
        return _only([one for one in readings(filled[0]) if _fits_all(one, lines)] or readings(filled[0]), label)
    if reading.header_line:
        given = readings(reading.header_line - 1)
        return _only([one for one in given if _names_a_column(one, reading)] or given, label)
    named = [one for at in filled for one in readings(at) if _names_a_column(one, reading)]
    if not named or (not reading.field and _starts_with_a_label(named[0], lines)):
        raise InputError(
            f"{label}, line {filled[0] + 1}: {lines[filled[0]].strip()[:60]!r} may be data or a title, not a header. "
            "Name the text column with --field, or give --header-line the number of the header's line; "
            "if there is none, pass --no-header."
        )
    following = [one for one in named if [one.line] == filled[filled.index(named[0].line) + 1 :][:1]]
    if following and _is_title(named[0], following[0], reading):
        named = [one for one in named if one.line > named[0].line]
    header = _only([one for one in named if one.line == named[0].line], label)
    _require_titles(header, lines, label, reading)
    # Of one column, any line could be a row. So another that looks like a header raises doubt.
    rivals = [one for one in named[1:] if len(one.cells) > 1 and (one in following or _names_text(one, reading))]
    if not _names_text(header, reading):
        rivals = [one for one in named[1:] if len(one.cells) > 1 or one in following]
    if len(header.cells) == 1 and rivals:
        raise InputError(
            f"{label} could have its header on line {header.line + 1} or on line {rivals[0].line + 1}. "
            "Choose with --header-line."
        )
    return header


def _is_title(first: Header, following: Header, reading: Reading) -> bool:
    """Whether one word such as `Reviews` is set apart from a header, or stands above the text column's name."""
    if "".join(first.cells[1:]).strip() or _names_text(first, reading):
        return False
    is_set_apart = following.line > first.line + 1 or len(first.cells) > 1
    return is_set_apart or (_names_text(following, reading) and bool(reading.field or following.cells[1:]))


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line.rstrip("\r\n")], delimiter=separator), [])


def _names_text(header: Header, reading: Reading) -> bool:
    return any(folded(cell.strip(' "')) == folded(reading.field or "text") for cell in header.cells)


def _names_a_column(header: Header, reading: Reading) -> bool:
    """A line that starts with a number is a row, even if one of its cells says `text`."""
    if reading.field and _names_text(header, reading):
        return True
    return any(is_usual_name(cell.strip(' "')) for cell in header.cells) and not is_number("".join(header.cells[:1]))


def _starts_with_a_label(header: Header, lines: list[str]) -> bool:
    """Whether it is a row such as `text,The cat sat`, above `code,pass` or above more rows that start with `text`."""
    below = {cells[0] for line in lines[header.line + 1 :] if len(cells := _cells(line, header.separator)) > 1}
    has_sentence = any(len(cell.split()) > 2 for cell in header.cells)
    return below == {header.cells[0]} or (has_sentence and all(label.isalpha() for label in below) and bool(below))


def _fits_all(header: Header, lines: list[str]) -> bool:
    return all(len(_cells(line, header.separator)) == len(header.cells) for line in lines if line.strip())


def _only(headers: list[Header], label: str) -> Header:
    first, *others = headers
    if others:
        raise InputError(
            f"{label} could be split at {first.separator!r} or {others[0].separator!r}. Choose with --delimiter."
        )
    return first


def _require_titles(header: Header, lines: list[str], label: str, reading: Reading) -> None:
    """No row may be left out as a title. Above one column any line could be a row, so only `text` may have one."""
    above = lines[: header.line]
    names_text = _names_text(header, reading)
    if above and not above[-1].strip(" \r\n" + header.separator) and (names_text or len(header.cells) > 1):
        return
    for at, line in enumerate(above):
        width = sum(bool(cell.strip()) for cell in _cells(line, header.separator))
        if width >= len(header.cells) and not line.startswith("# ") and not (names_text and width == header.line == 1):
            raise InputError(
                f"{label}, line {at + 1}: {line.strip()[:60]!r} may be a title, the header or data. Give --header-line "
                f"the number of the header's line, such as {header.line + 1}; if there is none, pass --no-header."
            )
