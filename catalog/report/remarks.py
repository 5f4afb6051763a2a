"""The warnings and failures of one card. A row carries only their numbers, and each text stands once below."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from lossbook.catalog.report.attention import UNSCORED
from lossbook.catalog.report.labels import Row


@dataclass(frozen=True)
class Remark:
    kind: str  # "failure", "accepted" or "warning"
    gist: str
    text: str = field(compare=False)


def gist(row: Row, text: str) -> str:
    """Texts that differ only in beginning with their own model's name count as one."""
    name = row.get("model", "")
    return text.removeprefix(name) if text.startswith((f"{name} ", f"{name}:")) else text


class Remarks:
    """`troubles` are those of `attention.troubles`.

    A model that failed may have no row. It is then marked on those whose `kin` are how its name begins.
    """

    def __init__(self, troubles: list[Row], rows: list[Row]) -> None:
        named = {row.get("model") for row in rows}
        self._absent = [one for one in troubles if one["state"] in UNSCORED and one["model"] not in named]
        self._troubles = defaultdict(list)
        for trouble in troubles:
            self._troubles[trouble["model"]].append(trouble)
        self.cases: defaultdict[Remark, set[object]] = defaultdict(set)
        for index, row in enumerate(rows):
            for remark in self._of(row):
                self.cases[remark].add(index if remark.kind == "warning" else remark.text)
        failures_first = sorted(self.cases, key=lambda remark: (remark.kind != "failure", remark.kind))
        self.numbers = {remark: number for number, remark in enumerate(failures_first, 1)}

    def of(self, rows: list[Row]) -> list[Remark]:
        return list(dict.fromkeys(remark for row in rows for remark in self._of(row)))

    def _of(self, row: Row) -> Iterator[Remark]:
        yield from (Remark("failure", text, text) for text in row.get("errors", ()))
        yield from (_remark(one) for one in self._absent if one["model"].startswith(row.get("kin", ())))
        for one in self._troubles.get(row.get("model"), ()):
            yield _remark(one, " Its figures here may be from before." * (one["state"] in UNSCORED))
        yield from (Remark("warning", gist(row, text), text) for text in row.get("warnings", ()))


def _remark(trouble: Row, more: str = "") -> Remark:
    name, (first, *log) = trouble["model"], trouble["cause"].split("\n")
    cause = "\n".join([first + more, *log])
    kind = {"failed": "failure", "accepted": "accepted"}.get(trouble["state"], "warning")
    return Remark(kind, gist(trouble, cause), cause if name in cause else f"{name}: {cause}")
