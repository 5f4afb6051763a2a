import threading
from functools import partial

import pytest

from lossbook.flows.backends import tasks
from lossbook.flows.backends.relay import relay
from lossbook.store.errors import LossbookError, TransientError


def test_passes_run_in_order_in_the_callers_thread_while_their_neighbours_start_and_end():
    started, passing, passes = [threading.Event() for _ in range(5)], [threading.Event() for _ in range(5)], []
    started[4].set(), passing[4].set()

    def work(index):
        passing[index].set()
        assert started[index + 1].wait(60) and not any(one.is_set() for one in started[index + 2 : 4])
        passes.append((index, threading.current_thread()))

    def task(index, drive):
        started[index].set()
        drive(partial(work, index))
        assert passing[index + 1].wait(60)

    relay([partial(task, index) for index in range(4)])
    assert passes == [(index, threading.current_thread()) for index in range(4)]


@pytest.mark.parametrize("error", [ValueError("the device failed"), KeyboardInterrupt()])
def test_a_failed_pass_stops_the_rest_once_its_task_has_ended(error):
    passes, ended = [], []

    def work(index):
        passes.append(index)
        if index == 1:
            raise error

    def task(index, drive):
        try:
            drive(partial(work, index))
        finally:
            ended.append(index)

    with pytest.raises(type(error)):
        relay([partial(task, index) for index in range(4)])
    assert passes == [0, 1] and {0, 1} <= set(ended)


def test_a_stopped_task_that_tries_again_is_stopped_again():
    waiting, refusals = threading.Event(), []

    def interrupted():
        assert waiting.wait(60)
        raise KeyboardInterrupt

    def stubborn(drive):
        waiting.set()
        for _ in range(3):
            with pytest.raises(LossbookError, match="stopped") as refusal:
                drive(lambda: None)
            refusals.append(refusal)
        ended.set()

    ended = threading.Event()
    with pytest.raises(KeyboardInterrupt):
        relay([lambda drive: drive(interrupted), stubborn])
    assert ended.wait(60) and len(refusals) == 3


@pytest.mark.parametrize("at", [0, 2])
def test_a_task_that_fails_after_its_pass_is_heard(at):
    def task(index, drive):
        drive(lambda: None)
        if index == at:
            raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        relay([partial(task, index) for index in range(3)])


def test_a_task_may_retry_its_pass_or_need_none():
    passes = []

    def work():
        passes.append(len(passes))
        if len(passes) == 1:
            raise TransientError("try again")

    def retrying(drive):
        try:
            drive(work)
        except TransientError:
            drive(work)

    relay([lambda drive: None, retrying, lambda drive: None, lambda drive: drive(work)])
    assert passes == [0, 1, 2]


def test_a_score_in_many_tasks_equals_the_score_in_one(project, cli, monkeypatch):
    command = ("eval", "alpha", "--data", "story.txt", "--length", 32, "--shard-tokens", 64)
    monkeypatch.setattr(tasks, "ITEMS_PER_TASK", 3)
    many = cli.json(*command)
    monkeypatch.setattr(tasks, "ITEMS_PER_TASK", 1000)
    one = cli.json(*command, "--store", "one")
    assert many["steps"] == one["steps"] and many["steps"]["computed"] > 12
    assert many["results"][0]["perplexity"] == pytest.approx(one["results"][0]["perplexity"], rel=1e-6)
