"""Setting damaged objects aside. A step checks the bytes that it reads, so nothing was computed from them."""

from collections.abc import Collection

from lossbook.store.folder import DAMAGED, Store


def set_aside(store: Store, files: Collection[str]) -> None:
    """Move objects that were seen to be damaged to `damaged/`, which makes their steps misses."""
    with store.lock("damage", keep=True):
        for file in files:
            if store.is_damaged(file):  # another process may have made it again by now
                store.move_aside(file)


def damage_note(store: Store, files: Collection[str]) -> str:
    more = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
    return f"A damaged file was set aside in {store.root / DAMAGED}: {min(files)}{more}."
