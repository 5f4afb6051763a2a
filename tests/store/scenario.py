"""Inputs that are the same bytes under any library version, and commands that run every step on them."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

LETTERS = "abcdefghijklmnopqrstuvwxyzĠĊ."
TEXTS = ["the cat sat on the mat.", "", "a dog ran far to see the big red tree.\nit sat.", "rivers run."]
RECIPE = """length = 8
[[part]]
source = "docs.jsonl"
rows = 3
[[part]]
source = "docs.jsonl"
packer = "aligned"
rows = 1
[[part]]
source = "docs.jsonl"
shuffle = true
rows = 1
[[part]]
source = "docs.jsonl"
packer = "sampled"
per_document = true
rows = 1
[[part]]
source = "pairs.jsonl"
chat = true
rows = 1
[[part]]
packer = "random"
rows = 1
"""
DOCUMENTS = "--data docs.jsonl --protocol documents --device cpu"
COMMANDS = [
    "calib mix.toml --tokenizer one --out set.safetensors --for imatrix --overlap docs.jsonl",
    "register two --base one --calibration set.safetensors --tag bits=4",
    f"compare one two {DOCUMENTS}",
    "eval one --data docs.jsonl --length 16 --device cpu",
    f"trace one {DOCUMENTS}",
    "tokenize pairs.jsonl --tokenizer one --protocol responses --out pairs.safetensors",
    "decode pairs.safetensors --tokenizer one --out pairs.txt",
]


def write_inputs(folder: Path):
    (folder / "docs.jsonl").write_text(
        "".join(json.dumps({"n": n, "text": text}) + "\n" for n, text in enumerate(TEXTS))
    )
    (folder / "pairs.jsonl").write_text('{"prompt": "the cat", "completion": " sat."}\n')
    (folder / "mix.toml").write_text(RECIPE)
    for seed, name in enumerate(("one", "two")):
        _write_model(folder / name, seed, ["<s>", f"<{name}>"])


def _write_model(folder, seed, specials):
    folder.mkdir()
    vocabulary = {token: index for index, token in enumerate([*specials, *LETTERS])}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "added_tokens": [
            {"id": index, "content": token, "special": True, **flags} for index, token in enumerate(specials)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    size = len(vocabulary)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": size,
        "max_position_embeddings": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "hidden_size": 8,
        "intermediate_size": 8,
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "<s>"}
    settings["chat_template"] = "{% for message in messages %}{{ message.content }}.{% endfor %}"
    for name, content in {"config": config, "tokenizer": tokenizer, "tokenizer_config": settings}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    matrices = [f"self_attn.{one}_proj" for one in "qkvo"] + [f"mlp.{one}_proj" for one in ("gate", "up", "down")]
    shapes = {f"model.layers.0.{name}": (8, 8) for name in matrices} | {
        "model.embed_tokens": (size, 8),
        "lm_head": (size, 8),
    }
    shapes |= dict.fromkeys(
        ("model.norm", "model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm"), (8,)
    )
    weights = {
        f"{name}.weight": ((np.arange(np.prod(shape)) * (37 + 2 * index) + seed) % 101 / 64 - 0.75)
        .astype("f4")
        .reshape(shape)
        for index, (name, shape) in enumerate(shapes.items())
    }
    save_file(weights, folder / "model.safetensors")
