"""The limits that a result is held to: as a whole, and with `--by` for each value of a column. Each outcome is kept."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lossbook.catalog.breakdowns import breakdown, sums_by
from lossbook.catalog.lookups import metrics_of
from lossbook.catalog.metrics import check_syntax
from lossbook.catalog.results import published
from lossbook.flows.pipelines.metrics import belonging_to
from lossbook.flows.run import Run
from lossbook.flows.verdicts import Problem, to_accept
from lossbook.store.errors import InputError, suggestion
from lossbook.store.formatting import counted, increase, number, trimmed
from lossbook.store.keys import digest_of
from lossbook.store.memo import remembered
from lossbook.store.records import Record
from lossbook.store.runs import Entry

Json = dict[str, Any]
Figures = dict[str, float | None]  # by their names in the view `gates`
LEAST = {"kl": 0, "increase": -math.inf, "perplexity": 1}  # of the limits that need no metric: max_kl and so on
CALLED = {"kl": "mean KL", "increase": "change in perplexity"}
MAX_TOLD = 20  # failures of one result
MAX_LOSS = 700  # nats; the exponential of more is no float


@dataclass(frozen=True)
class Totals:
    """The figures of a result, and of each value of the column that it is judged by."""

    whole: Figures
    by_value: dict[str | None, Figures]


def check_limits(options: Mapping[str, Any]) -> None:
    for name, least in LEAST.items():
        if (value := options.get(f"max_{name}")) is not None and not (math.isfinite(value) and value >= least):
            remedy = f"Give a number, {least} or more." if least >= 0 else "Give a number."
            raise InputError(f"--max-{name} is {value}, which no model could meet. {remedy}")
    metrics = options.get("metrics") or {}
    for name, expression in metrics.items():
        if name in ("increase", "scored"):
            raise InputError(f"In the view `gates`, {name} is one of lossbook's own limits. Call the metric otherwise.")
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise InputError(f"A metric cannot be called {name!r}. Use letters, digits and underscores.")
        check_syntax(name, expression)
    if metrics and options.get("sums_only"):
        raise InputError("A metric needs each token's values, and --sums-only keeps none. Drop --sums-only.")
    for side in ("max", "min"):
        if unknown := [name for name in options.get(side) or () if name not in metrics]:
            remedy = suggestion(unknown[0], metrics) if metrics else "Define it, as in --metric top1=top_correct."
            raise InputError(f"--{side} names {unknown[0]}, which is none of its metrics. {remedy}")


def totals_of(run: Run, options: Mapping[str, Any], score: Record, comparison: Record | None = None) -> Totals:
    whole, column = _figures((comparison or score).facts), options.get("by")
    if column is None or run.dry_run or all(options.get(f"max_{name}") is None for name in whole):
        return Totals(whole, {})
    tables = [score.output, *([comparison.output, comparison.pieces[-1]] if comparison else [])]
    groups = remembered(
        ["sums by", column, [one.file for one in tables]], lambda: sums_by(column, *map(run.cache.store.path, tables))
    )
    return Totals(whole, {group["value"]: _figures(group) for group in groups})


def judge(
    run: Run,
    options: Mapping[str, Any],
    result: Entry,
    totals: Totals,
    metrics: Mapping[str, Json],
    keyword: str | None = None,
) -> None:
    """`metrics` has the facts of each. With a `keyword`, an acceptance holds whichever checkpoint that stands for."""
    body = belonging_to(result) | {"project": run.project}
    slot, column = digest_of(["gate", body]), options.get("by")
    if column is not None:
        run.done.breakdowns[result.slot] = column
    if run.dry_run:
        return
    reference = result.body.get("reference_digest") and (keyword or result.body["reference_digest"])
    outcomes = []
    for outcome, expression in _outcomes(options, totals, metrics):
        limit = [outcome[name] for name in ("metric", "side", "bound", "by_column", "by_value")]
        against = reference if expression or outcome["metric"] != "perplexity" else None
        key = digest_of([result.body["model_digest"], result.body["setting"], against, limit, expression])[:20]
        outcomes.append(outcome | {"key": key})
    # A project's limits replace all that it had. A command's replace only those on the same figure.
    by_slot: dict[str, list[Json]] = {slot: []} if run.project and (outcomes or slot in run.verdicts.gated) else {}
    for one in outcomes:
        own = slot if run.project else digest_of([slot, one["metric"], one["side"], one["by_column"]])
        by_slot.setdefault(own, []).append(one)
    for own, found in by_slot.items():
        earlier = run.done.gates[own].body["limits"] if own in run.done.gates else []
        limits = list({one["key"]: one for one in (*earlier, *found)}.values())
        run.done.gates[own] = Entry(kind="gate", slot=own, digest=result.digest, body=body | {"limits": limits})
    _tell(run, result, [one for one in outcomes if not one["passed"]])


def judge_again(run: Run, options: Mapping[str, Any], result: Entry, keyword: str) -> None:
    """A comparison of an earlier run, by what the catalog has of it."""

    def figures(row: Json) -> Figures:
        percentage = row["ratio"] and 100 * (row["ratio"] - 1)
        return {"kl": row["kl_mean"], "increase": percentage, "perplexity": row["perplexity"]}

    store, column = run.inputs.store, options.get("by")
    groups = [] if column is None else breakdown(store, result, column)
    totals = Totals(figures(published(store, result).row), {group["value"]: figures(group) for group in groups})
    known = metrics_of(store, result.body["score_id"], result.body["reference_score_id"], column)
    metrics = {name: known.get(expression, {}) for name, expression in (options.get("metrics") or {}).items()}
    judge(run, options, result, totals, metrics, keyword)


def described(row: Mapping[str, Any]) -> str:
    """A failure, from its columns in the view `gates`."""
    if row["bound"] is None:
        return f"{row['model']} cannot be scored."
    title = f"{row['model']}{' against ' + row['reference'] if row.get('reference') else ''} on {row['dataset']}"
    if row["by_column"] is not None:
        title += f", where {row['by_column']} is {'missing' if row['by_value'] is None else repr(row['by_value'])}"
    name, value, unit = CALLED.get(row["metric"], row["metric"]), row["value"], "%" * (row["metric"] == "increase")
    limit = f"the limit of {trimmed(row['bound'])}{unit}"
    if value is None:
        return f"{title}: its {name} has no tokens to go by, so {limit} cannot be judged."
    figure = increase(value) if unit else number(value)
    return f"{title}: its {name} is {figure}, {'above' if row['side'] == 'max' else 'below'} {limit}."


def _figures(sums: Mapping[str, Any]) -> Figures:
    def mean(total: float | None) -> float | None:
        return total / sums["tokens"] if sums["tokens"] and total is not None and math.isfinite(total) else None

    def exp(loss: float | None) -> float | None:
        return None if loss is None else math.exp(min(loss, MAX_LOSS))

    figures = {"perplexity": exp(mean(sums["nll_sum"]))}
    if "kl_sum" not in sums:
        return figures
    ratio = exp(mean(sums["nll_sum"] - sums["reference_nll_sum"]))
    return {"kl": mean(sums["kl_sum"]), "increase": ratio and 100 * (ratio - 1), **figures}


def _outcomes(
    options: Mapping[str, Any], totals: Totals, metrics: Mapping[str, Json]
) -> Iterator[tuple[Json, str | None]]:
    """Each with the expression of its metric. A figure that is missing meets no limit."""
    limits = [
        (name, None, "max", bound, totals.whole[name], {value: one[name] for value, one in totals.by_value.items()})
        for name in totals.whole
        if (bound := options.get(f"max_{name}")) is not None
    ]
    for side in ("max", "min"):
        for name, bound in (options.get(side) or {}).items():
            if (facts := metrics.get(name)) is not None:
                by_value = {one["by_value"]: one["mean"] for one in facts.get("by", ())}
                limits.append((name, options["metrics"][name], side, bound, facts.get("mean"), by_value))
    for name, expression, side, bound, whole, by_value in limits:
        places = [(None, None, whole), *((options["by"], *one) for one in by_value.items())]
        for column, by, value in places:
            passed = value is not None and (value <= bound if side == "max" else value >= bound)
            limit = {"metric": name, "side": side, "bound": float(bound), "by_column": column, "by_value": by}
            yield limit | {"value": value, "passed": passed}, expression


def _tell(run: Run, result: Entry, failed: list[Json]) -> None:
    body, unsettled = result.body, []
    for outcome in failed:
        if reason := run.verdicts.reason(outcome["key"]):
            run.note(f"{body['model']} is beyond a limit, and that was accepted: {reason}")
        else:
            unsettled.append(outcome)
    unsettled.sort(key=lambda one: run.verdicts.is_known(one["key"]))
    told: list[tuple[list[Json], str]] = [([one], described(body | one)) for one in unsettled[:MAX_TOLD]]
    if rest := unsettled[MAX_TOLD:]:
        more = counted(len(rest), "more {limit is|limits are} not met")
        told.append((rest, f"{body['model']} on {body['dataset']}: {more}. The view `gates` has them."))
    for outcomes, text in told:
        keys, model = tuple(one["key"] for one in outcomes), to_accept(body["model"], body["model_digest"])
        problem = Problem(keys=keys, text=text, slot=result.slot, model=model)
        run.done.problems.setdefault(f"{result.slot} {text}", problem)
