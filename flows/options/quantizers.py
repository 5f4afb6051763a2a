"""The options of `quantize`."""

import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, TypedDict

from lossbook.flows.options.declare import Option, pairs
from lossbook.flows.options.groups import (
    PickleOptions,
    ProjectOptions,
    ReadOptions,
    RecipeOptions,
    RunOptions,
    Spec,
    TokenFileOptions,
)
from lossbook.store.errors import InputError


def _arguments(given: list[object]) -> list[str]:
    """One string is split into words as a shell would, with nothing expanded."""
    try:
        return shlex.split(str(given[0])) if len(given) == 1 else [str(word) for word in given]
    except ValueError as error:
        raise InputError(f"--command cannot be split into words: {error}. Check its quotes.") from None


class QuantizerOptions(TypedDict, total=False):
    """Where the tool is, and what it is told beside the scheme."""

    tool_dir: Annotated[Spec | None, Option("The folder of llama.cpp's programs. Default: the PATH.", "DIR")]
    converter: Annotated[
        Spec | None, Option("llama.cpp's convert_hf_to_gguf.py, for a base that is not a GGUF file.", "FILE")
    ]
    python: Annotated[
        Spec | None, Option("The environment of llm-compressor or the converter. Default: lossbook's own.", "PATH")
    ]
    command: Annotated[
        str | Sequence[Spec] | None,
        Option("Another tool's arguments, with {base}, {out}, {scheme}, {calibration}.", "WORDS", parse=_arguments),
    ]
    tensor_types: Annotated[
        Mapping[str, str] | None,
        Option(
            "For llama.cpp, the type of the tensors that match, as in attn_v=Q8_0. Repeatable.",
            "PATTERN=TYPE",
            flag="tensor-type",
            parse=partial(pairs, "tensor-type"),
        ),
    ]
    tool_options: Annotated[
        Mapping[str, str | float | bool] | None,
        Option(
            "A setting of the tool, as in pure=true or group-size=64. Repeatable.",
            "KEY=VALUE",
            flag="tool-option",
            parse=partial(pairs, "tool-option"),
        ),
    ]
    threads: Annotated[int | None, Option("The tool's threads. Default: its own choice.", "N", 1)]


class BuildOptions(RecipeOptions, TokenFileOptions, ReadOptions, total=False):
    """For a calibration that is given as a recipe."""

    data: Annotated[Spec | None, Option("The text, where --calibration is a recipe.", "SOURCE")]


class QuantizeOptions(QuantizerOptions, BuildOptions, PickleOptions, RunOptions): ...


class RunProjectOptions(ProjectOptions, total=False):
    allow_commands: Annotated[
        bool, Option("Trust the project for this run, as `lossbook trust` does for good.", in_file=False)
    ]
    notify: Annotated[
        str | Sequence[str] | None,
        Option(
            "Tell this Apprise URL what is newly wrong. Repeatable. Default: LOSSBOOK_NOTIFY.", "URL", in_file=False
        ),
    ]
