"""Registers a built-in tool. The gate treats it like any other, according to its declared effects."""

from doorkeep.calls import Effects, Tool
from doorkeep.config.schema import HOST_SERVER
from doorkeep.invocation import ToolRunner
from doorkeep.messages import JSONObject
from doorkeep.tools.catalog import RegisteredTool


def define_builtin_tool(
    name: str, description: str, schema: JSONObject, effects: Effects, run: ToolRunner
) -> RegisteredTool:
    definition = {
        "name": name,
        "description": description,
        "inputSchema": schema,
        "annotations": {"readOnlyHint": effects.read_only},
    }
    return RegisteredTool.from_tool(Tool(HOST_SERVER, name, definition, effects.forwards_arguments), run)
