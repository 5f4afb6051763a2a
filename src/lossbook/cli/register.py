"""The command `register`."""

from functools import partial
from typing import Annotated, Any

import typer

from lossbook.cli.options import Json, Model, with_options
from lossbook.cli.outcomes import run_command
from lossbook.flows.options.declare import pairs
from lossbook.flows.options.groups import RegisterOptions
from lossbook.flows.options.headings import Heading
from lossbook.store.formatting import size, visible

Name = Annotated[
    str | None,
    typer.Option(
        "--name", metavar="NAME", help="What to call the model in results.", rich_help_panel=Heading.RESULTS.value
    ),
]
Tags = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE",
        help="A label for the model, such as method=gptq. Repeatable.",
        rich_help_panel=Heading.RESULTS.value,
    ),
]


@with_options(RegisterOptions, without="force dry_run reuse_across_versions dask workers quiet")
def command(
    model: Model,
    base: Annotated[str | None, typer.Option(metavar="MODEL", help="The model that it was made from.")] = None,
    calibration: Annotated[
        str | None,
        typer.Option(metavar="SET", help="The set that it was calibrated on: its name, its file or an export."),
    ] = None,
    name: Name = None,
    tag: Tags = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Record the base and calibration set of a model made elsewhere.

    `lineage` then shows them, and `compare` warns if the set overlaps the evaluation text.

    \b
    Example:
      lossbook register smol-w4 --base HuggingFaceTB/SmolLM2-135M --calibration set.safetensors --tag method=gptq
    """
    from lossbook.flows.pipelines.register import register_pipeline

    execute = partial(
        register_pipeline, model, base=base, calibration=calibration, name=name, tags=parse_tags(tag), **options
    )
    run_command(
        execute,
        lambda outcome: show_models([result.row for result in outcome.of_kind("registration")], "Registered"),
        json=json,
        kinds=("registration",),
    )


def parse_tags(given: list[str] | None) -> dict[str, str]:
    return pairs("tag", given or [])


def show_models(rows: list[dict[str, Any]], verb: str, *, brief: bool = False) -> None:
    for row in rows:
        weights = row["parameters"] and f", {row['parameters']:,} parameters, {row['bits_per_weight']:.2f} bits each"
        print(visible(f"{verb} {row['model']} ({row['model_digest'][:12]}): {size(row['size_bytes'])}{weights or ''}."))
        origin = {"base": row["base"], "calibration": row["calibration"], **row["tags"]}
        if not brief and (known := [f"{name}: {value}" for name, value in origin.items() if value is not None]):
            print(visible(f"  {'; '.join(known)}"))
