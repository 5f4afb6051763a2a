import copy
import itertools
import json
import subprocess
import sys
import threading
from contextlib import ExitStack

import numpy as np
import pytest
import torch
import transformers
from engine_models import IDS, SHAPE, assert_scores, build, make_windows, own_logits
from torch.utils._python_dispatch import TorchDispatchMode

from lossbook.store.errors import InputError
from lossbook.tasks.engines.scorer import NonFiniteLossError, Window
from lossbook.tasks.engines.transformers import norms, schedule, shortcuts
from lossbook.tasks.engines.transformers.cpu import layers, matmul
from lossbook.tasks.engines.transformers.devices import probe
from lossbook.tasks.engines.transformers.engine import Engine


def scores_as_itself(model, **options):
    windows = make_windows()
    expected = [own_logits(model, window) for window in windows]
    engine = Engine(model, name="tiny", **options)
    assert_scores(engine.score(windows), windows, expected)
    return engine


def test_windows_and_checkpoints_are_described_without_importing_torch():
    code = (
        "import sys, lossbook.tasks.engines.scorer, lossbook.tasks.engines.checkpoint; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_details_and_the_device_probe_are_json():
    assert json.loads(json.dumps(probe())).keys() == {"device", "gpus", "without_bfloat16"}
    model = build("gpt2")
    parameters = model.num_parameters()
    assert json.loads(json.dumps(Engine(model, name="tiny").details))["parameters"] == parameters


def test_a_users_model_is_left_exactly_as_found():
    model = build("gpt2").train()
    model.transformer.h[0].eval()

    def state():
        modules = [
            (m, m.training, len(m._forward_hooks), len(m._forward_pre_hooks), set(vars(m))) for m in model.modules()
        ]
        return modules, [(id(p), p.requires_grad) for p in model.parameters()], model.config._attn_implementation

    before, windows, calm = state(), make_windows(), copy.deepcopy(model).eval()
    results = Engine(model, name="tiny", owned=False).score(windows)
    first = next(results)
    assert state() == before
    assert torch.is_grad_enabled()
    assert_scores([first, *results], windows, [own_logits(calm, window) for window in windows])


def test_a_hook_in_the_body_is_honoured_on_the_fast_path():
    model = build()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output * 3)
    assert scores_as_itself(model, owned=False).details["head"] == "tiled"


def test_a_hook_on_the_head_is_honoured_even_if_the_probe_never_sets_it_off():
    model = build()
    model.lm_head.register_forward_hook(
        lambda _, __, output: output + 3 * (torch.arange(output.shape[1]) > 20)[:, None] * output
    )
    assert scores_as_itself(model, owned=False, batch_tokens=1).details["head"] == "own logits"


def test_a_head_that_quantizes_its_input_falls_back():
    model = build()
    model.lm_head.forward = lambda x: torch.nn.functional.linear((x * 32).round() / 32, model.lm_head.weight)
    engine = scores_as_itself(model, owned=False)
    assert engine.head is None


def test_a_clamp_that_only_large_logits_reach_is_not_mistaken_for_a_plain_head():
    class Clamped(transformers.LlamaForCausalLM):
        def forward(self, ids, **options):
            output = super().forward(ids, **options)
            output.logits = output.logits.clamp(-50, 50)
            return output

    assert scores_as_itself(Clamped(build().config).eval()).head is None


def test_ids_that_a_model_masks_with_minus_infinity_add_nothing():
    model = build(vocab_size=IDS + 600)
    model.lm_head.register_forward_hook(lambda _, __, y: y.masked_fill(torch.arange(IDS + 600) >= IDS, -torch.inf))
    scores_as_itself(model, owned=False)


def test_a_model_whose_windows_influence_each_other_is_run_one_window_at_a_time():
    model = build()
    model.model.norm.register_forward_hook(lambda _, __, output: output * (1 + 1 / output[..., 0].numel()) ** 8)
    windows = make_windows([9, 9, 9])
    assert Engine(model, name="tiny", owned=False).details["batch_tokens"] == 1
    assert_scores(Engine(model, name="tiny").score(windows), windows, [own_logits(model, w) for w in windows])


def test_an_activation_is_not_fused_when_its_input_is_also_read_elsewhere(monkeypatch):
    monkeypatch.setattr(matmul, "onednn_gain", lambda: 2.0 * torch.backends.mkldnn.is_available())
    model = build()
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda x: mlp.down_proj(mlp.act_fn(gate := mlp.gate_proj(x)) * gate)
    assert "fused" not in scores_as_itself(model).details["layers"].split(", ")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("activation", layers.ACTIVATIONS)
@pytest.mark.parametrize(("by_onednn", "fused"), [(True, True), (True, False), (False, True)])
def test_an_activation_is_the_same_inside_the_product_and_after_it(activation, by_onednn, fused, monkeypatch):
    monkeypatch.setattr(layers, "FUSES_WELL", fused)
    monkeypatch.setattr(layers, "CACHED_VALUES", 100)
    x = torch.cat([torch.linspace(-12, 12, 500), torch.tensor([-1e20, -1e4, 1e4, 1e20])]).view(2, -1, 4)
    layer = layers.FastLinear(torch.eye(4), None, by_onednn=by_onednn)
    layer.activation = activation
    torch.testing.assert_close(layer(x), layers.ACTIVATIONS[activation](x.double()).float(), atol=2e-6, rtol=2e-6)


def test_fused_norms_give_the_models_own_answers():
    model, window = build("qwen3"), make_windows()[0]
    expected = own_logits(model, window)
    with ExitStack() as undo:
        assert norms.fuse_norms(model, undo)
        torch.testing.assert_close(own_logits(model, window), expected, atol=1e-4, rtol=0)
    assert torch.equal(own_logits(model, window), expected)


def test_fused_norms_do_not_cost_a_model_its_worker_threads(monkeypatch):
    monkeypatch.setattr(shortcuts, "worker_count", lambda: 2)
    details = scores_as_itself(build()).details
    assert "fused norms" in details["layers"] and details["lanes"] == 2


@pytest.mark.parametrize(("family", "packed"), [("phi", True), ("lfm2", False)])
def test_a_sample_of_a_wide_heads_logits_passes_and_fails_the_same_shortcuts(family, packed):
    details = scores_as_itself(build(family, vocab_size=7000)).details
    assert details["head"] == "tiled" and details["packed"] == details["shared_prefixes"] == packed


@pytest.mark.parametrize("ids", [IDS, 7000])
def test_a_model_that_sees_ahead_is_refused(ids):
    config = transformers.BertConfig(**SHAPE | {"initializer_range": 0.05, "vocab_size": ids})
    model = transformers.BertLMHeadModel(config)
    with pytest.raises(InputError, match="bert is not a causal language model"):
        Engine(model, name="bert")


def test_a_padded_head_can_be_trimmed_to_the_tokenizer():
    model, windows = build(vocab_size=IDS + 45), make_windows()
    expected = [own_logits(model, window) for window in windows]
    engine = Engine(model, name="tiny")
    assert_scores(engine.score(windows), windows, expected)
    assert_scores(engine.score(windows, vocabulary=IDS), windows, [logits[:, :IDS] for logits in expected])


def test_float16_overflow_names_the_dtype_and_the_window_after_the_good_ones():
    model = build("gpt2", tie_word_embeddings=False).half()
    with torch.no_grad():
        model.transformer.wpe.weight[20] = model.transformer.wte.weight[7] = 60_000
    windows = [Window(np.full(length, 7 if length > 20 else 9), np.arange(length) > 0) for length in (9, 5, 30, 9)]
    results = Engine(model, name="hot").score(windows)
    assert len(list(itertools.islice(results, 2))) == 2
    with pytest.raises(NonFiniteLossError, match=r"hot .* float16.*--dtype") as caught:
        next(results)
    assert caught.value.window == 2


@pytest.mark.parametrize("ids", [[1, IDS, 2], [1, 2, IDS], [-1, 2, 3]])
def test_ids_outside_the_vocabulary_are_refused(ids):
    with pytest.raises(InputError, match=f"tiny has {IDS} token ids"):
        list(Engine(build(), name="tiny").score([Window(np.array(ids), np.arange(3) > 0)]))


def test_ids_after_the_last_scored_one_are_not_fed():
    model = build("gpt2")
    (window,) = make_windows([65])  # One more than its positions.
    expected = own_logits(model, window)
    assert_scores(Engine(model, name="tiny").score([window]), [window], [expected])


def test_no_tensor_grows_with_tokens_times_vocabulary():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.numel())
            return result

    engine = Engine(build(vocab_size=150_000, hidden_size=8, max_position_embeddings=256), name="wide")
    with Largest() as largest:
        list(engine.score(make_windows([256], ids=150_000)))
    assert 0 < largest.size < 255 * 150_000 / 100


@pytest.mark.parametrize("workers", [1, 2])
def test_an_endless_stream_is_read_only_a_little_ahead_and_leaves_no_threads(workers, monkeypatch):
    monkeypatch.setattr(shortcuts, "worker_count", lambda: workers)
    (window,), read = make_windows([64]), itertools.count()
    threads = torch.get_num_threads()
    results = Engine(build(), name="tiny").score(window for _ in read)
    next(results)
    assert next(read) * 64 <= schedule.LOOK_AHEAD
    results.close()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("lossbook-worker")]
    assert torch.get_num_threads() == threads


def test_results_keep_their_order_across_workers_and_groups(monkeypatch):
    monkeypatch.setattr(shortcuts, "worker_count", lambda: 3)
    monkeypatch.setattr(schedule, "LOOK_AHEAD", 60)
    assert scores_as_itself(build(), batch_tokens=12).details["lanes"] == 3


def test_running_out_of_memory_halves_the_budget_and_loses_no_work():
    model, windows, finished = build(), make_windows([17] * 16 + [33] * 2), []
    expected = [own_logits(model, window) for window in windows]

    def limited(_, inputs):
        if inputs[0].numel() > 70:
            raise torch.OutOfMemoryError("CUDA out of memory")
        finished.append(len(inputs[0]))

    model.model.embed_tokens.register_forward_pre_hook(limited)
    engine = Engine(model, name="tiny", batch_tokens=256, owned=False)
    finished.clear()
    assert_scores(engine.score(windows), windows, expected)
    assert sum(finished) == len(windows)
    with pytest.raises(InputError, match=r"single window of 79 tokens.*--length"):
        list(engine.score(make_windows([80])))
