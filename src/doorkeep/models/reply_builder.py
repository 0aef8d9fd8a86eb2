"""Accumulates a reply's fragments, and produces its stream events and validated blocks."""

import json
from collections.abc import Hashable
from dataclasses import dataclass, field

from pydantic_core import from_json

from doorkeep.errors import ModelError
from doorkeep.messages import JSONObject, StopReason, Text, Thinking, ToolUse, Usage
from doorkeep.models.client import (
    TRUNCATED_REPLY_MESSAGE,
    BlockDelta,
    BlockKind,
    BlockStart,
    BlockStop,
    MessageStop,
    StreamEvent,
)
from doorkeep.models.json_values import encode_json, normalize_call_id, normalize_surrogates, parse_arguments


@dataclass(slots=True)
class PartialBlock:
    index: int
    kind: BlockKind
    fragments: list[str] = field(default_factory=list)
    high_surrogate: str = ""  # Buffered until the next fragment, which may start with the low surrogate.
    id: str = ""
    name: str = ""
    opaque: JSONObject = field(default_factory=dict)

    @property
    def text(self) -> str:
        return "".join(self.fragments)


class ReplyBuilder:
    """A block is identified by its `kind` and a `key` that the caller chooses."""

    def __init__(self) -> None:
        self.pending_events: list[StreamEvent] = []
        self.blocks: dict[Hashable, PartialBlock] = {}
        self.stop_reason: StopReason | None = None
        self.call_fault: str | None = None  # If set, the `fault` of every call, so that none runs.
        self.usage: Usage | None = None
        self.cost: float | None = None
        self.has_ended = False  # Whether the stream's terminal event was received.

    def ensure_block(self, kind: BlockKind, key: Hashable = None) -> PartialBlock:
        block = self.blocks.get((kind, key))
        if block is None:
            block = PartialBlock(len(self.blocks), kind)
            self.blocks[kind, key] = block
            self.pending_events.append(BlockStart(block.index, kind))
        return block

    def append_fragment(self, kind: BlockKind, text: str | None, key: Hashable = None) -> None:
        if not text:
            return
        # This runs for every delta, so the lookup of an existing block is inlined.
        block = self.blocks.get((kind, key)) or self.ensure_block(kind, key)
        block.fragments.append(text)
        if not text.isascii() or block.high_surrogate:
            text = block.high_surrogate + text
            block.high_surrogate = text[-1] if "\ud800" <= text[-1] <= "\udbff" else ""
            text = normalize_surrogates(text.removesuffix(block.high_surrogate))
        self.pending_events.append(BlockDelta(block.index, kind, text))

    def update_call(
        self, key: Hashable, call_id: object = None, name: object = None, arguments: object = None
    ) -> PartialBlock:
        """Append `arguments` to a call. The first `call_id` and `name` are final, as some endpoints change them."""
        block = self.ensure_block("tool_use", key)
        if not block.id:
            block.id = normalize_call_id(call_id)
        if not block.name:
            block.name = normalize_surrogates(str(name or ""))
        if arguments is not None:
            fragment = arguments if isinstance(arguments, str) else json.dumps(arguments)
            self.append_fragment("tool_use", fragment, key)
        return block

    def finish_reply(self) -> None:
        """Append the `BlockStop` and `MessageStop` events. Raise `ModelError` if `stop_reason` is not set."""
        stop_reason = self.stop_reason
        if stop_reason is None:
            raise ModelError(TRUNCATED_REPLY_MESSAGE, retryable=True)
        for block in self._deduplicate_blocks():
            self.pending_events.append(BlockStop(block.index, self._finalize_block(block)))
            if block.kind == "tool_use" and stop_reason == "end":
                stop_reason = "tool_use"
        self.pending_events.append(MessageStop(stop_reason, self.usage, self.cost))

    def _deduplicate_blocks(self) -> list[PartialBlock]:
        """Drop empty blocks, merge calls that were sent twice, and clear an id that an earlier call already has."""
        unique_blocks: list[PartialBlock] = []
        calls_by_id: dict[str, list[PartialBlock]] = {}
        for block in self.blocks.values():
            same_id_calls = calls_by_id.setdefault(block.id, []) if block.id else []
            original = _find_original_call(block, same_id_calls)
            if original:
                original.fragments = original.fragments or block.fragments
            elif block.kind == "thinking" or block.name or block.fragments:
                if same_id_calls:
                    block.id = ""
                same_id_calls.append(block)
                unique_blocks.append(block)
        return unique_blocks

    def _finalize_block(self, block: PartialBlock) -> Text | Thinking | ToolUse:
        if block.kind == "text":
            return Text(normalize_surrogates(block.text))
        opaque = from_json(encode_json(block.opaque)) if block.opaque else {}
        if block.kind == "thinking":
            return Thinking(normalize_surrogates(block.text), opaque)
        arguments, fault = parse_arguments(block.text)
        if self.call_fault:
            fault = self.call_fault
        elif self.stop_reason == "refusal":
            fault = "the provider stopped the reply"
        elif self.stop_reason == "max_tokens" and (fault or not block.text.strip()):
            fault = "the call was truncated by the output limit"
        return ToolUse(block.id, block.name, {} if fault else arguments, fault, opaque)


def _find_original_call(call: PartialBlock, candidates: list[PartialBlock]) -> PartialBlock | None:
    """Return the candidate that `call` duplicates: the names are equal, and the arguments are equal or absent."""
    for candidate in candidates:
        if candidate.name == call.name and (not candidate.fragments or call.text in ("", candidate.text)):
            return candidate
    return None
