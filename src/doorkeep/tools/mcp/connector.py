"""Connects to one server, trying each protocol mode in order.

The SDK is imported lazily, after the transport is open, so that its import overlaps with the child process's start.
"""

import math
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import anyio

from doorkeep.calls import Elicitor
from doorkeep.config.settings import Settings, resolve_path
from doorkeep.errors import ServerError, StoreError
from doorkeep.owned_task import get_first_cause
from doorkeep.text import to_single_line
from doorkeep.tools.mcp.listing_tracker import ListingTracker
from doorkeep.tools.mcp.server_cache import ProtocolMode
from doorkeep.tools.mcp.transport import McpTransport
from doorkeep.tools.mcp.transport_factory import open_transport
lazy from doorkeep.tools.mcp.client import McpClient
lazy from doorkeep.tools.mcp.failures import UNAUTHORIZED_STATUSES, diagnose_error, is_protocol_independent

_STDIO_PROBE_TIMEOUT = 3  # Some legacy servers never respond to `server/discover`.
_HTTP_PROBE_TIMEOUT = 10
_CLOSE_TIMEOUT = 3  # The request that terminates a session may get no response.


class StartError(ServerError):
    def __init__(self, reason: str, *, timed_out: bool = False) -> None:
        super().__init__(reason)
        self.timed_out = timed_out


@dataclass
class _Attempt:
    protocol_mode: ProtocolMode
    transport: McpTransport | None = None
    is_negotiated: bool = False
    is_connected: bool = False


class Connector:
    def __init__(
        self,
        name: str,
        settings: Settings,
        directory: Path,
        tracker: ListingTracker,
        *,
        elicitor: Elicitor | None,
        on_stderr: Callable[[str, str], None] | None,
    ) -> None:
        self.spawned = anyio.Event()
        self.stderr_tail: deque[str] = deque(maxlen=15)
        self._name = name
        self._server = settings.servers[name]
        self._settings = settings
        self._directory = directory
        self._tracker = tracker
        self._elicitor = elicitor
        self._on_stderr = on_stderr

    @asynccontextmanager
    async def connect_client(self) -> AsyncIterator[McpClient]:
        """Yield a client whose tool list has been fetched, or raise `StartError`.

        If the connection fails after that, the block is cancelled and no error is raised.
        """
        deadline = anyio.current_time() + self._server.start_timeout
        reasons: list[str] = []
        for protocol_mode in self._list_protocol_modes():
            attempt = _Attempt(protocol_mode)
            try:
                with anyio.CancelScope(deadline=deadline) as timeout_scope:
                    async with AsyncExitStack() as stack:
                        client = await self._run_attempt(attempt, stack, timeout_scope)
                        yield client
                        timeout_scope.deadline = anyio.current_time() + _CLOSE_TIMEOUT
            except Exception as group:
                error = get_first_cause(group)
                if isinstance(error, StoreError):
                    raise error from None
                if attempt.is_connected:
                    return
                reason = self._describe_error(error, attempt.transport)
                if attempt.is_negotiated or not attempt.transport or is_protocol_independent(error, attempt.transport):
                    raise StartError(reason) from None
                reasons.append(reason)
                continue
            finally:
                self.spawned.set()
            if attempt.is_connected:
                return
            reason = f"no response within {self._server.start_timeout:g} s (`start_timeout`)"
            raise StartError(reason, timed_out=True)
        raise StartError(reasons[0])

    async def _run_attempt(
        self, attempt: _Attempt, stack: AsyncExitStack, timeout_scope: anyio.CancelScope
    ) -> McpClient:
        self.stderr_tail.clear()
        protocol_mode = attempt.protocol_mode
        transport_context = open_transport(
            self._name,
            self._server,
            self._directory,
            self._settings,
            use_sse=protocol_mode == "sse",
            on_stderr=self._record_stderr,
        )
        attempt.transport = await stack.enter_async_context(transport_context)
        self.spawned.set()

        client = await self._open_client(stack, attempt.transport, protocol_mode)
        attempt.is_negotiated = True
        if protocol_mode == "auto" and not client.is_modern:
            protocol_mode = "legacy"
        snapshot = await self._tracker.fetch_snapshot(client, protocol_mode)
        self._tracker.limit_initial_period()
        timeout_scope.deadline = math.inf  # Waiting for the cache's lock does not count against `start_timeout`.
        await self._tracker.store_snapshot(snapshot)
        attempt.is_connected = True
        return client

    async def _open_client(
        self, stack: AsyncExitStack, transport: McpTransport, protocol_mode: ProtocolMode
    ) -> McpClient:
        client = McpClient(
            self._name,
            transport,
            probe_timeout=self._get_probe_timeout() if protocol_mode == "auto" else 0,
            roots=[resolve_path(self._settings.cwd, root) for root in self._server.roots],
            elicitor=self._elicitor,
            on_change=self._tracker.invalidate_listing,
        )
        self._tracker.open_initial_period()
        await stack.enter_async_context(client.open_session())
        if self._server.protocol == "modern" and not client.is_modern:
            raise ServerError(f"it supports only protocol version {client.protocol_version}; remove `protocol: modern`")
        return client

    def _list_protocol_modes(self) -> list[ProtocolMode]:
        """Return the modes in the order to try them. The last successful mode is first, which avoids the probe."""
        if self._server.transport == "sse":
            return ["sse"]
        if self._server.bundled or self._server.protocol == "modern":
            return ["auto"]
        modes: list[ProtocolMode] = ["legacy"] if self._server.protocol == "legacy" else ["auto", "legacy"]
        if self._server.url and self._server.transport == "auto":
            modes.append("sse")
        if last_snapshot := self._tracker.snapshot or self._tracker.cached_snapshot:
            modes.sort(key=lambda mode: mode != last_snapshot.protocol_mode)
        return modes

    def _get_probe_timeout(self) -> float:
        """A server that is known to be modern gets a longer timeout, so that a slow start does not downgrade it."""
        if self._server.protocol == "modern" or self._server.bundled:
            return math.inf
        cached_snapshot = self._tracker.cached_snapshot
        if cached_snapshot and cached_snapshot.protocol_mode == "auto":
            return self._server.start_timeout / 2
        return _HTTP_PROBE_TIMEOUT if self._server.url else _STDIO_PROBE_TIMEOUT

    def _record_stderr(self, line: str) -> None:
        if not line:
            return
        masked_line = to_single_line(self._settings.secrets.mask_text(line), 500)
        self.stderr_tail.append(masked_line)
        if self._on_stderr:
            self._on_stderr(self._name, masked_line)

    def _describe_error(self, error: BaseException, transport: McpTransport | None) -> str:
        if transport is None:
            return str(error)
        message = to_single_line(self._settings.secrets.mask_text(diagnose_error(error, transport).message), 500)
        if not self._server.url or isinstance(error, ServerError) or transport.error_status in UNAUTHORIZED_STATUSES:
            return message
        return f"{message.rstrip('.')}. Check the `url`, and that the server is running"
