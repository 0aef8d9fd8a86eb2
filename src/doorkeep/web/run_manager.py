"""Tracks the runs that the HTTP server has dispatched: it limits their number, and streams each session's events."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio
from pydantic_core import to_json
from starlette.exceptions import HTTPException

from doorkeep.dispatch import Dispatcher
from doorkeep.errors import DoorkeepError
from doorkeep.events import Event
from doorkeep.host import Host
from doorkeep.journal.codec import encode_entry
from doorkeep.journal.entries import EndEntry

_COMPLETION_TIMEOUT = 2  # In seconds. The journal records a run's end shortly before the dispatcher reports it.
_KEEP_ALIVE_SECONDS = 15
_STREAMING_POLL_SECONDS = 0.05
_IDLE_POLL_SECONDS = 0.25


class PartialReplies(dict[str, list[str]]):
    """Maps a session id to the text fragments of the reply that is being streamed in this process."""

    def handle_event(self, session_id: str, event: Event) -> None:
        if event.type == "text_delta":
            self.setdefault(session_id, []).append(event.text)
        elif event.type in ("step_retried", "step_finished", "run_finished"):
            self.pop(session_id, None)


class RunManager:
    def __init__(
        self,
        host: Host,
        dispatcher: Dispatcher,
        partial_replies: PartialReplies,
        max_runs: int,
        on_warning: Callable[[str], None],
    ) -> None:
        self.host = host
        self.is_closing: Callable[[], bool] = lambda: False
        self._dispatcher = dispatcher
        self._partial_replies = partial_replies
        self._max_runs = max_runs
        self._on_warning = on_warning
        self._run_tasks: dict[str, asyncio.Task[None]] = {}
        self._reservations: dict[object, anyio.Event] = {}  # By session id. The event is set on release.

    def is_running(self, session_id: str) -> bool:
        return session_id in self._run_tasks

    @asynccontextmanager
    async def reserve_slot(self, session_id: str | None) -> AsyncIterator[None]:
        """Reserve a slot for appending to the journal and calling `start_run`. A rejected request appends nothing."""
        await self._wait_for_completion(session_id)
        while session_id in self._reservations:
            await self._reservations[session_id].wait()
        if session_id in self._run_tasks:
            raise HTTPException(409, f"Session {session_id} is running. Wait for the run to end, or cancel it.")
        if len(self._run_tasks) + len(self._reservations) >= self._max_runs:
            message = f"The server is at its limit of {self._max_runs} runs (--max-runs). Retry when a run has ended."
            raise HTTPException(429, message, {"Retry-After": "5"})
        key = session_id or object()  # A new session has no id yet.
        self._reservations[key] = anyio.Event()
        try:
            yield
        finally:
            self._reservations.pop(key).set()

    async def start_run(self, session_id: str) -> None:
        await self._dispatcher.start(session_id)
        self._run_tasks[session_id] = asyncio.create_task(self._monitor_run(session_id))

    async def cancel_run(self, session_id: str) -> None:
        await self._dispatcher.cancel(session_id)
        await self._wait_for_completion(session_id)

    async def stream_events(self, session_id: str, position: int, *, keep_open: bool) -> AsyncIterator[bytes]:
        """Yield server-sent events from `position` on. They are read from the journal, which any process may write."""
        has_ended = await self.host.result(session_id) is not None
        # With a position beyond the journal's end, the stream would miss the end entry and never close.
        position = min(position, len(await self.host.transcript(session_id)))
        previous_fragments = None
        sent_count = 0
        last_keep_alive_time = 0.0
        while not self.is_closing():
            # The fragments are read first, so that they never belong to a later step than the entries.
            fragments = self._partial_replies.get(session_id)
            entries = await self.host.transcript(session_id, position)
            for entry in entries:
                data = encode_json(encode_entry(entry))
                yield b"id: %d\nevent: %b\ndata: %b\n\n" % (position, entry.type.encode(), data)
                position += 1
            if entries and isinstance(entries[-1], EndEntry):
                has_ended = True
            if has_ended and not keep_open:
                return

            if fragments is not previous_fragments:
                previous_fragments = fragments
                sent_count = 0
            if fragments and len(fragments) > sent_count:
                delta = {"type": "text_delta", "text": "".join(fragments[sent_count:]), "first": sent_count == 0}
                sent_count = len(fragments)
                yield b"event: text_delta\ndata: %b\n\n" % encode_json(delta)

            if anyio.current_time() - last_keep_alive_time > _KEEP_ALIVE_SECONDS:
                last_keep_alive_time = anyio.current_time()
                yield b":\n\n"
            await anyio.sleep(_STREAMING_POLL_SECONDS if session_id in self._partial_replies else _IDLE_POLL_SECONDS)

    async def _wait_for_completion(self, session_id: str | None) -> None:
        if session_id in self._run_tasks:
            await asyncio.wait([self._run_tasks[session_id]], timeout=_COMPLETION_TIMEOUT)

    async def _monitor_run(self, session_id: str) -> None:
        try:
            await self._dispatcher.result(session_id)
        except DoorkeepError as error:
            self._on_warning(f"Session {session_id}: {error}")
        finally:
            del self._run_tasks[session_id]


def encode_json(value: object) -> bytes:
    return to_json(value, inf_nan_mode="null")
