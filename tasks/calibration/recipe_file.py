"""Finding a recipe's file, and parsing it. The keys and their types are the fields of `Recipe` and `Part`."""

import os
import re
import tomllib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, TypeAdapter, ValidationError

from lossbook.store.errors import InputError, refuse_secrets, suggestion
from lossbook.tasks.calibration.packers import PACKERS
from lossbook.tasks.calibration.recipe import Part, Recipe
from lossbook.tasks.sources.paths import absolute
from lossbook.tasks.sources.text_files import read_settings_text

BUILT_IN = {path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.toml"))}
Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(lt=1 << 63)]
# What a key may hold, by its name or else its type, and how a message asks for that.
VALUES: dict[object, tuple[Any, str]] = {
    bool: (bool, "true or false, without quotes"),
    int: (Annotated[Count, Field(ge=1)], "a whole number from 1 up, unquoted"),
    "length": (Annotated[Count, Field(ge=2)], "a whole number from 2 up, unquoted"),
    "seed": (Annotated[Count, Field(ge=0)], "a whole number from 0 up, unquoted"),
    float: (Annotated[float, Field(gt=0, allow_inf_nan=False)], "a number above 0, unquoted"),
    str: (Text, "some text in quotes"),
    **dict.fromkeys(("join", "description"), (str, "some text in quotes")),
    "arguments": (dict[str, Any], "a table such as { min_words = 8 }"),
    "columns": (Literal["all"] | Annotated[list[Text], Field(min_length=1)], '"all", or a list such as ["a", "b"]'),
}
# Keys that would have no effect together, or no one meaning.
CLASHES = {
    "rows": ("weight",),
    "columns": ("field",),
    "chat": ("columns", "split", "drop_lines", "strip", "join", "plain_specials", "default_specials"),
    "join": ("per_document", "skip_empty", "max_tokens"),
}
RANDOM_KEYS = ("name", "packer", "rows", "weight", "seed")


@dataclass(frozen=True)
class RecipeFile:
    path: Path
    built_in: str | None

    @classmethod
    def find(cls, spec: str, base: Path) -> "RecipeFile":
        """A built-in recipe's name comes first, since a folder of data may well have that name too."""
        if spec in BUILT_IN:
            return cls(BUILT_IN[spec], spec)
        if os.path.isfile(path := absolute(spec.replace("\0", ""), base)):  # noqa: PTH113 (it never raises)
            return cls(path, None)
        known = [*BUILT_IN, *(file.name for file in base.glob("*.toml"))]
        raise InputError(f"{spec!r} is neither a built-in recipe nor a file. {suggestion(spec, known)}")

    def text(self) -> str:
        return read_settings_text(self.path)


def parse_recipe(text: str, label: str) -> Recipe:
    """`label` names the recipe in messages."""
    try:
        table = tomllib.loads(text)
        repr(table)  # tomllib lets through hexadecimal numbers that are too long to print or to key
    except (ValueError, RecursionError) as error:
        line = re.search(r"at line (\d+)", str(error))
        # Quoted with escapes, which shows a curly quote or a no-break space for what it is.
        quoted = ", which reads " + ascii(text.split("\n")[int(line[1]) - 1][:80]) if line else ""
        raise InputError(
            f"{label} is not valid TOML: {error}{quoted}. `lossbook calib gptq --print` shows a valid recipe."
        ) from None
    refuse_secrets(table, label)
    listed = table.pop("part", None)
    settings = _checked(table, Recipe, label)
    if not listed or not isinstance(listed, list) or not all(isinstance(one, dict) for one in listed):
        raise InputError(f"{label} has no parts. Begin each with the line [[part]], in double brackets.")
    parts = tuple(_part(one, number, label) for number, one in enumerate(listed, 1))
    names: set[str] = set()
    for part in parts:
        if part.name in names:
            raise InputError(f"{label}: two parts have the name {part.name!r}. Give each its own.")
        names.add(part.name)
    return Recipe(parts=parts, **settings)


def _part(table: dict[str, Any], number: int, label: str) -> Part:
    name = table.get("name")
    where = f"{label}, part {number}" + (f" ({name[:60]})" if isinstance(name, str) else "")
    values = _checked(table, Part, where)
    given = [key for key, value in values.items() if value is not False]
    packer = values.get("packer", "blocks")
    if packer not in PACKERS:
        raise InputError(f"{where}: the packer {packer!r} is not known. {suggestion(packer, PACKERS)}")
    for key, others in CLASHES.items():
        if key in given and (other := next((other for other in others if other in given), None)):
            raise InputError(f"{where}: {key} and {other} cannot be used together. Drop one of them.")
    idle = {
        "per_document": packer != "sampled" and 'packer = "sampled"',
        "arguments": "transform" not in given and "transform",
        "keep_separator": "split" not in given and "split",
        "join": packer == "aligned" and "another packer, since aligned takes documents one by one",
        "seed": not PACKERS[packer].draws and "shuffle" not in given and "shuffle, or a packer that draws",
    }
    for key in given:
        if packer == "random" and key not in RANDOM_KEYS:
            raise InputError(f"{where}: the packer random reads no text, so {key} has no meaning. Drop it.")
        if idle.get(key):
            raise InputError(f"{where}: {key} needs {idle[key]}. Change the part, or drop {key}.")
    wraps = packer == "aligned"
    return Part(**{"name": f"part{number}", "bos": wraps, "eos": wraps} | values)


def _checked(table: dict[str, Any], kind: type[Recipe | Part], where: str) -> dict[str, Any]:
    types = {field.name: (get_args(field.type) or [field.type])[0] for field in fields(kind) if field.name != "parts"}
    for key, value in table.items():
        if key not in types:
            raise InputError(f"{where}: the key {key[:60]!r} is not known. {_remedy(key, kind, types)}")
        allowed, wanted = VALUES.get(key) or VALUES[types[key]]
        try:
            TypeAdapter(allowed).validate_python(value, strict=True)
        except ValidationError:
            shown = str(value).lower() if isinstance(value, bool) else repr(value)[:60]
            raise InputError(f"{where}: {key} is {shown}. Give {wanted}.") from None
    if "columns" in table:
        return table | {"columns": () if table["columns"] == "all" else tuple(table["columns"])}
    return table


def _remedy(key: str, kind: type[Recipe | Part], known: dict[str, Any]) -> str:
    if kind is Part and key in ("description", "data", "length"):
        return "It belongs to the whole recipe: move it above the first [[part]]."
    if kind is Recipe and key in (field.name for field in fields(Part)):
        return "It belongs to a part: move it below a [[part]] line."
    return suggestion(key, [*known, "part"] if kind is Recipe else known)
