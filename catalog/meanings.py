"""What the views, macros and columns mean, for DuckDB's comments, `lossbook sql` and the docs.

After a change to meanings.toml, run `python -m lossbook.catalog.meanings docs/views.md`.
"""

import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MARK = "<!-- The rest is written from catalog/meanings.toml. -->\n"


def meanings() -> Iterator[tuple[str, str | None, str]]:
    """Each view or macro with None and what it holds, and then with each of its columns. The text is plain."""
    views = _views()
    for name, view in views.items():
        yield name, None, _plain(view["about"])
        for columns, text in _groups(views, name).items():
            yield from ((name, column, _plain(text)) for column in columns.split())


def documented(page: str) -> str:
    """The docs' page, with a section for each view after its mark."""
    lines = [page.partition(MARK)[0] + MARK]
    for name, view in _views().items():
        rows = {view["shared"]: f"As in `{view['like']}`"} if "shared" in view else {}
        also = f" It has the columns of `{view['like']}`, and:" if "like" in view and not rows else ""
        lines += [f"## {name}", "", view["about"] + also, "", "| Columns | Meaning |", "|---|---|"]
        for columns, text in (rows | view["columns"]).items():
            lines.append(f"| {', '.join(f'`{column}`' for column in columns.split())} | {text} |")
        lines.append("")
    return "\n".join(lines)


def _views() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def _groups(views: dict[str, Any], name: str) -> dict[str, str]:
    view = views[name]
    theirs = _groups(views, view["like"]) if "like" in view else {}
    if "shared" in view:
        by_column = {column: text for columns, text in theirs.items() for column in columns.split()}
        theirs = {column: by_column[column] for column in view["shared"].split()}
    return {**theirs, **view["columns"]}


def _plain(text: str) -> str:
    return re.sub(r"\[(.*?)\]\(.*?\)", r"\1", text)


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.write_text(documented(target.read_text(encoding="utf-8")), encoding="utf-8")
