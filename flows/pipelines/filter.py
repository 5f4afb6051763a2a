"""`filter`: the rows of a source that a model, two models or a SQL condition choose."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lossbook.catalog.conditions import check_condition, mentions, rows_where
from lossbook.catalog.lookups import current_of_kind
from lossbook.flows.execute import pipeline
from lossbook.flows.inputs import Inputs, SourceSpec
from lossbook.flows.options.declare import pick
from lossbook.flows.options.groups import FilterOptions, SelectOptions, Spec, TraceOptions
from lossbook.flows.outcome import Outcome
from lossbook.flows.pipelines.scores import Evaluation, data_for
from lossbook.flows.pipelines.windows import EvalData
from lossbook.flows.run import Run
from lossbook.store.errors import InputError
from lossbook.store.exports import check_target
from lossbook.store.formatting import counted
from lossbook.store.keys import digest_of
from lossbook.store.memo import remembered
from lossbook.store.records import Record
from lossbook.store.runs import Entry
from lossbook.store.watch import Watch
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.sources.locate import Source, locate_source
from lossbook.tasks.sources.options import Row

SUFFIXES = (".jsonl", ".json", ".parquet", ".csv", ".tsv")
REPORTED = "file score_id reference_score_id documents kept unscored lowest highest highest_ratio"


@pipeline("filter", FilterOptions)
def filter_pipeline(
    run: Run,
    options: FilterOptions,
    model: Spec | ModelFiles,
    data: SourceSpec,
    out: Spec,
    reference: Spec | ModelFiles | None = None,
) -> None:
    check_rule(options, has_reference=reference is not None)
    models = [run.inputs.model(one) for one in (model, reference) if one is not None]
    filtering = Filtering.of(run.inputs, models, run.inputs.source(data), out, options)
    run.job(filtering.label, partial(filtering.report, run), is_needed=True)


def selections_of(outcome: Outcome) -> list[dict[str, Any]]:
    return [
        {name: one.body.get(name) for name in REPORTED.split()}
        | {"digest": one.digest, "cached": one.cached, "warnings": one.body["warnings"]}
        for one in outcome.entries
        if one.kind == "selection"
    ]


def check_rule(options: SelectOptions, *, has_reference: bool) -> None:
    rule: dict[str, Any] = dict(pick(options, SelectOptions))
    if not rule:
        raise InputError("Say which rows to keep, with --keep, --where, --min-/--max-perplexity or -percentile.")
    if has_reference and not rule.keys() & {"keep", "where"}:
        raise InputError("The bounds are on the model's own perplexity. Add --keep or --where, or drop --reference.")
    if "keep" in rule and (type(rule["keep"]) not in (int, float) or not 0 < rule["keep"] <= 100):
        raise InputError(f"--keep is {rule['keep']!r}. Give a percentage above 0, and up to 100.")
    if "where" in rule:
        check_condition(str(rule["where"]))
    for name, top in (("perplexity", float("inf")), ("percentile", 100)):
        low, high = rule.get(f"min_{name}", 0), rule.get(f"max_{name}")
        if not 0 <= low <= (top if high is None else high) <= top:
            raise InputError(f"No {name} lies from {low} to {high}. Give 0 <= --min-{name} <= --max-{name} <= {top}.")


def _require_same_text(run: Run, evaluations: list[Evaluation]) -> None:
    """Only `rolling` scores all of a document. The others leave out a first token and an end, which tokenizers move."""
    windows = [one.data.windows(run) for one in evaluations]
    protocol = evaluations[0].data.options["protocol"]
    if protocol != "rolling" and windows[0].setting != windows[1].setting:
        remedy = (
            "Give --protocol rolling" if protocol == "documents" else "If they share a vocabulary, give --tokenizer"
        )
        raise InputError(
            f"{' and '.join(one.model.name for one in evaluations)} make different tokens of the text, so in the "
            f"protocol {protocol} their losses are not of the same part of it. {remedy}."
        )


@dataclass(frozen=True)
class Filtering:
    """Not a step, which would keep a copy of the corpus. Its entry is its lineage, and says if it is up to date."""

    inputs: Inputs
    evaluations: list[Evaluation]
    target: Path
    rule: dict[str, Any]

    @classmethod
    def of(
        cls, inputs: Inputs, models: list[ModelFiles], source: Source, out: Spec, options: FilterOptions
    ) -> "Filtering":
        """`models` are the model, and its reference if it has one."""
        target = inputs.output(out)
        check_target(target, SUFFIXES, inputs=source.files)
        scoring = pick({"protocol": "documents", **options}, TraceOptions)
        data = data_for(inputs, models[0], source, scoring)
        if data.ids:
            raise InputError(f"{source.name} holds tokens, and filtering writes rows of text. Give the text itself.")
        if data.protocol.reads == "stream":
            raise InputError("Filtering needs text scored by document. Use --protocol documents, rolling or responses.")
        if "where" in options:  # a wrong column or expression is refused before any model loads
            asked = [
                source.digest,
                data.reading,
                data.protocol.reads,
                options.get("limit"),
                options["where"],
                len(models),
            ]
            remembered(["is a condition", *asked], lambda: len(_rows_where(data, str(options["where"]), len(models))))
        scoring["length"] = min(data_for(inputs, one, source, scoring).options["length"] or 0 for one in models)
        evaluations = [Evaluation.of(one, data_for(inputs, one, source, scoring), scoring) for one in models]
        return cls(inputs, evaluations, target, dict(pick(options, SelectOptions)))

    @property
    def label(self) -> str:
        return f"filter {self.inputs.name_of(self.target)}"

    def report(self, run: Run) -> None:
        if len(self.evaluations) > 1:
            _require_same_text(run, self.evaluations)
        scored = [one.report(run, {}) for one in self.evaluations]
        scores = [one.entry for one in scored]
        entry = None if run.cache.force else self._earlier(scores)
        if not entry and run.may_write(self.target):
            entry = self._write(run, scores, [one.record for one in scored])
        if entry:
            run.note(*entry.body["warnings"])
            run.add(entry)

    @property
    def _slot(self) -> str:
        return digest_of(["selection", self.inputs.origin_of(self.target)])

    def _earlier(self, scores: list[Entry]) -> Entry | None:
        body = current_of_kind(self.inputs.store, "selection").get(self._slot, {})
        if body.get("key") == self._key(scores) and self.target.is_file() and body["digest"] == self._digest():
            return Entry(kind="selection", slot=self._slot, digest=body["digest"], cached=True, body=body)
        return None

    def _key(self, scores: list[Entry]) -> str:
        data = self.evaluations[0].data
        key = [[one.record_id for one in scores], data.source.digest, data.reading, repr(self.rule)]
        depends_on_types = "where" in self.rule or self.target.suffix.lower() == ".parquet"
        return digest_of([*key, "own types"] if depends_on_types else key)

    def _digest(self) -> str:
        """As a source, so that the lineage of whatever is made from the file goes on through it."""
        return locate_source(str(self.target), base=self.inputs.base).digest

    def _write(self, run: Run, scores: list[Entry], records: list[Record]) -> Entry:
        run.need(*(record.output for record in records))
        data, warnings = self.evaluations[0].data, list[str]()
        watch = Watch(data.source.hashed)  # the rows are read again, and must be those that were scored
        counts = _write_chosen(run, data, records, self.rule, self.target, warnings.append, watch)
        if counts["unscored"]:
            warnings.append(counted(counts["unscored"], "{row|rows} with nothing to score {was|were} left out."))
        if data.options.get("limit") == counts["documents"]:
            warnings.append(f"With --limit, no row after the first {counts['documents']:,} documents was written.")
        roles = ("score", "reference_score")
        parents = {"source": data.source.digest} | {role: one.digest for role, one in zip(roles, scores, strict=False)}
        body = {
            "name": self.inputs.name_of(self.target),
            "file": self.inputs.origin_of(self.target),
            "digest": (digest := self._digest()),
            "key": self._key(scores),
            "rule": {name: str(value) for name, value in self.rule.items()},
            "parents": parents,
            "warnings": sorted({*warnings, *(text for one in scores for text in one.body.get("warnings", ()))}),
        }
        ids = {f"{role}_id": one.body["score_id"] for role, one in zip(roles, scores, strict=False)}
        return Entry(kind="selection", slot=self._slot, digest=digest, body=body | ids | counts)


def _write_chosen(
    run: Run,
    data: EvalData,
    records: list[Record],
    rule: dict[str, Any],
    target: Path,
    note: Callable[[str], None],
    watch: Watch,
) -> dict[str, Any]:
    import numpy as np

    from lossbook.tasks.scoring.selection import document_figures, ranking, select
    from lossbook.tasks.sources.row_writer import write_rows

    figures = document_figures(run.cache.store, *(record.output for record in records))
    count, meets = len(figures["document"]), None
    if "where" in rule:
        meets = np.isin(figures["document"], _rows_where(data, rule["where"], len(records), figures))
    chosen = select(figures, rule, meets)
    kept = write_rows(data.source, data.reading, chosen.__getitem__, target, _is_document(data), note, count)
    watch.check()
    found = {"documents": count, "kept": kept, "unscored": int(np.isnan(ranking(figures)).sum())}
    spans = {"lowest": ("perplexity", np.min), "highest": ("perplexity", np.max), "highest_ratio": ("ratio", np.max)}
    return found | {
        name: float(end(figures[figure][chosen])) for name, (figure, end) in spans.items() if kept and figure in figures
    }


def _rows_where(data: EvalData, condition: str, models: int, figures: dict[str, Any] | None = None) -> list[int]:
    """Without `figures`, as if there had been nothing to score."""
    from lossbook.tasks.scoring.selection import unscored_figures
    from lossbook.tasks.sources.documents import document_rows
    from lossbook.tasks.sources.row_tables import stage

    def rows() -> Iterator[Row]:
        return itertools.islice(document_rows(data.source, data.reading, _is_document(data)), data.options.get("limit"))

    with tempfile.TemporaryDirectory(prefix="lossbook-") as folder:
        file = Path(folder, "rows.parquet")
        count, untyped = stage(rows, file, partial(mentions, condition))
        if not count:  # reading the source for its scores will say why
            return []
        return rows_where(condition, file, figures or unscored_figures(count, models), untyped)


def _is_document(data: EvalData) -> Callable[[Row], bool] | None:
    from lossbook.tasks.tokenization.chat.documents import is_example

    return partial(is_example, reading=data.reading) if data.protocol.reads == "examples" else None
