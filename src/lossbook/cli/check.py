"""The command `check`."""

from dataclasses import asdict
from typing import Any

import typer

from lossbook.cli.options import Json, Model, with_options
from lossbook.cli.output import as_json
from lossbook.flows.options.groups import CheckOptions
from lossbook.store.formatting import visible


@with_options(CheckOptions, main="device dtype length")
def command(model: Model, json: Json = False, **options: Any) -> None:
    """Check that lossbook's fast paths are right on this device.

    It scores a few windows with each, and with the model's plain forward pass. If they disagree, the exit status is 1,
    and the output is what a bug report needs.

    \b
    Example:
      lossbook check HuggingFaceTB/SmolLM2-135M --device cuda --dtype bfloat16
    """
    from lossbook.flows.pipelines.check import check_model

    found = check_model(model, **options)
    print(as_json(asdict(found)) if json else visible(str(found), keep="\n"))
    if not found.passed:
        raise typer.Exit(1)
