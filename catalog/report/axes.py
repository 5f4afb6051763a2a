"""Axes with round ticks. Places are percentages, so that a chart stretches to the screen and its text does not."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from lossbook.catalog.report.labels import Row, number
from lossbook.store.formatting import with_exponent

MAX_STEPS = 5  # six labels fit side by side on a phone
MAX_LABEL_LENGTH = 6  # characters, for that to hold
LOG_ABOVE = 5  # the ratio of the largest value to the smallest
REACH = 3  # an interval may stretch its axis by this factor; one over two windows can span many decades
OUTLIER = 10  # times the best value
LARGEST = 1e200  # leaves room to round a logarithmic axis outwards


@dataclass(frozen=True)
class Axis:
    ticks: dict[float, str]  # the first and the last are the axis's ends
    log: bool = False

    @property
    def low(self) -> float:
        return min(self.ticks)

    @property
    def high(self) -> float:
        return max(self.ticks)

    def share(self, value: float) -> float:
        """How far along the value is, from 0 to 1. One that is off the axis lands on its end."""
        scale: Callable[[float], float] = math.log if self.log else float
        inside = min(max(value, self.low), self.high)
        return (scale(inside) - scale(self.low)) / (scale(self.high) - scale(self.low))

    def x(self, value: float) -> str:
        return f"{self.share(value):.2%}"

    def y(self, value: float) -> str:
        return f"{1 - self.share(value):.2%}"

    def width(self, start: float, end: float) -> str:
        return f"{self.share(end) - self.share(start):.2%}"

    def point(self, x: "Axis", at: float, value: float) -> str:
        """For a line in a box of 100 by 100. It is not held to this axis, so it leaves the box at its true slope."""
        scale: Callable[[float], float] = math.log if self.log else float
        share = (scale(max(value, self.low / 1e3) if self.log else value) - scale(self.low)) / (
            scale(self.high) - scale(self.low)
        )
        return f"{100 * x.share(at):.1f},{100 * (1 - min(max(share, -100), 100)):.1f}"

    def times(self, unit: int) -> "Axis":
        return Axis({tick * unit: label for tick, label in self.ticks.items()}, self.log)

    def relabelled(self, label: Callable[[float], str]) -> "Axis":
        return Axis({tick: label(tick) for tick in self.ticks}, self.log)


def drawable(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None and 0 < value < LARGEST]


def fitted(values: Iterable[float | None], bounds: Iterable[float | None] = ()) -> Axis:
    """An axis for positive values and, within reason, the bounds of their intervals."""
    points = drawable(values) or [1.0]
    floor, ceiling = min(points) / REACH, max(points) * REACH
    points += [min(max(bound, floor), ceiling) for bound in bounds if bound is not None]
    low, high = min(points), max(points)
    return logarithmic(low, high) if high > LOG_ABOVE * low or high > 1e6 else linear(low, high)


def for_table(rows: list[Row], value: str, low: str, high: str, *, including: Sequence[float] = ()) -> Axis:
    """An axis for three columns. One broken model would flatten the rest, so it is left off: its row has its number."""
    best = max([min(row[value] for row in rows), *including])
    near = [row for row in rows if row[value] <= min(OUTLIER * best, LARGEST)]
    return fitted([*including, *(row[value] for row in near)], [row[end] for row in near for end in (low, high)])


def linear(low: float, high: float, max_steps: int = MAX_STEPS) -> Axis:
    if low == high:
        low, high = low - 0.05 * abs(low), high + (0.05 * abs(high) or 1)
    elif high - low < 1e-4 * abs(high):  # rounding noise must not fill the chart
        low, high = low - 1e-4 * abs(low), high + 1e-4 * abs(high)
    power = math.floor(math.log10((high - low) / max_steps))
    steps = (factor * 10.0**power for factor in (1, 2, 5, 10, 20))
    step = next(step for step in steps if len(_multiples(low, high, step)) <= max_steps + 1)
    decimals = max(0, -math.floor(math.log10(step) + 1e-9))
    ticks = {round(tick, decimals): f"{tick:,.{decimals}f}" for tick in _multiples(low, high, step)}
    is_crowded = len(ticks) > 4 and max(map(len, ticks.values())) > MAX_LABEL_LENGTH
    return linear(low, high, max_steps=3) if is_crowded else Axis(ticks)


def logarithmic(low: float, high: float) -> Axis:
    first = math.floor(math.log10(low))
    last = max(first + 1, math.ceil(math.log10(high)))
    for factors in ((1, 2, 5), (1, 3)):
        ladder = [float(f"{factor}e{power}") for power in range(first - 1, last + 2) for factor in factors]
        ticks = _enclosing(ladder, low, high)
        if len(ticks) <= MAX_STEPS + 1:
            break
    else:
        stride = math.ceil((last - first) / MAX_STEPS)
        ticks = [10.0**power for power in range(first, last + stride, stride)]
    return Axis({tick: _short(tick) for tick in ticks}, log=True)


def _multiples(low: float, high: float, step: float) -> list[float]:
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _enclosing(ladder: Sequence[float], low: float, high: float) -> list[float]:
    start = max(tick for tick in ladder if tick <= low)
    end = min(tick for tick in ladder if tick >= high and tick > start)
    return [tick for tick in ladder if start <= tick <= end]


def _short(tick: float) -> str:
    return number(tick, 1) if 1e-3 <= tick < 1e5 else with_exponent(tick, 1)
