"""How an option is declared, and how what is given for a group of them is checked."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

from lossbook.flows.options.headings import Heading
from lossbook.store.errors import InputError, refuse_secrets, suggestion

G = TypeVar("G", bound=Mapping[str, Any])


@dataclass(frozen=True, eq=False)
class Option:
    heading: Heading
    help: str
    metavar: str | None = None
    least: int | None = None
    choices: Collection[str] | None = None
    in_file: bool = True  # whether lossbook.toml may set it
    flag: str | None = None  # where it is not the name: a repeatable flag is singular
    parse: Callable[[Any], Any] | None = None


@functools.cache
def declared(group: type) -> dict[str, tuple[Any, Option]]:
    """A group's options, each with the type that it has in a flag or a file."""
    found = {}
    for name, hint in get_type_hints(group, include_extras=True).items():
        union, option = get_args(hint)
        kinds = {get_origin(member) or member for member in get_args(union) or [union]}
        written = {
            Sequence: list[str],
            Mapping: dict[str, Any] if option.parse else dict[str, str],
            bool: bool,
            int: int,
            float: float,
        }
        found[name] = next((written[kind] for kind in written if kind in kinds), str), option
    return found


def checked(given: Mapping[str, Any], group: type[G]) -> G:
    """Keyword arguments as a group's options. Those that are None are left out."""
    known = declared(group)
    refuse_secrets({name: value for name, value in given.items() if name != "remote"})  # a `RemoteUrl` hides its own
    if unknown := [name for name in given if name not in known]:
        raise InputError(f"There is no option {unknown[0]!r} here. {suggestion(unknown[0], known)}")
    options = {name: _as_in_a_flag(given[name]) for name in known if given.get(name) is not None}
    for name, value in options.items():
        kind, option = known[name]
        if option.choices is not None:
            check_choice(name.replace("_", "-"), value, option.choices)
        if option.least is not None:
            check_least(name, value, option.least)
        if kind is bool and isinstance(value, str):
            raise InputError(f"{name} is {value!r}. Give True or False, without quotes.")
        if kind == list[str]:
            options[name] = listed(value)
        if option.parse:
            options[name] = option.parse(value)
    return cast(G, options)


def pick(options: Mapping[str, Any], group: type[G]) -> G:
    """Those of the options that belong to a group."""
    return cast(G, {name: options[name] for name in declared(group) if name in options})


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _as_in_a_flag(value: Any) -> Any:
    """Python callers have torch devices and dtypes, and numpy numbers."""
    package = type(value).__module__
    if package == "torch" and type(value).__name__ in ("device", "dtype"):
        return str(value).removeprefix("torch.")
    return value.item() if package == "numpy" and getattr(value, "shape", None) == () else value


def check_choice(name: str, value: str | None, known: Collection[str]) -> None:
    if value is not None and value not in list(known):
        raise InputError(f"--{name} {value} is not known. {suggestion(str(value), known)}")


def check_least(name: str, value: int | None, least: int) -> None:
    if value is not None and (not isinstance(value, int) or isinstance(value, bool) or value < least):
        raise InputError(f"--{name.replace('_', '-')} is {value!r}. Give a whole number of at least {least}.")


def pairs(flag: str, given: object) -> dict[str, str]:
    """From a mapping, or from flags like `KEY=VALUE`."""
    if isinstance(given, Mapping):
        return {str(key): str(value).lower() if isinstance(value, bool) else str(value) for key, value in given.items()}
    found: dict[str, str] = {}
    for item in given if isinstance(given, list | tuple) else [given]:
        key, equals, value = str(item).partition("=")
        if not (key and equals and (value or flag == "tag")):
            raise InputError(f"--{flag} {item} has no key and value. Write it as KEY=VALUE.")
        if found.setdefault(key, value) != value:
            raise InputError(f"--{flag} gives {key} two values. Give it once.")
    return found


def bounds(flag: str, given: object) -> dict[str, float]:
    """From a mapping, or from flags like `NAME=X`."""
    try:
        found = {name: float(value) for name, value in pairs(flag, given).items()}
    except ValueError:
        found = {"": math.nan}
    if not all(map(math.isfinite, found.values())):
        raise InputError(f"--{flag} takes a metric's name and a number, as in --{flag} top1=0.3.")
    return found
