"""How numbers, names and settings are written on the page."""

import math
import os
import re
from datetime import UTC, datetime
from typing import Any

Row = dict[str, Any]  # a row of one of the catalog's views

MISSING = "–"
# These are invisible, or reorder the text around them.
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def visible(text: str) -> str:
    return CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def shortened(text: str, max_length: int = 160) -> str:
    """Without its middle, since the names of checkpoints differ at their ends."""
    return text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[-(max_length // 2) :]}"


def stem(names: list[str]) -> str:
    """The words that all these names begin with, if they are so long that a table is better without them."""
    shared = os.path.commonprefix(names)  # noqa: RUF071  (these are names, not paths)
    found = re.match(r".{40,}[-/ @](?=\D)", min(names, key=len)[: len(shared) + 1])
    return found[0] if found and len(names) > 2 else ""


def number(value: float | None, digits: int = 5) -> str:
    """About `digits` significant digits, without an exponent for ordinary sizes."""
    if value is None or math.isnan(value):
        return MISSING
    if math.isinf(value):
        return "∞"
    if value == 0:
        return "0"
    if not 1e-4 <= abs(value) < 1e7:
        return with_exponent(value, min(digits, 3))
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"


def with_exponent(value: float, digits: int) -> str:
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    return f"{mantissa}e{int(exponent)}"


def change(ratio: float) -> str:
    """A ratio as a percentage, or as a factor where a percentage would be hard to read."""
    if not 0.1 < ratio < 10:
        return f"×{number(ratio, 3)}"
    return "0%" if ratio == 1 else f"{ratio - 1:+.{3 if abs(ratio - 1) < 1e-3 else 2}%}".replace("-", "−")


def size(count: float | None) -> str:
    if not count:
        return MISSING
    power = min(4, int(math.log10(count) // 3))
    return f"{count / 1000**power:.4g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def moment(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M}"


def interval(low: float | None, high: float | None, digits: int = 4) -> str:
    return "no interval" if low is None else f"{number(low, digits)} to {number(high, digits)}"


def conditions(row: Row, *, without: tuple[str, ...] = ()) -> str:
    """The protocol and its options, in the words of the command line."""
    options = {"length": row["length"], **row["options"]}
    shown = {name: value for name, value in options.items() if name not in (*without, "engine_options")}
    return ", ".join([row["protocol"], *flags(shown)])


def engine(row: Row) -> tuple[str, ...]:
    """What ran the model, and how. llama.cpp computes in the types of its file, so it has no dtype."""
    dtype = [row["dtype"]] if row["engine"] == "transformers" and "dtype" in row else []
    return row["engine"], *dtype, *flags(row["options"].get("engine_options", {}))


def flags(options: dict[str, Any]) -> list[str]:
    texts = {name: " ".join(map(str, value)) if isinstance(value, list) else value for name, value in options.items()}
    return [name.replace("_", "-") + ("" if value is True else f" {value}") for name, value in texts.items()]
