"""The lifetimes of a host's server connections: starting, waiting, refreshing and closing."""

from collections.abc import Callable, Collection, Mapping

import anyio

from doorkeep.errors import ServerError, UsageError
from doorkeep.text import format_suggestion, to_single_line
from doorkeep.tools.mcp.connection import Connection

type Notify = Callable[[str], None]

_SILENT_WAIT_SECONDS = 5  # The delay before a notice names the server that is still starting.


class ServerManager:
    def __init__(self, connections: Mapping[str, Connection]) -> None:
        self.connections = connections

    def get_connection(self, server: str) -> Connection:
        if server not in self.connections:
            raise UsageError(
                f"There is no server named '{to_single_line(server)}'.{format_suggestion(server, self.connections)}"
            )
        return self.connections[server]

    async def start_servers(self) -> None:
        """Child processes are spawned first, so that they start while this process imports the SDKs."""
        eager_connections = [
            connection
            for connection in self.connections.values()
            if connection.server.start == "eager" or not connection.snapshot or connection.failure
        ]
        child_connections = [connection for connection in eager_connections if connection.server.command]
        for connection in child_connections:
            connection.start_server()
        for connection in child_connections:
            await connection.spawned.wait()
        for connection in eager_connections:
            connection.start_server()

    async def wait_for_servers(self, notify: Notify, *, needed_servers: Collection[str] | None = None) -> None:
        """Start the servers, and wait until each has connected or failed.

        If `needed_servers` is given, any other optional server gets a short time and then starts in the background.
        """
        # A server that timed out last time is retried in the background, unless it is required.
        awaited_connections = [
            connection
            for connection in self.connections.values()
            if connection.server.required or not connection.timed_out
        ]
        await self.start_servers()
        with anyio.move_on_after(_SILENT_WAIT_SECONDS):
            for connection in awaited_connections:
                await connection.wait_until_started(use_short_deadline=_is_optional(connection, needed_servers))
        for connection in awaited_connections:
            is_optional = _is_optional(connection, needed_servers)
            if connection.is_starting and not (is_optional and connection.is_overdue):
                notify(f"Waiting for the server {connection.name} to start.")
            await connection.wait_until_started(use_short_deadline=is_optional)
            if connection.is_starting:
                connection.offer_cached_tools()
                notify(_describe_slow_start(connection))

    def check_required_servers(self) -> None:
        for connection in self.connections.values():
            if connection.failure and connection.server.required:
                raise ServerError(connection.failure)

    async def refresh_listings(self, needed_servers: Collection[str] = ()) -> None:
        """Fetch the stale tool lists. A slow server that is not in `needed_servers` keeps its old list for now."""
        refreshing = [connection for connection in self.connections.values() if connection.start_refresh()]
        for connection in refreshing:
            await connection.wait_for_refresh(use_short_deadline=connection.name not in needed_servers)

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            async with anyio.create_task_group() as task_group:
                for connection in self.connections.values():
                    task_group.start_soon(connection.close)


def _is_optional(connection: Connection, needed_servers: Collection[str] | None) -> bool:
    if needed_servers is None or connection.name in needed_servers:
        return False
    return not connection.server.required and not connection.server.bundled


def _describe_slow_start(connection: Connection) -> str:
    consequence = "Calls to it will wait" if connection.snapshot else "Its tools are unavailable until it starts"
    return (
        f"The server {connection.name} has not started yet, and the run continues. {consequence}. "
        "To wait for it first, set `required: true`."
    )
