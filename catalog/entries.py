"""Run files as rows of the catalog. A year of runs repeats the same few lists of entries, so each is taken in once."""

import json
from collections.abc import Iterator
from typing import Any

from lossbook.store import journal
from lossbook.store.runs import StoredRun

Json = dict[str, Any]
MAX_REMEMBERED = 20_000  # entries
# For each kind of entry, the names in its body: the key of each, and the key of the digest that goes with it (None for
# the entry's own). Names that have an origin are also in a namespace, in which they must be told apart.
_SCORED = (("model", "model_digest", "model"), ("dataset", "dataset_digest", "dataset"))
_TOKENIZER = ("tokenizer", "tokenizer_digest", "tokenizer")
_BASE, _SET = ("base", "base_digest", None), ("calibration", "calibration_digest", None)
NAMES: dict[str, tuple[tuple[str, str | None, str | None], ...]] = {
    "score": (*_SCORED, _TOKENIZER),
    "comparison": (*_SCORED, ("reference", "reference_digest", "model"), _TOKENIZER),
    "calibration": (("name", None, "calibration"), _TOKENIZER),
    "overlap": (_SCORED[1], _SET),
    "token_file": (("name", None, "token_file"), ("dataset", "dataset_digest", None)),
    "model": (("name", None, "model"), _BASE),
    "registration": (("name", None, None), _BASE, _SET),
    "input": (("name", None, None),),
    "sweep": (("base", "base_digest", "model"), ("recipe", "recipe_digest", "recipe"), _SCORED[1], _TOKENIZER),
    "failure": (("model", None, "model"),),
}


def entry_id(entry: Json, merged_from: str = "") -> int:
    return _number([entry["kind"], entry["slot"], entry["digest"], entry["record_id"], entry["body"], merged_from])


class Stager:
    """Gives the rows that `ingest_runs.sql` reads, each as a type, an id and JSON."""

    def __init__(self, lists: set[int]) -> None:
        self._lists, self._texts = lists, set[int]()
        self._entries: dict[tuple[object, ...], tuple[Json, int]] = {}

    def rows(self, run: StoredRun) -> Iterator[tuple[str, object, bytes]]:
        ids = {"list_id": _number([run.list_id, run.head.get("hits"), run.merged_from])}
        for which in ("notes", "errors"):
            ids[which] = _number(run.head[which])
            if ids[which] not in self._texts:
                self._texts.add(ids[which])
                yield "texts", ids[which], journal.encoded(run.texts(which))
        if ids["list_id"] not in self._lists and (entries := run.entries()):
            self._lists.add(ids["list_id"])
            yield from self._list(ids["list_id"], entries, run.merged_from)
        yield "run", run.head["id"], journal.encoded(run.head | ids)

    def _list(self, list_id: int, entries: list[Json], merged_from: str) -> Iterator[tuple[str, object, bytes]]:
        if len(self._entries) > MAX_REMEMBERED:
            self._entries.clear()
        ids = []
        for entry in entries:
            body = entry["body"]
            key = (entry["slot"], entry["digest"], entry["record_id"], merged_from)
            known = self._entries.get(key)
            if known is None or known[0] != body:
                known = self._entries[key] = body, entry_id(entry, merged_from)
                more = {"merged_from": merged_from, "mentions": list(_mentions(entry))}
                yield "entry", known[1], json.dumps(entry | more).encode()
            ids.append(known[1])
        yield "list", list_id, journal.encoded({"entries": ids, "cached": [entry["cached"] for entry in entries]})


def _mentions(entry: Json) -> Iterator[Json]:
    body = entry["body"]
    for key, digest_key, namespace in NAMES.get(entry["kind"], ()):
        is_option = key == "tokenizer" and "options" in body
        name = (body["options"] if is_option else body).get(key)
        if name is None:
            continue
        yield {
            "key": "options" if is_option else key,
            "namespace": namespace,
            "name": name,
            "digest": body.get(digest_key, "") if digest_key else entry["digest"],
            "origin": body.get("origins", {}).get(key) or "",
        }


def _number(value: object) -> int:
    return int(journal.id_for(journal.encoded(value)), 16) >> 1
