"""Making sure that users' files are the ones that were hashed for as long as they are being read.

Equal digests before and after would miss a file that was changed and restored in between. Its stat fields show that.
"""

from collections.abc import Iterable

from lossbook.store.artifacts import HashedFile
from lossbook.store.hashing import ChangingFileError, require_unchanged, stamp


class TouchedError(ChangingFileError):
    """A file has the right bytes now, but may not have had them while it was read. Reading it again will do."""


class Watch:
    """Make one before reading the files, and `check` it afterwards."""

    def __init__(self, files: Iterable[HashedFile]) -> None:
        self._stamps = {file: _stamp(file) for file in files}
        for file in self._stamps:
            require_unchanged(file)

    def touched(self) -> list[HashedFile]:
        return [file for file, before in self._stamps.items() if _stamp(file) != before]

    def check(self) -> None:
        if touched := self.touched():
            for file in touched:
                require_unchanged(file)
            if written := [file for file in touched if not self._is_only_linked(file)]:
                raise TouchedError(f"{written[0].path} keeps being written to. Run again when it is left alone.")

    def _is_only_linked(self, file: HashedFile) -> bool:
        """A hard link changes only the ctime, which is a stamp's last field."""
        return file.may_be_linked and str(_stamp(file)).split()[:-1] == str(self._stamps[file]).split()[:-1]


def _stamp(file: HashedFile) -> str | None:
    try:
        return stamp(file.path)
    except FileNotFoundError:
        return None
