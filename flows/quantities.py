"""Durations, sizes and options as people write them."""

import re
from typing import Any

from lossbook.store.errors import InputError

SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def parse_duration(text: str, name: str) -> float:
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([smhdw])\s*|0", text, re.IGNORECASE)
    if not found:
        raise InputError(f"{name} is {text!r}. Give a number with s, m, h, d or w, as in 30d.")
    return float(found[1]) * SECONDS[found[2].lower()] if found[1] else 0.0


def parse_size(text: str, flag: str = "--max-size") -> int:
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", text.lower())
    if not found:
        raise InputError(f"{flag} is {text!r}. Give a size, as in 500MB or 20GiB.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


def spelled(options: dict[str, Any]) -> list[str]:
    return [name if value is True else f"{name} {value}" for name, value in options.items()]
