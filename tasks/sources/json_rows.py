"""JSONL and JSON. The content decides between them, because each is often saved under the other's extension."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from lossbook.store.errors import InputError
from lossbook.tasks.sources.fields import find_field, listing
from lossbook.tasks.sources.options import MAX_NESTING, MAX_ROW_CHARACTERS, TOO_DEEP, Reading, Row, Tally, bad_row
from lossbook.tasks.sources.text_files import BOM, first_surrogate, lines, open_text, too_long, undecodable

BLOCK_CHARACTERS = 1 << 18
BETWEEN_VALUES = re.compile(r"[\s,]*")
MAY_GO_ON = re.compile(r'.{0,16}|"(?:[^"\\]++|\\.)*+\\?', re.DOTALL)  # a block's end, or a string open there
ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
ARRAY_START = re.compile(r'\s*\[\s*[{"\]]')
INDENTED_START = re.compile(r'\s*\{[ \t\r]*\n\s*"')
WRAPPERS = ("data", "rows", "records", "items", "documents", "examples")

Record = tuple[int, Any, str]  # its line, value and text


class _RepeatedKeyError(ValueError):
    """JSON parsers differ in which of the values they keep."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, value in pairs:
            if value is not found[key] and value != found[key]:
                raise _RepeatedKeyError(f"the key {key[:60]!r} has two values")
    return found


DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object)  # not strict: a tab typed into a string is a tab
_scan = DECODER.scan_once  # type: ignore[attr-defined]


def json_rows(path: Path, label: str, reading: Reading, tally: Tally, *, by_line: bool) -> Iterator[Row]:
    """`by_line` says what the extension promises."""
    with open_text(path, label, reading) as file:
        start = file.read(BLOCK_CHARACTERS).removeprefix(BOM)
    by_line = _starts_by_line(start) or (by_line and not (ARRAY_START.match(start) or INDENTED_START.match(start)))
    with open_text(path, label, reading) as file:
        if by_line:
            records = _by_line(file, label, reading, tally)
        else:
            records = _unwrapped(_in_sequence(file, label), label, reading.field or "text", tally)
        for number, value, text in records:
            where = f"{label}, line {number}"
            if type(value) is dict and len(text) <= 2 * MAX_NESTING and text.isascii() and "\\" not in text:
                yield Row(value, where, text if by_line else None)  # nothing below can be wrong with it
            elif problem := undecodable(text, reading) or _problem(value, text):
                bad_row(where, problem, reading, tally)
            else:
                values = value if isinstance(value, dict) else {"text": value}
                yield Row(values, where, text if by_line else None)


def _starts_by_line(start: str) -> bool:
    """Whether the first line is whole JSON, and more follows."""
    first, _, rest = start.strip().partition("\n")
    try:
        json.loads(first, strict=False)
    except (ValueError, RecursionError):
        return False
    return bool(rest)


def _by_line(file: TextIO, label: str, reading: Reading, tally: Tally) -> Iterator[Record]:
    for number, line in lines(file, label):
        line = line.rstrip("\r\n")
        try:  # `decode` spends as long on the spaces round a short value as on the value
            value, end = _scan(line, 0)
        except (StopIteration, ValueError, RecursionError):
            end = -1
        if end == len(line):
            yield number, value, line
            continue
        if not line.strip(" \t\r\x1a"):  # DOS ends a file with 0x1A
            continue
        try:
            value = DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            bad_row(f"{label}, line {number}", undecodable(line, reading) or _not_json(error, True), reading, tally)
        else:
            yield number, value, line


def _not_json(error: Exception, with_column: bool) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if isinstance(error, _RepeatedKeyError):
        return str(error)
    if not isinstance(error, json.JSONDecodeError):
        return "a number has too many digits"
    if error.doc.startswith(("#", "//", "```"), error.pos):
        return "JSON has no comments or Markdown fences"
    if with_column and error.doc[: error.pos].endswith("\r"):
        return "records are separated by CR alone, and JSONL needs LF or CRLF"
    column = f" at column {error.colno}" if with_column else ""
    return f"this is not valid JSON ({error.msg.removesuffix(' at').removesuffix(' starting')}{column})"


def _problem(value: Any, text: str) -> str | None:
    if not isinstance(value, (dict, str)) and value is not None:
        return f"a row must be an object or a string, not {'a list' if isinstance(value, list) else repr(value)[:40]}"
    if text.count("[") + text.count("{") > MAX_NESTING and _nests_too_deep(value):
        return TOO_DEEP
    if "\\" in text and ESCAPED_SURROGATE.search(text):
        is_half = first_surrogate(json.dumps(value, ensure_ascii=False)) is not None
        return "half of a surrogate pair is not text" if is_half else None
    return None


def _nests_too_deep(value: Any, depth: int = 0) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth > MAX_NESTING or any(_nests_too_deep(item, depth + 1) for item in inner)


def _unwrapped(records: Iterator[Record], label: str, field: str, tally: Tally) -> Iterator[Record]:
    """A file that is one object such as {"data": [...]} holds the rows of that list."""
    head = list(itertools.islice(records, 2))
    number, value, text = head[0] if len(head) == 1 and isinstance(head[0][1], dict) else (0, {}, "")
    lists = {key: item for key, item in value.items() if _is_rows(item)}
    name = next((key for key in WRAPPERS if key in lists), None)
    if name is None or _problem(value, text):
        yield from itertools.chain(head, records)
        return
    outside = find_field(value, field)
    rivals = [
        key for key in lists if key != name and (key in WRAPPERS or any(find_field(row, field) for row in lists[key]))
    ]
    if outside and not any(find_field(row, field) for row in lists[name]):
        yield from head
    elif outside or rivals:
        raise InputError(
            f"{label} has text in {name!r} and in {(field if outside else rivals[0])[:60]!r}. "
            "Save the rows that you mean in a file of their own, as JSONL or a JSON array."
        )
    else:
        if others := [key for key in value if key != name]:
            tally.note(f"The rows are the list {name!r}. Left out beside it: {listing(others)}.")
        yield from ((number, row, json.dumps(row, ensure_ascii=False)) for row in lists[name])


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(row, dict) for row in value)


def _in_sequence(file: TextIO, label: str) -> Iterator[Record]:
    """The items of a JSON array, or JSON values one after another, decoded a block at a time."""
    # `json.load` would hold the whole file, and ijson neither tells a row's line nor limits its size.
    text = file.read(BLOCK_CHARACTERS).removeprefix(BOM)
    at, line, brackets = 0, 1, ""
    while True:
        start = BETWEEN_VALUES.match(text, at).end()  # type: ignore[union-attr]
        at, line = start, line + text.count("\n", at, start)
        if (brackets + text[at : at + 1]) in ("[", "[]") and at < len(text):
            at, brackets = at + 1, brackets + text[at]
            continue
        try:
            value, end = DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            stop = getattr(error, "pos", at)
            if MAY_GO_ON.fullmatch(text, stop):
                if len(text) - at > MAX_ROW_CHARACTERS:
                    raise too_long(f"{label}, line {line}") from None
                if block := file.read(max(len(text) - at, BLOCK_CHARACTERS)):  # doubling keeps a long row linear
                    text, at = text[at:] + block, 0
                    continue
            if at == len(text) and brackets != "[":
                return
            line += text.count("\n", at, stop)
            problem = _not_json(error, False) if at < len(text) else "the closing bracket is missing"
            raise InputError(f"{label}, line {line}: {problem}. Fix it; the rows after it cannot be found.") from None
        if brackets == "[]":
            raise InputError(f"{label}, line {line}: there is more after the array. In JSONL each line is an object.")
        if end - at > MAX_ROW_CHARACTERS:
            raise too_long(f"{label}, line {line}")
        yield line, value, text[at:end]
        at, line = end, line + text.count("\n", at, end)
