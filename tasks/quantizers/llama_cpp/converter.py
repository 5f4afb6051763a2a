"""llama.cpp's converter from a transformers checkpoint to GGUF."""

import json
import os
import re
from pathlib import Path
from typing import Any

from lossbook.store.errors import InputError
from lossbook.tasks.models.locate import ModelFiles
from lossbook.tasks.models.placement import ToolRun
from lossbook.tasks.quantizers.process import run_tool
from lossbook.tasks.quantizers.tensors import own_head, tensors_in, tensors_of
from lossbook.tasks.quantizers.tool import Tool, package_versions
from lossbook.tasks.sources.paths import absolute

CONVERTER = "convert_hf_to_gguf.py"
CONVERTER_NEEDS = ("torch", "transformers", "numpy", "sentencepiece")
ALWAYS_TIED = ("GemmaForCausalLM", "Gemma2ForCausalLM")  # llama.cpp has no head for these
GRANITE_4 = "GraniteMoeHybridForCausalLM"  # transformers 5 renames its layer types as it saves
ADVICE = (
    "The converter is written for the packages in llama.cpp's requirements.txt, and newer ones rename some settings. "
    "If it misses one, give --python an environment with those"
)
GPT2_MASK = re.compile(r"\.attn\.(masked_)?bias$")


def find_converter(spec: Any, python: Path, base: Path) -> Tool:
    path = absolute(spec, base)
    script = (path / CONVERTER if path.is_dir() else path).resolve()
    if not script.is_file():
        raise InputError(f"There is no converter at {spec}. Give --converter the {CONVERTER} of llama.cpp's source.")
    versions = package_versions(python, (*CONVERTER_NEEDS, "gguf"))
    own = sorted(file for package in ("conversion", "gguf-py/gguf") for file in (script.parent / package).rglob("*.py"))
    return Tool.of(CONVERTER, {"python": python, "script": script}, [script, *own], versions)


def check_base(base: ModelFiles) -> None:
    """What is known to fail is refused before the work. Every conversion is also held against its base."""
    if base.architecture in ALWAYS_TIED and (head := own_head(tensors := tensors_of(base), among=tensors)):
        raise InputError(
            f"{base.name} has a head of its own ({head}), which llama.cpp would drop for the embedding. "
            "Quantize it with another tool."
        )
    if base.architecture == GRANITE_4 and "full_attention" in (base.folder / "config.json").read_text():
        raise InputError(
            f"The config.json of {base.name} has layer_types that llama.cpp's converter would take for Mamba layers. "
            'Write "attention" there for "full_attention". transformers reads both.'
        )


def convert(converter: Tool, folder: Path, dtype: str | None, work: Path, how: ToolRun) -> Path:
    """In the checkpoint's own type, so that nothing is rounded twice."""
    kind = {"bfloat16": "bf16", "float16": "f16"}.get(dtype or "", "f32")
    _drop_masks(folder)
    program = [converter.paths["python"], "-B", converter.paths["script"]]
    environment = {key: value for key, value in os.environ.items() if key != "NO_LOCAL_GGUF"}
    arguments = [*program, folder.name, "--outtype", kind, "--outfile", "out.gguf"]
    run_tool(CONVERTER, arguments, work, how, environment=environment, advice=ADVICE)
    return work / "out.gguf"


def _drop_masks(folder: Path) -> None:
    """GPT-2 and its kin saved constant masks, which the converter cannot place. `folder` holds links to the files."""
    for link in [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]:
        if any(GPT2_MASK.search(tensor.name) for tensor in tensors_in(link)):
            import torch
            from safetensors.torch import load_file, save_file

            is_pickled = link.suffix == ".bin"
            tensors = torch.load(link, map_location="cpu", weights_only=True) if is_pickled else load_file(link)
            link.unlink()
            (torch.save if is_pickled else save_file)(_without_masks(tensors), link)
    for link in folder.glob("*.index.json"):
        index = json.loads(link.read_bytes())
        link.unlink()
        link.write_text(json.dumps(index | {"weight_map": _without_masks(index["weight_map"])}))


def _without_masks(named: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in named.items() if not GPT2_MASK.search(name)}
