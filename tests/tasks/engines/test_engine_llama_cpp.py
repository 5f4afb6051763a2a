"""The llama.cpp engine by itself, with the real binding, against transformers on the same weights."""

import os
import signal
import subprocess

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from lossbook.store.errors import InputError, LossbookError
from lossbook.tasks.engines.llama_cpp.engine import LlamaEngine, notes_of
from lossbook.tasks.engines.scorer import NonFiniteLossError, UnusableModelError, Window
from lossbook.tasks.engines.transformers.engine import Engine, Shortcut
from lossbook.tasks.engines.transformers.head import Head
from lossbook.tasks.engines.transformers.head_file import load_head, save_head
from lossbook.tasks.models.engines.llama_cpp import llama_spec

import tiny
from gguf_models import write_gguf

IDS = 352  # 32 more than the tokenizer has
EXACT = {"kv_type": "f32", "flash_attention": False}


def model_of(seed, **config):
    torch.manual_seed(seed)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    shape |= {"vocab_size": IDS, "max_position_embeddings": 2048, "initializer_range": 0.1}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **shape | config)).eval()


@pytest.fixture
def run(compiled, tmp_path):
    tokenizer = tiny.make_tokenizer()

    def start(model, threads=1, tensors=None, keys=None, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
        write_gguf(path, model, tokenizer=tokenizer, tensors=tensors, keys=keys)
        return LlamaEngine([path], dict(llama_spec(options, "cpu").settings), name="tiny", threads=threads)

    return start


def window(length, share=1.0):
    rng = np.random.default_rng(length)
    scored = rng.random(length) < share
    scored[0], scored[-1] = False, True
    return Window(rng.integers(0, 320, length), scored)


# More rows than are read at once; one token; micro-batches with no output; a last micro-batch of one token.
WINDOWS = [window(1100), window(2), window(300, 0.01), window(130, 0.5)]


def assert_close(ours, theirs, names):
    for a, b in zip(ours, theirs, strict=True):
        for name in names:
            np.testing.assert_allclose(getattr(a, name), getattr(b, name), atol=2e-3)


@pytest.mark.parametrize("trim", [None, 320])
def test_either_engine_on_either_side_gives_what_transformers_gives(run, trim):
    models = model_of(0), model_of(1, vocab_size=IDS + 32)
    ours, other = (run(model, **EXACT) for model in models)
    model, reference = (Engine(one, name="tiny", owned=False) for one in models)
    plain, how = Engine(models[0], name="tiny", owned=False, allowed=Shortcut.NONE), {"shared": 320, "vocabulary": trim}
    expected = list(model.compare_live(WINDOWS, reference, **how))
    assert expected[0].kl.mean() > 0.1
    assert_close(ours.score(WINDOWS, vocabulary=trim), expected, ["nll", "entropy", "top"])
    states = [losses.hidden for losses in reference.score(WINDOWS, keep_hidden=True)]
    for found in (
        ours.compare(zip(WINDOWS, states, strict=True), reference.head, **how),
        ours.compare_live(WINDOWS, reference, **how),
        ours.compare_live(WINDOWS, other, **how),
        model.compare_live(WINDOWS, other, **how),
        plain.compare_live(WINDOWS, other, **how),
    ):
        assert_close(found, expected, ["nll", "entropy", "kl", "same_top", "delta_p"])
    assert not any(losses.kl.any() for losses in ours.compare_live(WINDOWS, ours, **how))


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q6_K", "IQ4_XS"])
def test_a_reference_s_states_and_head_give_the_kl_of_running_it_again(run, programs, tmp_path, kind):
    other = run(model_of(1))
    run(model_of(0, hidden_size=256, num_hidden_layers=1, tie_word_embeddings=kind == "Q8_0"))
    types = ["--output-tensor-type", kind, "--token-embedding-type", kind]
    files = [tmp_path / "1.gguf", tmp_path / "made.gguf"]
    subprocess.run([programs / "llama-quantize", *types, *files, "Q8_0"], check=True, capture_output=True)
    reference = LlamaEngine(files[1:], dict(llama_spec({}, "cpu").settings), name="tiny", threads=1)

    save_head(reference.head, None, tmp_path / "head")
    kept = list(reference.score(WINDOWS, keep_hidden=True))
    pairs = zip(WINDOWS, (losses.hidden for losses in kept), strict=True)
    cached = other.compare(pairs, load_head(tmp_path / "head", None, device="cpu"), shared=320)
    for ours, live in zip(cached, other.compare_live(WINDOWS, reference, shared=320), strict=True):
        np.testing.assert_allclose(ours.kl, live.kl, atol=2e-5)
    for with_states, without in zip(kept, reference.score(WINDOWS), strict=True):
        np.testing.assert_array_equal(with_states.nll, without.nll)


def test_a_head_that_does_not_give_llama_cpp_s_logits_is_not_used(run, monkeypatch):
    assert run(model_of(0)).head is not None
    monkeypatch.setattr("lossbook.tasks.engines.llama_cpp.head.rounded", lambda states, _: states.half().float())
    assert run(model_of(0)).head is None


def test_neither_threads_nor_other_windows_change_a_loss(run):
    windows = [window(642), *WINDOWS]  # its last micro-batch is one token, after more than 512
    one, three = (run(model_of(0), threads) for threads in (1, 3))
    for a, b in zip(one.score(windows), list(three.score(windows[::-1]))[::-1], strict=True):
        np.testing.assert_array_equal(a.nll, b.nll)


def test_all_gpu_layers_and_a_mapped_file_load(run, tmp_path):
    usual = next(run(model_of(0)).score([window(20)]))
    settings = dict(llama_spec({"repack": False}, "cpu").settings) | {"gpu_layers": "all"}
    other = next(LlamaEngine([tmp_path / "0.gguf"], settings, name="tiny", threads=1).score([window(20)]))
    np.testing.assert_allclose(other.nll, usual.nll, atol=0.01)


def test_longrope_takes_its_factors_by_the_window_alone(run):
    factors = {"rope_factors_short.weight": np.ones(16), "rope_factors_long.weight": np.full(16, 4.0)}
    keys = {"rope.scaling.type": "longrope", "rope.scaling.original_context_length": 256}
    short, long, _, again = run(model_of(0), tensors=factors, keys=keys).score(
        [window(100), window(600)] + [window(100)] * 2
    )
    unscaled = list(run(model_of(0)).score([window(100), window(600)]))
    np.testing.assert_array_equal(short.nll, again.nll)
    np.testing.assert_array_equal(short.nll, unscaled[0].nll)
    assert abs(long.nll - unscaled[1].nll).max() > 0.01


def test_a_quantized_cache_costs_more_than_the_default(run):
    exact = run(model_of(0), **EXACT)
    kl = [
        next(run(model_of(0), **options).compare_live([window(100)], exact, shared=IDS)).kl.mean()
        for options in ({}, {"kv_type": "q4_0", "k_type": "f16"}, {"kv_type": "q4_0"})
    ]
    assert kl[0] < 1e-5 < kl[1] < kl[2]


def test_nan_and_foreign_ids_are_refused(run):
    embeddings = model_of(0).model.embed_tokens.weight.detach().numpy()
    embeddings[330] = np.nan
    engine = run(model_of(0), tensors={"token_embd.weight": embeddings})
    with pytest.raises(NonFiniteLossError) as caught:
        list(engine.score([window(5), Window(np.array([330, 1]), np.array([False, True]))]))
    assert caught.value.window == 1
    with pytest.raises(UnusableModelError, match="has 352 token ids, but the data has id 352"):
        list(engine.score([Window(np.array([IDS, 1]), np.array([False, True]))]))
    assert next(engine.score([window(5)])).is_finite


def test_a_refusal_ends_with_the_log_and_nothing_is_spilled(run, capfd):
    with pytest.raises(InputError, match=r"(?s)could not run tiny.*Its log ends.*blk\.2\.attn_norm"):
        run(model_of(0), keys={"block_count": 3})
    with pytest.raises(InputError, match=r"(?is)Its log ends.*flash_attn"):
        list(run(model_of(0), kv_type="q8_0", flash_attention=False).score(WINDOWS))
    assert capfd.readouterr() == ("", "")


def test_an_abort_is_an_error_and_no_process_outlives_its_engine(run):
    before = set(psutil.Process().children())
    engine = run(model_of(0))
    (child,) = set(psutil.Process().children()) - before
    os.kill(child.pid, signal.SIGABRT)
    with pytest.raises(LossbookError, match=r"stopped by a signal \(Abort"):
        list(engine.score(WINDOWS))
    assert not engine.is_running
    engine = run(model_of(0))
    list(engine.score([window(5)]))
    del engine
    assert set(psutil.Process().children()) <= before


def test_only_warnings_about_the_result_become_notes():
    unused = [f"model has unused tensor blk.9.{name}.weight (size = 8 bytes) -- ignoring" for name in "ab"]
    others = ["load: special_eos_id is not in special_eog_ids", "load:", "llama_context: Flash Attention not supported"]
    assert notes_of([*unused, *others]) == [
        "llama.cpp warns: llama_context: Flash Attention not supported",
        "llama.cpp leaves out 2 of its tensors, such as blk.9.a.weight.",
    ]


def test_a_head_that_stays_as_stored_gives_the_same_logits(tmp_path):
    from safetensors.torch import save_file

    from lossbook.tasks.engines.checkpoint import Checkpoint

    weight, hidden, checkpoint = torch.randn(40, 8).bfloat16(), torch.randn(5, 8), Checkpoint("tiny", str(tmp_path))
    save_file({"lm_head.weight": weight}, tmp_path / "model.safetensors")
    save_head(wide := Head(weight.float(), torch.randn(40)), checkpoint, tmp_path / "head")
    narrow = load_head(tmp_path / "head", checkpoint, device="cpu")
    assert narrow.weight.dtype == torch.bfloat16
    assert torch.equal(wide.logits(hidden).whole(), narrow.logits(hidden).whole())
