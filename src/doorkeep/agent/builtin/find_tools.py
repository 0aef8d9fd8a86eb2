"""`find_tools`: the model loads server tools by a search query, or by their exact names."""

import re

from doorkeep.agent.builtin.definition import define_builtin_tool
from doorkeep.agent.context.tool_selection import ToolSelection, format_tool_name
from doorkeep.calls import Effects
from doorkeep.config.schema import FIND_TOOLS
from doorkeep.invocation import Invocation, ToolOutput
from doorkeep.text import to_single_line
from doorkeep.tools.catalog import RegisteredTool

_DESCRIPTION = "Load tools before you call them: by a few words, or by exact names."
_EFFECTS = Effects(read_only=True, forwards_arguments=False)
_SCHEMA = {
    "type": "object",
    "properties": {"query": {"type": "string"}},
    "required": ["query"],
    "additionalProperties": False,
}
_MAX_NAMED_MATCHES = 12  # A name costs few tokens, and the right tool often ranks just below the loaded ones.


def create_find_tools(selection: ToolSelection, search_index: str) -> RegisteredTool:
    async def find_tools(invocation: Invocation) -> ToolOutput:
        lines = await _load_matches(selection, invocation.arguments["query"].strip())
        return ToolOutput(
            "You can now call:\n" + "\n".join(lines) if lines else "No tool matches the query. Use other search terms."
        )

    return define_builtin_tool(FIND_TOOLS, f"{_DESCRIPTION}\n{search_index}", _SCHEMA, _EFFECTS, find_tools)


async def _load_matches(selection: ToolSelection, query: str) -> list[str]:
    """Load the tools that match `query`, and return the lines that describe them."""
    offered_tools = selection.get_offered_tools()
    query_words = [word for word in re.split(r"[\s,]+", query) if word]
    named_tools = [tool for word in query_words if (tool := selection.resolve_tool(word)) and tool in offered_tools]
    # A single word may match a tool's name unintentionally, as with `fetch`.
    is_name_list = len(named_tools) == len(query_words) and re.search(r"[_.,-]", query)
    matches = named_tools if is_name_list else selection.find_best_tools(query)
    await selection.load_tools(matches)

    selected_tools = selection.get_selected_tools()
    lines = [
        f"{tool.spec.name}: {to_single_line(tool.spec.description, 100)}" for tool in matches if tool in selected_tools
    ]
    additional_matches = [tool for tool in selection.search_tools(query, _MAX_NAMED_MATCHES) if tool not in matches]
    if additional_matches and matches != named_tools:
        lines.append(f"Further matches, to load by name: {' '.join(tool.spec.name for tool in additional_matches)}")
    if server_tools := [registered_tool for registered_tool in offered_tools if registered_tool.tool.server == query]:
        lines.append(f"All the tools of {query}: {' '.join(map(format_tool_name, server_tools))}")
    return lines
