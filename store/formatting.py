"""Numbers, sizes, counts and users' text as people read them: in messages, tables, cards and the report."""

import math
import re

MISSING = "-"
# These are invisible, steer a terminal, or reorder the text around them.
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_CHOICE = re.compile(r"\{([^{|}]*)\|([^{|}]*)\}")


def visible(text: object, *, keep: str = "") -> str:
    """Text with its control characters spelled out."""
    return CONTROL.sub(lambda one: one[0] if one[0] in keep else one[0].encode("unicode_escape").decode(), str(text))


def number(value: float | None, digits: int = 5) -> str:
    """About `digits` significant digits, without an exponent for ordinary sizes."""
    if value is None:
        return MISSING
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    power = int(f"{value:.{digits - 1}e}".split("e")[1])  # after rounding, which may carry
    if not -6 <= power < 12:
        return with_exponent(value, min(digits, 3))
    return f"{value:,.{max(0, digits - 1 - power)}f}"


def trimmed(value: float, digits: int = 12) -> str:
    """Without trailing zeros, for a number that somebody typed or that a query returned."""
    text = number(value, digits)
    mantissa, e, power = (with_exponent(value, digits) if "e" in text else text).partition("e")
    return (mantissa.rstrip("0").rstrip(".") if "." in mantissa else mantissa) + e + power


def with_exponent(value: float, digits: int) -> str:
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    return f"{mantissa}e{int(exponent)}"


def interval(low: float | None, high: float | None, digits: int = 4) -> str:
    return MISSING if low is None else f"{number(low, digits)} to {number(high, digits)}"


def percent(share: float, decimals: int = 1) -> str:
    """Only none reads as 0%, and only all as 100%."""
    step = 10.0**-decimals
    if 0 < 100 * share < step:
        return f"<{step:.{decimals}f}%"
    if 100 - step < 100 * share < 100:
        return f">{100 - step:.{decimals}f}%"
    return f"{share:,.{decimals}%}"


def change(ratio: float) -> str:
    """A ratio as a percentage, or as a factor where a percentage would be hard to read."""
    if 0 < ratio <= 0.1:
        return f"÷{number(1 / ratio, 3)}"
    if not 0 < ratio < 10:
        return f"×{number(ratio, 3)}"
    return "0%" if ratio == 1 else f"{ratio - 1:+.{3 if abs(ratio - 1) < 1e-3 else 2}%}"


def increase(percentage: float) -> str:
    return change(1 + percentage / 100)


def size(count: float | None) -> str:
    if count is None:
        return MISSING
    for unit in ("B", "kB", "MB", "GB"):
        if round(count, 1) < 1000:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def counted(count: int, phrase: str) -> str:
    """`counted(1, "{row has|rows have} no text")` is "1 row has no text"."""
    return f"{count:,} " + _CHOICE.sub(r"\1" if count == 1 else r"\2", phrase)
