"""What runs can share: loaded models, and a hold on the local server."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from lossbook.tasks.models import loaded

_current: "ContextVar[Session | None]" = ContextVar("session", default=None)


class Session(contextlib.ExitStack):
    def __init__(self, max_model_bytes: int = 0) -> None:
        super().__init__()
        self._models, self._holds_server = loaded.Models(max_model_bytes), False

    def __exit__(self, *details: object) -> None:
        self._models.free()
        self._holds_server = False
        super().__exit__(None, None, None)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """The runs within the block belong to this session."""
        tokens = _current.set(self), loaded.models.set(self._models)
        try:
            yield
        finally:
            _current.reset(tokens[0])
            loaded.models.reset(tokens[1])

    def hold_server(self, lease: contextlib.AbstractContextManager[object]) -> None:
        if not self._holds_server:
            self.enter_context(lease)
            self._holds_server = True


@contextlib.contextmanager
def current_session() -> Iterator[Session]:
    """Outside any session, a run has one of its own."""
    with Session() as own, (session := _current.get() or own).active():
        yield session
