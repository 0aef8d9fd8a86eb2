"""An async context manager that a dedicated task keeps open, so that any task may use it or close it."""

import asyncio
import contextvars
from contextlib import AbstractAsyncContextManager

import anyio

from doorkeep.errors import DoorkeepError


def get_first_cause(error: BaseException) -> BaseException:
    """Unwrap the exception groups that task groups raise."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


class OwnedTask[Value]:
    def __init__(self, context_manager: AbstractAsyncContextManager[Value]) -> None:
        self.value: Value | None = None  # Set only while the context manager is open.
        self._entered = anyio.Future[Value]()
        self._close_requested = anyio.Event()
        self._cancel_scope = anyio.CancelScope()
        # The context is empty, so that the first caller's context variables do not leak to later callers.
        self._task = asyncio.create_task(self._keep_open(context_manager), context=contextvars.Context())

    @property
    def is_opening(self) -> bool:
        return self._entered.status is anyio.Future.Status.PENDING

    async def get_value(self) -> Value:
        """Wait until the context manager has been entered. Raise its error if that failed, or if it has exited."""
        if self.is_opening:
            await self._entered.wait()
        if self.value is not None:
            return self.value
        raise self._entered.exception or _create_closed_error()

    async def close(self) -> None:
        self._close_requested.set()
        if self.is_opening:
            self._cancel_scope.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.wait([self._task])

    async def _keep_open(self, context_manager: AbstractAsyncContextManager[Value]) -> None:
        error: BaseException = _create_closed_error()
        try:
            with self._cancel_scope:
                async with context_manager as value:
                    self.value = self._entered.return_value = value
                    await self._close_requested.wait()
        except Exception as exception:
            error = get_first_cause(exception)
        finally:
            self.value = None
            if self.is_opening:
                self._entered.exception = error


def _create_closed_error() -> DoorkeepError:
    return DoorkeepError("The host was closed.")
