"""The interface that executes submitted runs, and its in-process implementation."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import anyio

from doorkeep.errors import UsageError
from doorkeep.events import Event, RunResult
from doorkeep.host import Host


class Dispatcher(Protocol):
    """A front end records a task or an answer with `Host.submit` or `Host.answer`, then calls `start`."""

    async def start(self, session: str) -> None:
        """Schedule the run of `session` to continue until it ends or pauses. Return once it is scheduled."""

    async def result(self, session: str) -> RunResult:
        """Wait until the run that was started has ended or paused."""

    async def cancel(self, session: str) -> None:
        """Interrupt the session's run, if it is active."""


@dataclass(frozen=True)
class _StartedRun:
    task: asyncio.Task[RunResult]
    cancel_scope: anyio.CancelScope


class InProcessDispatcher:
    """Executes each run as an asyncio task. `on_event` receives the session id and the event."""

    def __init__(self, host: Host, on_event: Callable[[str, Event], None]) -> None:
        self._host = host
        self._on_event = on_event
        self._runs: dict[str, _StartedRun] = {}  # By session id, until `result` returns.

    async def start(self, session: str) -> None:
        if session in self._runs and not self._runs[session].task.done():
            return
        cancel_scope = anyio.CancelScope()
        task = asyncio.create_task(self._resume_session(session, cancel_scope))
        self._runs[session] = _StartedRun(task, cancel_scope)

    async def result(self, session: str) -> RunResult:
        run = self._runs.get(session)
        if not run:
            return await self._load_result(session)
        await asyncio.wait([run.task])
        if self._runs.get(session) is run:
            del self._runs[session]
        return run.task.result()

    async def cancel(self, session: str) -> None:
        if session in self._runs:
            self._runs[session].cancel_scope.cancel()

    async def aclose(self) -> None:
        """Interrupt the active runs, and wait until each interruption is recorded in the journal."""
        for run in self._runs.values():
            run.cancel_scope.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.gather(*(run.task for run in self._runs.values()), return_exceptions=True)

    async def _resume_session(self, session: str, cancel_scope: anyio.CancelScope) -> RunResult:
        with cancel_scope:
            return await self._host.resume(session, on_event=partial(self._on_event, session))
        return await self._load_result(session)

    async def _load_result(self, session: str) -> RunResult:
        if result := await self._host.result(session):
            return result
        raise UsageError(f"The run of session {session} has not ended, and is not active in this process.")
