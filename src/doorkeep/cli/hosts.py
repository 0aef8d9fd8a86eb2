"""Creates the hosts of the commands that do not drive a single run."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from functools import cache

from doorkeep.cli.run_driver import open_host
from doorkeep.cli.settings import load_cli_settings
from doorkeep.cli.ui.output import print_server_stderr, print_warning
from doorkeep.cli.ui.terminal import Terminal
from doorkeep.config.settings import Settings
from doorkeep.configured_servers import select_servers
from doorkeep.errors import UsageError
from doorkeep.events import Event
from doorkeep.host import Host
lazy from doorkeep.cluster import open_cluster
lazy from doorkeep.dispatch import Dispatcher, InProcessDispatcher


def open_tool_host(tool_name: str, config: str | None, *, verbose: bool = False, **server_overrides: object) -> Host:
    """Create a host with only the server that `tool_name` (SERVER.TOOL) names, or with all if it names none."""
    settings = load_cli_settings(config)
    servers = {name: server for name, server in settings.config.servers.items() if tool_name.startswith(f"{name}.")}
    if servers and servers.keys().isdisjoint(settings.servers):
        name, server = servers.popitem()
        raise UsageError(f"The server {name} is disabled. Remove `enabled: false` from its entry ({server.origin}).")
    settings = select_servers(settings, servers or settings.servers, **server_overrides)
    return open_host(settings, Terminal.detect_terminal(), verbose=verbose)


@asynccontextmanager
async def open_dispatcher(
    settings: Settings, verbose: bool, on_event: Callable[[str, Event], None] | None = None
) -> AsyncIterator[tuple[Host, Dispatcher]]:
    """Yield a host for recording and reading sessions, and a dispatcher for the configured cluster or this process."""
    if settings.config.cluster:
        async with (
            open_cluster(settings) as (store, cluster_dispatcher),
            Host(settings, store=store, start_servers=False) as host,
        ):
            yield host, cluster_dispatcher
        return

    warn_once = cache(print_warning)

    def handle_event(session_id: str, event: Event) -> None:
        if on_event:
            on_event(session_id, event)
        if event.type == "notice":
            warn_once(event.text)

    async with (
        Host(settings, on_stderr=print_server_stderr if verbose else None) as host,
        aclosing(InProcessDispatcher(host, handle_event)) as dispatcher,
    ):
        yield host, dispatcher
