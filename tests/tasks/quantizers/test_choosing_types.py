"""The parts of `quantize --size` by themselves: the solver, the rows and their errors, the prediction, the test."""

import itertools

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from lossbook.tasks.engines.transformers.sensitivity import draw, predicted_kl
from lossbook.tasks.engines.transformers.weight_rows import FileTensor, find_rows
from lossbook.tasks.models.placement import ToolRun
from lossbook.tasks.quantizers.knapsack import solve
from lossbook.tasks.quantizers.llama_cpp import candidates
from lossbook.tasks.quantizers.llama_cpp import programs as llama
from lossbook.tasks.scoring.paired_kl import paired_kl

import tiny
from gguf_models import tensors_of, write_gguf

SHAPE = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 8}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}


def model_of(kind, **settings):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings)).eval().requires_grad_(False)


def rows_in(model, arrays):
    flat = {name: array.reshape(-1, array.shape[-1]) for name, array in arrays.items() if array.ndim > 1}
    wanted = {
        name: FileTensor([*one.shape[::-1]], lambda columns, one=one: one[:, columns]) for name, one in flat.items()
    }
    return flat, find_rows(model, wanted)


def test_the_solver_finds_what_trying_every_choice_finds():
    random = np.random.default_rng(0)
    for _ in range(100):
        scales = 10 ** random.uniform(-6, 1, 5)
        items = [[(int(random.integers(1, 30)), scale * random.integers(8)) for _ in range(3)] for scale in scales]
        totals = [np.sum(choice, axis=0) for choice in itertools.product(*items)]
        room = int(totals[random.integers(len(totals))][0])
        size, cost = np.sum([item[index] for item, index in zip(items, solve(items, room), strict=True)], axis=0)
        assert size <= room and cost == pytest.approx(min(cost for size, cost in totals if size <= room), rel=1e-9)


def test_drawn_rows_add_up_to_the_whole_and_the_heaviest_is_sure():
    scores = np.random.default_rng(0).pareto(1, 500)
    draws = [draw(scores, 20, np.random.default_rng(seed)) for seed in range(300)]
    assert all(len(set(rows)) == 20 and scores.argmax() in rows for rows, _ in draws)
    assert np.mean([weights @ scores[rows] for rows, weights in draws]) == pytest.approx(scores.sum(), rel=0.02)


def test_fused_and_transposed_weights_are_found_and_a_rescaled_one_is_not():
    model = model_of("gpt2", vocab_size=64, n_embd=32, n_layer=1, n_head=4, bos_token_id=0, eos_token_id=0)
    block, embedding = model.transformer.h[0], model.transformer.wte.weight.numpy()
    arrays = {"token_embd.weight": embedding, "output.weight": embedding}
    arrays |= {"k": block.attn.c_attn.weight.T[32:64].numpy(), "scaled": 2 * block.mlp.c_fc.weight.T.numpy()}
    _, found = rows_in(model, arrays)
    assert list(found) == ["token_embd.weight", "output.weight", "k"] and found["k"].places.tolist() == [*range(32, 64)]
    assert found["output.weight"].weight is model.lm_head.weight is not found["token_embd.weight"].weight


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", {"tie_word_embeddings": True}), ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 4})],
)
def test_the_prediction_is_the_kl_that_a_small_error_causes(kind, settings):
    model, random = model_of(kind, **SHAPE, **settings), np.random.default_rng(0)
    arrays, rows = rows_in(model, tensors_of(model, "llama"))
    assert rows.keys() == arrays.keys()
    ids = random.integers(64, size=(48, 16))
    errors = {name: random.normal(0, 2e-3, array.shape).astype(np.float32) for name, array in arrays.items()}

    def errors_of(drawn):
        return {name: {"noisy": errors[name][chosen]} for name, chosen in drawn.items()}

    predicted = predicted_kl(model, rows, ids, errors_of, name=kind, on_row=lambda: None)
    assert all(weight.grad is None for weight in model.parameters())
    with torch.no_grad():
        before = model(torch.tensor(ids)).logits.double().log_softmax(-1)
        for name in (name for name in rows if "gate_inp" not in name):
            weight, places, error = rows[name].among(rows[name].weight), rows[name].places, torch.tensor(errors[name])
            weight[places] += error
            after = model(torch.tensor(ids)).logits.double().log_softmax(-1)
            weight[places] -= error
            measured = (before.exp() * (before - after)).sum(-1).mean().item()
            assert predicted[name]["noisy"] == pytest.approx(measured, rel=0.3), name


def test_the_errors_of_drawn_rows_are_those_of_the_whole_file_for_experts_too(tmp_path, programs, monkeypatch):
    monkeypatch.setattr(candidates, "OF_256", ("Q3_K",))
    shape = SHAPE | {"vocab_size": 320, "hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    model = model_of("mixtral", **shape, num_local_experts=4, num_experts_per_tok=1)
    base = write_gguf(tmp_path / "base.gguf", model, tokenizer=tiny.make_tokenizer())
    tool, how = llama.find_tool(programs, tmp_path), ToolRun(threads=1)
    matrix = llama.measure(tool, base, tiny.prose(50).encode(), (2, 32), False, tmp_path, how)
    matrix = matrix.rename(tmp_path / "measured.gguf")
    whole, _ = llama.quantize(tool, [base], "Q8_0", matrix, ((".", "Q3_K"),), {}, tmp_path, how)
    tensors, made = ({one.name: one for one in gguf.GGUFReader(path).tensors} for path in (base, whole))

    rows = {
        "token_embd.weight": [3, 300],
        "blk.0.attn_q.weight": [0, 200],
        "blk.0.ffn_up_exps.weight": [5, 6, 600, 1000],
    }
    (work := tmp_path / "work").mkdir()
    errors = candidates.row_errors(
        tool, tensors, {name: np.array(one) for name, one in rows.items()}, matrix, work, how
    )
    for name, chosen in rows.items():
        real = gguf.dequantize(made[name].data, made[name].tensor_type) - tensors[name].data
        assert np.array_equal(errors[name]["Q3_K"], real.reshape(-1, 256)[chosen]), name


def test_the_paired_interval_is_students():
    theirs = np.array([[10, 5], [10, 9], [10, 20], [10, 2]], float)
    ours = theirs - [[0, 1], [0, 2], [0, 1], [0, 2]]
    found = paired_kl(ours, theirs)
    margin = 3.182 * np.std([0.1, 0.2, 0.1, 0.2], ddof=1) / 2
    assert (found["difference"], found["difference_high"]) == pytest.approx((-0.15, margin - 0.15), abs=1e-3)
    verdicts = [paired_kl(*pair)["verdict"] for pair in ((ours, theirs), (theirs, ours), (ours, ours))]
    assert verdicts == ["better", "worse", "no clear difference"]
