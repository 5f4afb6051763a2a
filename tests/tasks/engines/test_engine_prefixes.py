"""Windows that start alike have that start computed once, and the losses that each would have alone."""

import functools
import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from engine_models import IDS, assert_scores, build, make_chats, own_logits
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from lossbook.store.errors import InputError
from lossbook.tasks.engines.scorer import Window
from lossbook.tasks.engines.transformers import attention, prefixes, schedule, shortcuts
from lossbook.tasks.engines.transformers.batches import Batch, Limits
from lossbook.tasks.engines.transformers.body import Body
from lossbook.tasks.engines.transformers.engine import Engine, Shortcut
from lossbook.tasks.engines.transformers.self_check import SelfCheck

LONGROPE = {"original_max_position_embeddings": 36, "short_factor": [1.0] * 4, "long_factor": [7.0] * 4}
ROPE = {"rope_theta": 100.0, "factor": 4.0}
# The last three change their behaviour at 36 tokens, which some windows are longer than.
MODELS = {
    "llama": ("llama", {}),
    "gpt2": ("gpt2", {}),
    "mixtral": ("mixtral", {}),
    "sliding window": ("gemma3_text", {"sliding_window": 36}),
    "longrope": ("llama", {"rope_parameters": ROPE | LONGROPE | {"rope_type": "longrope"}}),
    "dynamic": ("llama", {"rope_parameters": ROPE | {"rope_type": "dynamic"}, "max_position_embeddings": 36}),
}


@st.composite
def related_windows(draw):
    """Each starts as an earlier one does, for any length, so that some are nested and some are equal."""
    rng, windows = np.random.default_rng(draw(st.integers(0, 1000))), []
    for _ in range(draw(st.integers(2, 10))):
        ids = rng.integers(0, IDS, 64 - draw(st.integers(0, 62)))
        if windows:
            start = draw(st.sampled_from(windows)).ids[: min(len(ids), 64 - draw(st.integers(0, 64)))]
            ids[: len(start)] = start
        scored = rng.random(len(ids)) < draw(st.sampled_from([0.1, 0.5, 1]))
        scored[0], scored[draw(st.sampled_from([-1, 1]))] = False, True
        windows.append(Window(ids, scored))
    return draw(st.permutations(windows))


@functools.cache
def engine_of(kind, allowed, seed=0):
    family, config = MODELS[kind]
    return Engine(build(family, seed, **config), name=kind, allowed=allowed)


def rows_fed(model, most=np.inf):
    """The tokens of each forward pass from now on. More than `most` run out of memory."""
    sizes = []

    def note(_, inputs):
        if inputs[0].numel() > most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        sizes.append(inputs[0].numel())

    model.get_input_embeddings().register_forward_pre_hook(note)
    return sizes


def tokens_fed(model, windows, most=np.inf, **options):
    expected = [own_logits(model, window) for window in windows]
    engine = Engine(model, name="tiny", **options)
    sizes = rows_fed(model, most)
    assert_scores(engine.score(windows), windows, expected)
    return sizes


def quantized(x, dim):
    scale = x.abs().amax(dim, keepdim=True).clamp(min=1e-9) / 127
    return (x / scale).round() * scale


def distinct_prefixes(windows):
    return len({tuple(window.ids[: end + 1]) for window in windows for end in range(window.fed)})


@pytest.mark.parametrize("kind", MODELS)
@settings(max_examples=8)
@given(related_windows(), st.sampled_from([4096, 60, 5]), st.sampled_from([256, 7]))
def test_scores_states_and_divergences_are_those_of_the_plain_path(kind, windows, budget, queries):
    ours, theirs = (engine_of(kind, Shortcut.ALL, seed) for seed in (0, 1))
    plain, plain_theirs = (engine_of(kind, Shortcut.NONE, seed) for seed in (0, 1))
    assert ours.details["shared_prefixes"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "QUERIES_AT_ONCE", queries)
        patch.setattr(ours, "_schedule", replace(ours._schedule, shared_budget=budget))
        states = [losses.hidden for losses in theirs.score(windows, keep_hidden=True)]
        found = list(ours.compare(zip(windows, states, strict=True), theirs.head, shared=IDS))
    for losses, expected in zip(found, plain.compare_live(windows, plain_theirs, shared=IDS), strict=True):
        for field in ("nll", "entropy", "kl", "delta_p"):
            np.testing.assert_allclose(getattr(losses, field), getattr(expected, field), atol=2e-4, rtol=0)


@given(related_windows(), st.integers(1, 300), st.integers(1, 4))
def test_a_batch_holds_one_window_and_at_most_the_budget_beside_it(windows, budget, workers):
    batches = prefixes.plan(dict(enumerate(windows)), budget, Limits(), workers)
    assert len(set().union(*batches)) == sum(map(len, batches))
    for indices in batches:
        members = [windows[index] for index in indices]
        batch = Batch.of(members, packed=True, shared=prefixes.shared_lengths(members))
        assert max(batch.ids.size, len(batch.picks), len(batch.places) // 17) < members[0].fed + budget


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt_neox", "opt"])
def test_each_of_several_prompts_is_computed_once(family):
    windows = make_chats((30, 20, 40), count=12)
    assert tokens_fed(build(family), windows) == [distinct_prefixes(windows)]


def test_few_shot_examples_are_shared_after_an_instruction_that_is_shared_more_widely():
    instruction = np.arange(3, 21)
    chats = make_chats((20, 20), longest=6)
    windows = [Window(ids := np.concatenate([instruction, one.ids]), np.arange(len(ids)) > 0) for one in chats]
    assert tokens_fed(build(), windows) == [distinct_prefixes(windows)]


def test_a_short_common_start_is_not_shared():
    windows = make_chats((prefixes.SHORTEST - 1,))
    assert sum(tokens_fed(build(), windows)) == sum(window.fed for window in windows)


def test_workers_get_equal_shares_of_one_prompts_chats(monkeypatch):
    monkeypatch.setattr(shortcuts, "worker_count", lambda: 2)
    first, second = tokens_fed(build(), make_chats((20,), count=40))
    assert abs(first - second) < 50


def test_an_endless_stream_of_chats_is_read_a_bounded_way_ahead(monkeypatch):
    monkeypatch.setattr(schedule, "LOOK_AHEAD", 200)
    window, read = Window(np.arange(64), np.arange(64) == 63), itertools.count()
    next(Engine(build(), name="tiny", batch_tokens=50).score(window for _ in read))
    assert 200 < next(read) * 64 <= 200 * prefixes.KEYS_PER_TOKEN


def test_chats_that_share_nothing_are_read_no_further_ahead_than_other_windows(monkeypatch):
    monkeypatch.setattr(schedule, "LOOK_AHEAD", 200)
    read, scored = itertools.count(), np.arange(64) == 63
    next(Engine(build(), name="tiny", batch_tokens=50).score(Window((np.arange(64) + at) % IDS, scored) for at in read))
    assert next(read) * 64 <= 3 * 200


def test_running_out_of_memory_makes_smaller_batches_that_still_share():
    windows = make_chats((40,), count=30)
    sizes = tokens_fed(build(), windows, most=120)
    assert len(sizes) > 1 and sum(sizes) < sum(window.fed for window in windows) / 2
    tokens_fed(build(), windows, most=max(window.fed for window in windows))
    with pytest.raises(InputError, match="single window"):
        tokens_fed(build(), windows, most=40)


def test_a_model_with_an_adapter_shares_prefixes():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["k_proj", "lm_head"], init_lora_weights=False, task_type="CAUSAL_LM")
    windows = make_chats()
    assert sum(tokens_fed(peft.get_peft_model(build(), config).eval(), windows)) < sum(one.fed for one in windows) / 2


def test_activations_that_are_quantized_token_by_token_are_shared():
    model, windows = build(), make_chats()
    model.model.layers[0].self_attn.v_proj.register_forward_pre_hook(lambda _, x: quantized(x[0], dim=-1))
    assert tokens_fed(model, windows) == [distinct_prefixes(windows)]


def test_activations_that_are_quantized_with_one_scale_for_a_batch_are_not_shared():
    model = build()
    model.is_quantized = True
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda _, x: quantized(x[0], dim=()))
    assert not Engine(model, name="tiny").details["shared_prefixes"]


def counting_along_the_row(dtype):
    """Its windows can be packed, since RoPE sees only distances."""
    model = build(initializer_range=0.06).to(dtype)
    rotary = model.model.rotary_emb
    rotary.forward = lambda x, position_ids: type(rotary).forward(rotary, x, torch.arange(x.shape[1])[None])
    return model


def test_a_model_that_ignores_the_positions_it_is_given_is_packed_but_shares_nothing():
    windows = make_chats()
    assert tokens_fed(counting_along_the_row(torch.float32), windows) == [sum(window.fed for window in windows)]


@pytest.mark.parametrize("sound", [True, False])
def test_the_rounding_of_16_bits_does_not_hide_wrong_positions(sound):
    body = Body(build().bfloat16() if sound else counting_along_the_row(torch.bfloat16))
    check = SelfCheck(body, "tiny")
    check.tolerance = 1
    assert shortcuts.pack_windows(body, check, share=True) == (True, sound)


def test_the_proof_costs_no_forward_pass_of_its_own():
    def passes(allowed):
        sizes = rows_fed(model := build())
        Engine(model, name="tiny", allowed=allowed)
        return len(sizes)

    assert passes(Shortcut.ALL) == passes(Shortcut.ALL & ~Shortcut.PREFIXES)


def test_an_installed_flash_attention_gives_way_for_shared_prefixes_only(monkeypatch):
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "flash_attention_2", sdpa_attention_forward)
    model = build()
    body = Body(model)
    check = SelfCheck(body, "tiny")
    model.config._attn_implementation = "flash_attention_2"
    attention.register()
    assert check.shares_prefixes() and body.kernel == "flash_attention_2"


def test_the_cuda_kernel_is_given_each_windows_queries_and_all_its_keys(monkeypatch):
    """A stand-in with the contract of torch's kernel. test_engine_gpu.py runs the real one."""

    def flash(q, k, v, query_bounds, key_bounds, most_queries, most_keys, dropout, causal, debug, scale):
        queries, keys = query_bounds.diff().tolist(), key_bounds.diff().tolist()
        assert (max(queries), max(keys)) == (most_queries, most_keys) and key_bounds.dtype == torch.int32
        windows = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
        return [torch.cat([attention._last_tokens(*(x.transpose(0, 1) for x in one), scale) for one in windows])]

    monkeypatch.setattr(attention, "_has_flash", lambda *_: True)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash)
    windows = make_chats()
    assert tokens_fed(build(), windows) == [distinct_prefixes(windows)]
