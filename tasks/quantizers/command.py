"""Any other tool, as a list of arguments with placeholders."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from lossbook.store.errors import InputError
from lossbook.tasks.quantizers.tool import Tool, find_program
from lossbook.tasks.sources.paths import absolute

PLACEHOLDER = re.compile(r"\{(\{[a-z_][\w-]*\})\}|(?<!\$)\{([a-z_][\w-]*)\}", re.IGNORECASE)
# The set as it is, and as the exports of tasks/calibration/exports.py.
SET_FORMS = {
    "calibration": (None, ".safetensors"),
    "calibration_text": ("text", ".txt"),
    "calibration_parquet": ("columns", ".parquet"),
    "calibration_json": ("lists", ".json"),
}
OURS = ("base", "out", "scheme", "threads", *SET_FORMS)


def find_tool(arguments: Sequence[str], options: Mapping[str, str], base: Path) -> Tool:
    """A file that an argument names, alone or after `=`, is keyed by its name and bytes, and not by its folder."""
    if not arguments:
        raise InputError("--with command needs --command, as in --command 'my-quantizer {base} {out}'.")
    if taken := [name for name in options if name in OURS]:
        raise InputError(f"lossbook fills in {{{taken[0]}}} itself. Give that --tool-option another name.")
    if unknown := [name for name in placeholders(arguments) if name not in (*OURS, *options)]:
        raise InputError(
            f"--command has the placeholder {{{unknown[0]}}}. Choose from: {', '.join(OURS)}; "
            f"give it a value with --tool-option; or write {{{{{unknown[0]}}}}} for the braces themselves."
        )
    if "out" not in placeholders(arguments):
        raise InputError("--command has no {out}. Put that where the tool takes the path to write to.")
    program = find_program(arguments[0], base)
    if program is None:
        raise InputError(
            f"{arguments[0]} is not a program on the PATH, nor an executable file. Install it, or give its path."
        )
    files, keyed = [program], [program.name]
    for argument in arguments[1:]:
        given = filled(argument, options)
        paths = {text: absolute(text, base) for text in (given, given.partition("=")[2]) if "\0" not in text}
        text = next((text for text, path in paths.items() if os.path.isfile(path)), None)  # noqa: PTH113 (it never raises)
        files += [paths[text]] if text else []
        keyed.append(given.removesuffix(text) + paths[text].name if text else given)
    tool = Tool.of(program.name, {"program": program, "folder": base}, files, [keyed, dict(options)])
    return replace(tool, arguments=tuple(arguments[1:]))


def placeholders(arguments: Sequence[str]) -> list[str]:
    return [name for argument in arguments for _, name in PLACEHOLDER.findall(argument) if name]


def filled(argument: str, values: Mapping[str, object]) -> str:
    """In one pass, so that braces in a value stay text."""
    return PLACEHOLDER.sub(lambda found: found[1] or str(values.get(found[2], found[0])), argument)
