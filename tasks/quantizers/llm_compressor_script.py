"""Runs in llm-compressor's environment, and imports nothing of lossbook. It reads job.json and writes the folder `out`.

Raise the version of the step `compress` when a change here changes the weights.
"""

import copy
import json
import sys
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import AWQModifier
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

ROUTERS = ["re:.*mlp\\.gate$", "re:.*shared_expert_gate$", "re:.*block_sparse_moe\\.gate$", "re:.*\\.router$"]


def recipe_of(model: Any, scheme: str, options: dict[str, Any]) -> list[Any]:
    method, _, preset = scheme.partition("-")
    group = copy.deepcopy(PRESET_SCHEMES[preset])
    changes: dict[str, Any] = {name: options.pop(name) for name in ("group_size", "symmetric") if name in options}
    if changes:
        changes |= {"strategy": "group"} if "group_size" in changes else {}
        group["weights"] = type(group["weights"])(**group["weights"].model_dump(exclude={"zp_dtype"}) | changes)
    head = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
    ignore = [head, *ROUTERS, *filter(None, map(str.strip, options.pop("ignore", "").split(",")))]
    what = {"config_groups": {"group_0": {"targets": ["Linear"], **group}}, "ignore": ignore}
    if method == "GPTQ":
        return [GPTQModifier(**what, **options)]
    return [*([AWQModifier(**options)] if method == "AWQ" else []), QuantizationModifier(**what)]


def main(job: dict[str, Any]) -> None:
    torch.manual_seed(0)
    if not torch.accelerator.is_available():  # AWQ in 0.15 pins memory, which fails without a GPU
        torch.Tensor.pin_memory = lambda self, *_: self  # type: ignore[method-assign]
    options, leave = {key.replace("-", "_"): value for key, value in job["options"].items()}, job["trust_remote_code"]
    found: Any = AutoModelForCausalLM.from_pretrained(
        job["base"], dtype=options.pop("dtype", "auto"), trust_remote_code=leave, output_loading_info=True
    )
    model, report = found
    if missing := sorted(report["missing_keys"]):
        sys.exit(f"The base lacks {len(missing)} tensors, such as {missing[0]}, which would be filled at random.")
    if unused := sorted(report["unexpected_keys"]):
        print(f"\nlossbook warning: {len(unused)} tensors of its base, such as {unused[0]}, were left out.")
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


if __name__ == "__main__":
    main(json.loads(Path("job.json").read_text()))
