"""Tiny random models of many families, and the plain computation that the engine must equal."""

from contextlib import ExitStack

import numpy as np
import torch
import transformers

from lossbook.tasks.engines.scorer import Window

IDS = 211
SHAPE = {
    "vocab_size": IDS,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 12},
    "qwen2": {},
    "qwen3": {"head_dim": 8},
    "gemma2": {"head_dim": 8, "sliding_window": 12, "final_logit_softcapping": 3.0, "attn_implementation": "eager"},
    "gemma3_text": {"head_dim": 8, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 6.0, "attention_multiplier": 0.4},
    "phi": {},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.2},
    "mixtral": {"num_local_experts": 4},
    "mamba": {"state_size": 4},
    "bloom": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


def build(family="llama", seed=0, **config):
    torch.manual_seed(seed)
    settings = SHAPE | FAMILIES.get(family, {}) | config
    if family in ("gpt2", "gpt_neox", "opt", "bloom"):
        del settings["num_key_value_heads"]
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    with torch.no_grad():
        # Biases start at 0 and norms at 1, where leaving them out would go unseen.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    return model.eval()


def make_windows(lengths=(40, 2, 9, 10, 33, 10, 3, 41), seed=0, ids=IDS):
    """Every other window has gaps in what is scored."""
    rng = np.random.default_rng(seed)
    windows = []
    for number, length in enumerate(lengths):
        scored = rng.random(length) < (0.6 if number % 2 else 1)
        scored[:2] = False, True
        windows.append(Window(rng.integers(0, ids, length), scored))
    return windows


def in_float32(head, inputs, _):
    bias = None if head.bias is None else head.bias.float()
    return torch.nn.functional.linear(inputs[0].float(), head.weight.float(), bias)


def own_logits(model, window):
    """The model's float64 logits for the scored tokens of one window alone."""
    with torch.no_grad(), ExitStack() as hooks:
        if model.dtype.itemsize == 2:
            hooks.enter_context(model.get_output_embeddings().register_forward_hook(in_float32))
        ids = torch.tensor(window.ids[None, : window.fed], device=model.device)
        return model(ids).logits[0].cpu().double()[window.scored[1 : window.fed + 1]]


def plain(logits, window):
    log_p, targets = logits.log_softmax(-1), torch.tensor(window.ids[window.scored])
    return -log_p[range(len(targets)), targets], torch.special.entr(log_p.exp()).sum(-1), logits.argmax(-1) == targets


def assert_scores(results, windows, logits, atol=5e-5):
    for losses, window, own in zip(results, windows, logits, strict=True):
        nll, entropy, top = plain(own, window)
        np.testing.assert_allclose(losses.nll, nll, atol=atol, rtol=1e-5)
        np.testing.assert_allclose(losses.entropy, entropy, atol=atol, rtol=1e-5)
        assert atol > 1e-3 or losses.top.tolist() == top.tolist()


def make_chats(prompts=(30, 20), count=8, seed=0, longest=14):
    """Windows that take turns to start with each prompt. Only what follows it is scored."""
    rng = np.random.default_rng(seed)
    starts = [rng.integers(0, IDS, length) for length in prompts]
    windows = []
    for number in range(count):
        start = starts[number % len(starts)]
        ids = np.concatenate([start, rng.integers(0, IDS, rng.integers(2, longest + 1))])
        windows.append(Window(ids, np.arange(len(ids)) > len(start)))
    return windows
