"""KL against size on disk: a plot for each reference and setting, with a Pareto front for each engine."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from lossbook.catalog.report.axes import Axis, drawable, fitted
from lossbook.catalog.report.comparisons import Panel
from lossbook.catalog.report.labels import Row, engine, size
from lossbook.catalog.report.ranking import cut, grouped

MIN_SPREAD = 1.02  # checkpoints of one model differ by a few bytes of header
# In pixels. Labels are placed for a plot at its narrowest in each layout, and only move apart as it widens.
NARROW, WIDE, HEIGHT = 200, 900, 420
CHARACTER, LINE, DOT = 7.6, 14, 10
MAX_NICKNAME = 24
# A side and a drop. The first two are off a front that falls to the right.
PLACES = ((-1, 7), (1, -7), (-1, 0), (1, 0), (0, LINE), (0, -LINE))


@dataclass(frozen=True)
class Label:
    row: Row
    text: str
    side: int  # of its dot: -1 is left, 1 is right
    dy: int


@dataclass(frozen=True, kw_only=True)
class Scatter:
    panel: Panel
    rows: list[Row]  # the fronts first, by size. Each has `number`, `colour` and `unbeaten`.
    fronts: list[list[Row]]  # by colour
    labels: dict[str, list[Label]]  # by layout
    x: Axis
    y: Axis


def scatters(panels: list[Panel]) -> list[Scatter]:
    return [scatter for panel in panels if panel.reference and (scatter := _scatter(panel))]


def _scatter(panel: Panel) -> Scatter | None:
    sized = sorted(
        (row for row in panel.everyone if row["size_bytes"]), key=lambda row: (row["size_bytes"], row["kl_mean"])
    )
    sizes = [row["size_bytes"] for row in sized]
    if not sizes or max(sizes) < MIN_SPREAD * min(sizes) or not drawable(row["kl_mean"] for row in sized):
        return None
    # An engine's kernels add KL of their own, so only its own results can beat a result.
    engines = sorted(grouped(sized, engine), key=lambda rows: (-len(rows), engine(rows[0])))
    rows = [row | {"colour": colour} for colour, rivals in enumerate(engines) for row in _marked(rivals)]
    rows.sort(key=lambda row: not row["unbeaten"])
    rows = cut([row | {"number": number} for number, row in enumerate(rows, 1)])
    # In a unit of about the sizes' own, which keeps close sizes on a linear axis.
    unit = 1000 ** ((len(str(min(sizes))) - 1) // 3)
    x = fitted(count / unit for count in sizes).times(unit).relabelled(lambda tick: size(tick) if tick else "0")
    y = fitted((row["kl_mean"] for row in rows), (row[end] or None for row in rows for end in ("kl_low", "kl_high")))
    numbers = [[str(row["number"])] for row in rows]
    named = [[name or number, number] for (number,), name in zip(numbers, _nicknames(rows), strict=True)]
    return Scatter(
        panel=panel,
        rows=rows,
        fronts=grouped((row for row in rows if row["unbeaten"]), lambda row: row["colour"]),
        labels={"narrow": _labels(rows, numbers, x, y, NARROW), "wide": _labels(rows, named, x, y, WIDE)},
        x=x,
        y=y,
    )


def _marked(by_size: list[Row]) -> Iterator[Row]:
    """A result is unbeaten if no other is as good in both size and KL, and better in one."""
    least = (math.inf, 0)
    for row in by_size:
        least = min(least, own := (row["kl_mean"], row["size_bytes"]))
        yield row | {"unbeaten": own == least}


def _nicknames(rows: list[Row]) -> list[str]:
    """The words of each name that most others lack, such as Q4_K_M. None if they are long, a number or not ASCII."""
    names = [re.split(r"[-/ ]|\.(?=\D)", row["model"]) for row in rows]
    counts = Counter(word for words in names for word in set(words))
    found = [" ".join(word for word in words if word and counts[word] <= len(rows) / 2) for words in names]
    return [name if re.fullmatch(rf"(?=.*[A-Za-z])[ -~]{{1,{MAX_NICKNAME}}}", name) else "" for name in found]


def _labels(rows: list[Row], texts: list[list[str]], x: Axis, y: Axis, width: int) -> list[Label]:
    """Each row in turn takes its first text and place that touch no dot and no other label, if there is one."""
    dots = [(width * x.share(row["size_bytes"]), HEIGHT * (1 - y.share(row["kl_mean"]))) for row in rows]
    taken: list[tuple[float, float, float, float]] = [(*dot, DOT, DOT) for dot in dots]

    def is_free(left: float, top: float, length: float) -> bool:
        is_inside = length / 2 - DOT <= left <= width + DOT - length / 2 and top <= HEIGHT
        return is_inside and all(
            2 * abs(left - at_x) >= wide + length or 2 * abs(top - at_y) >= high + LINE
            for at_x, at_y, wide, high in taken
        )

    labels = []
    for row, choices, (left, top) in zip(rows, texts, dots, strict=True):
        for text, (side, dy) in itertools.product(choices, PLACES):
            length = CHARACTER * len(text) + 2
            dx = side * round(length / 2 + DOT / 2 + 1)
            if is_free(left + dx, top + dy, length):
                taken.append((left + dx, top + dy, length, LINE))
                labels.append(Label(row, text, side, dy))
                break
    return labels
