"""The examples in docs/architecture.md work."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pytest
import typer

from lossbook.cli.options import Json, Model, OneSource, with_options
from lossbook.cli.outcomes import run_command
from lossbook.flows.execute import pipeline
from lossbook.flows.options.groups import RunOptions
from lossbook.flows.pipelines.tokens import document_tokens
from lossbook.flows.run import Run
from lossbook.store import steps
from lossbook.store.artifacts import Stored
from lossbook.store.folder import Store
from lossbook.store.steps import Output, step
from lossbook.tasks.formats.tables import table_writer
from lossbook.tasks.formats.tokens import Tokens, read_tokens
from lossbook.tasks.scoring.protocols import PROTOCOLS, Cut, Windowing, protocol
from lossbook.tasks.sources.options import Reading, Row

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "architecture.md").read_text()
IMPORTED = [
    Counter,
    Iterator,
    partial,
    Any,
    pa,
    Json,
    Model,
    OneSource,
    with_options,
    run_command,
    pipeline,
    RunOptions,
]
IMPORTED += [document_tokens, Run, Stored, Store, Output, step, table_writer, Tokens, read_tokens, Cut, Windowing]
IMPORTED += [protocol, Reading, Row]


@pytest.fixture
def examples():
    names = dict(globals())
    exec("\n".join(re.findall(r"^```py\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)), names)
    yield names
    del PROTOCOLS["tails"], steps.STEPS["count_ids"]


def test_the_added_protocol_reader_step_and_command_work(project, cli, capsys, examples):
    (row,) = cli.json("eval", "alpha", "--data", "story.txt", "--protocol", "tails", "--length", 8)["results"]
    assert row["tokens"] == 7
    assert len(list(examples["line_rows"](Path("docs.jsonl"), "docs"))) == 12
    (app := typer.Typer()).command()(examples["command"])
    app(["alpha", "--data", "docs.jsonl"], standalone_mode=False)
    assert re.search(r"docs.jsonl has \d+ distinct ids", capsys.readouterr().err)


def test_the_files_that_it_names_exist():
    named = re.findall(r"`((?:src|flows|tasks|store|catalog)/[\w/.]*)`", PAGE)
    assert [name for name in named if "NAME" not in name and not (ROOT / name).exists()] == []
