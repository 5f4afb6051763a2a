"""Records on their way to and from a remote.

Each is a file in the folder of its action, as in a store, so a lookup is one short listing. Those that a run made with
one step are also in a pack, whose id is in their names. So the first of a thousand shards leads to all the others.
"""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from lossbook.store import journal
from lossbook.store.folder import Store
from lossbook.store.records import Record
from lossbook.store.remote.checks import MALFORMED, MAX_JSON_BYTES, RECORD, checked_record
from lossbook.store.remote.files import Remote

MAX_PACK_BYTES = 1 << 20
MAX_LOOKUPS = 512  # for more records than this, it is quicker to list all


@dataclass(frozen=True)
class Listed:
    """A record's file on the remote."""

    file: str
    size: int | None
    name: str  # in a store
    pack: str | None


@dataclass(frozen=True)
class Fetched:
    name: str
    content: bytes
    record: Record


def listed_in(remote: Remote, folder: str, *, is_long: bool = True) -> list[Listed]:
    """The newest first. Files of other names, such as unfinished ones, are not ours."""
    found = ((RECORD.fullmatch(file), size) for file, size in remote.sizes(folder, is_long=is_long).items())
    listed = [Listed(name[0], size, f"{name[1]}.json", name[2]) for name, size in found if name]
    return sorted(listed, key=lambda one: one.name, reverse=True)


def listed_records(remote: Remote, among: Collection[str] | None = None) -> list[Listed]:
    """All of them, or at least those that are `among` some names."""
    folders = {f"records/{number:02x}" for number in range(256)}
    if among is not None:
        folders = {name.rsplit("/", 1 if len(among) <= MAX_LOOKUPS else 2)[0] for name in among}
    return [one for found in remote.each(lambda folder: listed_in(remote, folder), folders) for one in found]


class RecordReader:
    """It keeps the packs that it has read."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._packs: set[str] = set()
        self.packed: dict[str, dict[str, bytes]] = {}  # by folder and name; not yet checked

    def read_packs(self, listed: Iterable[Listed]) -> None:
        packs = {one.pack for one in listed if one.pack} - self._packs
        for content in self._remote.each(lambda pack: self._remote.read(_pack_file(pack), MAX_PACK_BYTES), packs):
            for line in (content or b"").split(b"\n"):
                name, _, record = line.partition(b" ")
                found = RECORD.fullmatch(name.decode("latin-1"))
                if found and not found[2] and journal.id_for(record) == journal.id_of(found[0]):
                    self.packed.setdefault(found[0].rpartition("/")[0], {})[found[0]] = record
        self._packs |= packs

    def read(self, one: Listed) -> Fetched | None:
        """From its pack if that had it whole. None if it is damaged, malformed or too large."""
        content = self.packed.get(one.name.rpartition("/")[0], {}).get(one.name)
        if content is None and (size := MAX_JSON_BYTES if one.size is None else one.size) <= MAX_JSON_BYTES:
            with self._remote.room_for(size):
                content = self._remote.read(one.file, size + 1)
        return fetched(one.name, content or b"")


def fetched(name: str, content: bytes) -> Fetched | None:
    with contextlib.suppress(*MALFORMED):
        return Fetched(name, content, checked_record(name, content))
    return None


def send_records(
    remote: Remote,
    store: Store,
    records: Mapping[str, Record],
    there: Iterable[Listed] = (),
    advance: Callable[[int], None] = lambda _: None,
) -> None:
    """Their objects must have been sent. Those that are `there` are written again, under the names that they have."""
    files = {one.file: one.name for one in there if one.name in records}
    new = records.keys() - files.values()
    packs = list(_packs(store, {name: records[name] for name in new}))

    def send_pack(names: list[str]) -> dict[str, str]:
        if len(names) == 1:
            return {names[0]: names[0]}
        content = b"\n".join(name.encode() + b" " + (journal.read(store, name) or b"") for name in names)
        remote.write(_pack_file(pack := journal.id_for(content)), content)
        return {f"{name.removesuffix('.json')}.{pack}.json": name for name in names}

    def send(file: str) -> None:
        if content := journal.read(store, files[file]):
            remote.write(file, content)
        advance(1)

    for packed in remote.each(send_pack, packs):
        files |= packed
    remote.each(send, files)


def _packs(store: Store, records: Mapping[str, Record]) -> Iterator[list[str]]:
    names = sorted(records, key=lambda name: (records[name].run_id, records[name].step, records[name].created_at))
    for _, group in itertools.groupby(names, lambda name: (records[name].run_id, records[name].step)):
        pack: list[str] = []
        size = 0
        for name in group:
            more = len(name) + (store.root / name).stat().st_size + 2
            if pack and size + more > MAX_PACK_BYTES:
                yield pack
                pack, size = [], 0
            pack.append(name)
            size += more
        yield pack


def _pack_file(pack: str) -> str:
    return f"packs/{pack[:2]}/{pack}.txt"
