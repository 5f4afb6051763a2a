"""The command `sweep`."""

import itertools
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lossbook.cli.eval import describe
from lossbook.cli.options import Data, Json, with_options
from lossbook.cli.outcomes import carry_out
from lossbook.cli.output import interval, number, print_table, size
from lossbook.flows.runtime.quantizer_options import QUANTIZERS
from lossbook.flows.runtime.sweep_options import SweepOptions

if TYPE_CHECKING:
    from lossbook.flows.runtime.request import Outcome


@with_options(SweepOptions, without="experiment step")
def command(
    base: Annotated[str, typer.Argument(metavar="BASE", help="A Hub id, a folder or a .gguf file.")],
    tool: Annotated[str, typer.Option("--with", metavar="TOOL", help=f"{', '.join(QUANTIZERS)}.")],
    schemes: Annotated[list[str], typer.Option("--scheme", metavar="SCHEME", help="Such as Q4_K_M. Repeatable.")],
    data: Data,
    recipes: Annotated[
        list[str] | None,
        typer.Option(
            "--recipe", metavar="RECIPE", help="A built-in one, a .toml file, or none (the default). Repeatable."
        ),
    ] = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Quantize with each scheme, recipe and seed, compare each result with the base, and say which recipe is best.

    \b
    Example:
      lossbook sweep smol-f16.gguf --with llama.cpp --scheme Q4_0 --recipe none --recipe mix.toml --data wikitext2
    """
    from lossbook.flows.jobs.sweep import sweep_request

    request = sweep_request(base, tool, schemes, recipes or ["none"], data, **options)
    carry_out(request, show_sweeps, json=json, kinds=("sweep",))


def show_sweeps(outcome: "Outcome") -> None:
    def title(row: dict[str, Any]) -> str:
        return f"{describe(row)}; {row['tool']} against {row['base']}"

    rows = sorted((result.row for result in outcome.of_kind("sweep")), key=title)
    columns = ["scheme", "recipe", "seeds", "size", "bits", "KL mean", "sd", "95% interval", "perplexity"]
    for index, (heading, group) in enumerate(itertools.groupby(rows, title)):
        print(end="\n" if index else "")
        cells = map(_cells, group)
        print_table([*columns, "verdict", "engine"], cells, title=heading, right=columns[2:])
    if any(row["rivals"] for row in rows):
        print("\nA verdict is among the recipes of one scheme, and counts the spread over seeds and over text.")


def _cells(row: dict[str, Any]) -> list[str]:
    made = [row["scheme"], row["recipe"], str(row["seeds"]), size(row["size"]), number(row["bits_per_weight"], 3)]
    kl = [number(row["kl_mean"], 3), number(row["kl_sd"], 2), interval(row["kl_low"], row["kl_high"], 3)]
    return [*made, *kl, number(row["perplexity"]), row["verdict"] if row["rivals"] else "-", row["engine"]]
