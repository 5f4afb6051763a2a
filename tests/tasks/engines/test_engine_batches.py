import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from lossbook.tasks.engines.scorer import Window
from lossbook.tasks.engines.transformers.batches import FREE_PADDING, PADDING_SHARE, Limits, plan
from lossbook.tasks.engines.transformers.budget import CUDA_TOKENS, tokens_that_fit
from lossbook.tasks.engines.transformers.schedule import Job, Schedule


@given(st.lists(st.integers(1, 600), max_size=60), st.integers(1, 3000), st.booleans())
def test_every_window_is_in_one_batch_within_the_budget_and_barely_padded(lengths, budget, packing):
    batches = plan(lengths, budget, Limits(), packing=packing)
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    for batch in batches:
        real = [lengths[index] for index in batch]
        size = sum(real) if packing else max(real) * len(real)
        assert size <= budget or len(batch) == 1
        assert size - sum(real) <= max(FREE_PADDING, PADDING_SHARE * size)


def test_the_gpu_budget_follows_free_memory():
    assert tokens_that_fit(60 << 30, 2048, 2, 0) == CUDA_TOKENS
    assert [tokens_that_fit(60 << 30, 4096, itemsize, 0) for itemsize in (2, 4)] == [16_384, 8192]
    assert tokens_that_fit(2 << 30, 4096, 2, 0) == 4096
    assert tokens_that_fit(2 << 30, 4096, 2, 128_000) < 1024
    assert tokens_that_fit(0, 4096, 2, 0) > 0


def test_a_queued_device_has_two_batches_to_work_on_while_each_result_is_handed_on():
    started = []

    def run(jobs):
        started.extend(jobs)
        return torch.cat([torch.full((3, job.window.fed), float(job.window.ids[0])) for job in jobs], dim=1), None

    jobs = [Job(Window(np.full(4096, number), np.arange(4096) > 0)) for number in range(13)]
    results = Schedule("tiny", 4096, Limits(), queued=True).results(jobs, run)
    assert [(losses.nll[0], len(started)) for losses in results] == [(at, min(at + 3, 13)) for at in range(13)]
