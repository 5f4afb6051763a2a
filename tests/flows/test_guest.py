"""A library call leaves the caller's process as it found it."""

import logging
import os
import random
import subprocess
import sys
import threading
import warnings

import numpy as np
import torch

from lossbook.flows.guest import as_guest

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
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(lossbook.evaluate, model, "story.txt") for model in ("beta", "./missing")]
    assert calls[0].result() and isinstance(calls[1].exception(), lossbook.InputError)
    check("in threads")
    assert torch_state() == generators
    session.connect().close()
check("closed")
assert not sys.modules["huggingface_hub.constants"].HF_HUB_DISABLE_TELEMETRY
logging.info("still open")
"""


def test_a_fresh_process_is_as_it_was_after_every_kind_of_call(project):
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name and "TRACK" not in name}
    ran = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stderr
    assert (project / "mine.log").read_text().endswith("still open\n")


def test_the_last_of_overlapping_calls_restores_what_the_first_found(monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", True)
    entered, go_on = threading.Event(), threading.Event()

    @as_guest()
    def other():
        entered.set()
        go_on.wait()

    def state():
        settings = dict(os.environ), warnings.filters[:], logging.root.handlers[:], datasets.config.USE_PARQUET_EXPORT
        return settings, random.getstate(), torch.get_rng_state().tolist(), np.random.get_state()[2]

    before, thread = state(), threading.Thread(target=other)
    with as_guest():
        os.environ["LOSSBOOK_GUEST"] = "1"
        warnings.simplefilter("ignore")
        logging.root.addHandler(logging.NullHandler())
        datasets.config.USE_PARQUET_EXPORT = False
        random.random(), torch.rand(1), np.random.rand()
        thread.start()
        entered.wait()
    assert "LOSSBOOK_GUEST" in os.environ  # the other call may depend on it
    go_on.set()
    thread.join()
    assert state() == before
