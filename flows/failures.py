"""Any failure as one message for the user."""

import errno
import os
import traceback

from lossbook.store.errors import InputError, LossbookError
from lossbook.store.folder import Store


def is_full_disk(error: BaseException) -> bool:
    # DuckDB and safetensors pass on the system's words, but not its number.
    code = getattr(error, "errno", None)
    return code in (errno.ENOSPC, errno.EDQUOT) or (
        not isinstance(error, LossbookError) and "No space left on device" in str(error)
    )


def explained(error: BaseException, store: Store, label: str) -> LossbookError:
    """The original stays as its cause, and in the task's log in Prefect."""
    _release(error)
    if isinstance(error, LossbookError):
        return error
    if is_full_disk(error):
        failure = LossbookError(
            f"The disk is full. The store {store.root} is whole, and keeps every finished step. "
            "Free some space (see `lossbook gc --help`), then run again."
        )
    elif isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        failure = InputError(f"Cannot use {error.filename}: {error.strerror}. Fix its permissions, or give --store.")
    else:
        failure = LossbookError(f"{label}: {type(error).__name__}: {error} (LOSSBOOK_DEBUG=1 shows the traceback.)")
    failure.__cause__ = error
    return failure


def _release(error: BaseException | None) -> None:
    """A traceback becomes text. Even cleared, its frames hold the model, which must be freed before the next loads."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if error.__traceback__ and (os.environ.get("LOSSBOOK_DEBUG") or not isinstance(error, LossbookError)):
            error.add_note("".join(["Raised at:\n", *traceback.format_tb(error.__traceback__)]).rstrip())
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None
        error = error.__cause__ or error.__context__
