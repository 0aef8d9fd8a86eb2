"""One server's current tool list: fetching it, caching it, and detecting when it is stale."""

import math
from contextlib import suppress

import anyio

from doorkeep.calls import Listing
from doorkeep.config.launch import Launch
from doorkeep.config.servers import Server
from doorkeep.config.settings import Settings
from doorkeep.errors import ServerError
from doorkeep.tools.mcp.server_cache import ProtocolMode, ServerCache, ServerSnapshot
from doorkeep.tools.mcp.transport_factory import build_bundled_options
from doorkeep_servers import list_definitions
lazy from doorkeep.tools.mcp.client import McpClient

_INITIAL_PERIOD_SECONDS = 5  # A change announced this soon after connecting is part of the initial listing.
_MAX_FETCH_ATTEMPTS = 3
_IDLE_POLL_SECONDS = 0.05


class ListingTracker:
    def __init__(
        self, server: Server, launch: Launch, settings: Settings, cache: ServerCache, *, ttl_seconds: float
    ) -> None:
        self._server = server
        self._launch = launch
        self._settings = settings
        self._cache = cache
        self._ttl_seconds = ttl_seconds
        self._expiry_time = 0.0  # 0 if the list is invalidated.
        self._initial_period_end = 0.0
        self.is_initial = True  # Every change so far came just after the first connection, and before any call.
        self.cached_snapshot = None if server.bundled else cache.load_snapshot(launch.identity)
        self.snapshot = self._build_lazy_snapshot() if server.start == "lazy" else None

    @property
    def is_expired(self) -> bool:
        return anyio.current_time() >= self._expiry_time

    def invalidate_listing(self) -> None:
        self._expiry_time = 0
        if anyio.current_time() >= self._initial_period_end:
            self.is_initial = False

    def open_initial_period(self) -> None:
        """Count changes as initial until `limit_initial_period` or `close_initial_period` is called."""
        self._initial_period_end = math.inf

    def limit_initial_period(self) -> None:
        self._initial_period_end = anyio.current_time() + _INITIAL_PERIOD_SECONDS

    def close_initial_period(self) -> None:
        self._initial_period_end = 0

    async def fetch_snapshot(self, client: McpClient, protocol_mode: ProtocolMode) -> ServerSnapshot:
        """Fetch again if a change is announced during the request, since the response may predate that change."""
        for _ in range(_MAX_FETCH_ATTEMPTS):
            self._expiry_time = anyio.current_time() + self._ttl_seconds
            try:
                has_resources = await client.has_resources()
                listing = await client.fetch_listing()
            except BaseException:
                self._expiry_time = 0
                raise
            if self._expiry_time:
                break
        mask_secrets = self._settings.secrets.mask_configured
        masked_listing = Listing(mask_secrets(listing.tools), mask_secrets(listing.instructions))
        return ServerSnapshot(protocol_mode, masked_listing, has_resources)

    async def store_snapshot(self, snapshot: ServerSnapshot) -> None:
        """Cache `snapshot` and make it current, even if the write fails. The write may wait for a database lock."""
        try:
            if snapshot != self.cached_snapshot and not self._server.bundled:
                await self._cache.store_snapshot(self._launch.identity, snapshot)
                self.cached_snapshot = snapshot
        finally:
            if snapshot != self.snapshot:  # The tool registry detects a change by object identity.
                self.snapshot = snapshot

    async def refresh_snapshot(self, client: McpClient) -> bool:
        """Return False if `client` must be replaced. It is retried if calls were in flight: it may only be busy."""
        if self._expiry_time:
            self.invalidate_listing()  # Any difference is unannounced, and may have appeared at any time until now.
        protocol_mode = self.snapshot.protocol_mode if self.snapshot else "auto"
        while True:
            snapshot = None
            with suppress(ServerError), anyio.move_on_after(self._server.start_timeout):
                snapshot = await self.fetch_snapshot(client, protocol_mode)
            if snapshot:
                await self.store_snapshot(snapshot)
                return True
            if not client.in_flight_count:
                return False
            while client.in_flight_count:
                await anyio.sleep(_IDLE_POLL_SECONDS)

    def _build_lazy_snapshot(self) -> ServerSnapshot | None:
        """With None, the server is started eagerly, which also reports an invalid bundled server's error."""
        if not self._server.bundled:
            return self.cached_snapshot
        try:
            options = build_bundled_options(self._server, self._launch.directory, self._settings)
            definitions = list_definitions(self._server.bundled, options)
        except ValueError:
            return None
        return ServerSnapshot("auto", Listing(definitions, ""), has_resources=False)
