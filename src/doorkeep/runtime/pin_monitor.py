"""Tracks which servers differ from their pins, until the user accepts the difference."""

import shlex
from collections.abc import Mapping

import anyio

from doorkeep.calls import Listing, Reviewer, Tool
from doorkeep.config.launch import Launch
from doorkeep.config.settings import Settings
from doorkeep.errors import NotAccepted
from doorkeep.trust.pins import PinChanges, Pins
from doorkeep.trust.store import TrustStore


class PinMonitor:
    def __init__(self, settings: Settings, launches: Mapping[str, Launch], trust_store: TrustStore) -> None:
        self.changes: dict[str, PinChanges] = {}  # By server.
        self._declined_changes: dict[str, PinChanges] = {}
        self._review_lock = anyio.Lock(fast_acquire=True)
        self._config_option = ["--config", str(settings.config_path)] if settings.config_path else []
        self._pins = {
            name: Pins(
                name,
                launches[name].identity,
                trust_store,
                settings.locks.get(name),
                mask_for_digest=settings.secrets.mask_for_digest,
            )
            for name, server in settings.servers.items()
            if server.pins and not server.bundled
        }

    def check_listing(self, server: str, listing: Listing, *, is_initial: bool) -> None:
        changes = self._pins[server].check_listing(listing, is_initial=is_initial) if server in self._pins else None
        self.changes.pop(server, None)
        if changes:
            self.changes[server] = changes

    def is_withheld(self, tool: Tool) -> bool:
        return tool.server in self.changes and tool.name in self.changes[tool.server].changed_tools

    def has_changed_instructions(self, server: str) -> bool:
        return server in self.changes and self.changes[server].has_changed_instructions

    async def review_changes(self, reviewer: Reviewer, requested_server: str | None = None) -> None:
        """Ask once for each changed server. With `requested_server`, ask for that one only, even if it was declined."""
        async with self._review_lock:
            for server, changes in list(self.changes.items()):
                was_declined = self._declined_changes.get(server) == changes
                if server != requested_server and (requested_server or was_declined):
                    continue
                if await reviewer(changes.review):
                    self._pins[server].accept_changes(changes)
                else:
                    self._declined_changes[server] = changes

    def require_unchanged(self) -> None:
        if self.changes:
            raise NotAccepted("\n".join(map(self.describe_changes, self.changes)))

    def describe_changes(self, server: str) -> str:
        command = shlex.join(["doorkeep", "trust", server, *self._config_option])
        return (
            f"The server {server} differs from what was accepted: {self.changes[server].summary}. "
            f"Review and accept the difference with `{command}`."
        )
