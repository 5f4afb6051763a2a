"""`model_card`."""

import re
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
    True: ["KL (nats)", "Same top token", "Perplexity", "Perplexity change"],
}
BRIEF = {False: FIGURES[False], True: ["KL (nats)", "Perplexity"]}  # where there are several datasets
FOLDERS = re.compile(r"(?<![\w./~*-])/(?:[^\s/]+/)+")  # of an absolute path
SIDE = """
    SELECT s.*, m.size_bytes, m.bits_per_weight, m.quantization, m.warnings AS model_warnings,
        coalesce(m.tags ->> 'scheme', replace(m.quantization, 'gguf ', '')) AS scheme,
        coalesce(m.calibration, m.tags ->> 'imatrix') AS calibrated_on,
        s.engine = 'transformers' AND m.quantization SIMILAR TO 'gguf [^FB].*' OR s.score_id IN (
            SELECT facts ->> 'score_id' FROM internal.records
            WHERE step = 'summarize' AND contains(parameters ->> 'engine', '"dequantized"')
        ) AS is_dequantized
    FROM internal.score_rows s LEFT JOIN models m USING (model_digest)
    WHERE score_id = ? ORDER BY s.model = ? DESC, s.dataset = ? DESC, run_at DESC LIMIT 1
"""
PAIR = """
    FROM internal.comparison_rows WHERE score_id = ? AND reference_score_id = ?
    ORDER BY model = ? DESC, dataset = ? DESC, run_at DESC LIMIT 1
"""


@restore_globals()
def model_card(results: Any, *, command: str | None = None, store: Spec | None = None) -> str:
    """Markdown for a model card: one table of the models on all the datasets, with how its figures were made.

    `results` is what `evaluate` or `compare` returned, or rows of `perplexity` or `comparisons` as dicts. `command`
    is shown as the way to reproduce them.
    """
    with connect(Store.find(store)) as connection:
        rows = [_whole(connection, dict(one if isinstance(one, Mapping) else vars(one))) for one in listed(results)]
    _shorten_paths([*rows, *(row["theirs"] for row in rows if "theirs" in row)])
    groups: dict[str, list[Row]] = {}
    for row in rows:
        alike = [row.get(name) for name in ("dataset", "dataset_digest", "reference", "reference_score_id", "by")]
        groups.setdefault(str([*alike, _protocol(row)]), []).append(row)
    blocks = list(_blocks(_titled(list(groups.values())))) if rows else []
    return "\n\n".join([*blocks, *(["To reproduce:", fenced(command)] if command else [])])


def _shorten_paths(rows: list[Row]) -> None:
    """A card is for publishing, so an absolute path keeps only as much of its end as tells it from the others."""
    keys = ("model", "reference", "dataset", "calibrated_on")
    named = (name for row in rows for name in (*map(row.get, keys), row["options"].get("tokenizer")) if name)
    names = {name: name.split("/") for name in named}

    def short(name: str) -> str:
        parts, others = names[name], [parts for other, parts in names.items() if other != name]
        unlike = (count for count in range(1, len(parts)) if all(one[-count:] != parts[-count:] for one in others))
        return "/".join(parts[-next(unlike, len(parts) - 1) :])

    paths = sorted((name for name in names if re.match(r"([\w.-]+:)?/", name)), key=len, reverse=True)

    def shown(text: str) -> str:
        for path in paths:
            text = text.replace(path, short(path))
        return FOLDERS.sub("", text)

    for row in rows:
        row |= {key: shown(row[key]) for key in keys if row.get(key)}
        row["warnings"] = list(map(shown, [*(row["model_warnings"] or ()), *row["warnings"]]))
        if tokenizer := row["options"].get("tokenizer"):
            row["options"] = row["options"] | {"tokenizer": shown(tokenizer)}


def _titled(groups: list[list[Row]]) -> dict[str, list[Row]]:
    """Each under its dataset's name, which is numbered if it was scored in several ways."""
    names = [rows[0]["dataset"] for rows in groups]
    return {
        f"{name} ({names[: index + 1].count(name)})" if names.count(name) > 1 else name: rows
        for index, (name, rows) in enumerate(zip(names, groups, strict=True))
    }


def _whole(connection: Connection, given: Row) -> Row:
    """With the model's size and interval, and for a comparison the reference's own row."""

    def found(query: str, *keys: object) -> Row:
        if rows := select(connection, query, [*keys, given.get("dataset")]):
            return rows[0]
        raise InputError(f"The score {keys[0]} is not in this store. Give results that it holds, or their store.")

    row = found(SIDE, given.get("score_id"), given.get("model"))
    if reference := given.get("reference_score_id"):
        row |= found(PAIR, row["score_id"], reference, given.get("model"))
        row["theirs"] = found(SIDE, reference, row["reference"]) | {"model": row["reference"], "is_reference": True}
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


def _blocks(groups: dict[str, list[Row]]) -> Iterator[str]:
    every = [row for rows in groups.values() for row in _with_reference(rows)]
    warnings = list(dict.fromkeys(text for row in every for text in row["warnings"]))
    yield _table(groups, warnings)
    for title, rows in groups.items():
        if "by" in rows[0]:
            columns, cells = breakdown_table(rows)
            yield from [f"On {escaped(title)}:"] if len(groups) > 1 else ()
            yield "\n".join(table_lines(columns, cells, range(2, len(columns))))
    facts = [fact for title, rows in groups.items() for fact in _facts(title, rows, is_alone=len(groups) == 1)]
    facts.append(f"Engine: {_each(every, _engine)}")
    if dequantized := dict.fromkeys(row["model"] for row in every if row["is_dequantized"]):
        facts.append(
            f"Scored with dequantized weights, so without the error of their kernels: {', '.join(dequantized)}"
        )
    facts += (
        f"{name}: the mean of {one['expression']}" for row in every for name, one in row.get("metrics", {}).items()
    )
    facts.append("In parentheses: 95% intervals over windows or documents")
    facts += (f"Warning {number}: {text}" for number, text in enumerate(warnings, 1))
    yield "\n".join(f"- {escaped(fact)}" for fact in dict.fromkeys(facts))


def _with_reference(rows: list[Row]) -> list[Row]:
    return [rows[0]["theirs"], *rows] if "theirs" in rows[0] else rows


def _table(groups: dict[str, list[Row]], warnings: list[str]) -> str:
    """A line for each model and engine, and columns for each group."""
    lines: dict[tuple[str, str, str], dict[str, Row]] = {}
    for title, rows in groups.items():
        for row in _with_reference(rows):
            name = row["model"] + " (reference)" * ("is_reference" in row)
            lines.setdefault((name, row["model_digest"], _engine(row)), {})[title] = row
    shown = FIGURES if len(groups) == 1 else BRIEF
    figures = {title: (shown["reference" in rows[0]], _metric_names(rows)) for title, rows in groups.items()}
    has_schemes = any(row["scheme"] or row["calibrated_on"] for line in lines.values() for row in line.values())

    def cells(name: str, engine: str, line: dict[str, Row]) -> Iterator[str]:
        first = next(iter(line.values()))
        yield name if sum(other == name for other, *_ in lines) == 1 else f"{name} ({engine})"
        yield from [first["scheme"] or "-", first["calibrated_on"] or "-"] if has_schemes else ()
        yield from _size(first)
        for title, (names, metrics) in figures.items():
            yield from (*_figures(line.get(title, {}), names), *_metrics(line.get(title, {}), metrics))
        own = {text for row in line.values() for text in row["warnings"]}
        numbers = [str(number) for number, text in enumerate(warnings, 1) if text in own]
        yield from [", ".join(numbers) or "-"] if warnings else ()

    words = ["Model", *(["Scheme", "Calibration"] if has_schemes else [])]
    columns = [*words, "Size", "Bits per weight"]
    for title, (names, metrics) in figures.items():
        columns += [name if len(groups) == 1 else f"{title}: {name}" for name in (*names, *metrics)]
    columns += ["Warnings"] if warnings else []
    body = (list(cells(name, engine, line)) for (name, _, engine), line in lines.items())
    return "\n".join(table_lines(columns, body, range(len(words), len(columns))))


def _facts(title: str, rows: list[Row], *, is_alone: bool) -> Iterator[str]:
    first, on = rows[0], "" if is_alone else f" on {title}"
    yield f"Data: {title} (digest {first['dataset_digest'][:12]}), {_each(rows, _tokens)}"
    yield f"Protocol{on}: {_protocol(first)}"
    if not is_alone and "reference" in first:
        yield f"Reference{on}: {first['reference']}"
    if len({row["setting"] for row in rows}) > 1:
        yield f"Warning: these models were scored on different tokens{on}, so compare bits per byte."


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
    each = dict.fromkeys(f"{fact(row)} for {row['model']}" for row in rows)
    return found[0] if len(set(found)) == 1 else "; ".join(each)
