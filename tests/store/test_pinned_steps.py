"""A step's version stands for its output. If this fails, raise the step's version, and add its new pin."""

import importlib
import json
import pkgutil
from pathlib import Path

import pyarrow as pa
import pytest
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM

import lossbook
import lossbook.tasks.steps
from lossbook.store.artifacts import Outside
from lossbook.store.cache import Cache
from lossbook.store.folder import Store
from lossbook.store.hashing import file_digest, noting_files
from lossbook.store.records import all_records
from lossbook.store.steps import Step
from lossbook.tasks.formats.tables import put_table, read_table
from lossbook.tasks.models.locate import locate_model, locate_tokenizer
from lossbook.tasks.steps.sets import decode_parts, import_set, split_set
from lossbook.tasks.steps.sweeps import rank_recipes
from lossbook.tasks.steps.tokenizer_check import check_tokenizer

from scenario import COMMANDS, write_inputs

PINS = Path(__file__).with_name("pinned_steps.json")
# What a model computes agrees only within a tolerance, so it is pinned by the size of its numbers.
INEXACT = {"losses": "nll_sum", "score": "nll_sum", "divergences": "kl", "comparison": "difference", "trace": "nll"}
INEXACT |= {"ranking": "kl_high"}


def pin(store, record):
    if record.output.kind == "states":
        return float(abs(load_file(store.path(record.output))["states"]).sum())
    if column := INEXACT.get(record.output.kind):
        return float(sum(abs(value or 0) for value in read_table(store, record.output)[column].to_pylist()))
    return " ".join(artifact.digest[:12] for artifact in record.made) if record.step != "reference_head" else "a head"


def prepare_for_a_quantizer(store, folder):
    cache = Cache(store, "pins")

    def done(call):
        cache.perform(call.split())
        return cache.find(call.split()[0])

    with noting_files() as hashed:
        file_digest(folder / "set.safetensors")
    rows = done(import_set(file=Outside(kind="set_file", digest="0", hashed=tuple(hashed)))).output
    schema = pa.schema([("tokens", pa.int64()), ("kl_sum", pa.float64())])
    sums = [put_table(store, "kl_sums", schema, {"tokens": [3, 4, 5], "kl_sum": [1, 2, last]}) for last in (9, 3, 4)]
    done(rank_recipes(divergences=sums, seeds=[1, 2], calibrated=[False, True], absent=0))
    done(decode_parts(parts=done(split_set(calibration=rows)).pieces, tokenizer=locate_tokenizer("one", base=folder)))


def check_ids(store, folder, monkeypatch):
    monkeypatch.setattr(
        "lossbook.tasks.models.engines.llama_cpp.llama_tokens", lambda *_: {"ids": [40, 41], "adds_bos": False}
    )
    shards = (piece for record in all_records(store) if record.step == "cut_windows" for piece in record.pieces)
    model, shard = locate_model("one", base=folder), min(shards, key=lambda one: (one.count, one.digest))
    Cache(store, "pins").perform([check_tokenizer(shard=shard, tokenizer=model.tokenizer, model=model)])


def test_every_step_gives_the_output_that_its_version_is_pinned_to(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lossbook.flows.pipelines.parts.FIRST_READ_CHUNKS", 0)  # as if the source were large
    write_inputs(tmp_path)
    for command in COMMANDS:
        cli(*command.split())
    hooked = AutoModelForCausalLM.from_pretrained("one")
    hooked.lm_head.register_forward_hook(lambda module, inputs, logits: logits + logits.sin())
    lossbook.compare(hooked, "two", "docs.jsonl", tokenizer="one", length=16, device="cpu")
    lossbook.transform(lambda rows: (row | {"more": [{"a": 0.5}]} for row in rows))("docs.jsonl").table()
    store, found = Store.find(), {}
    prepare_for_a_quantizer(store, tmp_path)
    check_ids(store, tmp_path, monkeypatch)
    for record in all_records(store):
        found.setdefault(f"{record.step} {record.version}", []).append(pin(store, record))
    found = {name: sorted(pins) for name, pins in sorted(found.items())}
    modules = (
        importlib.import_module(one.name)
        for one in pkgutil.iter_modules(lossbook.tasks.steps.__path__, "lossbook.tasks.steps.")
    )
    steps = {value for module in modules for value in vars(module).values() if isinstance(value, Step)}
    # An outside tool's output is defined by the tool's version, which is keyed.
    steps = {step for step in steps if "tool" not in step.signature.parameters}
    assert set(found) == {f"{step.name} {step.version}" for step in steps}
    (tmp_path / PINS.name).write_text(json.dumps(found, indent=1) + "\n")
    pinned = json.loads(PINS.read_text())
    expected = {
        name: [one if isinstance(one, str) else pytest.approx(one, rel=1e-4) for one in pinned.get(name, [])]
        for name in found
    }
    assert found == expected, f"today's outputs are in {tmp_path / PINS.name}"
