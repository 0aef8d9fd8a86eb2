"""`read_result`: the model pages through, or searches, a result that was truncated or cleared."""

import re
from itertools import islice

from doorkeep.agent.builtin.definition import define_builtin_tool
from doorkeep.agent.context.large_results import ResultFormatter
from doorkeep.calls import Effects
from doorkeep.config.schema import READ_RESULT
from doorkeep.framing import escape_frame_tags, remove_frame
from doorkeep.invocation import Invocation, ToolOutput
from doorkeep.journal.session import Session
from doorkeep.tools.catalog import RegisteredTool

_DESCRIPTION = (
    "Read a result that was cut or cleared: from a character offset, or around each match of a plain search text."
)
_EFFECTS = Effects(read_only=True, forwards_arguments=False)
_SCHEMA = {
    "type": "object",
    "properties": {
        "call": {"type": "string"},
        "offset": {"type": "integer", "minimum": 0},
        "search": {"type": "string"},
    },
    "required": ["call"],
    "additionalProperties": False,
}
_FRAME_RESERVE = 300  # Characters for the frame and the continuation marker.
_MAX_MATCHES = 20
_MATCH_CONTEXT_SIZE = 200
_MATCH_LINE_SIZE = 450


def create_read_result(session: Session, result_formatter: ResultFormatter) -> RegisteredTool:
    async def read_result(invocation: Invocation) -> ToolOutput:
        call_id = invocation.arguments["call"]
        text = await _load_result(session, call_id)
        if text is None:
            return ToolOutput("No result has that call id. Copy it from the note in the result.", is_error=True)

        offset = int(invocation.arguments.get("offset", 0))
        page_size = max(100, result_formatter.get_size_limit() - _FRAME_RESERVE)
        if query := invocation.arguments.get("search"):
            page = _format_matches(text, query, offset, page_size)
        else:
            page = _format_page(text, offset, page_size)
        state = session.calls.get(call_id)
        return ToolOutput(page, source=f"{state.call.server}.{state.call.tool}" if state else "attachment")

    return define_builtin_tool(READ_RESULT, _DESCRIPTION, _SCHEMA, _EFFECTS, read_result)


async def _load_result(session: Session, call_id: str) -> str | None:
    stored_text = await session.store.load_text(session.id, call_id)
    state = session.calls.get(call_id)
    if stored_text is None and state and state.result_entry:
        return remove_frame(state.result_entry.result.text)
    return stored_text


def _format_page(text: str, offset: int, page_size: int) -> str:
    page = text[offset : offset + page_size]
    escaping_size = len(escape_frame_tags(page)) - len(page)
    end = min(len(text), offset + page_size - escaping_size)
    marker = f"[go on at offset {end} of {len(text)}]" if end < len(text) else "[end]"
    return f"{text[offset:end]}\n{marker}"


def _format_matches(text: str, query: str, offset: int, page_size: int) -> str:
    matches = re.compile(re.escape(query), re.IGNORECASE).finditer(text, offset)
    offsets = [match.start() for match in islice(matches, _MAX_MATCHES + 1)]
    if not offsets:
        return "No match. Try a shorter search text."
    match_count = max(1, min(_MAX_MATCHES, page_size // _MATCH_LINE_SIZE))
    context_size = min(_MATCH_CONTEXT_SIZE, page_size // 3)
    lines = []
    for match_offset in offsets[:match_count]:
        excerpt = text[max(0, match_offset - context_size) : match_offset + context_size]
        lines.append(f"[offset {match_offset}] {excerpt}")
    if len(offsets) > match_count:
        lines.append(f"[more matches from offset {offsets[match_count]}]")
    return "\n".join(lines)
