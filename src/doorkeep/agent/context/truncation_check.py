"""Detects an endpoint that silently truncates long requests, from the token counts that it reports."""

from doorkeep.agent.active_model import RequestSize
from doorkeep.journal.history import History
from doorkeep.messages import CHARACTERS_PER_TOKEN, Thinking

TRUNCATION_WARNING = (
    "The endpoint counted far fewer tokens than it was sent, so it seems to be dropping part of the "
    "conversation. Raise its context size (for Ollama, start it with OLLAMA_CONTEXT_LENGTH=64000), "
    "and set `context_window` to match."
)

_MIN_TOKEN_COUNT = 1000
_SIGNIFICANT_GROWTH_CHARACTERS = 4000


def is_history_truncated(request: RequestSize, previous_request: RequestSize | None, history: History) -> bool:
    if request.token_count < _MIN_TOKEN_COUNT:
        return False
    is_undercounted = request.character_count > request.token_count * 3 * CHARACTERS_PER_TOKEN
    if not is_undercounted and not (previous_request and _has_count_stalled(request, previous_request)):
        return False
    # Reasoning is part of the character count, but many endpoints neither receive it again nor count it.
    blocks = (block for message in history.visible_messages for block in message.blocks)
    reasoning_size = sum(len(block.text) for block in blocks if isinstance(block, Thinking))
    return reasoning_size < request.character_count // 10


def _has_count_stalled(request: RequestSize, previous_request: RequestSize) -> bool:
    growth = request.character_count - previous_request.character_count
    return growth > _SIGNIFICANT_GROWTH_CHARACTERS and request.token_count <= previous_request.token_count
