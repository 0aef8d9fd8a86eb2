"""The tools of a connection: those that the server lists, and two that give access to its resources."""

from collections.abc import Iterator

from doorkeep.calls import Tool
from doorkeep.invocation import Invocation, ToolOutput, ToolRunner
from doorkeep.messages import JSONObject
from doorkeep.tools.mcp.connection import Connection
from doorkeep.tools.mcp.server_cache import ServerSnapshot


def get_unused_name(name: str, snapshot: ServerSnapshot) -> str:
    """Prefix `name` until no tool in `snapshot` has it."""
    while name in snapshot.listing.tools:
        name = f"mcp_{name}"
    return name


def list_server_tools(connection: Connection, snapshot: ServerSnapshot) -> Iterator[tuple[Tool, ToolRunner | None]]:
    """Yield each tool with its runner. A listed tool has none, because the gate sends its calls to the client."""

    async def list_resources(invocation: Invocation) -> ToolOutput:
        return await connection.get_client_for_call().list_resources()

    async def read_resource(invocation: Invocation) -> ToolOutput:
        return await connection.get_client_for_call().read_resource(invocation)

    server = connection.name
    for name, definition in snapshot.listing.tools.items():
        yield Tool(server, name, definition), None
    if not snapshot.has_resources:
        return

    name = get_unused_name("list_resources", snapshot)
    description = f"List the resources and URI templates of {server}."
    yield _define_read_only_tool(server, name, description, {}), list_resources

    name = get_unused_name("read_resource", snapshot)
    description = f"Read a resource of {server}."
    yield _define_read_only_tool(server, name, description, {"uri": {"type": "string"}}), read_resource


def _define_read_only_tool(server: str, name: str, description: str, properties: JSONObject) -> Tool:
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    definition = {"name": name, "description": description, "inputSchema": schema}
    return Tool(server, name, definition | {"annotations": {"readOnlyHint": True}})
