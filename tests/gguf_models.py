"""Write tiny models as GGUF files, with the keys and tensors that llama.cpp's converter gives them."""

import json

import gguf
import numpy as np
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

ARCHITECTURES = {"gemma3_text": "gemma3", "mixtral": "llama"}


def keys_of(config):
    gemma = config.model_type.startswith("gemma")
    width = getattr(config, "head_dim", None)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.key_length": width,
        "attention.value_length": width,
        "attention.sliding_window": config.sliding_window if gemma else None,
        "attn_logit_softcapping": getattr(config, "attn_logit_softcapping", None),
        "final_logit_softcapping": getattr(config, "final_logit_softcapping", None),
        "expert_count": getattr(config, "num_local_experts", None),
        "expert_used_count": getattr(config, "num_experts_per_tok", None),
        "rope.freq_base": rope["rope_theta"] if config.model_type != "gemma2" else None,
        "rope.freq_base_swa": config.rope_parameters.get("sliding_attention", {}).get("rope_theta"),
    }
    if config.model_type == "llama":
        keys |= {"vocab_size": config.vocab_size, "rope.dimension_count": width}
    if config.model_type == "granite":
        keys |= {"attention.scale": config.attention_multiplier, "logit_scale": config.logits_scaling}
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {
            "rope.scaling.type": rope["rope_type"],
            "rope.scaling.factor": rope["factor"],
            "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
            "rope.scaling.yarn_beta_fast": rope.get("beta_fast"),
            "rope.scaling.yarn_truncate": rope.get("truncate"),
        }
    return {key: value for key, value in keys.items() if value is not None}


def tensors_of(model, architecture):
    config, tensors = model.config, {}
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        weight = weight.detach()
        if architecture in ("llama", "granite") and ("q_proj" in name or "k_proj" in name):
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            weight = weight + 1
        if ".experts." in name:
            parts = name.rpartition(".")[2].split("_")[:-1]  # gate and up, or down
            for part, piece in zip(parts, weight.chunk(len(parts), 1), strict=True):
                tensors[f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight"] = piece.contiguous().numpy()
        else:
            tensors[names.get_name(name, try_suffixes=[".weight", ".bias"])] = weight.contiguous().numpy()
    if config.rope_parameters.get("rope_type") == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        tensors["rope_freqs.weight"] = (plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]).numpy()
    return tensors


def write_gguf(path, model, *, tokenizer=None, pre="gpt-2", keys=None, tensors=None):
    """`keys` and `tensors` add to the model's own. The vocabulary is padded to the model's with [PADn]."""
    architecture = ARCHITECTURES.get(model.config.model_type, model.config.model_type)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string, bool: writer.add_bool}
    for key, value in (keys_of(model.config) | (keys or {})).items():
        if value is not None:
            adders.get(type(value), writer.add_array)(f"{architecture}.{key}", value)
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer))) if tokenizer else ["a"]
    kinds = [3 if tokenizer and id_ in tokenizer.added_tokens_decoder else 1 for id_ in range(len(tokens))]
    padding = range(len(tokens), model.config.vocab_size)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens + [f"[PAD{id_}]" for id_ in padding])
    writer.add_token_types(kinds + [5] * len(padding))
    if tokenizer:
        merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
        writer.add_token_merges([" ".join(merge) for merge in merges])
        writer.add_bos_token_id(tokenizer.bos_token_id)
        writer.add_eos_token_id(tokenizer.eos_token_id)
    for name, tensor in (tensors_of(model, architecture) | (tensors or {})).items():
        writer.add_tensor(name, np.asarray(tensor, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
