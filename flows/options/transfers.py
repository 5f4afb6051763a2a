"""The options of `push` and `pull`."""

from collections.abc import Sequence
from typing import Annotated

from lossbook.flows.options.declare import Option
from lossbook.flows.options.groups import StoreOptions
from lossbook.flows.options.headings import Heading


class TransferOptions(StoreOptions, total=False):
    only: Annotated[
        str | Sequence[str] | None,
        Option(
            Heading.MAIN,
            "Copy only the results with this score id, model or name, and what they were made from. Repeatable.",
            "REF",
        ),
    ]
    dry_run: Annotated[bool, Option(Heading.MAIN, "Say how much would be copied, and copy nothing.")]
    quiet: Annotated[bool, Option(Heading.OUTPUT, "Show no progress.")]


class PushOptions(TransferOptions, total=False):
    weights: Annotated[
        bool, Option(Heading.MAIN, "Upload model weights too: quantized models, and references' output heads.")
    ]
    force: Annotated[bool, Option(Heading.CACHE, "Also upload what the remote seems to have, to repair it.")]


class PullOptions(TransferOptions, total=False):
    light: Annotated[
        bool,
        Option(
            Heading.MAIN, "Download only the results, without text, tokens, per-token values, hidden states or weights."
        ),
    ]
