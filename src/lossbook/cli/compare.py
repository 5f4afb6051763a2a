"""The command `compare`."""

import itertools
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lossbook.cli.cards import Format, print_breakdowns, shown_as
from lossbook.cli.eval import describe
from lossbook.cli.options import Data, Json, Models, with_options
from lossbook.cli.outcomes import run_command
from lossbook.cli.output import print_columns, print_table
from lossbook.flows.options.groups import CompareOptions
from lossbook.flows.quantities import spelled
from lossbook.store.formatting import change, interval, number, percent, visible

if TYPE_CHECKING:
    from lossbook.catalog.results import Result
    from lossbook.flows.outcome import Outcome


@with_options(CompareOptions, main="length limit max_kl engine device")
def command(
    reference: Annotated[
        str,
        typer.Argument(
            metavar="REFERENCE", help="The model to measure against. For checkpoints, it may be `previous` or `best`."
        ),
    ],
    models: Models,
    data: Data,
    format: Format = "table",
    json: Json = False,
    **options: Any,
) -> None:
    """Measure how far models are from a reference model.

    You get the KL divergence, how often the top token is the same, and the change in perplexity.

    \b
    Example:
      lossbook compare HuggingFaceTB/SmolLM2-135M smol-q4_0.gguf --data wikitext2 --length 512 --max-kl 0.1
    """
    from lossbook.flows.pipelines.compare import compare_pipeline

    words, given = ["compare", reference, *models], {"data": data, **options}
    show = shown_as(format, show_comparisons, "comparison", words, given, CompareOptions, json=json)
    run_command(partial(compare_pipeline, reference, models, data, **options), show, json=json, kinds=("comparison",))


def show_comparisons(outcome: "Outcome") -> None:
    def title(result: "Result") -> str:
        row = result.row
        own = row["options"].get("reference_engine_options")
        how = [] if own is None else spelled(own) or ["default options"]
        facts = ", ".join([f"perplexity {number(row['reference_perplexity'])}", row["reference_engine"], *how])
        return f"{describe(row)}; against {row['reference']} ({facts})"

    ordered = sorted(outcome.of_kind("comparison"), key=title)
    for index, (heading, group) in enumerate(itertools.groupby(ordered, title)):
        results = list(group)
        print(end="\n" if index else "")
        columns = ["model", "KL mean", "median", "p90", "p99", "max", "same top", "Δp rms", "perplexity", "engine"]
        print_table(columns, [_cells(result.row) for result in results], title=heading, right=columns[1:-1])
        print_columns(results[0].row["columns"])
        print()
        for result in results:
            print(f"{visible(result.row['model'])}: {_verdict(result.row)}{' (cached)' if result.entry.cached else ''}")
        print_breakdowns([result.row for result in results])


def _cells(row: dict[str, Any]) -> list[str]:
    kl = [number(row[f"kl_{name}"], 3) for name in ("mean", "median", "p90", "p99", "max")]
    shares = [percent(row[name]) for name in ("same_top", "delta_p_rms")]
    return [row["model"], *kl, *shares, number(row["perplexity"]), row["engine"]]


def _verdict(row: dict[str, Any]) -> str:
    if row["verdict"] == "identical":
        return f"identical on all {row['tokens']:,} tokens."
    kl, ratio = number(row["kl_mean"], 3), change(row["ratio"])
    if row["kl_low"] is not None:
        kl += f" (95%: {interval(row['kl_low'], row['kl_high'], 3)})"
    if row["ratio_low"] is not None:
        ratio += f" (95%: {change(row['ratio_low'])} to {change(row['ratio_high'])})"
    return f"KL {kl} over {row['tokens']:,} tokens. In perplexity alone, {row['verdict']}: {ratio}."
