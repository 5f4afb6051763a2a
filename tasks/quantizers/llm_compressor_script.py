"""Runs in llm-compressor's environment, and imports nothing of lossbook.

It reads job.json, and writes the folder `out` and warnings.json.
Raise the version of the step `compress` when a change here changes the weights.
"""

import copy
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES
from compressed_tensors.utils import match_named_modules
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import AWQModifier
from loguru import logger
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

ROUTERS = ["re:.*mlp\\.gate$", "re:.*shared_expert_gate$", "re:.*block_sparse_moe\\.gate$", "re:.*\\.router$"]
ROUTER_CLASS = re.compile(r"Router|TopKGat|Mo[eE]\w*Gate$")
# The warnings of these modules are about loading, memory and saving, and come with every sound result.
ROUTINE = (
    "llmcompressor.datasets.",
    "llmcompressor.entrypoints.oneshot",
    "llmcompressor.modeling.moe.linearize",
    "llmcompressor.pipelines.sequential.helpers",
    "llmcompressor.transformers.compression.compressed_tensors_utils",
    "llmcompressor.utils.dev",
    "compressed_tensors.offload",
    "compressed_tensors.utils.offload",
)


def layers_to_leave(model: Any) -> Iterator[str]:
    """The linear layers outside the text decoder, such as the head and a vision tower, and those that route."""
    decoder, routing = set(model.get_decoder().modules()), set()
    for module in model.modules():
        if ROUTER_CLASS.search(type(module).__name__):
            routing.update(module.modules())
        if (experts := getattr(module, "experts", None)) is not None:
            count = len(experts) if isinstance(experts, torch.nn.ModuleList) else getattr(experts, "num_experts", -1)
            routing.update(child for child in module.children() if getattr(child, "out_features", None) == count)
    for name, module in model.named_modules():
        is_left = module in routing or module not in decoder or module is model.get_output_embeddings()
        if is_left and isinstance(module, torch.nn.Linear):
            yield name


def recipe_of(model: Any, scheme: str, options: dict[str, Any]) -> list[Any]:
    method, _, preset = scheme.partition("-")
    group = copy.deepcopy(PRESET_SCHEMES[preset])
    changes: dict[str, Any] = {name: options.pop(name) for name in ("group_size", "symmetric") if name in options}
    if changes:
        changes |= {"strategy": "group"} if "group_size" in changes else {}
        group["weights"] = type(group["weights"])(**group["weights"].model_dump(exclude={"zp_dtype"}) | changes)
    asked = list(filter(None, map(str.strip, options.pop("ignore", "").split(","))))
    for pattern in asked:
        if not any(match_named_modules(model, [pattern])):
            sys.exit(f"{pattern} in --tool-option ignore matches no layer. Give a whole name, or re:PATTERN.")
    ignore = [*layers_to_leave(model), *ROUTERS, *asked]
    what = {"config_groups": {"group_0": {"targets": ["Linear"], **group}}, "ignore": ignore}
    if method == "GPTQ":
        return [GPTQModifier(**what, **options)]
    return [*([AWQModifier(**options)] if method == "AWQ" else []), QuantizationModifier(**what)]


def main(job: dict[str, Any]) -> None:
    torch.manual_seed(0)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    said: list[Any] = []
    logger.enable("llmcompressor")
    logger.add(lambda message: said.append(message.record), level="WARNING")
    if not torch.accelerator.is_available():  # AWQ in 0.15 pins memory, which fails without a GPU
        torch.Tensor.pin_memory = lambda self, *_: self  # type: ignore[method-assign]
    options, leave = {key.replace("-", "_"): value for key, value in job["options"].items()}, job["trust_remote_code"]
    found: Any = AutoModelForCausalLM.from_pretrained(
        job["base"], dtype=options.pop("dtype", "auto"), trust_remote_code=leave, output_loading_info=True
    )
    model, report = found
    if missing := sorted(report["missing_keys"]):
        sys.exit(f"The base lacks {len(missing)} tensors, such as {missing[0]}, which would be filled at random.")
    tokenizer = AutoTokenizer.from_pretrained(job["base"], trust_remote_code=leave)
    data: dict[str, Any] = {}
    if job["rows"]:  # a DataLoader is taken as it is: not shuffled, cut or tokenized again
        rows: Any = [
            {"input_ids": row, "attention_mask": torch.ones_like(row)} for row in load_file(job["rows"])["input_ids"]
        ]
        data = {"dataset": DataLoader(rows, batch_size=1), "num_calibration_samples": len(rows)}
    oneshot(model=model, processor=tokenizer, recipe=recipe_of(model, job["scheme"], options), **data)
    if not any(hasattr(module, "quantization_scheme") for module in model.modules()):
        sys.exit("No layer was quantized: the model has no Linear layer beside its head and those that are ignored.")
    model.save_pretrained("out", save_compressed=True)
    warnings = (one for one in said if one["level"].name != "METRIC" and not one["name"].startswith(ROUTINE))
    texts = dict.fromkeys(" ".join(one["message"].split()) for one in warnings)
    Path("warnings.json").write_text(json.dumps(list(texts)))


if __name__ == "__main__":
    main(json.loads(Path("job.json").read_text()))
