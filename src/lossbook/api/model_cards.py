"""`model_card`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lossbook.api.markdown import escaped, fenced, table_lines
from lossbook.catalog.queries import Connection, connect, select
from lossbook.flows.options.declare import listed
from lossbook.flows.options.groups import Spec
from lossbook.flows.process_globals import restore_globals
from lossbook.flows.quantities import spelled
from lossbook.store.errors import InputError
from lossbook.store.folder import Store
from lossbook.store.formatting import change, interval, number, percent, size

Row = dict[str, Any]
# Under each heading: the column, how the names of its bounds start, and how they are written.
SHOWN: dict[str, tuple[str, str, Callable[[Any], str]]] = {
    "Perplexity": ("perplexity", "ci", number),
    "Bits per byte": ("bits_per_byte", "", lambda bits: number(bits, 4)),
    "Perplexity change": ("ratio", "ratio", change),
    "KL (nats)": ("kl_mean", "kl", lambda kl: number(kl, 3)),
    "Same top token": ("same_top", "same_top", percent),
}
FIGURES = {  # by whether it is a comparison
    False: ["Perplexity", "Bits per byte"],
    True: ["Perplexity", "Perplexity change", "KL (nats)", "Same top token"],
}
SIDE = """
    SELECT s.*, size_bytes, bits_per_weight FROM internal.score_rows s LEFT JOIN models USING (model_digest)
    WHERE score_id = ? ORDER BY s.model = ? DESC, s.dataset = ? DESC, run_at DESC LIMIT 1
"""
PAIR = """
    FROM internal.comparison_rows WHERE score_id = ? AND reference_score_id = ?
    ORDER BY model = ? DESC, dataset = ? DESC, run_at DESC LIMIT 1
"""


@restore_globals()
def model_card(results: Any, *, command: str | None = None, store: Spec | None = None) -> str:
    """Markdown for a model card: a table for each dataset and protocol, with how its figures were made.

    `results` is what `evaluate` or `compare` returned, or rows of `perplexity` or `comparisons` as dicts. `command`
    is shown as the way to reproduce them.
    """
    tables: dict[str, list[Row]] = {}
    with connect(Store.find(store)) as connection:
        for result in listed(results):
            row = _whole(connection, dict(result if isinstance(result, Mapping) else vars(result)))
            alike = [row.get(name) for name in ("dataset", "dataset_digest", "reference", "reference_score_id", "by")]
            tables.setdefault(str([*alike, _protocol(row)]), []).append(row)
    blocks = [block for rows in tables.values() for block in _blocks(rows)]
    return "\n\n".join([*blocks, *(["To reproduce:", fenced(command)] if command else [])])


def _whole(connection: Connection, given: Row) -> Row:
    """With the model's size and interval, and for a comparison the reference's own row."""

    def found(query: str, *keys: object) -> Row:
        if rows := select(connection, query, [*keys, given.get("dataset")]):
            return rows[0]
        raise InputError(f"The score {keys[0]} is not in this store. Give results that it holds, or their store.")

    row = found(SIDE, given.get("score_id"), given.get("model"))
    if reference := given.get("reference_score_id"):
        row |= found(PAIR, row["score_id"], reference, given.get("model"))
        row["theirs"] = found(SIDE, reference, row["reference"]) | {"model": f"{row['reference']} (reference)"}
    return row | {name: given[name] for name in ("by", "breakdown", "metrics") if given.get(name)}


def breakdown_table(rows: list[Row]) -> tuple[list[str], Iterator[list[str]]]:
    """The headings and cells for results with one `by`. All but the first two columns are figures."""
    names, metrics = FIGURES["reference" in rows[0]], _metric_names(rows)

    def cells(model: str, group: Row) -> list[str]:
        value = "(missing)" if group["value"] is None else group["value"] or '""'
        counts = [f"{group[name] or 0:,}" for name in ("documents", "tokens")]
        return [model, value, *counts, *_figures(group, names), *_metrics(group, metrics)]

    body = (cells(row["model"], group) for row in rows for group in row["breakdown"])
    return ["Model", rows[0]["by"], "Documents", "Tokens", *names, *metrics], body


def metric_table(rows: list[Row]) -> tuple[list[str], Iterator[list[str]]]:
    """Likewise, with a line for each result and metric."""
    body = (
        [row["model"], name, *_metrics(row, [name]), f"{metric['tokens']:,}"]
        for row in rows
        for name, metric in row.get("metrics", {}).items()
    )
    return ["model", "metric", "value", "tokens"], body


def _metric_names(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.get("metrics", ())))


def _metrics(row: Row, names: list[str]) -> Iterator[str]:
    for name in names:
        metric = row.get("metrics", {}).get(name) or {}
        bounds = "" if metric.get("low") is None else f" ({interval(metric['low'], metric['high'])})"
        yield number(metric.get("value"), 4) + bounds


def _blocks(rows: list[Row]) -> Iterator[str]:
    first = rows[0]
    every, names = [first["theirs"], *rows] if "theirs" in first else rows, FIGURES["reference" in first]
    columns = ["Model", "Size", "Bits per weight", *names, *(metrics := _metric_names(rows))]
    body = ([row["model"], *_size(row), *_figures(row, names), *_metrics(row, metrics)] for row in every)
    yield "\n".join(table_lines(columns, body, range(1, len(columns))))
    if "by" in first:
        columns, groups = breakdown_table(rows)
        yield "\n".join(table_lines(columns, groups, range(2, len(columns))))
    facts = [
        f"Data: {first['dataset']} (digest {first['dataset_digest'][:12]}), {_each(rows, _tokens)}",
        f"Protocol: {_protocol(first)}",
        f"Engine: {_each(every, _engine)}",
        *dict.fromkeys(
            f"{name}: the mean of {one['expression']}" for row in rows for name, one in row.get("metrics", {}).items()
        ),
        "In parentheses: 95% intervals over windows or documents",
        *(f"Warning: {text}" for text in dict.fromkeys(text for row in every for text in row["warnings"])),
    ]
    if len({row["setting"] for row in rows}) > 1:
        facts.append("Warning: these models were scored on different tokens, so compare bits per byte.")
    yield "\n".join(f"- {escaped(fact)}" for fact in facts)


def _figures(row: Row, names: list[str]) -> Iterator[str]:
    for column, bounds, show in map(SHOWN.__getitem__, names):
        figure, low, high = (row.get(name) for name in (column, f"{bounds}_low", f"{bounds}_high"))
        yield "-" if figure is None else show(figure) + ("" if low is None else f" ({show(low)} to {show(high)})")


def _size(row: Row) -> list[str]:
    return [size(row["size_bytes"] or None), number(row["bits_per_weight"], 3)]


def _tokens(row: Row) -> str:
    return f"{row['tokens']:,} scored tokens"


def _protocol(row: Row) -> str:
    options = {name.replace("_", "-"): value for name, value in row["options"].items() if "engine" not in name}
    return ", ".join([row["protocol"], f"length {row['length']}", *spelled(options)])


def _engine(row: Row) -> str:
    return ", ".join([row["engine"], row["dtype"], *spelled(row["options"].get("engine_options", {}))])


def _each(rows: list[Row], fact: Callable[[Row], str]) -> str:
    """Once if it is the same for all."""
    found = [fact(row) for row in rows]
    return found[0] if len(set(found)) == 1 else "; ".join(f"{fact(row)} for {row['model']}" for row in rows)
