"""Values that other people's tools computed on real models and corpora."""

import hashlib
import json
import math
import os
from pathlib import Path

import pyarrow.parquet as pq
import pytest

FOLDER = os.environ.get("LOSSBOOK_REFERENCE_DATA")
CASES = json.loads((Path(FOLDER) / "expected.json").read_text()) if FOLDER else []


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.mark.hub
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=f"{case['topic']}-{index}", marks=[pytest.mark.slow] * (case["topic"] == "full"))
        for index, case in enumerate(CASES)
        if case["topic"] != "calibration"
    ],
)
def test_agrees_with_the_reference(case, reference_data, store, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(reference_data)
    monkeypatch.setenv("LOSSBOOK_STORE", str(store))
    words = [word.replace("OUT", str(tmp_path / "out")) for word in case["command"].split()]
    (row,) = cli.json(*words, *(["--device", "cpu"] if words[0] != "tokenize" else []))["results"]

    def close(expected):
        return pytest.approx(expected, rel=0 if isinstance(expected, int) else case.get("tolerance", 1e-4))

    def of_score(query):
        return cli.sql(f"WITH t AS (FROM token_nll WHERE score_id = '{row['score_id']}') {query}")

    checks = [(row[name], close(value)) for name, value in case.get("result", {}).items()]
    for name, values in case.get("first_documents", {}).items():
        documents = of_score(f"FROM document_nll WHERE score_id = '{row['score_id']}' ORDER BY document")
        checks += [(document[name], close(value)) for document, value in zip(documents, values, strict=False)]
    if bits := case.get("first_token_bits"):
        tokens = of_score(f"FROM t ORDER BY document, position LIMIT {len(bits)}")
        checks.append(([token["nll"] / math.log(2) for token in tokens], close(bits)))
    if positions := case.get("scored_positions"):
        found = of_score("SELECT list(position ORDER BY position) AS scored FROM t GROUP BY document ORDER BY document")
        checks.append(([document["scored"] for document in found], positions))
    if columns := case.get("columns"):
        checks.append((pq.read_table(words[-1], columns=list(columns)).to_pydict(), columns))
    if file := case.get("file"):
        content = Path(words[-1]).read_bytes()
        checks.append(({"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}, file))
    assert checks
    assert [found for found, _ in checks] == [expected for _, expected in checks]
