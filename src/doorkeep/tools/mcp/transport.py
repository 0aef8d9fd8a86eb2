"""The state of one open transport that the SDK does not expose."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

import anyio

MAX_MESSAGE_BYTES = 64 * 1024 * 1024
# Tokens may be sent to loopback addresses over plain HTTP, so those requests must bypass any proxy.
NO_PROXY_MOUNTS = dict.fromkeys(("all://localhost", "all://127.0.0.1", "all://[::1]"))


@dataclass(frozen=True, slots=True)
class Fault:
    """The cause of a failed request or a closed transport. `message` is only displayed; code branches on `kind`."""

    message: str
    kind: Literal["too_large", "unreadable", "other"] = "other"


TOO_LARGE = Fault("the server sent a message over 64 MB", "too_large")
UNREADABLE = Fault("the server sent a message that cannot be parsed, or is nested too deeply", "unreadable")


@dataclass(slots=True)
class _RequestState:
    error_status: int | None = None


# The SDK makes each HTTP request in a copy of its caller's context, so concurrent calls have separate states.
_request_state: ContextVar[_RequestState | None] = ContextVar("request_state", default=None)


@dataclass
class McpTransport:
    sdk_transport: Any = None  # Any value that `mcp.Client` accepts.
    is_stdio: bool = False
    is_bundled: bool = False
    is_alive: Callable[[], bool] = lambda: True
    fault: Fault | None = None  # The reason that the transport closed.
    closed: anyio.Event = field(default_factory=anyio.Event)
    _last_error_status: int | None = None

    @property
    def is_open(self) -> bool:
        return not self.closed.is_set() and self.is_alive()

    def close(self, fault: Fault) -> None:
        """Fail the calls in flight and release the transport. Only the first `fault` is recorded."""
        if self.fault is None:
            self.fault = fault
        self.closed.set()

    @property
    def error_status(self) -> int | None:
        """The status of the last HTTP request, if it failed. Inside `track_request`, only its requests count."""
        state = _request_state.get()
        return state.error_status if state else self._last_error_status

    @error_status.setter
    def error_status(self, status: int | None) -> None:
        self._last_error_status = status
        if state := _request_state.get():
            state.error_status = status

    @contextmanager
    def track_request(self) -> Iterator[None]:
        token = _request_state.set(_RequestState())
        try:
            yield
        finally:
            _request_state.reset(token)
