import json
import logging
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from engine_models import IDS, SHAPE, assert_scores, build, make_windows, own_logits
from safetensors.torch import load_file, save_file
from transformers.integrations import hub_kernels

from lossbook.store.errors import InputError
from lossbook.tasks.engines.checkpoint import Checkpoint
from lossbook.tasks.engines.scorer import DEFAULT_ENGINE
from lossbook.tasks.engines.transformers.engine import Engine
from lossbook.tasks.engines.transformers.load import load_model
from lossbook.tasks.engines.transformers.quiet import quiet
from lossbook.tasks.models.engines.transformers import engine_spec
from lossbook.tasks.models.locate import locate_model

LAYER = "model.layers.0."


def save(folder, model=None, tensors=None, **changes):
    (model or build()).save_pretrained(folder)
    weights, config = folder / "model.safetensors", folder / "config.json"
    save_file({name: one.clone() for name, one in load_file(weights).items()} | (tensors or {}), weights)
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return folder


def load(folder, **options):
    return load_model(Checkpoint("tiny", str(folder), **options), device="cpu", dtype="float32")


def locate(folder):
    return locate_model(str(folder), base=folder)


def has_plain_key(folder):
    return engine_spec(locate(folder)) == DEFAULT_ENGINE


def assert_same(loaded, original, ids=IDS, lengths=(40, 9, 3)):
    windows = make_windows(lengths, ids=ids)
    expected = [own_logits(original, window) for window in windows]
    engine = Engine(loaded, name="tiny")
    assert_scores(engine.score(windows), windows, expected)
    return engine.details.get("notes", [])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensors": {LAYER + "mlp.up_proj.weight_scale": torch.ones(1)}}, "weight_scale.*quantization_config"),
        ({"tensors": {LAYER + "self_attn.q_proj.bias": torch.ones(32)}}, "q_proj.bias.*attention_bias"),
        ({"tensors": {LAYER + "self_attn.q_norm.weight": torch.ones(8)}}, "q_norm.weight.*model_type"),
        ({"tensors": {LAYER + "mlp.up_proj.lora_A.weight": torch.ones(2, 32)}}, "lora_A"),
        ({"num_hidden_layers": 1}, "9 tensors .*layers.1"),
        ({"scale_emb": 12}, "scale_emb = 12"),
        ({"sliding_window": 8, "auto_map": {"AutoModel": "own.Model"}}, "sliding_window = 8"),
        ({"use_qk_norm": True}, "use_qk_norm = True"),
        ({"rope_parameters": {"factor": 2.0}}, "factor = 2.0"),
        ({"final_logit_softcapping": 3.0}, "final_logit_softcapping"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "attn_factor": 0.9}}, "attn_factor = 0.9"),
    ],
)
def test_what_would_be_ignored_is_named_in_a_refusal(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        load(save(tmp_path, **changes))


@pytest.mark.parametrize("family", ["llama", "granite"])
def test_a_window_that_the_architecture_lacks_is_no_fault_in_itself(tmp_path, family):
    assert locate(save(tmp_path, build(family), sliding_window=40)).unread_window == 40
    assert has_plain_key(tmp_path) and assert_same(load(tmp_path), build(family)) == []


def test_such_a_window_is_refused_only_beyond_its_length(project, cli):
    config = project / "alpha" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"sliding_window": 40}))
    cli("eval", "alpha", "--data", "story.txt", "--length", 40, "--dry-run")
    for command in (("eval", "alpha"), ("compare", "beta", "alpha")):
        assert "sliding_window = 40" in cli.refuses(*command, "--data", "story.txt", "--length", 41)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {}),
        ("qwen3", {"use_qk_norm": True}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 8.0, "high_freq_factor": 4.0}}),
    ],
)
def test_a_setting_that_is_built_in_or_left_over_from_another_scaling_is_no_fault(tmp_path, family, changes):
    assert locate(save(tmp_path, build(family), **changes)).unread_window is None and has_plain_key(tmp_path)
    assert assert_same(load(tmp_path), build(family)) == []


def test_yarns_attn_factor_multiplies_its_attention_scale(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    original = build(rope_parameters=yarn | {"attention_factor": 1.0})
    save(tmp_path, original, rope_parameters=yarn | {"attn_factor": 0.8782488562869419})
    assert "attn_factor" in assert_same(load(tmp_path), original)[0] and not has_plain_key(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "note"),
    [
        ("v_head.summary.weight", {}, "value or reward head"),
        ("vision_tower.patch.weight", {}, "vision or audio tower"),
        ("mtp.fc.weight", {}, "multi-token prediction"),
        ("model.layers.2.eh_proj.weight", {"num_nextn_predict_layers": 1}, "multi-token prediction"),
        (LAYER + "self_attn.q_proj.bias", {}, "all zero"),
        (LAYER + "self_attn.k_scale", {}, "KV cache"),
    ],
)
def test_a_harmless_extra_gets_one_note_and_changes_nothing(tmp_path, name, changes, note):
    save(tmp_path, tensors={name: torch.zeros(4)}, **changes)
    (said,) = [*locate(tmp_path).notes, *assert_same(load(tmp_path), build())]
    assert note in said and name in said
    assert has_plain_key(tmp_path)


def test_old_rotary_buffers_change_nothing_and_get_no_note(tmp_path):
    save(tmp_path, tensors={LAYER + "self_attn.rotary_emb.inv_freq": torch.zeros(4)})
    assert not [*locate(tmp_path).notes, *assert_same(load(tmp_path), build())]
    assert has_plain_key(tmp_path)


@pytest.mark.parametrize(
    "family",
    ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "mixtral", "granite", "opt"],
)
def test_a_clean_checkpoint_has_no_notes_and_the_plain_key(tmp_path, family):
    model = locate(save(tmp_path, build(family)))
    assert not model.notes and not load(tmp_path).load_notes and has_plain_key(tmp_path)


def test_a_warning_of_transformers_becomes_a_note_each_time(tmp_path):
    save(tmp_path, tie_word_embeddings=True)
    for _ in range(2):
        (note,) = assert_same(load(tmp_path), build())
        assert "tie" in note and str(tmp_path) not in note


def test_collecting_warnings_leaves_logging_as_it_was():
    logger = logging.getLogger("transformers")
    before = logger.level, list(logger.handlers), logger.propagate
    with quiet() as heard:
        logger.getChild("x").warning("one")
        warnings.warn("two", stacklevel=1)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(logger.warning, "another thread's")
    assert heard == ["one", "two"] and (logger.level, logger.handlers, logger.propagate) == before


@pytest.fixture
def fp8(tmp_path):
    """An FP8 checkpoint, and the model that its dequantized weights make."""
    model, tensors = build(), {}
    for name, weight in model.state_dict().items():
        if "_proj" in name:
            tensors[name] = (weight / 0.01).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full((len(weight) // 16, weight.shape[1] // 16), 0.01)
            weight.copy_(tensors[name].float() * 0.01)
    save(tmp_path, model, tensors, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    return model


def test_fp8_is_dequantized_and_never_under_the_name_of_its_kernels(tmp_path, fp8):
    assert "fp8 weights were dequantized" in assert_same(load(tmp_path), fp8)[0]
    if not torch.cuda.is_available():
        with pytest.raises(InputError, match=r"cannot run here.*Drop --allow-hub-kernels"):
            load(tmp_path, allow_hub_kernels=True)


def test_no_kernel_is_fetched_from_the_hub_without_leave(tmp_path, monkeypatch):
    fetched, start = [], transformers.LlamaForCausalLM.__init__

    def start_with_a_kernel(self, config):
        hub_kernels.get_kernel("org/kernel")
        start(self, config)

    save(tmp_path / "model")
    monkeypatch.setattr(hub_kernels, "is_kernels_available", lambda: True)
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", lambda name, **_: fetched.append(name), raising=False)
    monkeypatch.setattr(transformers.LlamaForCausalLM, "__init__", start_with_a_kernel)
    with pytest.raises(InputError, match=r"org/kernel from the Hub.*--allow-hub-kernels"):
        load(tmp_path / "model")
    assert not fetched
    load(tmp_path / "model", allow_hub_kernels=True)
    assert fetched == ["org/kernel"]


def test_a_method_that_has_only_hub_kernels_asks_for_leave(tmp_path):
    with pytest.raises(InputError, match=r"fbgemm_fp8 from the Hub.*--allow-hub-kernels"):
        load(save(tmp_path, quantization_config={"quant_method": "fbgemm_fp8"}))


TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
MROPE = {"head_dim": 8, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 1, 1]}}


@pytest.mark.parametrize(
    ("kind", "text", "vision"),
    [
        ("mistral3", {"model_type": "mistral"}, TOWER | {"model_type": "pixtral"}),
        ("qwen2_5_vl", MROPE, QWEN_TOWER),
        ("qwen3_vl", MROPE, QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
        ("smolvlm", {"model_type": "llama"}, TOWER),
        ("gemma3", {"head_dim": 8}, TOWER),
    ],
)
def test_a_vision_language_model_is_scored_on_text(tmp_path, kind, text, vision):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, text_config=SHAPE | text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    files = locate(save(tmp_path, model))
    assert files.context == 64 and "vision" in files.notes[0]
    assert assert_same(load(tmp_path), model) == []
    assert has_plain_key(tmp_path)


def lora(folder, rows, *, tied=False, save_rows=False, **settings):
    peft = pytest.importorskip("peft")
    model = build(tie_word_embeddings=tied)
    save(folder / "base", model)
    model.resize_token_embeddings(rows, mean_resizing=False)
    config = peft.LoraConfig(r=2, init_lora_weights=False, **{"target_modules": ["q_proj"]} | settings)
    adapted = peft.get_peft_model(model, config).eval()
    adapted.save_pretrained(folder / "lora", save_embedding_layers=save_rows)
    return adapted


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (IDS + 5, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (IDS + 5, {"save_rows": True}),
        (IDS + 5, {"save_rows": True, "tied": True}),
        (IDS + 5, {"save_rows": True, "target_modules": ["q_proj", "embed_tokens", "lm_head"]}),
        (IDS + 2, {"tied": True, "trainable_token_indices": [IDS, IDS + 1]}),
        (IDS - 5, {"save_rows": True}),
    ],
)
def test_the_base_of_an_adapter_with_added_tokens_is_resized(tmp_path, rows, settings):
    adapted = lora(tmp_path, rows, **settings)
    notes = assert_same(load(tmp_path / "base", adapter=str(tmp_path / "lora")), adapted, ids=rows)
    assert f"Its base was resized from {IDS} to {rows} token ids." in notes


@pytest.mark.parametrize("settings", [{"modules_to_save": ["embed_tokens"]}, {"target_modules": ["embed_tokens"]}])
def test_added_tokens_whose_rows_were_not_saved_are_refused(tmp_path, settings):
    lora(tmp_path, IDS + 5, **settings)
    with pytest.raises(InputError, match=r"adds 5 tokens .*save_embedding_layers=True"):
        load(tmp_path / "base", adapter=str(tmp_path / "lora"))


def test_an_adapter_with_a_setting_that_would_not_be_applied_is_refused(tmp_path):
    setting = {"use_something_new": True}
    lora(tmp_path, IDS)
    path = tmp_path / "lora" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": "base"}))
    path.write_text(json.dumps(json.loads(path.read_text()) | setting))
    with pytest.raises(InputError, match=next(iter(setting))):
        load(tmp_path / "base", adapter=str(tmp_path / "lora"))


def test_an_adapter_saved_in_its_bases_folder_is_applied_once(tmp_path):
    adapted = lora(tmp_path, IDS)
    adapted.save_pretrained(tmp_path / "base", save_embedding_layers=False)
    assert assert_same(load(tmp_path / "base", adapter=str(tmp_path / "base")), adapted) == []
