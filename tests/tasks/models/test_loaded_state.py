"""What is in memory is keyed by all of its state, and what is loaded is what was hashed."""

import copy
from pathlib import Path

import pytest
import torch
from tokenizers import pre_tokenizers, processors
from transformers import AutoModelForCausalLM

import lossbook
from lossbook.store.hashing import ChangingFileError
from lossbook.tasks.models import loaded
from lossbook.tasks.models.in_memory import model_in_memory, tokenizer_in_memory
from lossbook.tasks.tokenization import load

import tiny


def digest(entered):
    with entered as files:
        return files.digest


def with_bos(tokenizer):
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])


def test_each_setting_of_a_tokenizer_changes_its_key():
    original = tiny.make_tokenizer()
    edits = [
        lambda one: None,
        lambda one: setattr(one, "split_special_tokens", True),
        lambda one: setattr(one.backend_tokenizer, "encode_special_tokens", True),
        lambda one: one.backend_tokenizer.enable_truncation(5),
        lambda one: one.backend_tokenizer.enable_padding(length=5),
        lambda one: setattr(one, "add_bos_token", True),
        lambda one: setattr(one, "bos_token", "</s>"),
        lambda one: setattr(one, "chat_template", "{{ messages }}"),
        lambda one: one.add_tokens(["the cat"]),
        with_bos,
    ]
    digests = []
    for edit in edits * 2:
        edit(tokenizer := copy.deepcopy(original))
        digests.append(digest(tokenizer_in_memory(tokenizer)))
    assert len(set(digests)) == len(edits) and digests[: len(edits)] == digests[len(edits) :]


def test_a_tokenizer_with_code_of_its_own_is_never_a_hit():
    class Whole:
        def pre_tokenize(self, text):
            pass

    patched, custom, derived = (tiny.make_tokenizer() for _ in range(3))
    patched._encode_plus = lambda *_, **__: None
    custom.backend_tokenizer.pre_tokenizer = pre_tokenizers.PreTokenizer.custom(Whole())
    derived.__class__ = type("Mine", (type(derived),), {})
    for tokenizer in (patched, custom, derived):
        assert digest(tokenizer_in_memory(tokenizer)) != digest(tokenizer_in_memory(tokenizer))


def test_calls_that_overlap_can_share_a_tokenizer():
    first = tiny.make_tokenizer()
    second = copy.deepcopy(first)
    (earlier := tokenizer_in_memory(first)).__enter__()
    with tokenizer_in_memory(second) as files:
        earlier.__exit__(None, None, None)
        assert loaded.encoder(files).tokenizer is second
    assert not loaded.in_memory


def test_each_setting_of_a_model_changes_its_key_and_training_does_not(saved_models):
    model = AutoModelForCausalLM.from_pretrained(saved_models / "alpha")
    digests = [digest(model_in_memory(model, "1"))]
    model.train()(torch.tensor([[1, 2]]), labels=torch.tensor([[1, 2]]), output_hidden_states=True).loss.backward()
    assert digests == [digest(model_in_memory(model, "1"))] == [digest(model_in_memory(copy.deepcopy(model), "1"))]
    layer = model.model.layers[0]
    for edit in (
        lambda: model.model.rotary_emb.inv_freq.mul_(2),
        lambda: model.set_attn_implementation("eager"),
        lambda: setattr(layer.self_attn, "scaling", 1.0),
        lambda: setattr(layer.mlp, "act_fn", torch.nn.Tanh()),
        lambda: setattr(layer, "steering", torch.ones(3)),
        lambda: layer.steering.neg_(),
    ):
        edit()
        digests.append(digest(model_in_memory(model, "1")))
    with torch.autocast("cpu"):
        digests.append(digest(model_in_memory(model, "1")))
    assert len(set(digests)) == 8


def test_the_active_adapter_is_in_the_key(saved_models):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(saved_models / "alpha"), config)
    model.add_adapter("other", config)
    first = digest(model_in_memory(model, "1"))
    with model.disable_adapter():
        disabled = digest(model_in_memory(model, "1"))
    assert digest(model_in_memory(model, "1")) == first
    model.set_adapter("other")
    assert len({first, disabled, digest(model_in_memory(model, "1"))}) == 3


def test_autocast_is_keyed_for_a_model_in_memory_and_reaches_no_other(project):
    model, options = AutoModelForCausalLM.from_pretrained("alpha"), {"tokenizer": "alpha", "version": "1"}
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            cast, saved = lossbook.evaluate([model, "alpha"], "story.txt", **options)
            assert torch.is_autocast_enabled("cpu") and torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    plain = lossbook.evaluate(model, "story.txt", **options)
    assert (cast.dtype, saved.dtype, plain.dtype, plain.cached) == ("bfloat16", "float32", "float32", False)
    assert cast.nll_sum != plain.nll_sum == pytest.approx(saved.nll_sum, rel=1e-6)
    assert lossbook.evaluate(model, "story.txt", **options).cached


@pytest.mark.parametrize("restored", ["during the load", "afterwards"])
@pytest.mark.parametrize("name", ["tokenizer.json", "model.safetensors"])
@pytest.mark.usefixtures("in_ci")
def test_files_that_change_as_they_load_are_not_used(project, monkeypatch, name, restored):
    right = lossbook.evaluate("alpha", "story.txt", store="clean").nll_sum
    tiny.make_tokenizer(seed=5, size=300).save_pretrained("beta")
    file, content = Path("alpha", name), Path("alpha", name).read_bytes()
    owner, function = (load, "load_tokenizer") if name == "tokenizer.json" else (loaded, "module")
    real = getattr(owner, function)

    def swapped(*arguments, **options):
        monkeypatch.setattr(owner, function, real)
        file.write_bytes(Path("beta", name).read_bytes())
        found = copy.deepcopy(real(*arguments, **options))
        if restored == "during the load":
            file.write_bytes(content)
        return found

    loaded._encoders.clear()
    monkeypatch.setenv("LOSSBOOK_HOME", str(project / "home"))  # where the tokenizer has never been loaded
    monkeypatch.setattr(owner, function, swapped)
    with lossbook.Session() as session:
        if restored == "afterwards":
            with pytest.raises(lossbook.InputError, match=f"{name} changed during the run"):
                session.evaluate("alpha", "story.txt")
            file.write_bytes(content)
        assert session.evaluate("alpha", "story.txt").nll_sum == pytest.approx(right, rel=1e-6)
    loaded._encoders.clear()
    assert lossbook.evaluate("alpha", "story.txt", store="later").nll_sum == pytest.approx(right, rel=1e-6)


def test_a_template_that_appears_after_the_hashing_is_not_used(project):
    from lossbook.flows.inputs import Inputs
    from lossbook.store.folder import Store

    Path("alpha/chat_template.jinja").unlink()
    files = Inputs(Store.find(), project, {}).tokenizer("alpha")
    Path("alpha/chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(ChangingFileError, match="appeared during the run"):
        loaded.encoder(files)
