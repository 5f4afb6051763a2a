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
SPACE = re.compile(r"\s*")
ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
ARRAY_START = re.compile(r'\s*\[\s*[{"\]]')
INDENTED_START = re.compile(r'\s*\{[ \t\r]*\n\s*"')
CONTAINERS = frozenset([dict, list])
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


def json_rows(path: Path, label: str, reading: Reading, tally: Tally, *, by_line: bool) -> Iterator[Row]:
    """`by_line` says what the extension promises."""
    with open_text(path, label, reading) as file:
        start = file.read(BLOCK_CHARACTERS).removeprefix(BOM)
    by_line = _starts_by_line(start) or (by_line and not (ARRAY_START.match(start) or INDENTED_START.match(start)))
    with open_text(path, label, reading) as file:
        if by_line:
            records = _by_line(file, label, reading, tally)
        else:
            records = _unwrapped(_Stream(file, label).records(), label, reading.field or "text", tally)
        for number, value, text in records:
            where = f"{label}, line {number}"
            if problem := undecodable(text, reading) or _problem(value, text):
                bad_row(where, problem, reading, tally)
            else:
                values = value if isinstance(value, dict) else {"text": value}
                yield Row(values=values, where=where, line=text if by_line else None)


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
    if value is not None and not isinstance(value, (dict, str)):
        return f"a row must be an object or a string, not {'a list' if isinstance(value, list) else repr(value)[:40]}"
    is_flat = not isinstance(value, dict) or CONTAINERS.isdisjoint(map(type, value.values()))
    if (is_flat or text.count("[") + text.count("{") <= MAX_NESTING) and not ESCAPED_SURROGATE.search(text):
        return None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, str) and (at := first_surrogate(item)) is not None:
                return f"half of a surrogate pair (\\u{ord(item[at]):04x}) is not text"
            if isinstance(item, dict | list):
                inner += [*item, *item.values()] if isinstance(item, dict) else item
        if not (level := inner):
            return None
    return TOO_DEEP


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


class _Stream:
    """The items of a JSON array, or JSON values one after another, without holding more than one."""

    def __init__(self, file: TextIO, label: str) -> None:
        self.file, self.label = file, label
        self.text, self.at, self.line = file.read(BLOCK_CHARACTERS).removeprefix(BOM), 0, 1

    def records(self) -> Iterator[Record]:
        if self.peek() != "[":
            while self.peek():
                yield self.value()
            return
        self.move(self.at + 1)
        while self.peek() != "]":
            yield self.value()
            if self.peek() == ",":
                self.move(self.at + 1)
            elif self.peek() != "]":
                raise self.broken("a comma or the closing bracket is missing")
        self.move(self.at + 1)
        if self.peek():
            raise self.broken("there is more after the array; in JSONL each line must be an object")

    def peek(self) -> str:
        """The next character that is not white space; none at the end."""
        while True:
            space = SPACE.match(self.text, self.at)
            self.move(space.end() if space else self.at)
            if self.at < len(self.text) or not self.refill():
                return self.text[self.at : self.at + 1]

    def value(self) -> Record:
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                # Only an error at the very end, or in a string that is still open, may go away with the next block.
                if (error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated")) and self.refill():
                    continue
                self.move(error.pos)
                raise self.broken(_not_json(error, False)) from None
            except (ValueError, RecursionError) as error:
                raise self.broken(_not_json(error, False)) from None
            if end < len(self.text) - 16 or not self.refill():  # a number may go on
                record = self.line, value, self.text[self.at : end]
                self.move(end)
                return record

    def move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def refill(self) -> bool:
        held = len(self.text) - self.at
        if held > MAX_ROW_CHARACTERS:
            raise too_long(f"{self.label}, line {self.line}")
        # Doubling keeps the repeated parsing of a long row linear.
        block = self.file.read(min(max(held, BLOCK_CHARACTERS), MAX_ROW_CHARACTERS + 1 - held))
        if block:
            self.text, self.at = self.text[self.at :] + block, 0
        return bool(block)

    def broken(self, problem: str) -> InputError:
        return InputError(
            f"{self.label}, line {self.line}: {problem}. Fix the file; the rows after it cannot be found."
        )
