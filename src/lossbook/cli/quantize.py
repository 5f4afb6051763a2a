"""The command `quantize`."""

from functools import partial
from typing import Annotated, Any

import typer

from lossbook.cli.options import Json, with_options
from lossbook.cli.outcomes import run_command
from lossbook.cli.register import Tags, parse_tags, show_models
from lossbook.flows.options.quantizers import QuantizeOptions
from lossbook.tasks.quantizers.table import QUANTIZERS


@with_options(QuantizeOptions)
def command(
    base: Annotated[str, typer.Argument(metavar="BASE", help="A Hub id, a folder or a .gguf file.")],
    tool: Annotated[str, typer.Option("--with", metavar="TOOL", help=f"{', '.join(QUANTIZERS)}.")],
    scheme: Annotated[
        str, typer.Option("--scheme", metavar="SCHEME", help="Such as Q4_K_M; or GPTQ-W4A16, AWQ-W4A16, RTN-W8A16.")
    ],
    out: Annotated[str, typer.Option("--out", metavar="PATH", help="The .gguf file or the folder to write.")],
    calibration: Annotated[
        str | None, typer.Option(metavar="SET", help="A set's file or name, a recipe, or none (the default).")
    ] = None,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="Its name in the view `models`.")] = None,
    tag: Tags = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Quantize a model with llama.cpp, llm-compressor or any command. It is registered with its base and its set.

    \b
    Example:
      lossbook quantize smol-f16.gguf --with llama.cpp --scheme Q4_0 --calibration set.safetensors --out q4.gguf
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
    run_command(execute, lambda outcome: show_models(outcome, "Made"), json=json, kinds=("registration",))
