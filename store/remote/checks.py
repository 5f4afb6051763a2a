"""What a record or a run from a remote must be before it is kept. Each function raises one of `MALFORMED`."""

import functools
import json
import re
from datetime import datetime

from pydantic import TypeAdapter

from lossbook.store import journal
from lossbook.store.keys import digest_of
from lossbook.store.records import Record, parse_record, record_folder
from lossbook.store.runs import Entry, RunFile, StoredRun
from lossbook.store.weights import WEIGHT_KINDS

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
MAX_JSON_BYTES = 128 << 20  # a record of some 400,000 shards
_FILE = r"\d{8}T\d{12}-[0-9a-f]{16}"
OBJECT = re.compile(r"objects/\w{1,64}/[0-9a-f]{2}/[0-9a-f]{64}\.\w{1,32}", re.ASCII)
RECORD = re.compile(rf"(records/[0-9a-f]{{2}}/[0-9a-f]{{64}}/{_FILE})(?:\.([0-9a-f]{{16}}))?\.json", re.ASCII)
RUN = re.compile(rf"runs/merged/[0-9a-f]{{16}}/\d{{4}}-\d\d/{_FILE}(?:-[0-9a-f]{{16}})?\.json", re.ASCII)
LIST = re.compile(r"runs/lists/[0-9a-f]{16}\.json")
WORD = re.compile(r"[\w-]{1,64}", re.ASCII)  # a run's id becomes the name of a lock
# The views cast these facts of a result, so one record with text there would fail every query.
NUMBER = re.compile(r"tokens|bytes|words|units|same_top|\w+_(?:sum|squares|nn|nv|vv)")
REQUIRED_FACTS = {"score": {"score_id", "tokens", "nll_sum"}, "comparison": {"tokens", "nll_sum", "kl_sum"}}

_records, _runs, _entries = TypeAdapter(Record), TypeAdapter(RunFile), TypeAdapter(list[Entry])


def checked_json(name: str, content: bytes | None) -> bytes:
    """Spelled as we would have written it, so that no two parsers can read it differently, as with a repeated key."""
    if not content or journal.id_for(content) != journal.id_of(name) or journal.encoded(json.loads(content)) != content:
        raise ValueError(name)
    return content


def checked_record(name: str, content: bytes) -> Record:
    _records.validate_json(checked_json(name, content), strict=True)
    record = parse_record(name, content)
    _require(record_folder(record.action) == name.rpartition("/")[0])
    _require(record.key == digest_of([record.action, record.libraries]))
    _require(WORD.fullmatch(record.run_id) and datetime.fromisoformat(record.created_at).tzinfo)
    _require(all(OBJECT.fullmatch(one.file) and one.size >= 0 for one in record.made))
    if required := REQUIRED_FACTS.get(record.output.kind):
        _require(required <= record.facts.keys())
        _require(
            all(isinstance(record.facts[name], int | float | None) for name in filter(NUMBER.fullmatch, record.facts))
        )
    # These names are given to files, in and outside the store.
    if any(one.kind in WEIGHT_KINDS for one in record.pieces):
        _require(all({"", ".", ".."}.isdisjoint(file.split("/")) for file in record.facts["files"]))
    return record


def check_run(run: StoredRun) -> None:
    """Of one whose lists are in it."""
    head = _runs.validate_json(journal.encoded(run.head), strict=True)
    _require(all(datetime.fromisoformat(at).tzinfo for at in (head.started_at, head.finished_at)))
    _require(WORD.fullmatch(head.id) and all(isinstance(run.head.get(key, ""), str) for key in ("hits", "root")))
    _check_entries(run.listing)


@functools.lru_cache(maxsize=16)  # most runs share their list with the one before
def _check_entries(listing: bytes) -> None:
    _entries.validate_json(listing, strict=True)
    for entry in json.loads(listing):
        _require("record_id" in entry and Entry(**entry).body is entry["body"])


def _require(condition: object) -> None:
    if not condition:
        raise ValueError
