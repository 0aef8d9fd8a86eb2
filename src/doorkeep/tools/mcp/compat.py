"""Converts the non-conforming responses of real servers to what the SDK accepts."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

import anyio
import mcp_types as mcp
from mcp import MCPError
from mcp.shared.exceptions import RequestTimeoutError
from mcp.shared.inbound import find_invalid_x_mcp_header

from doorkeep.messages import JSONObject
from doorkeep.text import to_single_line
from doorkeep.tools.schemas import MAX_DEPTH, exceeds_depth, remove_empty_keywords

type SendMessage = Callable[[Any], Awaitable[JSONObject]]


async def apply_workarounds(
    message: Any, send_message: SendMessage, *, is_stdio: bool, probe_timeout: float
) -> JSONObject:
    if message.method == "server/discover":
        return await _send_probe(message, send_message, probe_timeout)
    result = await send_message(message)
    if message.method == "initialize" or message.is_notification:
        return result
    if message.method == "tools/list":
        definitions = result.get("tools") or []
        if isinstance(definitions, list):
            uses_headers = not is_stdio and mcp.PROTOCOL_VERSION_META_KEY in message.meta
            result["tools"] = [_wrap_definition(definition, uses_headers) for definition in definitions]
    if message.method == "tools/call" and "inputRequests" not in result and "requestState" not in result:
        result["content"] = result.get("content") or []
    return {"resultType": "complete"} | result


async def _send_probe(message: Any, send_message: SendMessage, timeout: float) -> JSONObject:
    with anyio.move_on_after(timeout):
        while True:
            with suppress(RequestTimeoutError):  # The SDK's timeout for this request is not configurable.
                return await send_message(message)
    raise MCPError(mcp.REQUEST_TIMEOUT, "no response to server/discover")


def _wrap_definition(definition: Any, uses_headers: bool) -> JSONObject:
    """The SDK rejects a whole listing for one invalid tool, so `definition` goes in the `_meta` of a placeholder."""
    name = definition.get("name") if isinstance(definition, dict) else None
    if not isinstance(name, str) or not name:
        return _build_excluded_tool("?", "its definition has no `name`")
    if exceeds_depth(definition):
        return _build_excluded_tool(name, f"its definition is nested more than {MAX_DEPTH} levels deep")
    schema = definition.get("inputSchema") or {}
    if not isinstance(schema, dict):
        return _build_excluded_tool(name, "its `inputSchema` is not an object")

    placeholder_schema: JSONObject = {"type": "object"}
    if uses_headers:
        # Over modern HTTP, the SDK copies the arguments that are marked with `x-mcp-header` into headers.
        if header_error := find_invalid_x_mcp_header(schema):
            return _build_excluded_tool(name, header_error)
        properties = remove_empty_keywords(schema).get("properties")
        if isinstance(properties, dict):
            placeholder_schema["properties"] = properties
    return {"name": name, "inputSchema": placeholder_schema, "_meta": {"definition": definition}}


def _build_excluded_tool(name: str, reason: str) -> JSONObject:
    return {"name": name, "inputSchema": {"type": "object"}, "_meta": {"exclusion_reason": reason}}


def unwrap_definitions(tools: Iterable[mcp.Tool]) -> tuple[dict[str, JSONObject], list[str]]:
    """Return the definitions by name, and a message for each excluded tool."""
    definitions: dict[str, JSONObject] = {}
    exclusions = []
    for tool in tools:
        match tool.meta:
            case {"exclusion_reason": reason}:
                exclusions.append(_format_exclusion(tool.name, reason))
            case {"definition": {"execution": {"taskSupport": "required"}}}:
                pass  # The tool runs only as an MCP task, so `tools/call` would fail.
            case {"definition": definition}:
                first_definition = definitions.setdefault(tool.name, definition)
                if first_definition != definition:
                    exclusions.append(_format_exclusion(tool.name, "another tool has the same name"))
    return definitions, list(dict.fromkeys(exclusions))


def _format_exclusion(tool_name: str, reason: str) -> str:
    return f"{to_single_line(tool_name, 80)} is excluded: {to_single_line(reason, 200)}"
