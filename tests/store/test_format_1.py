"""`format-1` is a store of format 1, made from scenario.py. Never write it again: it must keep opening."""

import json
import shutil
from pathlib import Path

import pytest

from lossbook.store.folder import Store
from lossbook.store.records import all_records

from scenario import COMMANDS, write_inputs

HERE = Path(__file__).parent
ROWS = json.loads((HERE / "format-1.json").read_text())  # what each query gave in that release
(COUNTS,) = next(rows for query, rows in ROWS.items() if "AS edges" in query)
COUNTS.update({name: count + 1 for name, count in COUNTS.items()})  # its comparison gains a table of sums
SCORES = "SELECT score_id FROM perplexity ORDER BY ALL"


@pytest.fixture
def old_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(HERE / "format-1", ".lossbook")


@pytest.mark.usefixtures("in_ci")
def test_it_opens_whole(old_store, cli):
    cli("verify")
    for query, rows in ROWS.items():
        expected = [
            {name: pytest.approx(one) if isinstance(one, float) else one for name, one in row.items()} for row in rows
        ]
        assert cli.sql(query) == expected, query


def test_new_weights_replace_one_of_its_rows(old_store, tmp_path, cli):
    write_inputs(tmp_path)
    command, query = (
        [*COMMANDS[3].split(), "--reuse-across-versions"],
        "SELECT model, dataset, protocol FROM perplexity ORDER BY ALL",
    )
    rows = cli.sql(query)
    shutil.copy("two/model.safetensors", "one")
    (result,) = cli.json(*command)["results"]
    assert cli.sql(query) == rows
    assert cli.sql("SELECT score_id FROM perplexity WHERE protocol = 'blocks'") == [{"score_id": result["score_id"]}]


def test_its_scores_are_computed_again_and_keep_their_ids(old_store, tmp_path, cli):
    write_inputs(tmp_path)
    commands = [[*one.split(), "--reuse-across-versions"] for one in COMMANDS if not one.startswith("register")]
    old, scores = {record.id for record in all_records(Store.find())}, cli.sql(SCORES)
    for command in commands:
        cli(*command)
    assert {"score", "summarize"} <= {record.step for record in all_records(Store.find()) if record.id not in old}
    assert cli.sql(SCORES) == scores != []
    assert cli.sql("SELECT warnings FROM calibrations WHERE latest") == [{"warnings": []}]
    for command in commands:
        assert cli.json(*command)["steps"]["computed"] == 0, command
