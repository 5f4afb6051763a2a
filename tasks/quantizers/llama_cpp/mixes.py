"""The types that llama-quantize would give each tensor, from its dry runs, and the size of such a file to the byte."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lossbook.tasks.models.placement import ToolRun
from lossbook.tasks.quantizers.llama_cpp import header, programs
from lossbook.tasks.quantizers.process import failure
from lossbook.tasks.quantizers.tool import Pairs, Tool

Types = Mapping[str, str]  # by tensor
NOT_STOCK = re.compile(r"COPY|Q1_0|TQ.*|.*FP4.*")  # for models that were trained in such a type
PLANNED = re.compile(r"^\[ *\d+/ *\d+\] (\S+) +- \[[\d, ]+\], type = +(\w+), size = [^(\n]*(?:\((\w+)\))?", re.M)
ALIGNMENT = 32  # of all that llama-quantize writes
ADDED: header.Labels = {"general.quantization_version": 0, "general.file_type": 0}
ADDED_WITH_IMPORTANCE: header.Labels = {"quantize.imatrix.entries_count": 0}


@dataclass(frozen=True)
class Mixes:
    """It is kept as JSON."""

    shapes: dict[str, list[int]]  # by tensor, with the width first
    blocks: dict[str, list[int]]  # by type: the weights and the bytes of a block
    stock: dict[str, dict[str, str]]  # by scheme
    free: list[str]  # the tensors that take the type that they are given, since neither the tool nor the user holds it
    entry_bytes: dict[str, int]  # of the base's header
    index_bytes: int

    def tensor_bytes(self, tensor: str, kind: str) -> int:
        weights, size = self.blocks[kind]
        return header.padded(math.prod(self.shapes[tensor]) // weights * size, ALIGNMENT)

    def file_bytes(self, types: Types, labels: header.Labels) -> int:
        has_importance = any(key.startswith("quantize.imatrix.") for key in labels)
        added = {**ADDED, **(ADDED_WITH_IMPORTANCE if has_importance else {}), **labels}
        entries = self.entry_bytes | {key: len(header.entry(key, value)) for key, value in added.items()}
        start = header.padded(header.START_BYTES + sum(entries.values()) + self.index_bytes, ALIGNMENT)
        return start + sum(self.tensor_bytes(tensor, kind) for tensor, kind in types.items())


def find_mixes(
    tool: Tool, base: Path, matrix: Path, types: Pairs, options: Mapping[str, Any], work: Path, how: ToolRun
) -> Mixes:
    from gguf import GGML_QUANT_SIZES

    from lossbook.tasks.engines.gguf_reader import Reader

    reader = Reader(base)
    shapes = {one.name: one.shape.tolist() for one in reader.tensors}
    unmeasured = programs.unmeasured(reader.tensors, matrix)
    (work / programs.MATRIX).symlink_to(matrix)

    def planned(scheme: str, last: Sequence[tuple[str, str]] = ()) -> dict[str, str]:
        spared = programs.spared(unmeasured, scheme, types)
        arguments = programs.type_arguments(spared, (*types, *last), options)
        arguments += ["--imatrix", programs.MATRIX, "--dry-run", str(base), scheme]
        log = programs.run_program(tool, programs.QUANTIZE, arguments, work, how)
        found = {name: (new or old).upper() for name, old, new in PLANNED.findall(log)}
        if found.keys() != shapes.keys():
            raise failure(f"The dry run of {programs.QUANTIZE} does not list each tensor. Use a newer llama.cpp", work)
        return found

    schemes = dict.fromkeys(programs.schemes_of(tool).values())
    stock = {scheme: planned(scheme) for scheme in schemes if not NOT_STOCK.fullmatch(scheme)}
    narrow, wide = (planned("Q8_0", [(".", kind)]) for kind in ("Q4_0", "Q8_0"))
    return Mixes(
        shapes=shapes,
        blocks={kind.name: list(sizes) for kind, sizes in GGML_QUANT_SIZES.items()},
        stock=stock,
        free=[name for name in shapes if narrow[name] != wide[name]],
        entry_bytes={key: len(entry) for key, entry in header.entries_of(reader).items()},
        index_bytes=len(header.tensor_index(reader)),
    )
