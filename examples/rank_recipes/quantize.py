"""Quantize a model to 4 bits with llm-compressor's GPTQ: quantize.py MODEL CALIBRATION.parquet OUT_FOLDER"""

import sys

from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

# The usual group of 128 does not divide SmolLM2-135M's width of 576.
WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 64}


def quantize(name: str, calibration: str, out: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")  # on a CPU, much faster than bfloat16
    dataset = Dataset.from_parquet(calibration)
    oneshot(
        model=model,
        recipe=GPTQModifier(config_groups={"linear": {"targets": ["Linear"], "weights": WEIGHTS}}, ignore=["lm_head"]),
        dataset=dataset,
        num_calibration_samples=len(dataset),
        max_seq_length=len(dataset[0]["input_ids"]),
        shuffle_calibration_samples=False,
    )
    model.save_pretrained(out, save_compressed=True)
    AutoTokenizer.from_pretrained(name).save_pretrained(out)


if __name__ == "__main__":
    quantize(*sys.argv[1:])
