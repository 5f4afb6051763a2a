"""The GGUF architectures that can be scored, with every tensor and key that each may have. It imports nothing heavy.

transformers skips the keys that it does not know, so whatever is not listed here is refused.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Architecture:
    tensors: str
    """Names without `blk.N.` and `.weight`, with spaces between. `name+` may have a bias too."""
    keys: str = ""
    """Beside the common ones: keys that transformers reads, or that `settings.py` has code for."""
    sizes: Mapping[str, str] = field(default_factory=dict)
    """Keys that transformers drops, and their config fields. Left out, they would make a tensor's shape wrong."""
    rope: bool = True
    rope_base: float | None = None
    """What transformers takes whatever the file says, if it does not read `rope.freq_base`."""
    rotary_share: float | None = None
    """Where RoPE may turn only a part of each head: the part that transformers takes whatever the file says."""
    has_reader: bool = True
    """Whether transformers reads any of its keys. If not, `settings.py` gives the whole config."""


COMMON_KEYS = (
    "block_count context_length embedding_length feed_forward_length vocab_size attention.causal attention.head_count "
    "attention.head_count_kv attention.key_length attention.value_length attention.layer_norm_epsilon "
    "attention.layer_norm_rms_epsilon attention.sliding_window pooling_type tensor_data_layout"
)
ROPE_KEYS = (
    "rope.dimension_count rope.freq_base rope.scale_linear rope.scaling.type rope.scaling.factor "
    "rope.scaling.original_context_length rope.scaling.finetuned rope.scaling.attn_factor rope.scaling.yarn_truncate "
    "rope.scaling.yarn_attn_factor rope.scaling.yarn_beta_fast rope.scaling.yarn_beta_slow"
)
# Keys that change nothing at this value.
NEUTRAL = {
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "nextn_predict_layers": 0,
    "rope.scaling.yarn_ext_factor": 1,
    "ssm.dt_b_c_rms": False,
}

_ENDS = "token_embd output output_norm"
_ATTENTION = "attn_norm attn_q attn_k attn_v attn_output"
_QKV_BIASES = "attn_q+ attn_k+ attn_v+"
_QK_NORMS = "attn_q_norm attn_k_norm"
_MLP = "ffn_gate ffn_up ffn_down"
_DENSE = f"{_ENDS} {_ATTENTION} ffn_norm {_MLP}"
_EXPERTS = "ffn_gate_inp ffn_gate_exps ffn_up_exps ffn_gate_up_exps ffn_down_exps"
_SHARED_EXPERT = "ffn_gate_inp_shexp ffn_gate_shexp ffn_up_shexp ffn_down_shexp"
_LAYER_NORMS = "output_norm+ attn_norm+ ffn_norm+"
_GPT = f"{_ENDS} {_LAYER_NORMS} attn_qkv+ attn_output+ ffn_up+ ffn_down+"
_LONG_ROPE = "rope_factors_long rope_factors_short"
_GEMMA = f"{_DENSE} post_attention_norm post_ffw_norm"
_QWEN35 = (
    f"{_ENDS} {_ATTENTION} {_QK_NORMS} post_attention_norm attn_qkv attn_gate ssm_a ssm_alpha ssm_beta ssm_conv1d "
    "ssm_dt+ ssm_norm ssm_out attn_qkv_gate ssm_beta_alpha"
)
_GEMMA_KEYS = "attention.sliding_window_pattern final_logit_softcapping rope.freq_base_swa"
_SSM_KEYS = "ssm.conv_kernel ssm.inner_size ssm.state_size ssm.time_step_rank"
_QWEN35_KEYS = (
    f"{_SSM_KEYS} ssm.group_count full_attention_interval attention.recurrent_layers rope.dimension_sections "
    "rope.dimension_count nextn_predict_layers"
)
_EXPERT_KEYS = "expert_count expert_used_count expert_feed_forward_length"
_EXPERT_WIDTH = {"expert_feed_forward_length": "moe_intermediate_size"}
_LLAMA = f"{_DENSE} {_QKV_BIASES} attn_output+ ffn_gate+ ffn_up+ ffn_down+ rope_freqs"
# The converter writes these for a Granite 4 without Mamba layers or experts too, and llama.cpp passes over them.
_IDLE_IN_GRANITE = f"{_SSM_KEYS} ssm.group_count expert_shared_feed_forward_length"

LIKE_LLAMA = ("llama", "granite")  # in their optional biases, and in the order of q's and k's rows
ARCHITECTURES = {
    "llama": Architecture(tensors=f"{_LLAMA} {_LONG_ROPE} {_EXPERTS}", keys="expert_count expert_used_count"),
    "granite": Architecture(
        tensors=_LLAMA,
        keys=f"attention.scale embedding_scale residual_scale logit_scale {_IDLE_IN_GRANITE}",
        has_reader=False,
    ),
    "qwen2": Architecture(tensors=f"{_DENSE} {_QKV_BIASES}"),
    "qwen3": Architecture(tensors=f"{_DENSE} {_QK_NORMS}"),
    "qwen2moe": Architecture(
        tensors=f"{_ENDS} {_ATTENTION} {_QKV_BIASES} ffn_norm {_EXPERTS} {_SHARED_EXPERT}",
        keys=_EXPERT_KEYS,
        sizes=_EXPERT_WIDTH | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"},
    ),
    "qwen3moe": Architecture(
        tensors=f"{_ENDS} {_ATTENTION} {_QK_NORMS} ffn_norm {_EXPERTS}", keys=_EXPERT_KEYS, sizes=_EXPERT_WIDTH
    ),
    "qwen35": Architecture(tensors=f"{_QWEN35} {_MLP}", keys=_QWEN35_KEYS),
    "qwen35moe": Architecture(
        tensors=f"{_QWEN35} {_EXPERTS} {_SHARED_EXPERT}",
        keys=f"{_QWEN35_KEYS} {_EXPERT_KEYS} expert_shared_feed_forward_length",
    ),
    "gemma2": Architecture(tensors=_GEMMA, keys=f"{_GEMMA_KEYS} attn_logit_softcapping"),
    "gemma3": Architecture(tensors=f"{_GEMMA} {_QK_NORMS}", keys=_GEMMA_KEYS),
    "gemma4": Architecture(
        tensors=f"{_GEMMA} {_QK_NORMS} rope_freqs layer_output_scale inp_gate proj post_norm per_layer_token_embd "
        "per_layer_model_proj per_layer_proj_norm",
        keys=f"{_GEMMA_KEYS} attention.shared_kv_layers embedding_length_per_layer_input attention.key_length_swa "
        "attention.value_length_swa rope.dimension_count_swa",
    ),
    "phi3": Architecture(
        tensors=f"{_ENDS} attn_norm attn_qkv attn_output ffn_norm ffn_up ffn_down {_LONG_ROPE}",
        rotary_share=1.0,
    ),
    "stablelm": Architecture(
        tensors=f"{_DENSE} {_LAYER_NORMS} {_QKV_BIASES}",
        keys="use_parallel_residual",  # llama.cpp and transformers both go by whether there is an ffn_norm
        rope_base=10_000.0,
        rotary_share=0.25,
    ),
    "starcoder2": Architecture(
        tensors=f"{_ENDS} {_LAYER_NORMS} {_QKV_BIASES} attn_output+ ffn_up+ ffn_down+", rope_base=10_000.0
    ),
    "nemotron": Architecture(tensors=f"{_ENDS} {_ATTENTION} {_LAYER_NORMS} ffn_up ffn_down", rotary_share=0.5),
    "minimax-m2": Architecture(
        tensors=f"{_ENDS} {_ATTENTION} {_QK_NORMS} ffn_norm {_EXPERTS} exp_probs_b+",
        keys=f"{_EXPERT_KEYS} expert_gating_func rope.dimension_count",
    ),
    "lfm2": Architecture(
        tensors=f"{_DENSE} {_QK_NORMS} token_embd_norm shortconv.conv+ shortconv.in_proj+ shortconv.out_proj+",
        keys="shortconv.l_cache",
    ),
    "gpt2": Architecture(
        tensors=f"{_GPT} position_embd",
        sizes={"context_length": "n_positions", "feed_forward_length": "n_inner"},
        rope=False,
    ),
    "falcon": Architecture(
        tensors=f"{_ENDS} output_norm+ attn_norm+ attn_qkv attn_output ffn_up ffn_down",
        rope_base=10_000.0,
    ),
    "bloom": Architecture(tensors=f"{_GPT} token_embd_norm+", rope=False),
    "mamba": Architecture(
        tensors=f"{_ENDS} attn_norm ssm_in ssm_conv1d+ ssm_x ssm_dt+ ssm_a ssm_d ssm_out", keys=_SSM_KEYS, rope=False
    ),
}
