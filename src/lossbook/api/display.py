"""Results as tables in a notebook."""

import html
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from lossbook.store.formatting import number, visible

T = TypeVar("T")
MAX_ROWS = 200
MAX_CHARACTERS = 500  # of a cell


class Displayed:
    """Base of a result's dataclass."""

    _hidden: ClassVar[str] = ""  # fields that would only make its table wide

    def _cells(self) -> dict[str, Any]:
        hidden = [*self._hidden.split(), "columns"]
        found = vars(self).items()
        return {name: one for name, one in found if name not in hidden and name[0] != "_" and one not in (None, [], {})}

    def _repr_html_(self) -> str:
        return Table([self])._repr_html_()


class Table(list[T]):
    """A list of results, or of a query's rows."""

    def _repr_html_(self) -> str:
        rows = [_cells(one) for one in self[:MAX_ROWS]]
        names = list(dict.fromkeys(name for row in rows for name in row))
        head = "".join(f"<th>{_shown(name)}</th>" for name in names)
        body = "".join(f"<tr>{''.join(f'<td>{_shown(row.get(name))}</td>' for name in names)}</tr>" for row in rows)
        more = f"The first {MAX_ROWS} of {len(self):,} rows" if len(self) > MAX_ROWS else "" if self else "No rows"
        caption = more and f"<caption>{more}</caption>"
        # Or Jupyter would typeset what lies between two dollar signs.
        return f'<table class="tex2jax_ignore mathjax_ignore">{caption}<tr>{head}</tr>{body}</table>'


def _cells(row: Any) -> Mapping[str, Any]:
    return row._cells() if isinstance(row, Displayed) else row if isinstance(row, Mapping) else {"": row}


def _shown(value: Any) -> str:
    if isinstance(value, list) and value and isinstance(value[0], Displayed | Mapping):
        return Table(value)._repr_html_()
    if isinstance(value, list) and all(isinstance(one, str) for one in value):
        return "<br>".join(map(_shown, value))
    text = "" if value is None else number(value, 6) if isinstance(value, float) else visible(value)
    return html.escape(text if len(text) <= MAX_CHARACTERS else f"{text[:MAX_CHARACTERS]}…")
