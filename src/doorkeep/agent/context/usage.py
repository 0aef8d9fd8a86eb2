"""Breaks down the size of the next request."""

from collections import Counter
from dataclasses import dataclass

from doorkeep.agent.context.request import RequestBuilder
from doorkeep.journal.history import measure_block
from doorkeep.journal.session import Session
from doorkeep.messages import CHARACTERS_PER_TOKEN, Block, Text, ToolResult

_CATEGORIES_BY_SOURCE = {"summary": "summary", "attachment": "attachments"}


@dataclass(frozen=True)
class ContextUsage:
    window: int | None
    parts: dict[str, int]  # Estimated tokens by category, largest first.


def measure_context_usage(request_builder: RequestBuilder) -> ContextUsage:
    session = request_builder.session
    tools = request_builder.toolset.get_visible_tools()
    sizes = Counter({"system prompt": len(request_builder.get_system_prompt(tools))})
    for registered_tool in tools:
        sizes[f"tools of {registered_tool.tool.server}"] += registered_tool.size
    for message in session.history.visible_messages:
        for block in message.blocks:
            sizes[_get_category(block, session)] += measure_block(block)
    token_counts = {category: round(size / CHARACTERS_PER_TOKEN) for category, size in sizes.most_common() if size}
    return ContextUsage(request_builder.active_model.context_window, token_counts)


def _get_category(block: Block, session: Session) -> str:
    if isinstance(block, ToolResult):
        return f"results of {session.calls[block.call_id].call.server or 'failed calls'}"
    if isinstance(block, Text):
        return _CATEGORIES_BY_SOURCE.get(block.source, "conversation")
    return "conversation"
