"""The lifetime of one configured server: start, reconnection with backoff, background refresh and shutdown."""

import asyncio
import contextvars
import math
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import anyio

from doorkeep.calls import Elicitor
from doorkeep.config.launch import describe_launch
from doorkeep.config.settings import Settings
from doorkeep.errors import DoorkeepError, ServerError, StoreError
from doorkeep.owned_task import OwnedTask
from doorkeep.tools.mcp.connector import Connector, StartError
from doorkeep.tools.mcp.listing_tracker import ListingTracker
from doorkeep.tools.mcp.server_cache import ServerCache, ServerSnapshot
lazy from doorkeep.tools.mcp.client import McpClient

type StderrListener = Callable[[str, str], None]  # Called with the server's name and one line.

_LISTING_TTL = 300  # The tool list's TTL, for servers that change it without a notification.
_OPTIONAL_START_SECONDS = 10  # Runs wait this long for an optional server to start.
_REFRESH_WAIT_SECONDS = 2  # Runs wait this long for the new tool list of a server that they are not using.
_MAX_BACKOFF_SECONDS = 30
_MAX_RETRY_WAIT_SECONDS = 2  # A call waits at most this long for the backoff to end.


@dataclass(frozen=True)
class ServerCallbacks:
    elicitor: Elicitor | None = None
    on_stderr: StderrListener | None = None


class Connection:
    def __init__(self, name: str, settings: Settings, cache: ServerCache, callbacks: ServerCallbacks) -> None:
        self.name = name
        self.server = settings.servers[name]
        self.launch = describe_launch(self.server, settings)
        self._secrets = settings.secrets
        self._tracker = ListingTracker(self.server, self.launch, settings, cache, ttl_seconds=_LISTING_TTL)
        self._connector = Connector(
            name,
            settings,
            self.launch.directory,
            self._tracker,
            elicitor=callbacks.elicitor,
            on_stderr=callbacks.on_stderr,
        )
        self.spawned = self._connector.spawned
        self.stderr_tail = self._connector.stderr_tail
        self.failure: str | None = None
        self.timed_out = False  # Whether the cause of `failure` is `start_timeout`.
        self.start_seconds: float | None = None
        self.instance_id = secrets.token_hex(4)  # Regenerated each time the server loses its state.
        self._client_task: OwnedTask[McpClient] | None = None
        self._state_lock = anyio.Lock(fast_acquire=True)
        self._refresh_task: asyncio.Task[None] | None = None
        self._refresh_deadline = 0.0
        self._start_deadline = math.inf
        self._is_closed = False
        self._failure_count = 0
        self._retry_time = 0.0

    @property
    def client(self) -> McpClient | None:
        client = self._client_task.value if self._client_task else None
        return client if client and client.transport.is_open else None

    @property
    def snapshot(self) -> ServerSnapshot | None:
        return self._tracker.snapshot

    @property
    def is_initial_listing(self) -> bool:
        return self._tracker.is_initial

    @property
    def is_starting(self) -> bool:
        return self._client_task is not None and self._client_task.is_opening

    @property
    def is_overdue(self) -> bool:
        """Whether the deadline for an optional server's start has passed."""
        return anyio.current_time() >= self._start_deadline

    @property
    def is_stale(self) -> bool:
        return self.client is not None and self._tracker.is_expired

    def start_server(self) -> None:
        """Connect in the background, unless the server is connected or in its backoff period."""
        is_retry_due = self.failure and not self.is_starting and anyio.current_time() >= self._retry_time
        if (self._client_task is None or is_retry_due) and not self._is_closed:
            self._client_task = OwnedTask(self._open_client())
            self._start_deadline = anyio.current_time() + _OPTIONAL_START_SECONDS

    def offer_cached_tools(self) -> None:
        """Use the cached list until the live list arrives. No call is sent before the live list has been checked."""
        if self._tracker.snapshot is None:
            self._tracker.snapshot = self._tracker.cached_snapshot

    async def wait_until_started(self, *, use_short_deadline: bool = False) -> None:
        """Wait until a start has succeeded or failed. The short deadline counts from the start, not from this call."""
        deadline = self._start_deadline if use_short_deadline and self.is_starting else math.inf
        try:
            with anyio.CancelScope(deadline=deadline):
                if self._client_task:
                    await self._client_task.get_value()
        except StoreError:
            raise
        except DoorkeepError:
            pass  # `failure` has the message.

    async def ensure_connected(self, *, verify: bool = False) -> McpClient:
        """Return a client with a current tool list. `verify` refetches it over HTTP, where a restart is undetected."""
        async with self._state_lock:
            if client := self.client:
                needs_refresh = self.is_stale or client.needs_health_check or (verify and self.server.url)
                if not needs_refresh or await self._tracker.refresh_snapshot(client):
                    return client
            if not self.is_starting:
                if not self.failure:
                    await self._release_client()
                elif self._retry_time - anyio.current_time() <= _MAX_RETRY_WAIT_SECONDS:
                    await anyio.sleep_until(self._retry_time)
            self.start_server()
        await self.wait_until_started()
        if not self.client:
            raise ServerError(self.failure or self._describe_disconnection())
        return self.client

    def start_refresh(self) -> bool:
        """Fetch a stale tool list in the background. Return whether a fetch is in progress."""
        if self._refresh_task and not self._refresh_task.done():
            return True
        if not self.is_stale:
            return False
        self._refresh_task = asyncio.create_task(self._refresh_listing(), context=contextvars.Context())
        self._refresh_deadline = anyio.current_time() + _REFRESH_WAIT_SECONDS
        return True

    async def wait_for_refresh(self, *, use_short_deadline: bool) -> None:
        """With `use_short_deadline`, all callers share one deadline."""
        task = self._refresh_task
        if task is None:
            return
        timeout = self._refresh_deadline - anyio.current_time() if use_short_deadline else None
        if timeout is None or timeout > 0:
            await asyncio.wait([task], timeout=timeout)
        if task.done() and not task.cancelled():
            task.result()

    def get_client_for_call(self) -> McpClient:
        if not self.client:
            raise ServerError(self._describe_disconnection())
        self._tracker.close_initial_period()
        return self.client

    async def restart_server(self) -> None:
        """Reconnect immediately, ignoring the backoff."""
        async with self._state_lock:
            await self._release_client()
            self.failure = None
        await self.ensure_connected()

    async def close(self) -> None:
        """Close permanently: a run that is still active cannot start the server again."""
        self._is_closed = True
        self.spawned.set()
        if self._refresh_task:
            self._refresh_task.cancel()
            await asyncio.wait([self._refresh_task])
        await self._release_client()

    def append_stderr(self, message: str) -> str:
        masked_message = self._secrets.mask_text(message.rstrip("."))
        if not self.stderr_tail:
            return f"{masked_message}."
        quoted_lines = "".join(f"\n  | {line}" for line in self.stderr_tail)
        return f"{masked_message}. The last lines of its stderr:{quoted_lines}"

    @asynccontextmanager
    async def _open_client(self) -> AsyncIterator[McpClient]:
        start_time = anyio.current_time()
        try:
            async with self._connector.connect_client() as client:
                self.failure = None
                self.timed_out = False
                self._failure_count = 0
                self.start_seconds = anyio.current_time() - start_time
                yield client
        except StartError as error:
            self._record_failure(error)
            raise ServerError(self.failure) from None

    def _record_failure(self, error: StartError) -> None:
        self._failure_count += 1
        backoff_seconds = min(_MAX_BACKOFF_SECONDS, 0.25 * 2 ** min(self._failure_count, 10))
        self._retry_time = anyio.current_time() + backoff_seconds
        self.timed_out = error.timed_out
        message = f"The server {self.name} ({self.launch.description}) failed to start: {error}"
        self.failure = self.append_stderr(message)

    async def _refresh_listing(self) -> None:
        with suppress(ServerError):  # The next call reports the error.
            await self.ensure_connected()

    async def _release_client(self) -> None:
        if self._client_task is None:
            return
        if not self._is_closed:
            self.instance_id = secrets.token_hex(4)
            self._tracker.is_initial = False
        await self._client_task.close()
        self._client_task = None

    def _describe_disconnection(self) -> str:
        if self._is_closed:
            return "The host was closed."
        return self.append_stderr(f"The server {self.name} disconnected")
