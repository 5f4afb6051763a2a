"""A short fine-tune that saves checkpoints in run/. On purpose, the learning rate jumps for steps 38 to 40."""

import json
import random
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "distilbert/distilgpt2"

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(BASE)
model = AutoModelForCausalLM.from_pretrained(BASE).train()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
texts = [json.loads(line)["text"] for line in Path("train.jsonl").read_text().splitlines()]

for step, text in enumerate(random.Random(0).sample(texts, 50), start=1):
    optimizer.param_groups[0]["lr"] = 2e-3 if 38 <= step <= 40 else 1e-4
    ids = tokenizer(text, truncation=True, max_length=192, return_tensors="pt").input_ids
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        model.save_pretrained(f"run/checkpoint-{step}")
        tokenizer.save_pretrained(f"run/checkpoint-{step}")
        print(f"Saved step {step}.", flush=True)
