"""Which of the things that share a name are one thing over time, and what to call those that are not.

A place is where a model, a dataset or a set came from. New bytes in the same place replace its rows; no others do.
"""

import itertools
import posixpath
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Occurrence:
    """One name for some bytes at one origin, over all the runs of one store."""

    key: int
    name: str
    digest: str
    origin: str  # an absolute path, `hf:` and an id, or `memory`; else the end of a path, which may be empty
    merged_from: str
    host: str  # of its last run, as is `root`
    root: str  # where the store was
    first: float
    last: float

    @property
    def is_global(self) -> bool:
        return self.origin.startswith("hf:")

    @property
    def is_path(self) -> bool:
        return self.origin.startswith("/")

    @property
    def is_named_by_path(self) -> bool:
        is_its_end = self.origin == self.name or self.origin.endswith(f"/{self.name}")
        return is_its_end and "/" in self.origin and not self.is_global

    @property
    def project(self) -> str:
        return posixpath.dirname(self.root)


Place = list[Occurrence]


def places_of(occurrences: list[Occurrence]) -> list[Place]:
    """Group the occurrences of one name.

    A path is the same place if it is the same path, or if it has moved along with the store. One of which only the end
    is known is the next path that ends so.
    """
    places: list[Place] = []
    at: dict[tuple[str, str], Place] = {}  # by the addresses of each place's latest occurrence
    for one in sorted(occurrences, key=lambda one: (one.first, one.key)):
        ends = [(one.merged_from, end) for end in (*reversed(_ends(one.origin)), "")]
        place = next((at[address] for address in (*_addresses(one), *ends) if address in at), [])
        if not place:
            places.append(place)
        for address in _addresses(place[-1]) if place else ():
            if at.get(address) is place:
                del at[address]
        place.append(one)
        at |= dict.fromkeys(_addresses(one), place)
    # Two stores on one machine can have seen the same folder.
    joined: defaultdict[object, Place] = defaultdict(list)
    for index, place in enumerate(places):
        joined[(place[-1].host, place[-1].origin) if place[-1].is_path else index] += place
    return list(joined.values())


def _addresses(one: Occurrence) -> list[tuple[str, str]]:
    from_store = [(one.merged_from, f"./{posixpath.relpath(one.origin, one.root)}")] if one.is_path else []
    return [("" if one.is_global else one.merged_from, one.origin), *from_store]


def _ends(path: str) -> list[str]:
    """The shortest first."""
    parts = path.split("/")
    return ["/".join(parts[-count:]) for count in range(1, len(parts) + 1)]


def names_of(places: list[Place], current: Collection[int], taken: Collection[str]) -> list[str]:
    """A name for each place. `current` has the keys of the occurrences in current results.

    Places that hold the same bytes share a name. One of the others may keep it, so that queries go on working.
    """
    groups: defaultdict[object, Place] = defaultdict(list)
    keys = []
    for index, place in enumerate(places):
        digests = {one.digest for one in place if one.key in current} or {max(place, key=lambda one: one.last).digest}
        keys.append(index if len(digests) > 1 else digests.pop())
        groups[keys[-1]] += place
    faces = {key: max(group, key=lambda one: (not one.merged_from, one.last)) for key, group in groups.items()}
    live = [key for key, group in groups.items() if any(one.key in current for one in group)] or list(groups)
    entitled = live if len(live) == 1 else [key for key in live if _may_keep_name(faces[key])]
    owner = max(entitled, key=lambda key: faces[key].last, default=None)
    choices = {key: list(dict.fromkeys(_longer_names(face))) for key, face in faces.items()}
    wanted = Counter(itertools.chain(*choices.values()))
    names = {key: next(name for name in choices[key] if wanted[name] == 1 and name not in taken) for key in faces}
    return [faces[key].name if key == owner else names[key] for key in keys]


def _may_keep_name(one: Occurrence) -> bool:
    """A label can, and a path that is right from the store's project."""
    at_home = one.origin in (one.name, posixpath.join(one.project, one.name))
    return not one.merged_from and (at_home or not one.is_named_by_path)


def _longer_names(one: Occurrence) -> Iterator[str]:
    """The shortest first."""
    for tail in filter(None, [one.origin] if one.is_global else _ends(one.origin)):
        if not one.is_named_by_path and tail != one.name:
            yield f"{one.name} ({tail})"
        elif len(tail) > len(one.name):
            yield tail
    yield from (f"{one.name} ({what})" for what in (one.host, one.digest[:12], f"{one.key:x}"))
