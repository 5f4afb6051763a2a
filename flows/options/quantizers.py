"""The options of `quantize`."""

import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, SupportsIndex, TypedDict

from lossbook.flows.options.declare import Option, pairs
from lossbook.flows.options.groups import (
    EngineOptions,
    LoadOptions,
    ProjectOptions,
    ReadOptions,
    RecipeOptions,
    RunOptions,
    Spec,
    TokenFileOptions,
)
from lossbook.store.errors import InputError
from lossbook.tasks.models.placement import DTYPES

SCHEME = "{scheme}"  # in a path or a name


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


class MakeOptions(QuantizerOptions, total=False):
    """A sweep measures its own matrices, so it lacks these."""

    imatrix: Annotated[Spec | None, Option("For llama.cpp, use this importance matrix and measure none.", "FILE")]
    imatrix_out: Annotated[Spec | None, Option("For llama.cpp, also write the importance matrix here.", "FILE")]


class SizeOptions(EngineOptions, total=False):
    size: Annotated[
        str | SupportsIndex | None,
        Option(
            "In place of --scheme, choose each tensor's type to fit this: 4.5GB, or Q4_K_M's size.", "SIZE", parse=str
        ),
    ]
    holdout: Annotated[
        Spec | Sequence[Spec] | None, Option("For --size, text that the result is judged on. Repeatable.", "SOURCE")
    ]
    holdout_field: Annotated[str | None, Option("As --field, for --holdout.", "NAME", in_file=False)]
    limit: Annotated[int | None, Option("Judge on only the first N windows of each --holdout.", "N", 1)]
    dtype: Annotated[str | None, Option("For --size, the dtype that the models run in.", "TYPE", choices=DTYPES)]


class BuildOptions(RecipeOptions, TokenFileOptions, ReadOptions, total=False):
    """For a calibration that is given as a recipe."""

    data: Annotated[Spec | None, Option("The text, where --calibration is a recipe.", "SOURCE")]


class QuantizeOptions(MakeOptions, SizeOptions, BuildOptions, LoadOptions, RunOptions): ...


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
