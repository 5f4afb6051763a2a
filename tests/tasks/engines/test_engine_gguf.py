import contextlib
import math
import re
import subprocess
import sys
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from engine_models import build, make_windows, own_logits

from lossbook.store.errors import InputError
from lossbook.tasks.engines.checkpoint import Checkpoint
from lossbook.tasks.engines.gguf_reader import Reader
from lossbook.tasks.engines.transformers.engine import Engine
from lossbook.tasks.engines.transformers.gguf import load as gguf_load
from lossbook.tasks.engines.transformers.gguf.settings import UnsupportedError, settings_of
from lossbook.tasks.engines.transformers.gguf.weights import state_dict
from lossbook.tasks.engines.transformers.load import load_model
from lossbook.tasks.models.locate import locate_model

import tiny
from gguf_models import write_gguf

SHORT = {"original_max_position_embeddings": 16}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


def gemma3(layers, **settings):
    kinds = ["full_attention" if layer % 6 == 5 else "sliding_attention" for layer in range(layers)]
    ropes = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    }
    return {"num_hidden_layers": layers, "layer_types": kinds, "rope_parameters": ropes, "head_dim": 16} | settings


# The family, its settings, and whether transformers alone loads it right.
CASES = {
    "llama": ("llama", rope("default"), True),
    "llama 3": ("llama", rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT), False),
    "linear": ("llama", rope("linear", factor=4.0), False),
    "yarn": ("llama", rope("yarn", factor=4.0, beta_fast=4.0, truncate=False, **SHORT), False),
    "dynamic": ("llama", rope("dynamic", factor=2.0), True),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, False),
    "mixtral": ("mixtral", {"head_dim": 8}, False),
    "granite": ("granite", {"head_dim": 8}, False),
    "qwen2": ("qwen2", {}, True),
    "qwen2 yarn": ("qwen2", rope("yarn", factor=4.0, **SHORT), False),
    "qwen3": ("qwen3", {"head_dim": 16}, True),
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 8, "attn_logit_softcapping": 2.0}, False),
    "gemma3": ("gemma3_text", gemma3(6, query_pre_attn_scalar=16, final_logit_softcapping=5.0), False),
    "gemma3 27B": ("gemma3_text", gemma3(62, query_pre_attn_scalar=8, initializer_range=0.05), False),
}


def load(path, **options):
    return load_model(Checkpoint("tiny", str(path.parent), path.name), device="cpu", dtype="float32", **options)


def largest_kl(original, loaded):
    (window,) = make_windows([48])
    p, q = (own_logits(model, window).log_softmax(-1) for model in (original, loaded))
    return float((p.exp() * (p - q)).sum(-1).max())


@pytest.mark.parametrize(("family", "settings", "right_before"), CASES.values(), ids=CASES)
def test_an_f32_file_is_its_original(tmp_path, family, settings, right_before):
    original = build(family, **settings)
    path = write_gguf(tmp_path / "tiny.gguf", original)
    assert largest_kl(original, load(path)) < 1e-6
    assert locate_model(path.name, base=tmp_path).accounted is right_before


def test_a_granite_4_from_the_converter_is_its_original(tmp_path, converter):
    from sentencepiece import SentencePieceTrainer

    scales = {"attention_multiplier": 0.2, "embedding_multiplier": 3, "residual_multiplier": 0.6, "logits_scaling": 2}
    dense = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 48, "mamba_n_heads": 4}
    attention = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "attention_bias": True}
    original = build("granitemoehybrid", tie_word_embeddings=True, **scales, **dense, **attention, **rope("default"))
    original.save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("full_attention", "attention"))  # as on the Hub

    # The converter knows no tiny BPE tokenizer.
    lines = iter(tiny.prose(200).splitlines())
    SentencePieceTrainer.train(sentence_iterator=lines, model_prefix=tmp_path / "tokenizer", model_type="char")
    arguments = [tmp_path, "--outtype", "f32", "--outfile", tmp_path / "tiny.gguf"]
    subprocess.run([sys.executable, converter, *arguments], check=True)
    assert largest_kl(original, load(tmp_path / "tiny.gguf")) < 1e-6


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rope.scaling.finetuned": False}, "rope.scaling.finetuned = False"),
        ({"attention.head_count_kv": [2, 0]}, "differ from layer to layer"),
        ({"expert_count": 4}, "expert_count = 4"),
        ({"logit_scale": None}, "lacks the key granite.logit_scale"),
    ],
)
def test_a_granite_that_would_be_another_model_is_refused(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        load(write_gguf(tmp_path / "tiny.gguf", build("granite", head_dim=8), keys=keys))


def test_scaled_frequencies_last_through_the_engines_shortcuts(tmp_path):
    original = build("llama", **CASES["llama 3"][1])
    reference, windows = Engine(original, name="original", owned=False), make_windows()
    engine = Engine(load(write_gguf(tmp_path / "tiny.gguf", original)), name="tiny")
    assert engine.details["packed"] and "notes" not in engine.details
    assert max(losses.kl.max() for losses in engine.compare_live(windows, reference, shared=211)) < 1e-5


def test_longrope_factors_are_applied(tmp_path):
    factors = {"long_factor": [1.0, 2.0, 3.0, 4.0], "short_factor": [1.0, 1.1, 1.2, 1.3]}
    original = build("llama", **rope("longrope", factor=4.0, **factors, **SHORT))
    keys = {"rope.scaling.original_context_length": 16, "rope.scaling.attn_factor": math.sqrt(1.5)}
    tensors = {f"rope_factors_{kind}.weight": factors[f"{kind}_factor"] for kind in ("long", "short")}
    assert largest_kl(original, load(write_gguf(tmp_path / "tiny.gguf", original, keys=keys, tensors=tensors))) < 1e-6


def test_a_file_with_only_the_essential_keys_and_some_biases_is_its_original(tmp_path):
    original = build(num_key_value_heads=4, attention_bias=True)
    for layer in original.model.layers:
        layer.self_attn.o_proj.bias = None
    optional = "attention.head_count_kv attention.key_length attention.value_length rope.dimension_count rope.freq_base"
    path = write_gguf(tmp_path / "tiny.gguf", original, keys=dict.fromkeys([*optional.split(), "vocab_size"]))
    assert largest_kl(original, load(path)) < 1e-6


def test_keys_that_llama_cpp_does_not_apply_are_no_fault(tmp_path):
    reader = Reader(write_gguf(tmp_path / "tiny.gguf", build(), keys={"attention.sliding_window": 8}))
    remarks = {"quantize.imatrix.chunks_count": 125, "uploader.revision": 2, "split.count": 0}
    remarks["llama.expert_shared_feed_forward_length"] = 0
    found = settings_of(reader.settings() | remarks, [tensor.name for tensor in reader.tensors])
    assert (found.corrected, found.unread_window) == (False, 8)
    assert locate_model("tiny.gguf", base=tmp_path).unread_window == 8


def test_qwen35s_joined_and_reordered_tensors_are_put_back():
    sizes = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 1}
    model = build("qwen3_5_text", **sizes, linear_value_head_dim=1, layer_types=["linear_attention", "full_attention"])
    rows = np.arange(12, dtype=np.float32)[:, None].repeat(32, 1)  # q q k k, then four values and four gates
    joined = SimpleNamespace(name="blk.0.attn_qkv_gate.weight", data=rows, tensor_type=gguf.GGMLQuantizationType.F32)
    state = state_dict([joined], "qwen35", model, torch.float32)
    assert {name.split(".")[-2]: tensor[:, 0].tolist() for name, tensor in state.items()} == {
        "in_proj_qkv": [0, 1, 2, 3, 4, 6, 5, 7],
        "in_proj_z": [8, 10, 9, 11],
    }


YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keys": {"logit_scale": 0.5}}, "logit_scale = 0.5"),
        ({"tensors": {"blk.0.ffn_gate_inp.weight": np.ones((4, 32))}}, "blk.0.ffn_gate_inp.weight"),
        ({"keys": {"rope.dimension_count": 4}}, "rope.dimension_count = 4"),
        ({"keys": {"rope.scaling.type": "longrope"}}, "rope.scaling.type = 'longrope'"),
        ({"keys": {"rope.scaling.attn_factor": 2.0}}, "rope.scaling.attn_factor"),
        ({"keys": YARN | {"rope.scaling.yarn_log_multiplier": 0.1}}, "yarn_log_multiplier"),
        ({"keys": YARN | {"rope.scaling.yarn_attn_factor": 0.9}}, "yarn_attn_factor"),
        ({"keys": {"block_count": None}}, "lacks the key llama.block_count"),
        ({"keys": {"block_count": 1}}, "9 tensors .*blk.1.attn_k.weight"),
        ({"keys": {"block_count": 3}}, "weights are missing"),
        ({"tensors": {"blk.0.attn_q_norm.weight": np.ones(8)}}, "blk.0.attn_q_norm.weight"),
        ({"tensors": {"output.bias": np.ones(211)}}, "output.bias"),
        ({"tensors": {"blk.0.ffn_up.scale": np.ones(1)}}, "blk.0.ffn_up.scale"),
    ],
)
def test_what_would_not_be_applied_is_named_in_a_refusal(tmp_path, changes, message):
    path = write_gguf(tmp_path / "tiny.gguf", build(), **changes)
    with pytest.raises(InputError, match=message):
        load(path)
    assert re.search("missing|ffn_gate_inp", message) or locate_model(path.name, base=tmp_path).accounted is False


@pytest.mark.parametrize("case", ["yarn", "qwen3", "gemma3"])
def test_no_key_of_llama_cpps_is_dropped_without_a_refusal(tmp_path, case):
    reader = Reader(write_gguf(tmp_path / "tiny.gguf", build(CASES[case][0], **CASES[case][1])))
    values, tensors = reader.settings(), [tensor.name for tensor in reader.tensors]
    groups = [group for group in vars(gguf.Keys).values() if isinstance(group, type)]
    keys = {key for group in groups for key in vars(group).values() if isinstance(key, str) and "{arch}" in key}
    name, dropped = values["general.architecture"], set()
    for key in {key.replace("{arch}", name) for key in keys} - set(values):
        with contextlib.suppress(UnsupportedError):
            if settings_of(values | {key: 3}, tensors) == settings_of(values, tensors):
                dropped.add(key.removeprefix(f"{name}."))
    # Whether it is causal is checked earlier, and the vocabulary's size is that of the embeddings.
    idle = r"attention.(causal|layer_norm_epsilon)|vocab_size|pooling_type|tensor_data_layout|rope.scaling.finetuned"
    unscaled = r"rope.scaling.(yarn_.*|original_context_length)"
    overridden = "rope.scale_linear|expert_used_count"  # by the factor, and by having no experts
    assert len(keys) > 100
    assert not [key for key in dropped if not re.fullmatch(f"{idle}|{overridden}|{unscaled}", key)]
    assert case != "yarn" or not [key for key in dropped if re.fullmatch(unscaled, key)]


def test_a_tower_in_the_file_gets_a_note(tmp_path):
    path = write_gguf(tmp_path / "tiny.gguf", build(), keys={"vision.block_count": 1}, tensors={"v.patch.weight": [1]})
    files = locate_model(path.name, base=tmp_path)
    assert files.accounted and "v.patch.weight" in files.notes[0] and largest_kl(build(), load(path)) < 1e-6


def test_a_file_of_the_same_name_in_the_working_folder_is_not_the_one_loaded(tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    write_gguf(tmp_path / "tiny.gguf", build(seed=1))
    (tmp_path / "other" / "adapter_config.json").write_text('{"peft_type": "LORA", "base_model_name_or_path": "."}')
    monkeypatch.chdir(tmp_path)
    assert largest_kl(build(), load(write_gguf(tmp_path / "other" / "tiny.gguf", build()))) < 1e-6


def test_a_file_too_large_once_dequantized_is_refused_before_it_is_read(tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "tiny.gguf", build())
    monkeypatch.setattr(gguf, "dequantize", None)
    with pytest.raises(InputError, match=r"needs 0\.11 MiB .*0\.05 MiB is what --max-memory allows"):
        load(path, max_memory={"cpu": "50KiB"})
    monkeypatch.setattr(gguf_load, "free_memory", lambda: 100_000)
    with pytest.raises(InputError, match=r"once dequantized to float32, and 0\.10 MiB .*--dtype bfloat16.*llama\.cpp"):
        load(path)


def test_our_reader_gives_the_fields_of_the_package_s_own(tmp_path):
    keys = {"numbers": [1.5, 2.5], "words": ["", "é"], "nested": [[1], [2, 3]]}
    path = write_gguf(tmp_path / "tiny.gguf", build(), tokenizer=tiny.make_tokenizer(), keys=keys)

    def described(reader):
        parts = {key: [(part.dtype, part.tolist()) for part in one.parts] for key, one in reader.fields.items()}
        return parts, [(one.offset, one.data, one.types) for one in reader.fields.values()], reader.data_offset

    assert described(Reader(path)) == described(gguf.GGUFReader(path))
