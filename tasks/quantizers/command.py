"""Any other tool, as a list of arguments with placeholders."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from lossbook.store.artifacts import Outside, Stored
from lossbook.store.errors import InputError
from lossbook.store.exports import clone
from lossbook.store.folder import Store
from lossbook.store.hashing import file_digest
from lossbook.store.keys import digest_of
from lossbook.store.records import Record
from lossbook.store.steps import Output, step
from lossbook.store.weights import work_folder
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.placement import ToolRun
from lossbook.tasks.quantizers.models import path_of, put_model
from lossbook.tasks.quantizers.process import run_tool
from lossbook.tasks.quantizers.python_code import python_code
from lossbook.tasks.quantizers.setup import Asked, Calibration, Setup, Steps
from lossbook.tasks.quantizers.tool import Tool, find_program
from lossbook.tasks.sources.paths import absolute
from lossbook.tasks.steps.calibration import export_set

Input = TypeVar("Input", bound=Outside)
OWN_OPTIONS = ("command",)
WRITES = "either"
PLACEHOLDER = re.compile(r"\{(\{[a-z_][\w-]*\})\}|(?<!\$)\{([a-z_][\w-]*)\}", re.IGNORECASE)
# The set as it is, and as the exports of tasks/calibration/exports.py.
SET_FORMS = {
    "calibration": (None, ".safetensors"),
    "calibration_text": ("text", ".txt"),
    "calibration_parquet": ("columns", ".parquet"),
    "calibration_json": ("lists", ".json"),
}
OURS = ("base", "out", "work", "scheme", "threads", *SET_FORMS)
MAX_FILES = 10_000  # of a folder that is keyed


def set_up(asked: Asked) -> Setup:
    arguments = [str(word) for word in asked.options.get("command", ())]
    tool = find_tool(arguments, asked.tool_options, asked.folder, asked.scheme)
    takes_set = bool(SET_FORMS.keys() & placeholders(arguments))
    return Setup(
        tool=tool,
        scheme=asked.scheme,
        options=dict(asked.tool_options),
        calibration_use="needed" if takes_set else "ignored",
        calibration_reason="The command" if takes_set else "the command has no placeholder for one",
        note_on_hit=(
            f"An earlier result of {tool.name} was used. The key has its arguments, what they name and what "
            "Python scripts import; after a change to anything else that it reads, give --force."
        ),
    )


def make(steps: Steps, setup: Setup, calibration: Calibration | None) -> tuple[Record, list[str]]:
    def exported(form: str | None, suffix: str) -> Stored:
        assert calibration and steps.base.tokenizer
        if form is None:
            return calibration.rows
        call = export_set(calibration=calibration.rows, form=form, suffix=suffix, tokenizer=steps.base.tokenizer)
        return steps.one(call).output

    forms = [name for name in SET_FORMS if name in placeholders(setup.tool.arguments)]
    call = quantize_by_command(
        base=_linkable(steps.base),
        beside=_linkable(steps.beside),
        calibration=[exported(*SET_FORMS[name]) for name in forms],
        forms=forms,
        tool=_linkable(setup.tool),
        scheme=setup.scheme,
        options=setup.options,
        how=steps.how,
    )
    return steps.one(call), []


def _linkable(given: Input) -> Input:
    return replace(given, hashed=tuple(replace(file, may_be_linked=True) for file in given.hashed))


@step(version=1)
def quantize_by_command(
    store: Store,
    *,
    base: ModelFiles,
    beside: Outside,
    calibration: list[Stored],
    forms: list[str],
    tool: Tool,
    scheme: str,
    options: dict[str, Any],
    how: ToolRun,
) -> Output:
    """`calibration` is the set in each of the `forms` that the arguments ask for."""
    with work_folder(store) as work:
        (out := work / "result" / "model").parent.mkdir()
        (scratch := work / "scratch").mkdir()
        values = options | {
            "base": path_of(base),
            "out": out,
            "work": scratch,
            "scheme": scheme,
            "threads": how.threads or os.cpu_count(),
        }
        for form, one in zip(forms, calibration, strict=True):
            values[form] = copy = work / f"{form}{Path(one.file).suffix}"
            clone(store.path(one), copy)  # the tool may write to it
        arguments = [tool.paths["program"], *(filled(argument, values) for argument in tool.arguments)]
        run_tool(tool.name, arguments, work, how, cwd=Path(tool.paths["folder"]))
        path = out if out.exists() else out.with_suffix(".gguf")
        return put_model(store, path, work, base, tool.name, list(folder_warnings(tool)))


def find_tool(arguments: Sequence[str], options: Mapping[str, str], base: Path, scheme: str = "") -> Tool:
    """A file or folder that an argument names, alone or after `=`, is keyed by its name and bytes, not its place."""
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
    words = [filled(argument, {**options, "scheme": scheme}) for argument in arguments[1:]]
    files, folders, keyed = [program], {}, [program.name]
    for argument, word in zip(arguments[1:], words, strict=True):
        paths = {text: absolute(text, base) for text in (word, word.partition("=")[2]) if text and "\0" not in text}
        text = next((text for text, path in paths.items() if os.path.exists(path)), "")  # noqa: PTH110 (it never raises)
        is_label = text == scheme and argument.endswith("{scheme}")  # a folder of that name is likelier to be --out
        if text and paths[text].is_file():
            files.append(paths[text])
        elif text and paths[text].is_dir() and not is_label:
            folders[text] = folder_digest(paths[text], base)
        else:
            keyed.append(filled(argument, options))  # the scheme is keyed by the step
            continue
        keyed.append(word.removesuffix(text) + paths[text].name)
    code = python_code(files, words, base)
    known = [keyed, dict(options), list(folders.values()), code.versions]
    tool = Tool.of(program.name, {"program": program, "folder": base}, [*files, *code.files], known)
    return replace(tool, arguments=tuple(arguments[1:]), folders=folders)


def folder_digest(folder: Path, base: Path) -> str:
    holds_output = base.resolve().is_relative_to(folder.resolve())
    if holds_output or len(paths := sorted(islice(_contents(folder), MAX_FILES + 1))) > MAX_FILES:
        raise InputError(
            f"--command names {folder}, which holds {'the working folder' if holds_output else 'too many files'}, so "
            "a change there would go unseen. Name the files that the tool reads, or a smaller folder."
        )
    readable = (path for path in paths if path.is_file() and os.access(path, os.R_OK))
    return digest_of({path.relative_to(folder).as_posix(): file_digest(path) for path in readable})


def folder_warnings(tool: Tool) -> Iterator[str]:
    """Once the command has run. Its folders are not watched as its files are, since it may well write to one."""
    base = Path(tool.paths["folder"])
    for text, digest in tool.folders.items():
        if not _is_unchanged(absolute(text, base), base, digest):
            yield (
                f"the folder {text} changed during the run. It is keyed, so the next run will quantize again. "
                "For a folder that the command writes to, give it {work}."
            )


def _is_unchanged(folder: Path, base: Path, digest: str) -> bool:
    try:
        return folder_digest(folder, base) == digest
    except InputError:  # the tool has filled it, which must not cost its result
        return False


def _contents(top: Path) -> Iterator[Path]:
    """Folders too, so that a loop of links reaches the limit."""
    for folder, below, files in os.walk(top, followlinks=True):
        below[:] = [name for name in below if not name.startswith(".") and name != "__pycache__"]
        yield from (Path(folder, name) for name in (*below, *files))


def placeholders(arguments: Sequence[str]) -> list[str]:
    return [name for argument in arguments for _, name in PLACEHOLDER.findall(argument) if name]


def filled(argument: str, values: Mapping[str, object]) -> str:
    """In one pass, so that braces in a value stay text."""
    return PLACEHOLDER.sub(lambda found: found[1] or str(values.get(found[2], found[0])), argument)
