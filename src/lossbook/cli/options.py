"""Flags: those that are made from the declared options, and the few that only the command line has."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_origin

import typer
from typer.core import TyperCommand

from lossbook.flows.options.declare import declared
from lossbook.flows.options.groups import StoreOptions
from lossbook.flows.options.headings import Heading
from lossbook.store.errors import InputError, refuse_secrets

F = TypeVar("F", bound=Callable[..., None])
MAY_HOLD_SECRETS = ("remote", "url", "query", "notify")  # none is stored or shown as it was given
ARGUMENTS = "Arguments"
ONE_ONLY = {"data": "Give a folder or a glob, or for calib a recipe with a part for each."}


class Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Typer groups options only in Rich's boxes, which read badly in a pipe."""
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            name, text = parameter.get_help_record(ctx) or ("", "")
            heading = _heading(parameter)
            sections[heading].append((parameter.metavar if heading == ARGUMENTS else name, text))
        for heading in (ARGUMENTS, *(one.value for one in Heading)):
            if heading in sections:
                with formatter.section(heading):
                    formatter.write_dl(sections[heading])

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Check the words as they were typed, before Typer keeps the last of two values, or quotes a wrong one."""
        values, extra, order = self.make_parser(ctx).parse_args(list(args))
        given = {name: value for name, value in values.items() if name not in MAY_HOLD_SECRETS}
        refuse_secrets(given | {"an argument": extra})
        for option, count in Counter(order).items():
            if count > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                raise InputError(
                    f"{option.opts[0]} is given more than once, and `lossbook {self.name}` takes one. "
                    + ONE_ONLY.get(str(option.name), "Give it once, or run the command once for each.")
                )
        return super().parse_args(ctx, args)


def _heading(parameter: Any) -> str:
    """The options that a command declares itself are its main ones, unless they say otherwise."""
    if parameter.param_type_name == "argument":
        return ARGUMENTS
    if parameter.name == "help":
        return Heading.OUTPUT.value
    return parameter.rich_help_panel or Heading.MAIN.value


def flag(name: str, group: type, *, is_main: bool = False) -> Any:
    option = declared(group)[name][1]
    return typer.Option(
        f"--{option.flag or name.replace('_', '-')}",
        metavar=option.metavar,
        help=option.help,
        rich_help_panel=(Heading.MAIN if is_main else option.heading).value,
    )


SOURCE = "A file, a folder, a quoted glob, a Hub dataset as hf:NAME[:CONFIG][:SPLIT], or wikitext2."
Data = Annotated[list[str], typer.Option("--data", metavar="SOURCE", help=f"{SOURCE} Repeatable.")]
OneSource = Annotated[str, typer.Option("--data", metavar="SOURCE", help=SOURCE)]
Tokenizer = Annotated[
    str,
    typer.Option("--tokenizer", metavar="MODEL", help="Whose tokenizer to use: a Hub id, a folder or a .gguf file."),
]
Json = Annotated[
    bool, typer.Option("--json", help="Print the results as one JSON object.", rich_help_panel=Heading.OUTPUT.value)
]
StoreFolder = Annotated[str | None, flag("store", StoreOptions)]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id, a folder or a .gguf file.")]
Models = Annotated[list[str], typer.Argument(metavar="MODEL", help="Hub ids, folders or .gguf files.")]
ProjectFile = Annotated[Path, typer.Argument(metavar="FILE", help="The project file.")]


def _flag_type(kind: Any) -> Any:
    """A mapping is a flag that is repeated."""
    return bool if kind is bool else (list[str] if get_origin(kind) is dict else kind) | None


def with_options(group: type, without: str = "", main: str = "") -> Callable[[F], F]:
    """Give a command that takes `**options` a flag for each option of the group, but for those named in `without`.

    `--help` lists those named in `main` first.
    """

    def extend(command: F) -> F:
        own = [one for one in inspect.signature(command).parameters.values() if one.kind != one.VAR_KEYWORD]
        taken = {*without.split(), *(parameter.name for parameter in own)}
        kinds = {name: kind for name, (kind, _) in declared(group).items()}
        first = main.split()
        shared = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=False if kinds[name] is bool else None,
                annotation=Annotated[_flag_type(kinds[name]), flag(name, group, is_main=name in first)],
            )
            for name in dict.fromkeys([*first, *kinds])
            if name not in taken
        ]
        command.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *shared]}
        return command

    return extend
