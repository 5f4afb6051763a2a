"""GPUs as torch describes them. The devices here are mocks."""

from types import SimpleNamespace

import psutil
import pytest
import torch
from engine_models import assert_scores, build, make_windows, own_logits

from lossbook.store.errors import InputError
from lossbook.tasks.engines.transformers import body as body_module
from lossbook.tasks.engines.transformers import budget, engine
from lossbook.tasks.engines.transformers.batches import Batch, Limits, plan
from lossbook.tasks.engines.transformers.body import Body
from lossbook.tasks.engines.transformers.devices import without_cudnn_attention
from lossbook.tasks.engines.transformers.engine import Engine
from lossbook.tasks.engines.transformers.placement import WEIGHTS_SHARE, placement
from lossbook.tasks.models.placement import parse_max_memory, resolve_dtype

GB = 10**9
RAM, FREE = int(100 * GB * WEIGHTS_SHARE), int(40 * GB * WEIGHTS_SHARE)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """`machine(8, 7)` has two GPUs of those generations with 40 GB free, and `machine(macos=14)` is a Mac."""
    monkeypatch.setenv("LOSSBOOK_HOME", str(tmp_path))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GB))

    def make(*majors, integrated=False, macos=None):
        answers = {
            "is_available": lambda: bool(majors),
            "device_count": lambda: len(majors),
            "get_device_capability": lambda gpu: (majors[gpu], 5),
            "get_device_properties": lambda _: SimpleNamespace(is_integrated=integrated),
            "mem_get_info": lambda _: (40 * GB, 80 * GB),
            "memory_reserved": lambda _: 0,
            "memory_allocated": lambda _: 0,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: bool(macos))
        monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda major, _: macos >= major)
        monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 40 * GB)
        monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 0)

    return make


def limits(device, text=None):
    return placement(torch.device(device), dict(parse_max_memory(text)))["max_memory"]


@pytest.mark.parametrize(
    ("majors", "macos", "device", "expected"),
    [
        ([7], None, None, "float16"),
        ([7], None, "cuda", "float16"),
        ([7], None, "cpu", "float32"),
        ([9], None, None, "bfloat16"),
        ([8, 7], None, "cuda:0", "bfloat16"),
        ([8, 7], None, "cuda:1", "float16"),
        ([8, 7], None, "cuda", "float16"),
        ([], 13, None, "float16"),
        ([], 14, None, "bfloat16"),
        ([], None, "cuda", "bfloat16"),  # A Dask client, whose workers have the GPUs.
    ],
)
def test_only_a_gpu_that_has_bfloat16_gets_it_by_default(machine, majors, macos, device, expected):
    machine(*majors, macos=macos)
    assert resolve_dtype(None, device, "bfloat16") == expected
    assert resolve_dtype("bfloat16", device, "float16") == "bfloat16"
    assert resolve_dtype(None, device, "float32") == resolve_dtype(None, device, None) == "float32"


def test_an_integrated_gpu_counts_main_memory_once(machine):
    machine(12, integrated=True)
    assert limits("cuda") == {0: RAM}
    assert limits("cuda", "20GB") == {0: 20 * GB, "cpu": RAM - 20 * GB}


def test_the_file_cache_does_not_shrink_an_integrated_gpus_batches(machine, monkeypatch):
    machine(12, integrated=True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 128 * GB))
    config = SimpleNamespace(hidden_size=2048)
    body = SimpleNamespace(device=torch.device("cuda"), config=config, model=torch.nn.Identity())
    assert budget.token_budget(body, torch.bfloat16, 0) == budget.CUDA_TOKENS


@pytest.mark.parametrize("busy", [0, 1])
def test_a_gpu_that_does_not_answer_is_passed_over_unless_it_was_asked_for(machine, monkeypatch, busy):
    def memory(gpu):
        if gpu == busy:
            raise RuntimeError("CUDA-capable device(s) is/are busy or unavailable")
        return 40 * GB, 80 * GB

    machine(9, 9)
    monkeypatch.setattr(torch.cuda, "mem_get_info", memory)
    assert limits("cuda") == {1 - busy: FREE, "cpu": RAM}
    with pytest.raises(RuntimeError, match="busy"):
        limits(f"cuda:{busy}")


@pytest.mark.parametrize(
    ("device", "text", "expected"),
    [
        ("cuda", None, {0: FREE, 1: FREE, "cpu": RAM}),
        ("cuda:1", None, {1: FREE, "cpu": RAM}),
        ("cuda", "20GB", {0: 20 * GB, "cpu": RAM}),
        ("cuda:1", "20gb", {1: 20 * GB, "cpu": RAM}),
        ("cuda:1", "cuda:1=20GB, cpu=1GB", {1: 20 * GB, "cpu": GB}),
        ("cuda:0", "0=1GB,1=2GB", {0: GB, 1: 2 * GB, "cpu": RAM}),
        ("cuda:1", "cpu=1GB", {1: FREE, "cpu": GB}),
        ("mps", "8GB", {"mps": 8 * GB, "cpu": RAM - 8 * GB}),
        ("mps", "mps=8GB,cpu=1GB", {"mps": 8 * GB, "cpu": GB}),
        ("mps", "0=90GB", {"mps": 90 * GB}),
        ("mps", "cpu=1GB", {"mps": FREE, "cpu": GB}),
        ("cpu", "1GB", {"cpu": GB}),
    ],
)
def test_max_memory_is_for_the_chosen_device_and_then_main_memory(machine, device, text, expected):
    machine(9, 9)
    assert limits(device, text) == expected


@pytest.mark.parametrize(
    ("device", "text", "message"),
    [
        ("cuda:1", "0=20GB", "on cuda:1 the places are: 1, cpu"),
        ("cuda:0", "1=20GB", "none for --device cuda:0"),
        ("cuda", "mps=20GB", "names 'mps'"),
        ("cuda", "0=1GB,cuda:0=2GB", "two sizes for 0"),
        ("cuda:1", "1GB,1=2GB", "two sizes for 1"),
    ],
)
def test_limits_that_contradict_the_device_are_refused(machine, device, text, message):
    machine(9, 9)
    with pytest.raises(InputError, match=message):
        limits(device, text)


@pytest.mark.parametrize("plain", [False, True])
def test_cudnn_attention_is_off_during_a_fast_forward_pass_only(monkeypatch, plain):
    body, seen = Body(build(), plain=plain), []
    body.device = torch.device("cuda")
    monkeypatch.setattr(body_module, "upload", lambda values, _: torch.as_tensor(values))
    body.model.model.register_forward_hook(lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled()))
    body.hidden(Batch.of(make_windows([5, 9])))
    assert seen == [plain] and torch.backends.cuda.cudnn_sdp_enabled()


def test_cudnn_attention_stays_on_for_a_caller_who_allows_no_other():
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION), without_cudnn_attention():
        assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(("device", "packing"), [("cuda", False), ("mps", False), ("mps", True)])
def test_attention_scores_fit_beside_the_activations(machine, device, packing):
    machine(9)
    config = SimpleNamespace(hidden_size=2880, num_attention_heads=64)  # gpt-oss
    body = SimpleNamespace(device=torch.device(device), config=config, model=torch.nn.Identity())
    tokens, pairs = budget.token_budget(body, torch.bfloat16, 0), budget.pair_budget(body, torch.bfloat16, packing)
    for length in (128, 2048, 4096):
        size = length * len(plan([length] * 300, tokens, Limits(), pairs=pairs)[0])
        assert size * length * 64 * 2 * 5 < 20 * GB, "five copies of the scores"
        assert size == tokens or length > 128
    assert (budget.pair_budget(body, torch.bfloat16, True) is None) == (device == "cuda")


def test_the_engine_keeps_to_its_budget_for_scores(monkeypatch):
    monkeypatch.setattr(engine, "pair_budget", lambda *_: 2 * 32 * 32)
    model, shapes = build("gemma2"), []
    scorer = Engine(model, name="eager")
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: shapes.append(tuple(ids[0].shape)))
    list(scorer.score(make_windows([33] * 4 + [9] * 12, seed=1)))
    assert max(rows * length**2 for rows, length in shapes) <= 2 * 32 * 32
    assert max(rows for rows, _ in shapes) >= 12


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Invalid buffer size: 14.22 GiB"),
        RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GB)"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("std::bad_alloc"),
        MemoryError(),
    ],
)
def test_every_way_of_running_out_of_memory_shrinks_the_batch(error):
    model, windows = build(), make_windows([33, 33])
    expected = [own_logits(model, window) for window in windows]

    def limited(_, inputs):
        if inputs[0].numel() > 40:
            raise error

    model.model.embed_tokens.register_forward_pre_hook(limited)
    assert_scores(Engine(model, name="tiny", owned=False).score(windows), windows, expected)
