import threading

import pytest

from lossbook.store.cache import MAX_UNWRITTEN, Cache
from lossbook.store.folder import Store
from lossbook.store.queues import read_ahead
from lossbook.store.records import all_records
from lossbook.store.steps import Output, step

HOOKS = {}


@step(version=1, each=("numbers",))
def deferred_numbers(store, *, numbers):
    def write(number):
        HOOKS["write"](number)
        with store.temporary(".txt") as path:
            path.write_text(str(number))
            return Output(store.put(path, "number"))

    for number in numbers:
        HOOKS["compute"](number)
        yield lambda number=number: write(number)


@pytest.fixture
def perform(tmp_path):
    """Runs 30 items with hooks. `perform.kept()` gives the numbers that have records."""
    store = Store.find(tmp_path / "store").create()

    def perform(compute=lambda _: None, write=lambda _: None):
        HOOKS.update(compute=compute, write=write)
        return Cache(store, "run").perform(deferred_numbers(numbers=list(range(30))).split())

    perform.kept = lambda: sorted(int(store.path(record.output).read_text()) for record in all_records(store))
    return perform


def fail_at(at, error):
    def hook(number):
        if number == at:
            raise error

    return hook


def test_a_step_runs_ahead_of_its_writes_but_only_so_far(perform):
    computed, written, full = [], [], threading.Event()

    def compute(number):
        assert number - len(written) <= MAX_UNWRITTEN
        computed.append(number)
        if number == MAX_UNWRITTEN:
            full.set()

    def write(number):
        assert full.wait(60) and threading.current_thread() is not threading.main_thread()
        written.append(number)

    assert perform(compute, write) == 30
    assert computed == sorted(written) == perform.kept() == list(range(30))


@pytest.mark.parametrize("error", [ValueError("the device failed"), KeyboardInterrupt()])
def test_what_was_computed_before_a_failure_or_ctrl_c_is_written(perform, error):
    failed = threading.Event()

    def compute(number):
        if number == 5:
            failed.set()
            raise error

    with pytest.raises(type(error)):
        perform(compute, lambda _: failed.wait(60))
    assert perform.kept() == [0, 1, 2, 3, 4]
    assert perform() == 25


@pytest.mark.parametrize("at", [3, 29])
def test_a_failed_write_stops_the_step_and_loses_no_other(perform, at):
    computed = []
    with pytest.raises(OSError, match="No space"):
        perform(computed.append, fail_at(at, OSError("No space left on device")))
    assert max(computed) <= at + MAX_UNWRITTEN
    assert perform.kept() == [number for number in computed if number != at]


def test_reading_keeps_a_bounded_lead_and_its_error_comes_in_its_turn():
    read, taken, third = [], [], threading.Event()

    def square(number):
        read.append(number)
        if number == 2:
            third.set()
        return fail_at(7, ValueError("damaged"))(number) or number * number

    with pytest.raises(ValueError, match="damaged"):
        for value in read_ahead(square, range(20), 2):
            assert third.wait(60) and max(read) <= len(taken) + 2
            taken.append(value)
    assert taken == [number * number for number in range(7)]
