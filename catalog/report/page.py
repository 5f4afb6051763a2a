"""The report as one file. It has no script, and its Content-Security-Policy allows its own style sheet only."""

import base64
import hashlib
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from lossbook.catalog.queries import Connection, connect_checked
from lossbook.catalog.report import (
    attention,
    comparisons,
    gates,
    history,
    labels,
    leaderboards,
    passages,
    sizes,
    sweeps,
    tensor_types,
    training,
)
from lossbook.catalog.report.ranking import MAX_ROWS, MAX_TABLES
from lossbook.catalog.report.remarks import Remarks
from lossbook.catalog.report.selection import Selection, choose
from lossbook.store.exports import replacing
from lossbook.store.folder import Store
from lossbook.store.formatting import percent, visible
from lossbook.store.pins import gc_paused

_FOLDER = Path(__file__).parent
VIEWS_OF_OBJECTS = "document_nll token_nll token_kl"  # that it reads, whose files are checked first
_FILTERS = (
    labels.change,
    labels.conditions,
    labels.counted,
    labels.engine,
    labels.flags,
    labels.increase,
    labels.interval,
    labels.trimmed,
    labels.moment,
    labels.number,
    labels.shortened,
    labels.size,
    labels.stem,
    percent,
)


def write_report(store: Store, out: Path, selection: Selection | None = None) -> None:
    """Write the page for the store as it is now. The same store always gives the same bytes."""
    with gc_paused(store.root), connect_checked(store, VIEWS_OF_OBJECTS) as connection:
        choose(connection, selection := selection or Selection())
        page = _render(_sections(connection, selection))
    with replacing(out) as temporary:
        temporary.write_bytes(page.encode())


def _sections(connection: Connection, selection: Selection) -> dict[str, Any]:
    current = leaderboards.current_scores(connection)
    scores = [row for row in current if row["is_shown"]]
    boards, byte_boards = leaderboards.by_setting(scores), leaderboards.across_tokenizers(scores)
    panels, troubles = comparisons.panels(connection), attention.troubles(connection)
    trained = training.settings(training.with_earlier(current, selection.excluded) if selection.run_id else scores)
    return {
        "models": len({row["model_digest"] for row in scores}),
        "selection": selection,
        "gates": gates.gates(connection),
        "attention": [row for row in troubles if row["state"] not in attention.UNSCORED],
        "remarks_on": partial(Remarks, troubles),
        "trained": trained,
        "trainings": [training.card(connection, curves) for curves in trained[:MAX_TABLES]],
        "sweeps": sweeps.sweeps(connection),
        "allocations": tensor_types.allocations(connection),
        "boards": boards,
        "byte_boards": byte_boards,
        "panels": panels,
        "max_tables": MAX_TABLES,
        "max_rows": MAX_ROWS,
        "scatters": sizes.scatters(panels),
        "trends": history.trends(connection),
        "max_trends": history.MAX_TRENDS,
        "exhibits": list(passages.exhibits(connection, boards, panels)),
        "passage_tokens": passages.PASSAGE_TOKENS,
        "max_exhibits": passages.MAX_EXHIBITS,
        "runs": history.latest_runs(connection, selection.run_id),
    }


def _render(sections: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=True,
        finalize=lambda value: visible(value) if type(value) is str else value,  # Markup is ours
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {function.__name__: function for function in _FILTERS}
    style = (_FOLDER / "page.css").read_text(encoding="utf-8")
    style_hash = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    return environment.get_template("page.html").render(sections, style=Markup(style), style_hash=style_hash)
