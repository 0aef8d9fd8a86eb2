"""The state of a host's servers and tools, as plain data for a front end to present."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from doorkeep.calls import Tool
from doorkeep.messages import CHARACTERS_PER_TOKEN
from doorkeep.runtime.tool_registry import AllowPatterns, ToolRegistry
from doorkeep.tools.catalog import RegisteredTool
from doorkeep.tools.mcp.connection import Connection
from doorkeep.trust.authorizer import CallDecision
from doorkeep.trust.pins import PinChanges

type ServerState = Literal["up", "starting", "failed", "idle"]
type Availability = Literal["run", "ask", "deny", "withheld", "depends"]

_AVAILABILITY_BY_VERDICT: dict[str, Availability] = {"allow": "run", "ask": "ask", "deny": "deny"}


@dataclass(frozen=True)
class ServerStatus:
    name: str
    state: ServerState
    is_trusted: bool
    failure: str | None  # Why the last start failed.
    stderr_tail: Sequence[str]
    protocol_version: str | None
    start_seconds: float | None
    tool_count: int
    offered_tool_count: int
    offered_token_count: int  # The estimated size of the offered tools in each request.
    has_resources: bool
    warnings: Sequence[str]
    changes: PinChanges | None  # How the server differs from its pins.
    changes_message: str | None  # The same in a sentence, with the command that accepts it.


@dataclass(frozen=True)
class ToolStatus:
    tool: Tool
    model_name: str  # The name under which a model is offered it.
    availability: Availability  # `depends`: the arguments decide.
    decision: CallDecision  # For a call without arguments.


def describe_server(connection: Connection, registry: ToolRegistry) -> ServerStatus:
    name, client = connection.name, connection.client
    offered_tools = [offered for offered in registry.get_offered_tools(()) if offered.tool.server == name]
    changes = registry.pins.changes.get(name)
    return ServerStatus(
        name=name,
        state=_get_server_state(connection),
        is_trusted=connection.server.is_trusted,
        failure=connection.failure,
        stderr_tail=tuple(connection.stderr_tail),
        protocol_version=client.protocol_version if client else None,
        start_seconds=connection.start_seconds,
        tool_count=sum(registered_tool.tool.server == name for registered_tool in registry.catalog),
        offered_tool_count=len(offered_tools),
        offered_token_count=sum(offered.size for offered in offered_tools) // CHARACTERS_PER_TOKEN,
        has_resources=bool(connection.snapshot and connection.snapshot.has_resources),
        warnings=registry.warnings.get(name, ()),
        changes=changes,
        changes_message=registry.pins.describe_changes(name) if changes else None,
    )


def describe_tool(registered_tool: RegisteredTool, registry: ToolRegistry, allow: AllowPatterns) -> ToolStatus:
    tool = registered_tool.tool
    policy = registry.policies[tool.server]
    decision = registry.explain_call(tool, {}, allow=allow)
    availability = _AVAILABILITY_BY_VERDICT[decision.verdict]
    if registry.pins.is_withheld(tool):
        availability = "withheld"
    elif policy.depends_on_arguments(tool) and not policy.denies_every_call(tool, allow):
        availability = "depends"
    return ToolStatus(tool, registered_tool.spec.name, availability, decision)


def _get_server_state(connection: Connection) -> ServerState:
    if connection.client:
        return "up"
    if connection.is_starting:
        return "starting"
    return "failed" if connection.failure else "idle"
