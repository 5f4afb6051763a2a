"""From a score or a comparison to the user's own metrics of it."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from lossbook.catalog.metrics import Layout, check_columns, measure, uses_kl
from lossbook.flows.pipelines.windows import EvalData, Windows
from lossbook.flows.run import Run
from lossbook.store.errors import InputError
from lossbook.store.keys import digest_of
from lossbook.store.memo import remembered
from lossbook.store.records import Record
from lossbook.store.runs import Entry
from lossbook.tasks.sources.formats import format_of


def check_metrics(run: Run, options: Mapping[str, Any], data: EvalData, windows: Windows, *, has_kl: bool) -> None:
    """A wrong expression or column is refused before the model loads."""

    def check(expression: str) -> bool | None:
        documents = None
        if windows.documents:
            run.need(windows.documents)
            if not run.cache.store.has(windows.documents):  # a dry run fetches nothing
                return None
            documents = run.cache.store.path(windows.documents)
        check_columns(expression, documents, has_kl=has_kl, is_csv=_is_csv(data))
        return True

    for name, expression in (options.get("metrics") or {}).items():
        with _naming(name, data):
            asked = ["is a metric", expression, windows.documents and windows.documents.digest, has_kl, _is_csv(data)]
            remembered(asked, partial(check, expression))


def measured(
    run: Run,
    options: Mapping[str, Any],
    data: EvalData,
    windows: Windows,
    result: Entry,
    score: Record,
    comparison: Record | None = None,
) -> dict[str, dict[str, Any]]:
    """Compute and name each metric of the result. Return their facts, by name."""
    length, facts = data.options["length"] or 0, {}
    layout = Layout(
        is_rolling=data.options["protocol"] == "rolling",
        length=length,
        stride=data.options.get("stride") or length,
        is_csv=_is_csv(data),
    )
    of_score = partial(measure, sums=score.output, windows=windows.record.output, layout=layout, by=options.get("by"))
    for name, expression in (options.get("metrics") or {}).items():
        kl = comparison.pieces[0] if comparison and uses_kl(expression) else None
        with _naming(name, data):
            record = run.step(of_score(tokens=score.pieces[0], kl=kl, expression=expression))
        body = belonging_to(result) | {"metric": name}
        slot, cached = digest_of(["metric", body, options.get("by")]), run.is_hit(record)
        run.add(Entry(kind="metric", slot=slot, digest=result.digest, record_id=record.id, cached=cached, body=body))
        facts[name] = record.facts
    return facts


def belonging_to(result: Entry) -> dict[str, Any]:
    """For the body of an entry that is about a result, and is shown under its names."""
    return {"result": result.slot} | {name: result.body.get(name) for name in ("score_id", "reference_score_id")}


def without_kl(options: Mapping[str, Any]) -> dict[str, Any]:
    """For a model that turns out to have no reference."""
    return {
        **options,
        "metrics": {name: sql for name, sql in (options.get("metrics") or {}).items() if not uses_kl(sql)},
    }


def _is_csv(data: EvalData) -> bool:
    return any(format_of(file) in ("csv", "tsv") for file in data.source.files)


@contextlib.contextmanager
def _naming(name: str, data: EvalData) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"The metric {name} cannot be computed on {data.source.name}. {error}") from None
