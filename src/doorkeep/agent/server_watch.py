"""Notifies one run of server restarts, and of tool lists that differ from their pins."""

from dataclasses import dataclass

from doorkeep.agent.run_events import RunEvents
from doorkeep.calls import Reviewer
from doorkeep.deadline import Deadline
from doorkeep.journal.entries import NoteEntry
from doorkeep.journal.session import Session
from doorkeep.runtime.server_manager import ServerManager
from doorkeep.runtime.tool_registry import ToolRegistry


@dataclass(frozen=True)
class ServerWatch:
    session: Session
    servers: ServerManager
    registry: ToolRegistry
    reviewer: Reviewer | None
    deadline: Deadline
    events: RunEvents

    async def load_tools(self) -> None:
        """At the start of a run. Without a reviewer, a changed tool raises `NotAccepted`."""
        needed_servers = {state.call.server for state in self.session.open_calls}
        await self.registry.load_tools(self.events.emit_notice, needed_servers=needed_servers)
        if not self.reviewer:
            self.registry.pins.require_unchanged()

    async def refresh_tools(self) -> None:
        """Before a model request. A call can change its server's tools, so the servers just called are awaited."""
        called_servers = {state.call.server for state in self.session.run.reply_calls.values()}
        await self.registry.refresh_tools(called_servers)
        await self.review_changes()

    async def review_changes(self) -> None:
        pins = self.registry.pins
        if pins.changes and self.reviewer:
            with self.deadline.pause_timer():
                await self.registry.review_changes(self.reviewer)
        for server in pins.changes:
            self.events.notify_once(
                f"{pins.describe_changes(server)} Until then, the changed definitions are withheld from the model."
            )

    async def report_restarts(self) -> None:
        for server, instance_id in list(self.session.instance_ids.items()):
            connection = self.servers.connections.get(server)
            if connection and connection.instance_id != instance_id:
                text = f"The server {server} has restarted since its last call, so its in-memory state is lost."
                await self.session.append_entries(NoteEntry(text, {server: connection.instance_id}))
                self.events.emit_notice(text)
