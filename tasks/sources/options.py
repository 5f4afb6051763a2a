"""How a source is read, and what was left out while reading it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from lossbook.store.errors import InputError
from lossbook.store.formatting import counted
from lossbook.store.keys import added

# Far above real use: the longest books have about 10 million characters, and tool calls nest about ten deep.
MAX_ROW_CHARACTERS = 64 << 20
MAX_NESTING = 100
QUOTINGS = ("csv", "none")
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row nests deeper than the limit of {MAX_NESTING} levels"


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The options that change what is read. They are keyed."""

    field: str | None = None  # the text column; a dotted name reaches into nested ones
    encoding: str | None = None
    delimiter: str | None = None
    raw: bool = False  # keep a text file's byte-order mark and CRLF
    skip_bad: bool = False
    no_header: bool = added(False)
    header_line: int | None = added(None)
    quoting: str | None = added(None)  # None to go by the file

    def __post_init__(self) -> None:
        if self.quoting not in (None, *QUOTINGS):
            raise InputError(f"--quoting {self.quoting} is not known. Choose csv or none.")
        if self.header_line is not None and (type(self.header_line) is not int or self.header_line < 1):
            raise InputError(f"--header-line is {self.header_line!r}. Lines count from 1; or pass --no-header.")
        if self.header_line and self.no_header:
            raise InputError("--header-line names a header and --no-header says there is none. Give only one of them.")


@dataclass(kw_only=True)
class Tally:
    """What a reading step tells the user. Its notes name no file, since the same bytes hit under any name."""

    bad: int = 0
    null: int = 0
    first_bad: str | None = None
    notes: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    columns: dict[str, list[str]] = field(default_factory=dict)

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def count(self, what: str, number: int = 1) -> None:
        """`what` follows the total in a note, as in "{row repeats|rows repeat} the header"."""
        self.counts[what] += number

    def use(self, role: str, column: str) -> None:
        """Record which column made the text, the prompt and so on. The files of a source may differ."""
        if column not in self.columns.setdefault(role, []):
            self.columns[role].append(column)

    def facts(self) -> dict[str, Any]:
        notes = [*self.notes, *(f"{counted(number, what)}." for what, number in self.counts.items() if number)]
        left_out = {"bad": self.bad, "null": self.null, "first_bad": self.first_bad}
        return left_out | {"notes": notes, "columns": self.columns}


@dataclass(slots=True)  # a frozen one takes three times as long to make, and one made by keywords twice
class Row:
    values: dict[str, Any]
    where: str  # such as "file.jsonl, line 12"
    line: str | None = None  # a JSONL record as it was written
    is_csv: bool = False  # so its numbers are text too
    batch: Any = None  # of a parquet or Arrow file: the record batch, which has the columns' own types
    index: int | None = None  # the place in that batch
    partition: dict[str, Any] | None = None  # the columns that its file's folders give, as lang=en/ does

    @property
    def columns(self) -> dict[str, Any]:
        return self.with_partition(self.values)

    def with_partition(self, values: dict[str, Any]) -> dict[str, Any]:
        """A column that is in the file too keeps the file's value and type."""
        if not self.partition:
            return values
        return values | {name: value for name, value in self.partition.items() if name not in self.values}


def bad_row(where: str, problem: str, reading: Reading, tally: Tally) -> None:
    """Refuse the row, or count it under --skip-bad."""
    problem = problem.rstrip(".")
    if not reading.skip_bad:
        raise InputError(f"{where}: {problem}. Fix it, or pass --skip-bad to skip such rows.")
    tally.bad += 1
    tally.first_bad = tally.first_bad or f"{where}: {problem}"
