"""The command `sweep`."""

import itertools
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lossbook.api.markdown import escaped, table_lines
from lossbook.cli.cards import Format, shown_as
from lossbook.cli.options import SOURCE, Json, with_options
from lossbook.cli.outcomes import run_command
from lossbook.cli.output import print_table
from lossbook.cli.quantize import Base, Tool
from lossbook.cli.result_tables import describe, print_breakdowns
from lossbook.flows.options.sweeps import SweepOptions
from lossbook.store.formatting import interval, number, size

if TYPE_CHECKING:
    from lossbook.flows.outcome import Outcome

COLUMNS = (
    "scheme",
    "recipe",
    "seeds",
    "size",
    "bits",
    "KL mean",
    "sd",
    "95% interval",
    "perplexity",
    "verdict",
    "engine",
)
FIGURES = range(2, 9)


@with_options(SweepOptions, without="experiment step", main="seeds calibration_data length limit")
def command(
    base: Base,
    tool: Tool,
    schemes: Annotated[list[str], typer.Option("--scheme", metavar="SCHEME", help="Such as Q4_K_M. Repeatable.")],
    data: Annotated[
        list[str], typer.Option("--data", metavar="SOURCE", help=f"The text to judge on. {SOURCE} Repeatable.")
    ],
    recipes: Annotated[
        list[str] | None,
        typer.Option(
            "--recipe",
            metavar="RECIPE",
            help="A .toml file, a built-in recipe, or none for no calibration (the default). Repeatable.",
        ),
    ] = None,
    format: Format = "table",
    json: Json = False,
    **options: Any,
) -> None:
    """Find the calibration recipe that quantizes a model best.

    It quantizes with each scheme, recipe and seed, compares each result with the base, and says which differences are
    real.

    \b
    Example:
      lossbook sweep smol-f16.gguf --with llama.cpp --scheme Q4_0 --recipe none --recipe mix.toml --data wikitext2
    """
    from lossbook.flows.pipelines.sweep import sweep_pipeline

    grid = {"with": tool, "scheme": schemes, "recipe": recipes or ["none"], "data": data}
    card = shown_as(format, show_sweeps, "comparison", ["sweep", base], grid | options, SweepOptions, json=json)

    def markdown(outcome: "Outcome") -> None:
        for heading, rows in _tables(outcome):
            print(escaped(heading), "", *table_lines(COLUMNS, map(_cells, rows), FIGURES), "", sep="\n")
        card(outcome)

    execute = partial(sweep_pipeline, base, tool, schemes, recipes or ["none"], data, **options)
    run_command(execute, markdown if format == "markdown" else show_sweeps, json=json, kinds=("sweep",))


def show_sweeps(outcome: "Outcome") -> None:
    for index, (heading, rows) in enumerate(_tables(outcome)):
        print(end="\n" if index else "")
        print_table(COLUMNS, map(_cells, rows), title=heading, right=[COLUMNS[place] for place in FIGURES])
        models = {build["model"] for row in rows for build in row["builds"]}
        compared = (result.row for result in outcome.of_kind("comparison"))
        print_breakdowns([row for row in compared if row["model"] in models and row["dataset"] == rows[0]["dataset"]])
    if any(result.row["rivals"] for result in outcome.of_kind("sweep")):
        print("\nA verdict is of KL, among the recipes of one scheme, and counts the spread over seeds and over text.")


def _tables(outcome: "Outcome") -> list[tuple[str, list[dict[str, Any]]]]:
    def title(row: dict[str, Any]) -> str:
        return f"{describe(row)}; {row['base']} quantized with {row['tool']}"

    rows = sorted((result.row for result in outcome.of_kind("sweep")), key=title)
    return [(heading, list(group)) for heading, group in itertools.groupby(rows, title)]


def _cells(row: dict[str, Any]) -> list[str]:
    made = [row["scheme"], row["recipe"], str(row["seeds"]), size(row["size"]), number(row["bits_per_weight"], 3)]
    kl = [number(row["kl_mean"], 3), number(row["kl_sd"], 2), interval(row["kl_low"], row["kl_high"], 3)]
    verdict = "too few seeds" if row["too_few_seeds"] else row["verdict"] if row["rivals"] else "-"
    return [*made, *kl, number(row["perplexity"]), verdict, row["engine"]]
