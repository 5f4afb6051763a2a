"""Each walk-through, command by command, on its folder in examples/, with a tiny model under the real one's name.

Blocks marked sh are run, and those marked diff are applied. Those marked bash download things, and a test stands in.
"""

import contextlib
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean

import gguf
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM

from lossbook.tasks.quantizers.llama_cpp import candidates, mixes

import tiny
from hub_standin import HubStandIn
from processes import LOSSBOOK, started, wait_for

pytestmark = pytest.mark.usefixtures("in_ci")

ROOT = Path(__file__).parents[1]


class Reader:
    """Does what a page says, in the working folder. A job in the background writes to PROGRAM.out."""

    def __init__(self, cli, monkeypatch, stack):
        self._cli, self._monkeypatch, self._stack, self._jobs = cli, monkeypatch, stack, []
        self.printed = []  # by each lossbook command
        self.answer = []  # the rows of the page's query

    def open(self, name):
        shutil.copytree(ROOT / "examples" / name, ".", dirs_exist_ok=True)
        self.page = (ROOT / "docs" / f"{name}.md").read_text()
        files = [path.read_text() for path in Path().glob("*.toml")]
        assert all(any(quoted in text for text in files) for quoted in self._blocks("toml"))

    def follow(self, morning=None):
        """`morning` says when the jobs in the background have done their work."""
        for language, code in re.findall(r"^```(sh|diff)\n(.*?)^```", self.page, re.DOTALL | re.MULTILINE):
            if language == "diff":
                self._edit(code)
                continue
            for line in re.sub(r"\\?\n +", " ", code).splitlines():
                if line.startswith("kill "):
                    wait_for(morning, 600)
                    self._stop_jobs()
                else:
                    self._run(line)
        lines = [line.split() for text in self.printed for line in text.splitlines()]
        headings = [one for text in self._blocks("text") for one in re.findall(r"^(.*)\n─", text, re.MULTILINE)]
        assert headings and [one for one in headings if one.split() not in lines] == []

    def _blocks(self, language):
        return re.findall(rf"^```{language}\n(.*?)^```", self.page, re.DOTALL | re.MULTILINE)

    def _edit(self, diff):
        old, new = (re.search(rf"^\{sign}(.*)", diff, re.MULTILINE)[1] for sign in "-+")
        (file,) = (path for path in Path().glob("*.toml") if old in path.read_text())
        file.write_text(file.read_text().replace(old, new))

    def _run(self, line):
        command, _, file = line.removesuffix(" &").removesuffix(" 2>&1").partition(" > ")
        program, *words = shlex.split(command, comments=True)
        start = {"lossbook": LOSSBOOK, "python": [sys.executable]}[program]
        if line.endswith(" &"):
            log = self._stack.enter_context(Path(file or f"{words[0]}.out").open("w"))  # noqa: SIM115
            self._jobs.append(
                self._stack.enter_context(started([*start, *words], stdout=log, stderr=subprocess.STDOUT))
            )
        elif program == "python":
            self._monkeypatch.setattr(sys, "argv", words)
            runpy.run_path(words[0], run_name="__main__")
        else:
            ran = self._cli(*words, status=3 if line.endswith("status 3") else 0)
            self.printed.append(ran.out + ran.err)
            if words[0] == "sql":
                self.answer = self._cli.sql(words[1])
            if file:
                Path(file).write_text(ran.out)

    def _stop_jobs(self):
        for job in self._jobs:
            job.terminate()
            job.wait(60)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HubStandIn(tmp_path / "hub") as hub:
        yield hub.use(monkeypatch)


@pytest.fixture
def reader(tmp_path, monkeypatch, cli):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    with contextlib.ExitStack() as stack:
        yield Reader(cli, monkeypatch, stack)


def touchy_model(folder):
    """With so large a final norm, it learns in 30 steps and a high learning rate hurts it, as with a real model."""
    model = AutoModelForCausalLM.from_pretrained(tiny.make_model(folder, context=128, initializer_range=0.002))
    with torch.no_grad():
        model.model.norm.weight.fill_(400)
    model.save_pretrained(folder)
    return folder


@pytest.mark.usefixtures("as_flow")
def test_watch_training(reader, hub, tmp_path, cli):
    hub.push("distilbert/distilgpt2", touchy_model(tmp_path / "base"))
    reader.open("watch-training")
    with socket.create_server(("127.0.0.1", 0)) as free:
        reader.page = reader.page.replace("8765", str(free.getsockname()[1]))
    project = Path("lossbook.toml")
    project.write_text(project.read_text().replace('"1m"', '"10s"'))

    def alerts():
        return Path("inbox.py.out").read_text()

    reader.follow(morning=lambda: "lossbook accept run/checkpoint-40" in alerts())
    assert alerts().count("needs attention") == 1 and "Traceback" not in Path("serve.log").read_text()
    assert [row["step"] for row in cli.sql("SELECT step FROM perplexity ORDER BY step")] == [0, 10, 20, 30, 40, 50]
    failed = cli.sql("SELECT DISTINCT model, status FROM gates WHERE status != 'passed'")
    assert failed == [{"model": "run/checkpoint-40", "status": "accepted"}]
    assert "checkpoint-50" in Path("report.html").read_text()

    losses = defaultdict(list)
    for row in cli.sql("SELECT token, step, nll FROM perplexity JOIN token_nll USING (score_id)"):
        losses[row["token"], row["step"]].append(row["nll"])
    worst = max({token for token, _ in losses}, key=lambda token: sum(losses[token, 40]) - sum(losses[token, 30]))
    means = [pytest.approx(fmean(losses[worst, step]), abs=0.01) for step in (30, 40)]
    assert list(reader.answer[0].values()) == [worst, len(losses[worst, 40]), *means]


def test_build_calibration_set(reader, hub, tmp_path):
    tokenizer = tiny.make_tokenizer()
    hub.push("HuggingFaceTB/SmolLM2-135M-Instruct", tiny.make_model(tmp_path / "base", tokenizer=tokenizer))
    reader.open("build-calibration-set")
    reader.follow()
    builds = [text for text in reader.printed if "64 rows of 512 tokens" in text]
    statuses = [[line.split()[6] for line in text.splitlines()[3:6]] for text in builds]
    assert statuses == [["new"] * 3, ["cached"] * 3, ["new", "cached", "cached"], ["cached"] * 3]
    assert "in the part prose" in builds[1]
    assert [(row["part"], row["rows"]) for row in reader.answer] == [("prose", 16), ("code", 32), ("chat", 16)]
    assert pq.read_table("set.llm-compressor.parquet").num_rows == 64
    assert "<|im_start|>assistant" in Path("set.imatrix.txt").read_text()


def test_ship_gguf(reader, hub, tmp_path, tools, converter, monkeypatch):
    monkeypatch.setattr(candidates, "OF_256", ("Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_0"))  # the others are slow to make
    monkeypatch.setattr(mixes, "NOT_STOCK", re.compile("(?!Q4_K_M).*"))
    hub.push("ibm-granite/granite-4.0-350m", tiny.make_convertible_model(tmp_path / "base", context=256))
    reader.open("ship-gguf")
    Path("llama").symlink_to(tools / "programs")
    Path("llama.cpp").symlink_to(converter.parent)
    folder = "exllamav2/exllamav2/conversion/standard_cal_data"
    for seed, name in enumerate(["wikitext-2-raw/wiki.test.raw", f"{folder}/code.utf8", f"{folder}/multilingual.utf8"]):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(tiny.made_up_words(seed, 2000))
    reader.follow()
    assert "The chosen mix is clearly better than Q4_K_M overall" in reader.printed[0]
    assert Path("best.gguf").stat().st_size <= Path("Q4_K_M.gguf").stat().st_size
    types = Counter(tensor.tensor_type.name for tensor in gguf.GGUFReader("best.gguf").tensors)
    assert {row["type"]: row["tensors"] for row in reader.answer} == types
    card = Path("card.md").read_text()
    assert "| best.gguf | chosen | mix.toml |" in card and "| Q4_K_M.gguf | Q4_K_M | mix.toml |" in card
