"""The command `trace`."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lossbook.cli.options import Json, OneSource, with_options
from lossbook.cli.outcomes import run_command
from lossbook.cli.output import print_columns, print_table
from lossbook.flows.options.groups import TraceOptions
from lossbook.store.formatting import number, visible

if TYPE_CHECKING:
    from rich.text import Text


SHADES = ((1, "green"), (3, "yellow"), (6, "dark_orange"), (float("inf"), "bold red"))  # up to so many nats
BAR_NATS = 16


@with_options(TraceOptions, without="limit sums_only shard_tokens dask workers", main="protocol length tokenizer")
def command(
    data: OneSource,
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL", help="A Hub id, a folder or a .gguf file. To see only tokens, give --tokenizer instead."
        ),
    ] = None,
    index: Annotated[
        int,
        typer.Option(
            metavar="N", help="Which document to show, counting from 0. If the protocol joins them, which window."
        ),
    ] = 0,
    json: Json = False,
    **options: Any,
) -> None:
    """Show one document token by token, with each token's loss.

    It also shows which tokens are scored, which is a quick check of a chat template.

    \b
    Example:
      lossbook trace HuggingFaceTB/SmolLM2-135M-Instruct --data chat.jsonl --protocol responses --index 3
    """
    from lossbook.flows.pipelines.trace import trace_of, trace_pipeline

    execute = partial(trace_pipeline, model, data, index=index, **options)
    run_command(execute, lambda done: _show_trace(trace_of(done)), json=json, results=lambda done: [trace_of(done)])


def _show_trace(trace: dict[str, Any]) -> None:
    columns = ["position", "input", "id", "predicts", "label", "counts", "loss", ""]
    for window, shape in enumerate(trace["shapes"]):
        title = f"{trace['protocol']}, index {trace['index']}" + (f", window {window}" if trace["shapes"][1:] else "")
        rows = (_cells(row) for row in trace["positions"] if row["window"] == window)
        print_table(columns, rows, title=title, right=["position", "id", "label", "loss"])
        print(f"input_ids {shape}, labels {shape}; the logits at one position predict the label at the next.\n")
    print_columns(trace["columns"])
    print(f"Positions: {trace['scored']:,} scored, {trace['ignored']:,} ignored.")
    if trace["loss"] is not None and trace["model_loss"] is None:
        print(f"Mean loss under {trace['engine']}: {trace['loss']:.6f} nats.")
    elif trace["loss"] is not None:
        some = "" if trace["compared"] == trace["scored"] else f" (the {trace['compared']:,} that labels= can reach)"
        print(
            f"Mean loss{some}: ours {trace['loss']:.6f}, the model's own {trace['model_loss']:.6f}, "
            f"difference {number(trace['difference'], 2)} nats."
        )
    for flag in trace["flags"]:
        print(f"Warning, {flag}.")


def _cells(row: dict[str, Any]) -> "list[Text]":
    from rich.text import Text

    nll, plain = row["nll"], "" if row["counts"] else "dim"
    shade = plain if nll is None else next(style for limit, style in SHADES if nll <= limit)
    return [
        Text(str(row["position"]), plain),
        Text(f"'{visible(row['token'])}'", plain),
        Text(str(row["token_id"]), plain),
        Text("" if row["label"] is None else f"'{visible(row['label'])}'", shade),
        Text("" if row["label"] is None else str(row["label_id"] if row["counts"] else -100), plain),
        Text("yes" if row["counts"] else "no", plain),
        Text("" if nll is None else f"{nll:.3f}", shade),
        Text("" if nll is None else "█" * min(BAR_NATS, round(nll)), shade),
    ]
