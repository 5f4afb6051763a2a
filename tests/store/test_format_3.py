"""`format-3` is the store that scenario.py gave. Never write it again: it must keep opening, and serving hits."""

import json
import shutil
from pathlib import Path

import pytest

from scenario import COMMANDS, write_inputs

HERE = Path(__file__).parent
# What each query gave when it was written.
ROWS = json.loads((HERE / "format-3.json").read_text(), parse_float=lambda text: pytest.approx(float(text)))


@pytest.mark.usefixtures("in_ci")
def test_format_3_opens_whole_and_still_hits(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(HERE / "format-3", ".lossbook")
    cli("verify")
    for query, rows in ROWS.items():
        assert cli.sql(query) == rows, query
    write_inputs(tmp_path)
    for command in (one.split() for one in COMMANDS if not one.startswith("register")):
        assert cli.json(*command, "--reuse-across-versions")["steps"]["computed"] == 0, command
