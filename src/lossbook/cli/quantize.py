"""The command `quantize`."""

from functools import partial
from typing import Annotated, Any

import typer

from lossbook.cli.options import Json, with_options
from lossbook.cli.outcomes import run_command
from lossbook.cli.output import print_table
from lossbook.cli.register import Name, Tags, parse_tags, show_models
from lossbook.flows.options.quantizers import QuantizeOptions
from lossbook.store.formatting import interval, number, size, visible
from lossbook.tasks.quantizers.table import QUANTIZERS

Base = Annotated[str, typer.Argument(metavar="BASE", help="The model to quantize: a Hub id, a folder or a .gguf file.")]
Tool = Annotated[str, typer.Option("--with", metavar="TOOL", help=f"The quantizer: {', '.join(QUANTIZERS)}.")]


@with_options(QuantizeOptions, main="size")
def command(
    base: Base,
    tool: Tool,
    out: Annotated[str, typer.Option("--out", metavar="PATH", help="The .gguf file or the folder to write.")],
    scheme: Annotated[
        list[str] | None,
        typer.Option(
            "--scheme",
            metavar="SCHEME",
            help="Such as Q4_K_M, or GPTQ-W4A16 for llm-compressor. For several, repeat it and put {scheme} in --out.",
        ),
    ] = None,
    calibration: Annotated[
        str | None,
        typer.Option(metavar="SET", help="A calibration set's name or file, or a recipe to build. Default: none."),
    ] = None,
    name: Name = None,
    tag: Tags = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Quantize a model with llama.cpp, llm-compressor or any command.

    The result is cached, with a record of its base model and its calibration set.

    \b
    Examples:
      lossbook quantize smol-f16.gguf --with llama.cpp --scheme Q4_0 --calibration set.safetensors --out q4.gguf
      lossbook quantize BASE --with llama.cpp --converter llama.cpp --size 4.5GB --calibration set.safetensors \\
          --holdout wikitext2 --limit 40 --out best.gguf
    """
    from lossbook.flows.pipelines.quantize import quantize_pipeline

    execute = partial(
        quantize_pipeline,
        base,
        tool,
        scheme,
        out=out,
        calibration=calibration,
        name=name,
        tags=parse_tags(tag),
        **options,
    )
    run_command(execute, lambda outcome: _show(outcome.delivered), json=json, results=lambda outcome: outcome.delivered)


def _show(models: list[dict[str, Any]]) -> None:
    for model in models:
        if "allocation" in model:
            show_allocation(model["allocation"])
    show_models(models, "Made")


def show_allocation(rows: list[dict[str, Any]]) -> None:
    first, columns = rows[0], ["text", "windows", "mix", "size", "KL", "chosen / this", "difference (95%)", "chosen is"]
    title = f"{first['model']} within {first['budget_bytes']:,} bytes, under {first['engine']}"
    print_table(columns, map(_cells, rows), title=title, right=[columns[1], *columns[3:7]])
    print(f"\n{visible(first['reason'])}")


def _cells(row: dict[str, Any]) -> list[str]:
    own = [row["dataset"] or "(all)", f"{row['windows']:,}", row["scheme"], size(row["size_bytes"])]
    paired = [number(row["ratio"], 2), interval(row["difference_low"], row["difference_high"], 2), row["verdict"]]
    return [*own, number(row["kl_mean"], 3), *(paired if row["verdict"] else ["", "", ""])]
