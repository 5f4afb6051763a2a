"""Durations, sizes, figures and options as people write them."""

import math
import re
from typing import Any

from lossbook.store.errors import InputError

SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def parse_duration(text: str, name: str) -> float:
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([smhdw])\s*|0", text, re.IGNORECASE)
    if not found:
        raise InputError(f"{name} is {text!r}. Give a number with s, m, h, d or w, as in 30d.")
    return float(found[1]) * SECONDS[found[2].lower()] if found[1] else 0.0


def parse_size(text: str) -> int:
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", text.lower())
    if not found:
        raise InputError(f"--max-size is {text!r}. Give a size, as in 500MB or 20GiB.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


def number(value: float | None, digits: int = 5) -> str:
    """About `digits` significant digits, without an exponent for ordinary sizes."""
    if value is None:
        return "-"
    if value == 0 or not 1e-5 <= abs(value) < 1e9:
        return f"{value:.{digits}g}"
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"


def interval(low: float | None, high: float | None, digits: int = 4) -> str:
    return "-" if low is None else f"{number(low, digits)} to {number(high, digits)}"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def spelled(options: dict[str, Any]) -> list[str]:
    return [name if value is True else f"{name} {value}" for name, value in options.items()]
