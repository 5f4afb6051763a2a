"""Tiny tokenizers and models, built in process."""

import json
import random

SENTENCE = "the a cat dog sat on mat and ran far to see big small red tree house river café naïve 東京 42 it's"
WORDS = SENTENCE.split()
PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁acehot", "▁t", "at"]
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "initializer_range": 0.05}


def prose(words, seed=0):
    """Seeded nonsense with sentences, lines and some multi-byte characters."""
    rng = random.Random(seed)
    return "".join(rng.choice(WORDS) + rng.choice([" "] * 10 + [". ", ", ", "\n"]) for _ in range(words)).strip()


def make_tokenizer(*, adds_bos=False, bos="<s>", eos="</s>", size=320, seed=0):
    """A byte-level BPE tokenizer with a ChatML template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<s>", "</s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([prose(2000, seed)], trainer)
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=bos, eos_token=eos)
    tokenizer.chat_template = (
        ("{{ bos_token }}" if adds_bos else "")
        + "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    return tokenizer


def make_model(folder, *, seed=0, tokenizer=None, context=64, **config):
    """Save a random two-layer Llama and its tokenizer in `folder`, and return the folder."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    tokenizer = tokenizer or make_tokenizer()
    torch.manual_seed(seed)
    shape = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": context,
        "initializer_range": 0.2,
    }
    LlamaForCausalLM(LlamaConfig(**(shape | config))).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def make_convertible_model(folder, **config):
    """One that llama.cpp's converter takes, and that is wide enough for K-quants."""
    from transformers import LlamaTokenizer

    tokenizer = LlamaTokenizer(vocab={piece: id_ for id_, piece in enumerate(PIECES)}, merges=[("▁", "t"), ("a", "t")])
    return make_model(folder, tokenizer=tokenizer, **WIDE, **config)


def made_up_words(seed, count=120):
    """In that model's letters."""
    import numpy as np

    rng = np.random.default_rng(seed)
    return " ".join("".join(rng.choice(list("acehot"), 4)) for _ in range(count))


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
