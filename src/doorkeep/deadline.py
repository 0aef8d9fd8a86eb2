"""A timeout that can be paused, as it is while the user is being asked."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import anyio


class Deadline:
    """Enter `cancel_scope`, and check its `cancelled_caught` afterwards. Pausing also pauses `parent`."""

    def __init__(self, timeout: float, *, parent: Deadline | None = None) -> None:
        self.cancel_scope = anyio.CancelScope()
        self._parent = parent
        self._start_time = anyio.current_time()  # Moved forward by the length of each pause.
        self._pause_count = 0
        self._pause_start_time = 0.0
        self.set_timeout(timeout)

    @property
    def elapsed_seconds(self) -> float:
        end_time = self._pause_start_time if self._pause_count else anyio.current_time()
        return end_time - self._start_time

    def set_timeout(self, timeout: float) -> None:
        self._timeout = timeout
        self._update_cancel_scope()

    def restart_timer(self, elapsed_seconds: float = 0) -> None:
        self._start_time += self.elapsed_seconds - elapsed_seconds
        self._update_cancel_scope()

    @contextmanager
    def pause_timer(self) -> Iterator[None]:
        if not self._pause_count:
            self._pause_start_time = anyio.current_time()
        self._pause_count += 1
        self._update_cancel_scope()
        try:
            with self._parent.pause_timer() if self._parent else nullcontext():
                yield
        finally:
            self._pause_count -= 1
            if not self._pause_count:
                self._start_time += anyio.current_time() - self._pause_start_time
                self._update_cancel_scope()

    def _update_cancel_scope(self) -> None:
        self.cancel_scope.deadline = math.inf if self._pause_count else self._start_time + self._timeout
