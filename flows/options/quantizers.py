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
from lossbook.flows.options.headings import Heading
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

    tool_dir: Annotated[
        Spec | None, Option(Heading.QUANTIZER, "Where llama.cpp's programs are installed. Default: on the PATH.", "DIR")
    ]
    converter: Annotated[
        Spec | None,
        Option(
            Heading.QUANTIZER,
            "llama.cpp's convert_hf_to_gguf.py, or its folder. It is needed unless BASE is a GGUF file.",
            "FILE",
        ),
    ]
    python: Annotated[
        Spec | None,
        Option(
            Heading.QUANTIZER,
            "The Python environment that has llm-compressor or runs the converter. Default: lossbook's own.",
            "PATH",
        ),
    ]
    command: Annotated[
        str | Sequence[Spec] | None,
        Option(
            Heading.QUANTIZER,
            "For --with command, what to run. It may use {base}, {out}, {scheme} and {calibration}.",
            "WORDS",
            parse=_arguments,
        ),
    ]
    tensor_types: Annotated[
        Mapping[str, str] | None,
        Option(
            Heading.QUANTIZER,
            "For llama.cpp, set the type of the tensors that match, such as attn_v=Q8_0. Repeatable.",
            "PATTERN=TYPE",
            flag="tensor-type",
            parse=partial(pairs, "tensor-type"),
        ),
    ]
    tool_options: Annotated[
        Mapping[str, str | float | bool] | None,
        Option(
            Heading.QUANTIZER,
            "A setting of the quantizer, such as pure=true or group-size=64. Repeatable.",
            "KEY=VALUE",
            flag="tool-option",
            parse=partial(pairs, "tool-option"),
        ),
    ]
    threads: Annotated[
        int | None, Option(Heading.QUANTIZER, "Threads for the quantizer. Default: its own choice.", "N", 1)
    ]


class MakeOptions(QuantizerOptions, total=False):
    """A sweep measures its own matrices, so it lacks these."""

    imatrix: Annotated[
        Spec | None,
        Option(Heading.QUANTIZER, "For llama.cpp, use this importance matrix instead of measuring one.", "FILE"),
    ]
    imatrix_out: Annotated[
        Spec | None, Option(Heading.QUANTIZER, "For llama.cpp, also write the importance matrix to this file.", "FILE")
    ]


class SizeOptions(EngineOptions, total=False):
    size: Annotated[
        str | SupportsIndex | None,
        Option(
            Heading.SIZE,
            "Instead of --scheme, find the best GGUF file within a size, such as 4.5GB, or Q4_K_M for that scheme's.",
            "SIZE",
            parse=str,
        ),
    ]
    holdout: Annotated[
        Spec | Sequence[Spec] | None,
        Option(
            Heading.SIZE, "Text to judge the candidates on, which is not in the calibration set. Repeatable.", "SOURCE"
        ),
    ]
    holdout_field: Annotated[
        str | None, Option(Heading.SIZE, "The column that has the text of --holdout.", "NAME", in_file=False)
    ]
    limit: Annotated[int | None, Option(Heading.SIZE, "Judge on only the first N windows of each --holdout.", "N", 1)]
    dtype: Annotated[
        str | None,
        Option(Heading.SIZE, "The dtype in which the models are run, such as bfloat16.", "TYPE", choices=DTYPES),
    ]


class BuildOptions(RecipeOptions, TokenFileOptions, ReadOptions, total=False):
    """For a calibration that is given as a recipe."""

    data: Annotated[
        Spec | None,
        Option(Heading.SET, "The text, if --calibration is a recipe with parts that name no source.", "SOURCE"),
    ]


class QuantizeOptions(MakeOptions, SizeOptions, BuildOptions, LoadOptions, RunOptions): ...


class RunProjectOptions(ProjectOptions, total=False):
    allow_commands: Annotated[
        bool, Option(Heading.PERMISSIONS, "Trust the project for this run only. See `lossbook trust`.", in_file=False)
    ]
    notify: Annotated[
        str | Sequence[str] | None,
        Option(
            Heading.MAIN,
            "Send new failures to this Apprise URL, such as slack://TOKEN. Repeatable. Default: LOSSBOOK_NOTIFY.",
            "URL",
            in_file=False,
        ),
    ]
