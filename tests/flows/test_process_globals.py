"""A library call leaves the caller's process as it found it."""

import csv
import logging
import os
import random
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import lossbook
from lossbook.flows.process_globals import restore_globals
from lossbook.tasks.engines.transformers import load

pytestmark = pytest.mark.usefixtures("as_flow")

# In a process of its own, since most of the changes come with the first import of Prefect and transformers.
SCRIPT = """
import csv, logging, multiprocessing, os, random, sys, warnings
from concurrent.futures import ThreadPoolExecutor

logging.root.addHandler(logging.FileHandler("mine.log", "w"))
logging.root.setLevel(logging.INFO)
logging.getLogger("transformers").setLevel(logging.ERROR)
random.seed(0)

def state():
    loggers = map(logging.getLogger, ("", "transformers", "uvicorn", "httpx"))
    return {
        "logging": [(one.level, one.handlers[:], one.propagate, one.disabled) for one in loggers],
        "environment": dict(os.environ),
        "random": random.getstate(),
        "warnings": (warnings.filters[:], warnings.showwarning),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "csv": csv.field_size_limit(),
    }

def torch_state():
    return torch.get_rng_state().tolist(), torch.get_num_threads(), numpy.random.get_state()[1].tolist()

def check(call):
    assert not (changed := [name for name, value in state().items() if value != before[name]]), (call, changed)

before = state()
import lossbook

with open("rows.csv", "w") as file:
    file.write("text,number\\nthe cat sat on the mat,1\\n")
with lossbook.Session() as session:
    for cached in (False, True):
        assert session.evaluate("alpha", "rows.csv", protocol="documents").cached == cached
        check(f"cached={cached}")
    import numpy, torch
    torch.set_num_threads(2)
    generators = torch_state()
    session.evaluate("beta", "rows.csv", protocol="documents")
    check("beside the threads that the first call left")
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(lossbook.evaluate, model, "story.txt") for model in ("beta", "./missing")]
    assert calls[0].result() and isinstance(calls[1].exception(), lossbook.InputError)
    random.setstate(before["random"])  # the main thread might have drawn, so it is not wound back
    check("in threads")
    assert torch_state() == generators
    session.connect().close()
check("closed")
assert not sys.modules["huggingface_hub.constants"].HF_HUB_DISABLE_TELEMETRY
logging.info("still open")
"""


@pytest.mark.usefixtures("in_ci")
def test_a_fresh_process_is_as_it_was_after_every_kind_of_call(project):
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name and "TRACK" not in name}
    ran = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stderr
    assert (project / "mine.log").read_text().endswith("still open\n")


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


@pytest.mark.parametrize("caller", ["main", "background"])
@pytest.mark.usefixtures("in_ci")
def test_what_another_thread_does_during_a_call_stays(project, monkeypatch, caller):
    loading, changed, drawn = threading.Event(), threading.Event(), []
    handler, logger, real_load = logging.NullHandler(), logging.getLogger("mine"), load._load
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(logging.root, "handlers", logging.root.handlers[:])
    filters, field_limit = warnings.filters[:], csv.field_size_limit()

    def paused(*arguments, **options):
        loading.set()
        changed.wait(60)
        return real_load(*arguments, **options)

    def call():
        return lossbook.evaluate("alpha", "story.txt")

    def change():
        loading.wait(60)
        drawn.extend(draws())
        os.environ["MINE"] = "1"
        logging.root.addHandler(handler)
        logger.setLevel(logging.DEBUG)
        warnings.filterwarnings("error", "mine")
        csv.field_size_limit(12345)
        changed.set()

    monkeypatch.setattr(load, "_load", paused)
    here, there = (call, change) if caller == "main" else (change, call)
    logger.setLevel(logging.ERROR)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(there)
        here()
        other.result()
    assert csv.field_size_limit(field_limit) == 12345
    assert loading.is_set() and not set(drawn) & set(draws())
    assert os.environ["MINE"] == "1" and handler in logging.root.handlers and logger.level == logging.DEBUG
    assert [one for one in warnings.filters if one in filters] == filters
    assert ("ignore", None, Warning, None, 0) not in set(warnings.filters) - set(filters)
    with pytest.raises(UserWarning, match="mine"):
        warnings.warn("mine", stacklevel=1)


def test_a_notebook_finds_the_generator_as_it_left_it():
    script = """
import random, threading, time, lossbook

def beat():
    time.sleep(60)

beat.__module__ = "ipykernel.heartbeat"
threading.Thread(target=beat, daemon=True).start()
state = random.getstate()
with lossbook.restore_globals():
    random.random()
assert random.getstate() == state
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_last_of_overlapping_calls_restores_what_the_first_found(monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", True)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "0")
    entered, go_on = threading.Event(), threading.Event()

    @restore_globals()
    def other():
        entered.set()
        go_on.wait()

    def state():
        return os.environ["HF_HUB_DISABLE_TELEMETRY"], datasets.config.USE_PARQUET_EXPORT

    thread = threading.Thread(target=other)
    thread.start()
    entered.wait()
    with restore_globals():
        os.environ["HF_HUB_DISABLE_TELEMETRY"], datasets.config.USE_PARQUET_EXPORT = "1", False
    during = state()
    go_on.set()
    thread.join()
    assert during == ("1", False)  # the other call may depend on them
    assert state() == ("0", True)
