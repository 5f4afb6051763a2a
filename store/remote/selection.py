"""Which records and entries go together: chosen results with their lineage."""

import fnmatch
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from lossbook.store.errors import InputError
from lossbook.store.records import Record

Json = dict[str, Any]
MIN_PREFIX = 4  # of an id or digest


def with_lineage(
    references: Iterable[str], records: Mapping[str, Record], entries: list[Json]
) -> tuple[dict[str, Record], Callable[[Json], bool]]:
    """The records behind the results that are referred to, and a test for the entries that name them."""
    names = {record.id: name for name, record in records.items()}
    makers: defaultdict[str, list[str]] = defaultdict(list)
    for name, record in records.items():
        for artifact in record.made:
            makers[artifact.digest].append(name)
    about: defaultdict[str, list[Json]] = defaultdict(list)
    for entry in entries:
        about[entry["digest"]].append(entry)
    chosen: dict[str, Record] = {}
    seen: set[str] = set()
    covered: set[str] = set()  # the pieces of chosen records

    def is_ours(name: str) -> bool:
        """Two sources can have a chunk in common, and the other one's text must stay where it is."""
        return all(digest in seen or digest in makers for digest in records[name].taken)

    wanted = {entry["digest"] for reference in references for entry in named(reference, entries)}
    while wanted:
        seen |= wanted
        mentioned = {digest for one in wanted for entry in about[one] for digest in _mentioned(entry)}
        seen |= (outside := {digest for digest in mentioned if digest not in makers})
        found = [names[entry["record_id"]] for one in wanted for entry in about[one] if entry["record_id"] in names]
        for are_outputs in (True, False):
            for digest in wanted - covered:
                own = [
                    name for name in makers.get(digest, ()) if (records[name].output.digest == digest) == are_outputs
                ]
                found += list(filter(is_ours, own)) or own
            covered |= {artifact.digest for name in found for artifact in records[name].made}
        chosen |= (new := {name: records[name] for name in found if name not in chosen})
        taken = {digest for record in new.values() for digest in record.taken}
        overlaps = {one["digest"] for one in entries if one["kind"] == "overlap" and seen.issuperset(_mentioned(one))}
        wanted = (mentioned | taken | overlaps) - seen | {digest for digest in outside if digest in about} - covered
        covered |= outside
    score_ids = {record.facts.get("score_id") for record in chosen.values()}
    return chosen, lambda entry: entry["digest"] in (score_ids if entry["kind"] == "forget" else seen)


def _mentioned(entry: Json) -> list[str]:
    return [value for key, value in entry["body"].items() if key.endswith("_digest") and isinstance(value, str)]


def named(reference: str, entries: list[Json]) -> list[Json]:
    """By a name or a pattern of names, by the end of a model's path, or else by the start of an id."""

    def has_name(entry: Json) -> bool:
        body, role = entry["body"], "base" if entry["kind"] == "sweep" else "model"
        names = [body.get(role), body.get("name"), body.get("origins", {}).get(role)]
        return any(
            name == reference or name.endswith(f"/{reference}") or fnmatch.fnmatchcase(name, reference)
            for name in names
            if isinstance(name, str)
        )

    def has_id(entry: Json) -> bool:
        ids = (entry["digest"], str(entry["body"].get("score_id")))
        return len(reference) >= MIN_PREFIX and any(one.startswith(reference.lower()) for one in ids)

    results = [entry for entry in entries if entry["record_id"] or entry["kind"] == "registration"]
    if found := list(filter(has_name, results)) or list(filter(has_id, results)):
        return found
    raise InputError(f"No result has the score id, model or name {reference!r}. See the view `perplexity`.")
