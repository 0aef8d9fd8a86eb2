"""Describes the configured servers. Nothing here starts a server."""

from collections.abc import Collection
from dataclasses import replace
from typing import Literal

from doorkeep.config.servers import Server
from doorkeep.config.settings import Settings
lazy from doorkeep_servers.sandbox import get_unavailable_reason

type Confinement = Literal["confined", "remote", "bundled", "unconfined"]


def select_servers(settings: Settings, names: Collection[str], **overrides: object) -> Settings:
    """Copy `settings` with only the enabled servers in `names`, and apply `overrides` to each of their entries."""
    servers = {name: server.model_copy(update=overrides) for name, server in settings.servers.items() if name in names}
    return replace(settings, config=settings.config.model_copy(update={"servers": servers}))


def get_confinement(server: Server) -> Confinement:
    if _is_confined(server):
        return "confined"
    if server.url:
        return "remote"
    return "bundled" if server.bundled in ("web", "memory") else "unconfined"


def _is_confined(server: Server) -> bool:
    if server.bundled == "shell":
        return get_unavailable_reason() is None
    return server.sandbox is not None or server.bundled == "files"


def describe_missing_servers(settings: Settings) -> str:
    """Return the warning for `settings` that define no server."""
    paths = ", ".join(str(layer.path) for layer in settings.layers)
    return f"No server is configured under the key `servers` or `mcpServers` of {paths}."
