"""The quantizers. To add one, write a module with what `Quantizer` lists, and give it a line here."""

import importlib
from typing import TYPE_CHECKING, Literal, Protocol, cast

if TYPE_CHECKING:
    from lossbook.store.records import Record
    from lossbook.tasks.quantizers.setup import Asked, Calibration, Setup, Steps

# Modules are imported on use, since `--help` needs only the names.
QUANTIZERS = {
    "llama.cpp": "lossbook.tasks.quantizers.llama_cpp.quantizer",
    "llm-compressor": "lossbook.tasks.quantizers.llm_compressor",
    "command": "lossbook.tasks.quantizers.command",
}


class Quantizer(Protocol):
    OWN_OPTIONS: tuple[str, ...]  # those that it takes beside `tool_options` and `threads`
    WRITES: Literal["gguf", "folder", "either"]

    def set_up(self, asked: "Asked") -> "Setup":
        """Find the tool, and check all that can be checked without doing any work."""

    def make(self, steps: "Steps", setup: "Setup", calibration: "Calibration | None") -> "tuple[Record, list[str]]":
        """The record of the step that made the model with `put_model`, and the warnings of the steps before it."""


def quantizer_named(name: str) -> Quantizer:
    return cast(Quantizer, importlib.import_module(QUANTIZERS[name]))
