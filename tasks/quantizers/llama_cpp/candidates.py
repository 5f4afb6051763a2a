"""The real error of a few rows of each tensor in each candidate type.

Whole tensors would take hours. The rows go into a small GGUF file of their own, which llama-quantize then quantizes.
"""

from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from lossbook.tasks.engines.gguf_reader import Reader
from lossbook.tasks.models.placement import ToolRun
from lossbook.tasks.quantizers.llama_cpp import programs
from lossbook.tasks.quantizers.process import failure
from lossbook.tasks.quantizers.tool import Tool

Floats = NDArray[np.float32]
WIDE = ("Q8_0", "F16")
I_QUANTS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS")
OF_256 = (*I_QUANTS, "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", *WIDE)
OF_32 = ("IQ4_NL", "Q4_0", "Q4_1", "Q5_0", "Q5_1", *WIDE)  # for rows that do not fill blocks of 256
# The least that llama-quantize takes for a model.
SETTINGS = {"block_count": 1, "context_length": 32, "embedding_length": 32, "attention.head_count": 1}


def values_of(tensor: gguf.ReaderTensor, rows: Any = slice(None), columns: Any = slice(None)) -> Floats:
    """Of a tensor that is not quantized. The rows of all experts count as one list."""
    is_bfloat16 = tensor.tensor_type == gguf.GGMLQuantizationType.BF16
    data = tensor.data.view(np.uint16) if is_bfloat16 else tensor.data
    chosen: NDArray[Any] = data.reshape(-1, data.shape[-1])[rows][:, columns]
    return (chosen.astype(np.uint32) << 16).view(np.float32) if is_bfloat16 else chosen.astype(np.float32)


def row_errors(
    tool: Tool,
    tensors: Mapping[str, gguf.ReaderTensor],
    rows: Mapping[str, NDArray[np.int64]],
    matrix: Path,
    work: Path,
    how: ToolRun,
) -> dict[str, dict[str, Floats]]:
    """By tensor and type: what quantizing adds to those rows."""
    names = {name: f"blk.0.rows_{index}.weight" for index, name in enumerate(rows)}
    measured = {one.name: one.data for one in Reader(matrix).tensors}
    values, importance = {}, {}
    for name, chosen in rows.items():
        _, height, *experts = tensors[name].shape.tolist()
        # Each expert has its own importance, so each of their rows stands as an expert.
        values[name] = values_of(tensors[name], chosen)[:, None] if experts else values_of(tensors[name], chosen)
        if (sums := measured.get(f"{name}.in_sum2")) is not None:
            counts, whose = measured[f"{name}.counts"].reshape(-1, 1), chosen // height if experts else [0]
            importance[f"{names[name]}.in_sum2"] = sums.reshape(len(counts), -1)[whose]
            importance[f"{names[name]}.counts"] = counts[whose]
    _write_matrix(work / programs.MATRIX, importance)

    errors: dict[str, dict[str, Floats]] = {name: {} for name in rows}
    for kind in dict.fromkeys((*OF_256, *OF_32)):
        takers = [name for name in rows if kind in types_for(name, values[name].shape[-1], measured)]
        if not takers:
            continue
        _write_model(work / "rows.gguf", {names[name]: values[name] for name in takers})
        arguments = ["--tensor-type", f".={kind}", *["--imatrix", programs.MATRIX] * bool(importance)]
        arguments += ["rows.gguf", f"{kind}.gguf", "Q8_0", *[str(how.threads)] * bool(how.threads)]
        programs.run_program(tool, programs.QUANTIZE, arguments, work, how)
        made = {one.name: one for one in Reader(work / f"{kind}.gguf").tensors}
        for name in takers:
            if (tensor := made[names[name]]).tensor_type.name != kind:
                raise failure(f"{tool.name} gave {tensor.tensor_type.name} for {kind}. Use another build", work)
            quantized = gguf.dequantize(tensor.data, tensor.tensor_type).reshape(len(rows[name]), -1)
            errors[name][kind] = quantized - values[name].reshape(quantized.shape)
    return errors


def types_for(tensor: str, width: int, matrix: Container[str]) -> list[str]:
    """`matrix` has the names in the importance matrix."""
    kinds = OF_32 if width % 256 else OF_256
    return [kind for kind in kinds if f"{tensor}.in_sum2" in matrix or not programs.NEEDS_IMPORTANCE.fullmatch(kind)]


def _write_model(path: Path, tensors: Mapping[str, Floats]) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in SETTINGS.items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    _write(writer, tensors)


def _write_matrix(path: Path, tensors: Mapping[str, Floats]) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_array("imatrix.datasets", [programs.TEXT])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    _write(writer, tensors)


def _write(writer: gguf.GGUFWriter, tensors: Mapping[str, Floats]) -> None:
    for name, values in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
