"""Objects on their way to and from a remote, where they have the same names. Their bytes are checked both ways."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from blake3 import blake3

from lossbook.store.artifacts import Stored
from lossbook.store.folder import Store, leave_mark
from lossbook.store.remote.checks import OBJECT
from lossbook.store.remote.files import BLOCK_BYTES, SMALL_BYTES, Remote
from lossbook.store.weights import WEIGHT_KINDS

Advance = Callable[[int], None]  # is told of bytes as they are moved
# Small, and read by the views of a result. They come with its record, where the others wait until they are needed.
SUMMARY_KINDS = ("score", "comparison", "kl_sums", "windows", "calibration_rows", "overlap")
NAMED_HEAD_BYTES = 1024  # up to this, a reference's head only names a tensor of the checkpoint


def is_weights(artifact: Stored) -> bool:
    return artifact.kind in WEIGHT_KINDS or (artifact.kind == "head" and artifact.size > NAMED_HEAD_BYTES)


def lacking(remote: Remote, store: Store, artifacts: list[Stored]) -> list[Stored]:
    """Those that the remote has not got, has cut, or has sent us damaged."""
    listings = remote.each(remote.sizes, {artifact.file.rpartition("/")[0] for artifact in artifacts})
    sizes = {name: size for listing in listings for name, size in listing.items()}
    return [one for one in artifacts if sizes.get(one.file) != one.size or store.mark(one.file, "resend").exists()]


def send_object(remote: Remote, store: Store, artifact: Stored, advance: Advance = lambda _: None) -> bool:
    """False if ours is damaged or gone. A file that is there is replaced, which only changes one that was damaged."""
    path = store.root / artifact.file
    if not store.has(artifact) or store.is_damaged(artifact.file):
        return False
    if artifact.size <= SMALL_BYTES:
        remote.write(artifact.file, path.read_bytes())
        advance(artifact.size)
    else:
        with remote.room_for(artifact.size):
            remote.upload(artifact.file, path, advance)
    with contextlib.suppress(OSError):  # there is no mark, or the store is read-only
        store.mark(artifact.file, "resend").unlink()
    return True


def fetch_object(
    remote: Remote, store: Store, artifact: Stored, advance: Advance = lambda _: None
) -> Literal["missing", "damaged"] | None:
    """What is wrong with it there, if anything."""
    if not OBJECT.fullmatch(artifact.file):
        return "missing"
    hasher, size = blake3(), 0
    with store.temporary() as temporary, remote.room_for(artifact.size):
        with temporary.open("wb") as file:
            for start in range(0, max(artifact.size, 1), BLOCK_BYTES):
                wanted = min(BLOCK_BYTES, artifact.size - start)
                if (block := remote.read(artifact.file, max(wanted, 1), start)) is None:
                    return "missing"
                hasher.update(block)
                size += file.write(block)
                advance(len(block))
                if len(block) != wanted:
                    break
        if size != artifact.size or hasher.hexdigest() != Path(artifact.file).stem:
            leave_mark(store.mark(artifact.file, "resend"))
            return "damaged"
        store.admit(temporary, artifact.file)
    return None


def leave_behind(store: Store, artifact: Stored) -> None:
    """Say that it is absent on purpose, so that it is neither damage nor a miss."""
    if not (store.root / artifact.file).exists():
        leave_mark(store.mark(artifact.file, "remote"))
        store.mark(artifact.file, "lost").unlink(missing_ok=True)


def do_without(store: Store, artifact: Stored) -> None:
    """The remote has not got it either, so it is as after `gc`. One that was lost here stays lost."""
    if not store.mark(artifact.file, "lost").exists():
        leave_mark(store.mark(artifact.file, "collected"))
        store.mark(artifact.file, "remote").unlink(missing_ok=True)
