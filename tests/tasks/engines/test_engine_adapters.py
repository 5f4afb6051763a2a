"""An adapter gives the model that was trained, or is refused."""

import json

import pytest
import torch
import transformers
from engine_models import IDS, SHAPE, assert_scores, build, make_windows, own_logits
from safetensors.torch import load_file, save_file

from lossbook.store.errors import InputError
from lossbook.tasks.engines.checkpoint import Checkpoint
from lossbook.tasks.engines.transformers.adapter_settings import METHODS
from lossbook.tasks.engines.transformers.engine import Engine
from lossbook.tasks.engines.transformers.load import load_model
from lossbook.tasks.models.locate import IncompleteCheckpointError, locate_model

from input_samples import adapter, checkpoint, put

peft = pytest.importorskip("peft")

NEEDED = {
    "ADALORA": {"total_step": 10, "r": 8},
    "ADAPTION_PROMPT": {"target_modules": "self_attn", "adapter_len": 2, "adapter_layers": 1},
    "BOFT": {"boft_block_size": 4},
    "C3A": {"block_size": 8},
    "FOURIERFT": {"n_frequency": 50, "scaling": 5},
    "IA3": {"feedforward_modules": []},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "OFT": {"r": 0, "oft_block_size": 4},
    "ROAD": {"group_size": 8},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [3, 4, 5]},
    "VBLORA": {"vector_length": 8, "num_vectors": 8},
    "WAVEFT": {"n_frequency": 50},
}
ENDS = ("embed_tokens", "lm_head")


def trained(folder, model, method="LORA", rows=None, **settings):
    if method not in peft.PEFT_TYPE_TO_CONFIG_MAPPING:
        pytest.skip(f"this peft has no {method}")
    model.save_pretrained(folder / "base")
    model = type(model).from_pretrained(folder / "base")
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method]
    usual = {"target_modules": ["q_proj", "o_proj"], "r": 4, "task_type": "CAUSAL_LM"}
    usual = {name: value for name, value in usual.items() if name in kind.__dataclass_fields__}
    adapted = peft.get_peft_model(model, kind(**usual | settings)).eval()
    with torch.no_grad():
        for parameter in adapted.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    adapted.save_pretrained(folder / "adapter")
    return adapted


def load(folder, adapted=True):
    place = Checkpoint("tiny", str(folder / "base"), adapter=str(folder / "adapter") if adapted else None)
    return load_model(place, device="cpu", dtype="float32")


def assert_loads_as(adapted, folder, monkeypatch, rows=IDS):
    """Under another seed, and with the other signs that another device's SVD may give."""
    real = torch.linalg.svd

    def svd(matrix, **options):
        u, s, vh = real(matrix, **options)
        u[..., : s.shape[-1] : 2] *= -1
        vh[..., : s.shape[-1] : 2, :] *= -1
        return u, s, vh

    windows = make_windows((30, 5), ids=rows)
    expected = [own_logits(adapted, window) for window in windows]
    monkeypatch.setattr(torch.linalg, "svd", svd)
    torch.manual_seed(77)
    assert_scores(Engine(load(folder), name="tiny").score(windows), windows, expected, atol=5e-4)


@pytest.mark.parametrize("method", METHODS)
def test_each_method_that_is_accepted_gives_the_trained_model(tmp_path, monkeypatch, method):
    assert_loads_as(trained(tmp_path, build(), method, **NEEDED.get(method, {})), tmp_path, monkeypatch)


@pytest.mark.parametrize(
    "settings",
    [
        *({"init_lora_weights": start} for start in ("pissa", "olora", "eva", "orthogonal", "mica", "nora")),
        *({"bias": "all"}, {"bias": "lora_only"}, {"use_dora": True}, {"layer_replication": [[0, 2], [1, 2]]}),
    ],
    ids=str,
)
@pytest.mark.usefixtures("in_ci")
def test_a_lora_of_any_accepted_kind_gives_the_trained_model(tmp_path, monkeypatch, settings):
    assert_loads_as(trained(tmp_path, build(attention_bias=True), **settings), tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("tied", "settings"),
    [
        (False, {"modules_to_save": ENDS}),
        (True, {"modules_to_save": ENDS}),
        (True, {"modules_to_save": ENDS[:1]}),
        (True, {"modules_to_save": ENDS, "ensure_weight_tying": True}),
        (True, {"trainable_token_indices": (3, IDS + 1)}),
    ],
    ids=str,
)
def test_added_tokens_that_were_saved_in_the_default_way_give_the_trained_model(tmp_path, monkeypatch, tied, settings):
    settings = {name: list(value) if isinstance(value, tuple) else value for name, value in settings.items()}
    adapted = trained(tmp_path, build(tie_word_embeddings=tied), rows=IDS + 4, **settings)
    assert_loads_as(adapted, tmp_path, monkeypatch, IDS + 4)


@pytest.mark.parametrize("whole", [True, False])
def test_a_qwen3_5_lora_is_put_on_the_class_that_it_was_trained_on(tmp_path, monkeypatch, whole):
    text = SHAPE | {"head_dim": 16, "layer_types": ["full_attention"] * 2}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    model = transformers.Qwen3_5ForConditionalGeneration(
        transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    )
    model.save_pretrained(tmp_path / "whole")
    part = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    adapted = trained(tmp_path, model if whole else part)
    model.save_pretrained(tmp_path / "base")
    assert_loads_as(adapted, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    "setting",
    [
        *({"init_lora_weights": start} for start in ("pissa_niter_4", "corda", "astra", "loftq", "lora_ga", "new")),
        *({"peft_type": method} for method in ("PSOFT", "XLORA", "PROMPT_TUNING")),
        {"save_projection": False, "peft_type": "VERA"},
        {"alora_invocation_tokens": [3]},
    ],
    ids=str,
)
def test_an_adapter_whose_files_do_not_give_the_trained_model_is_refused_before_any_look_up(tmp_path, setting):
    path = adapter(tmp_path / "lora", checkpoint(tmp_path / "base")) / "adapter_config.json"
    put(path, json.loads(path.read_text()) | setting)
    name, value = next(iter(setting.items()))
    with pytest.raises(InputError, match=value if isinstance(value, str) else name):
        locate_model("lora", base=tmp_path)


def test_a_whole_model_beside_an_adapter_is_its_base_only_if_the_adapter_says_so(tmp_path):
    folder = adapter(checkpoint(tmp_path / "merged"), checkpoint(tmp_path / "base"))
    with pytest.raises(InputError, match=r"merged.*move the files adapter_\*.*base_model_name_or_path"):
        locate_model("merged", base=tmp_path)
    for name in (".", "merged", folder):
        assert locate_model(str(adapter(folder, name)), base=tmp_path).folder == folder


@pytest.mark.parametrize("file", ["base/model.safetensors", "adapter/adapter_model.safetensors"])
@pytest.mark.parametrize("prefix", ["_orig_mod.", "module."])
def test_names_from_inside_a_wrapper_are_refused_for_that(tmp_path, file, prefix):
    trained(tmp_path, build())
    save_file({prefix + name: one.clone() for name, one in load_file(tmp_path / file).items()}, tmp_path / file)
    with pytest.raises(InputError, match=f"wrapper.*'{prefix}'"):
        load(tmp_path, adapted=file.startswith("adapter"))


@pytest.mark.parametrize("shard", ["__0_0.distcp", "pytorch_model_fsdp_0/__0_0.distcp"])
@pytest.mark.parametrize("has_config", [True, False])
def test_distributed_shards_are_not_taken_for_an_unfinished_checkpoint(tmp_path, shard, has_config):
    folder = checkpoint(tmp_path / "step")
    for name in ["model.safetensors"] if has_config else ["model.safetensors", "config.json"]:
        (folder / name).unlink()
    put(folder / shard, b"shard")
    with pytest.raises(InputError, match="merge-weights") as caught:
        locate_model("step", base=tmp_path)
    assert not isinstance(caught.value, IncompleteCheckpointError)
