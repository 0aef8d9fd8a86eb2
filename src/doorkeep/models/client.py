"""The protocol that every model client implements, and its stream events."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Literal, Protocol

from doorkeep.errors import ModelError
from doorkeep.messages import JSONObject, Message, StopReason, Text, Thinking, ToolSpec, ToolUse, Usage

type BlockKind = Literal["text", "thinking", "tool_use"]

TRUNCATED_REPLY_MESSAGE = "The model's reply is truncated: the stream ended without a stop reason."


@dataclass(frozen=True, slots=True)
class Request:
    model: str
    messages: Sequence[Message]
    max_output_tokens: int | None = None
    system: str = ""
    tools: Sequence[ToolSpec] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    effort: str | None = None
    thinking_budget: int | None = None
    temperature: float | None = None
    seed: int | None = None
    response_schema: JSONObject | None = None
    summarised: int = 0  # The number of assistant messages that compaction removed from `messages`.
    purpose: Literal["step", "summary"] = "step"


@dataclass(frozen=True, slots=True)
class Reply:
    message: Message
    stop: StopReason
    usage: Usage | None = None  # None if the provider reported no usage.
    cost: float | None = None  # The cost that the provider reported, in USD.


@dataclass(slots=True)
class MessageStart:
    author: str  # PROVIDER/MODEL-ID. Thinking blocks are resent only to the same author.


@dataclass(slots=True)
class BlockStart:
    index: int
    kind: BlockKind


@dataclass(slots=True)
class BlockDelta:
    index: int
    kind: BlockKind
    text: str


@dataclass(slots=True)
class BlockStop:
    index: int
    block: Text | Thinking | ToolUse


@dataclass(slots=True)
class MessageStop:
    stop: StopReason
    usage: Usage | None = None
    cost: float | None = None


StreamEvent = MessageStart | BlockStart | BlockDelta | BlockStop | MessageStop


class ModelClient(Protocol):
    """Subclass this and implement `stream`. Raise `ModelError` on failure; the host handles retries."""

    def stream(self, request: Request) -> AsyncGenerator[StreamEvent]: ...

    async def complete(self, request: Request, on_delta: Callable[[BlockDelta], None] | None = None) -> Reply:
        """Collect the stream into a `Reply`. Raise `ModelError` if it ends before `MessageStop`."""
        author = request.model
        blocks: dict[int, Text | Thinking | ToolUse] = {}
        async with aclosing(self.stream(request)) as events:
            async for event in events:
                if isinstance(event, BlockDelta):
                    if on_delta:
                        on_delta(event)
                elif isinstance(event, BlockStop):
                    blocks[event.index] = event.block
                elif isinstance(event, MessageStart):
                    author = event.author
                elif isinstance(event, MessageStop):
                    message = Message("assistant", tuple(blocks[index] for index in sorted(blocks)), author)
                    return Reply(message, event.stop, event.usage, event.cost)
        raise ModelError(TRUNCATED_REPLY_MESSAGE, retryable=True)
