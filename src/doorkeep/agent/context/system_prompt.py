"""The system prompt. It is constant across steps, so that providers can cache it."""

from collections.abc import Iterable

from doorkeep.config.schema import SUBMIT_RESULT
from doorkeep.framing import FRAME_INSTRUCTION

_DEFAULT_PROMPT = "Use the tools to do the task. You know nothing about a file until you have read it, so never guess."
_EMBEDDED_MODEL_PROMPT = (
    "Use the tools to do the task, one call at a time. "
    "You know nothing about a file until you have read it, so never guess. Answer briefly."
)


def build_system_prompt(
    configured_prompt: str | None,
    server_instructions: Iterable[tuple[str, str]],
    *,
    has_tools: bool,
    is_embedded_model: bool,
    submits_result: bool,
) -> str:
    if has_tools:
        default_prompt = _EMBEDDED_MODEL_PROMPT if is_embedded_model else _DEFAULT_PROMPT
        parts = [configured_prompt or default_prompt, FRAME_INSTRUCTION]
    else:
        parts = [configured_prompt or ""]
    if submits_result:
        parts.append(f"Give your final answer only by calling {SUBMIT_RESULT}.")
    parts += [f"\nThe server {server} says of its tools:\n{text}" for server, text in server_instructions]
    return "\n".join(parts)
