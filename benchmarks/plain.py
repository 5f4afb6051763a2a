"""The scripts that people write for themselves, as the baselines of speed.py. Each prints one number.

python benchmarks/plain.py blocks|padded MODEL FILE LENGTH LIMIT
"""

import itertools
import json
import math
import sys
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

BATCH = 8


def blocks(model, tokenizer, file: Path, length: int, limit: int) -> float:
    """The evaluation loop of the GPTQ and AWQ papers."""
    ids = tokenizer(file.read_text(encoding="utf-8"), return_tensors="pt", verbose=False).input_ids[0]
    windows = ids[: len(ids) // length * length].view(-1, length)[:limit]
    losses = [cross_entropy(model(window[None]).logits[0, :-1], window[1:]).item() for window in windows]
    return math.exp(sum(losses) / len(losses))


def padded(model, tokenizer, file: Path, length: int, limit: int) -> float:
    """Documents in batches, each padded to the length."""
    with file.open(encoding="utf-8") as lines:
        texts = [json.loads(line)["text"] for line in itertools.islice(lines, limit)]
    tokenizer.pad_token = tokenizer.eos_token
    total, tokens = 0.0, 0
    for start in range(0, len(texts), BATCH):
        batch = tokenizer(
            texts[start : start + BATCH], padding="max_length", truncation=True, max_length=length, return_tensors="pt"
        )
        logits, counted = model(**batch).logits[:, :-1], batch.attention_mask[:, 1:].flatten()
        losses = cross_entropy(logits.flatten(0, 1), batch.input_ids[:, 1:].flatten(), reduction="none")
        total, tokens = total + (losses * counted).sum().item(), tokens + counted.sum().item()
    return math.exp(total / tokens)


if __name__ == "__main__":
    kind, name, file, length, limit = sys.argv[1:]
    loaded = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
    with torch.no_grad():
        print({"blocks": blocks, "padded": padded}[kind](*loaded, Path(file), int(length), int(limit)))
