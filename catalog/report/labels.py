"""How numbers, names and settings are written on the page."""

import os
import re
from datetime import UTC, datetime
from typing import Any

from lossbook.store import formatting

Row = dict[str, Any]  # a row of one of the catalog's views


def shortened(text: str, max_length: int = 160) -> str:
    """Without its middle, since the names of checkpoints differ at their ends."""
    return text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[-(max_length // 2) :]}"


def stem(names: list[str]) -> str:
    """The words that all these names begin with, if they are so long that a table is better without them."""
    shared = os.path.commonprefix(names)  # noqa: RUF071  (these are names, not paths)
    found = re.match(r".{40,}[-/ @](?=\D)", min(names, key=len)[: len(shared) + 1])
    return found[0] if found and len(names) > 2 else ""


def _typeset(text: str) -> str:
    return "–" if text in (formatting.MISSING, "nan") else re.sub("^-", "−", text).replace("inf", "∞")


def number(value: float | None, digits: int = 5) -> str:
    return _typeset(formatting.number(value, digits))


def change(ratio: float) -> str:
    return _typeset(formatting.change(ratio))


def increase(percentage: float) -> str:
    return _typeset(formatting.increase(percentage))


def trimmed(value: float, digits: int = 12) -> str:
    return _typeset(formatting.trimmed(value, digits))


def size(count: float | None) -> str:
    return _typeset(formatting.size(count or None))


def counted(count: int, noun: str) -> str:
    return formatting.counted(count, noun + "{|s}")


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
