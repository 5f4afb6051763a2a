"""The command `tokenize`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lossbook.cli.options import SOURCE, Json, Tokenizer, with_options
from lossbook.cli.outcomes import run_command
from lossbook.cli.output import print_columns
from lossbook.flows.options.groups import TokenizeOptions
from lossbook.store.formatting import size, visible

if TYPE_CHECKING:
    from lossbook.flows.outcome import Outcome


@with_options(TokenizeOptions, main="field length")
def command(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=SOURCE)],
    tokenizer: Tokenizer,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The .bin, .parquet or .safetensors file to write.")],
    json: Json = False,
    **options: Any,
) -> None:
    """Tokenize a corpus into a file for training.

    \b
    Example:
      lossbook tokenize corpus.jsonl --tokenizer openai-community/gpt2 --out corpus.bin
    """
    from lossbook.flows.pipelines.tokenize import tokenize_pipeline

    run_command(partial(tokenize_pipeline, source, tokenizer, out, **options), show_files, json=json)


def show_files(outcome: "Outcome") -> None:
    for result in outcome.results:
        row = result.row
        held = f"{row['tokens']:,} tokens" + (f" as {row['token_dtype']}" if row["token_dtype"] else "")
        rows = f" in {row['rows']:,} rows" if row["rows"] > 1 and not row["token_dtype"] else ""
        print(f"Wrote {visible(row['file'])}: {held}{rows}, {size(row['size_bytes'])}.")
        print_columns(row["columns"])
