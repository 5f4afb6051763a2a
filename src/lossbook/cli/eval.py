"""The command `eval`."""

import itertools
from functools import partial
from typing import TYPE_CHECKING, Any

from lossbook.cli.cards import Format, print_breakdowns, shown_as
from lossbook.cli.options import Data, Json, Models, with_options
from lossbook.cli.outcomes import run_command
from lossbook.cli.output import print_columns, print_table
from lossbook.flows.options.groups import EvalOptions
from lossbook.flows.quantities import spelled
from lossbook.store.formatting import interval, number

if TYPE_CHECKING:
    from lossbook.catalog.results import Result
    from lossbook.flows.outcome import Outcome


@with_options(EvalOptions, main="length limit protocol by device")
def command(models: Models, data: Data, format: Format = "table", json: Json = False, **options: Any) -> None:
    """Measure the perplexity of models on your data.

    \b
    Example:
      lossbook eval distilbert/distilgpt2 --data wikitext2 --length 1024
    """
    from lossbook.flows.pipelines.eval import eval_pipeline

    show = shown_as(format, show_scores, "score", ["eval", *models], {"data": data, **options}, EvalOptions, json=json)
    run_command(partial(eval_pipeline, models, data, **options), show, json=json)


def describe(row: dict[str, Any]) -> str:
    given = {name: value for name, value in row["options"].items() if not name.endswith("engine_options")}
    shown = ", ".join([row["protocol"], f"length {row['length']}", *spelled(given)]).replace("_", "-")
    return ", ".join([f"{row['dataset']}: {shown}", *spelled(row["options"].get("engine_options", {}))])


def show_scores(outcome: "Outcome") -> None:
    def title(result: "Result") -> str:
        return describe(result.row)

    for index, (heading, group) in enumerate(itertools.groupby(sorted(outcome.of_kind("score"), key=title), title)):
        results = list(group)
        columns = ["model", "perplexity", "95% interval", "bits/byte", "tokens", "score_id", "took", "engine"]
        print(end="\n" if index else "")
        print_table(columns, map(_cells, results), title=heading, right=columns[1:-1])
        print_columns(results[0].row["columns"])
        if len({result.row["setting"] for result in results}) > 1:
            print("These models were scored on different tokens, so compare bits/byte rather than perplexity.")
        print_breakdowns([result.row for result in results])
        for result in results:
            if result.row["protocol"] == "rows" and "by" not in result.row:
                _show_parts(outcome, result.row)


def _cells(result: "Result") -> list[str]:
    row = result.row
    return [
        row["model"],
        number(row["perplexity"]),
        interval(row["ci_low"], row["ci_high"]),
        number(row["bits_per_byte"], 4),
        f"{row['tokens']:,}",
        row["score_id"],
        "cached" if result.entry.cached else f"{row['seconds']:,.1f} s",
        row["engine"],
    ]


def _show_parts(outcome: "Outcome", row: dict[str, Any]) -> None:
    from lossbook.catalog.lookups import perplexity_by_part

    if parts := perplexity_by_part(outcome.store, row["score_id"]):
        cells = [
            [part["part"], f"{part['rows']:,}", f"{part['tokens']:,}", number(part["perplexity"])] for part in parts
        ]
        print()
        print_table(
            ["part", "rows", "tokens", "perplexity"],
            cells,
            title=f"{row['model']}, by part",
            right=["rows", "tokens", "perplexity"],
        )
