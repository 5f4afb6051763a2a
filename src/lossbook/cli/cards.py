"""`--format markdown`, for the commands that score."""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lossbook.flows.options.declare import check_choice, declared, listed
from lossbook.flows.options.headings import Heading
from lossbook.store.errors import InputError
from lossbook.store.formatting import CONTROL
from lossbook.tasks.models.placement import DTYPES

if TYPE_CHECKING:
    from lossbook.flows.outcome import Outcome

Format = Annotated[
    str,
    typer.Option(
        metavar="table|markdown", help="markdown gives a table for a model card.", rich_help_panel=Heading.OUTPUT.value
    ),
]
Show = Callable[["Outcome"], None]
# What says where results go, or how hard one machine works, and cannot move a figure.
LOCAL = (
    "store out unit remote upload upload_weights force quiet dask workers batch_tokens max_memory "
    "max_kl max_increase max_perplexity max min"
)


def shown_as(
    form: str, table: Show, kind: str, words: Sequence[str], options: Mapping[str, Any], group: type, *, json: bool
) -> Show:
    """How to show a command's results. `words` are its name and arguments; `options` has its `data` too."""
    check_choice("format", form, ["table", "markdown"])
    if form == "markdown" and json:
        raise InputError("--json prints JSON and nothing else. Drop it, or --format markdown.")

    def markdown(outcome: "Outcome") -> None:
        from lossbook.api.model_cards import model_card

        if rows := [result.row for result in outcome.of_kind(kind)]:
            command = command_line(words, {**options, **_defaults(rows)}, group)
            print(model_card(rows, command=command, store=outcome.store.root))

    return markdown if form == "markdown" else table


def command_line(words: Sequence[str], options: Mapping[str, Any], group: type) -> str:
    """Options that are not of the group are flags of their own names."""

    def flags() -> Iterator[str]:
        for name, given in options.items():
            flag = "--" + ((name in declared(group) and declared(group)[name][1].flag) or name.replace("_", "-"))
            for value in () if name in LOCAL.split() or given is False else listed(given):
                yield from [flag] if value is True else [flag, _public(str(value))]

    name, *arguments = map(_public, words)
    is_plain = not any(word.startswith("-") for word in arguments)
    parts = (
        [*arguments, *flags(), "--format", "markdown"]
        if is_plain
        else [*flags(), "--format", "markdown", "--", *arguments]
    )
    return CONTROL.sub(_printed, shlex.join(["lossbook", name, *parts]))


def _public(word: str) -> str:
    """A card is for publishing, so an absolute path is given from the working folder, or by its last part."""
    if not (path := Path(word)).is_absolute() or not path.name:
        return word
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else path.name


def _printed(found: re.Match[str]) -> str:
    """A control character, within single quotes, in a form that is safe to show and that a shell reads back."""
    octal = "".join(f"\\{byte:03o}" for byte in found[0].encode())
    return "\n" if found[0] == "\n" else f"'\"$(printf '{octal}')\"'"


def _defaults(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Spelled out where they are the same for all, since another machine may choose another dtype."""
    found = {name: rows[0][name] for name in ("protocol", "length", "dtype") if len({row[name] for row in rows}) == 1}
    engines = {row.get(name, row["engine"]) for row in rows for name in ("engine", "reference_engine")}
    if engines != {"transformers"} or found.get("dtype") not in DTYPES:
        found.pop("dtype", None)
    return found
