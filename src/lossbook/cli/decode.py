"""The command `decode`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from lossbook.cli.options import Json, Tokenizer, with_options
from lossbook.cli.outcomes import run_command
from lossbook.cli.tokenize import show_files
from lossbook.flows.options.groups import DecodeOptions


@with_options(DecodeOptions, without="dask workers")
def command(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A token file or calibration set.")],
    tokenizer: Tokenizer,
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The text file to write. A .jsonl file gets a line for each row.")
    ],
    json: Json = False,
    **options: Any,
) -> None:
    """Turn a token file back into text.

    \b
    Example:
      lossbook decode corpus.bin --tokenizer openai-community/gpt2 --out corpus.txt
    """
    from lossbook.flows.pipelines.decode import decode_pipeline

    run_command(partial(decode_pipeline, file, tokenizer, out, **options), show_files, json=json)
