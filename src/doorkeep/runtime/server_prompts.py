"""The prompts that servers offer."""

from contextlib import suppress

import anyio

from doorkeep.deadline import Deadline
from doorkeep.errors import ServerError
from doorkeep.invocation import Invocation
from doorkeep.messages import Image, JSONObject
from doorkeep.runtime.server_manager import ServerManager
from doorkeep.tools.mcp.connection import Connection


async def list_prompts(servers: ServerManager) -> dict[str, list[JSONObject]]:
    """By server. One that is not connected, or fails to list them, is omitted."""
    prompts_by_server = {}
    for name, connection in servers.connections.items():
        if client := connection.client:
            with anyio.move_on_after(connection.server.start_timeout), suppress(ServerError):
                prompts_by_server[name] = await client.list_prompts()
    return prompts_by_server


async def fetch_prompt(connection: Connection, name: str, arguments: JSONObject, timeout: float) -> list[str | Image]:
    client = await connection.ensure_connected()
    deadline = Deadline(timeout)
    with deadline.cancel_scope:
        output = await client.get_prompt(name, Invocation(arguments, deadline))
        images = [Image(blob.media_type, blob.data) for blob in output.blobs if blob.media_type.startswith("image/")]
        return [output.text, *images]
    raise ServerError(f"The server {connection.name} did not send its prompt within {timeout:g} s (tool_timeout).")
