"""From a file's bytes to text: decompression, the encoding, and line ends.

Bytes that are not valid in the encoding come through as lone surrogates, so that the reader, which knows the line,
can name it or skip it.
"""

import codecs
import contextlib
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from lossbook.store.errors import InputError
from lossbook.tasks.sources.options import MAX_ROW_CHARACTERS, TOO_LONG, Reading

BOM = "\ufeff"
# UTF-32 first: its little-endian mark starts with UTF-16's.
MARKS = ("utf-32-le", "utf-32-be", "utf-8", "utf-16-le", "utf-16-be")
BINARY_START = re.compile(r"PK\x03\x04|%PDF-")
CONTROL = re.compile(r"[\x00-\x07\x0e-\x19]")  # not those that terminals, printers and DOS leave in text
PZSTD = b"\x50\x2a\x4d\x18"  # pzstd starts with a frame that xopen does not know
UNPACKING_ERRORS = {"error", "IsalError", "LZMAError", "ZstdError"}  # by name: xopen picks its libraries by platform
BUFFER = 1 << 18  # bytes; each read gives up Python's lock, and beside other threads waits to get it back
MAX_BLANK_LINES = 100_000  # a megabyte of gzip holds a billion
MAX_SETTINGS_CHARACTERS = 4 << 20


@contextlib.contextmanager
def open_text(
    path: Path, label: str, reading: Reading, *, newline: str = "\n", plain: bool = False
) -> Iterator[TextIO]:
    """The file as text, with its byte-order mark and line ends still in it.

    JSON, tables and settings start in ASCII, so their first bytes give the width of a character. `plain` text may not.
    """
    from xopen import xopen

    try:
        # Given no name, xopen goes by the content, as it must: browsers unpack files and keep their names.
        with path.open("rb") as named, io.BufferedReader(io.FileIO(named.fileno(), closefd=False), BUFFER) as packed:
            unpacked = xopen(packed, "rb", threads=0, format="zst" if packed.peek().startswith(PZSTD) else None)
            start = (file := io.BufferedReader(unpacked)).peek()[:4096]  # type: ignore[type-var]
            # A byte-order mark wins over the option, which may be meant for other files of the source.
            marked = next((name for name in MARKS if start.startswith(BOM.encode(name))), None)
            encoding = marked or _checked(reading.encoding) or ("utf-8" if plain else json.detect_encoding(start))
            _require_text(start.decode(encoding, "replace"), label)
            errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
            with io.TextIOWrapper(file, encoding, errors, newline) as text:
                yield text
    except UnicodeError:
        raise InputError(
            f"{label} is not valid {encoding}, or is cut short. Name its encoding with --encoding."
        ) from None
    except Exception as error:
        if not isinstance(error, OSError | EOFError) and type(error).__name__ not in UNPACKING_ERRORS:
            raise
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{label} cannot be read: {cause}. If it is damaged or cut short, copy it again.") from None


def lines(text: TextIO, label: str) -> Iterator[tuple[int, str]]:
    """Numbered lines with their ends, and without byte-order marks, which `cat` leaves in the middle of files too."""
    number = blank = 0
    while line := text.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(f"{label}, line {number}")
        blank = blank + 1 if line.isspace() else 0
        if blank > MAX_BLANK_LINES:
            raise InputError(f"{label}, line {number}: blank lines in a row exceed the limit of {MAX_BLANK_LINES:,}.")
        yield number, line.removeprefix(BOM)


def too_long(where: str) -> InputError:
    # Not for --skip-bad: finding the end of such a row could mean unpacking terabytes.
    return InputError(f"{where}: {TOO_LONG}. Split it, or save it as a plain text file.")


def first_surrogate(text: str) -> int | None:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            return error.start
    return None


def undecodable(text: str, reading: Reading) -> str | None:
    """What is wrong, if some of the text's bytes were not valid in the encoding."""
    if (at := first_surrogate(text)) is None:
        return None
    code = ord(text[at])
    if not 0xDC80 <= code <= 0xDCFF:
        return f"half of a surrogate pair (U+{code:04X}) is not text"
    return (
        f"the byte 0x{code - 0xDC00:02X} is not valid {reading.encoding or 'UTF-8'} "
        "(for a file in another encoding, pass --encoding, such as --encoding cp1252)"
    )


def read_settings_text(path: Path) -> str:
    """A recipe or a project file, however an editor saved it: no byte-order mark, and LF line ends."""
    with open_text(path, str(path), Reading()) as file:
        text = file.read(MAX_SETTINGS_CHARACTERS + 1)
    if len(text) > MAX_SETTINGS_CHARACTERS:
        raise InputError(f"{path} is too long for settings ({MAX_SETTINGS_CHARACTERS:,} characters). Check the path.")
    text = text.removeprefix(BOM).replace("\r\n", "\n").replace("\r", "\n")
    if (at := first_surrogate(text)) is not None:
        line = text.count("\n", 0, at) + 1
        raise InputError(f"{path}, line {line}: this is not valid UTF-8. Save the file in the UTF-8 encoding.")
    return text


def _checked(encoding: str | None) -> str | None:
    try:
        return None if encoding is None else codecs.lookup(io.TextIOWrapper(io.BytesIO(), encoding).encoding).name
    except (LookupError, ValueError):
        raise InputError(f"--encoding {encoding} is not a text encoding. Try utf-8, cp1252 or shift_jis.") from None


def _require_text(start: str, label: str) -> None:
    if start.startswith("version https://git-lfs.github.com/spec/"):
        raise InputError(f"{label} is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.")
    if BINARY_START.match(start) or len(CONTROL.findall(start)) > max(len(start) // 20, 1):
        raise InputError(
            f"{label} is binary data, such as an archive, an office document, a PDF or token ids, and not text. "
            "Unpack it, or save it as text, JSONL, CSV or parquet; token ids go in a .bin or .npy file. "
            "For UTF-16 without a byte-order mark, pass --encoding utf-16-le or utf-16-be."
        )
