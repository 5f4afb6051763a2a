"""What a quantizer is given, and what it gives back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lossbook.store.artifacts import Outside, Stored
from lossbook.store.folder import Store
from lossbook.store.records import Record
from lossbook.store.steps import Call
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.placement import ToolRun
from lossbook.tasks.quantizers.tool import CalibrationUse, Pairs, Tool


@dataclass(frozen=True, kw_only=True)
class Asked:
    """What the user asked for."""

    base: ModelFiles
    scheme: str
    tool_options: Mapping[str, str]
    options: Mapping[str, Any]  # the quantizer's OWN_OPTIONS that were given
    folder: Path  # which paths are relative to
    is_published: bool = False  # the result leaves the store, so it must say what it is


@dataclass(frozen=True, kw_only=True)
class Setup:
    """One tool and scheme, found and checked, in the spelling that is keyed."""

    tool: Tool
    scheme: str
    options: dict[str, Any]
    calibration_use: CalibrationUse
    calibration_reason: str  # what needs a set, or why one is not used
    least_bytes: int = 0  # of the result
    tensor_types: Pairs = ()
    chosen_types: Pairs = ()  # for a size
    converter: Tool | None = None
    imatrix: Outside | None = None  # in place of a set
    labels: Mapping[str, Any] | None = None  # for the header of a GGUF file that is published
    notes: tuple[str, ...] = ()
    note_on_hit: str | None = None


@dataclass(frozen=True)
class Calibration:
    rows: Stored
    parts: Record  # its pieces are the set's parts


@dataclass(frozen=True, kw_only=True)
class Steps:
    """How a quantizer gets its steps looked up or computed, and the arguments that most of them take."""

    one: Callable[[Call], Record]
    each: Callable[[Call], list[Record]]
    model_of: Callable[[Record], ModelFiles]  # what a step made, under the base's name
    store: Store
    base: ModelFiles
    beside: Outside
    how: ToolRun
