"""Makes a model's reply safe to show and to record, both while it streams and once it is complete."""

import re
import string
from collections.abc import Container
from dataclasses import replace
from secrets import choice

from doorkeep.agent.run_events import RunEvents
from doorkeep.config.secrets import Secrets, StreamMasker
from doorkeep.events import TextDelta, ThinkingDelta
from doorkeep.messages import Block, Message, Text, Thinking, ToolUse
from doorkeep.models.client import BlockDelta
from doorkeep.text import replace_surrogates

_SHELL_SAFE_CALL_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,63}")  # Users type call ids into a shell.


class DeltaForwarder:
    """Emits one reply's deltas as events, with secrets masked even if they span several deltas."""

    def __init__(self, events: RunEvents, secrets: Secrets) -> None:
        self.character_count = 0
        self._emit = events.emit_event
        self._masker = StreamMasker(secrets)
        self._kind = "text"

    def forward_delta(self, delta: BlockDelta) -> None:
        self.character_count += len(delta.text)
        if delta.kind == "tool_use":
            return
        if delta.kind != self._kind:
            self.flush()
            self._kind = delta.kind
        self._emit_text(self._masker.mask_delta(delta.text))

    def flush(self) -> None:
        self._emit_text(self._masker.flush())

    def _emit_text(self, text: str) -> None:
        if text:
            self._emit(TextDelta(text) if self._kind == "text" else ThinkingDelta(text))


def sanitize_reply(message: Message, secrets: Secrets, used_call_ids: Container[str]) -> Message:
    """Mask secrets, and give each call a new id, so that an approval of an earlier call cannot run it."""
    reply_call_ids: set[str] = set()
    blocks: list[Block] = []
    for block in message.blocks:
        if isinstance(block, ToolUse):
            call_id = block.id
            is_reused = call_id in used_call_ids or call_id in reply_call_ids
            if is_reused or not _SHELL_SAFE_CALL_ID.fullmatch(call_id):
                call_id = _generate_call_id()
            reply_call_ids.add(call_id)
            arguments = secrets.mask_json(block.arguments)
            block = replace(block, id=call_id, name=secrets.mask_text(block.name), arguments=arguments)
        elif isinstance(block, Text | Thinking):
            block = replace(block, text=secrets.mask_text(replace_surrogates(block.text)))
        blocks.append(block)
    return replace(message, blocks=tuple(blocks))


def _generate_call_id() -> str:
    return "".join(choice(string.ascii_letters) for _ in range(9))
