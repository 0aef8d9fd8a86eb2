"""Provider-neutral content: what the journal stores and every model adapter converts."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

JSONObject = dict[str, Any]

Source = Literal["typed", "task", "attachment", "host", "summary", "model", "tool"]
"""Where a text came from. Only `typed` carries the user's authority at the gate."""

StopReason = Literal["end", "tool_use", "max_tokens", "refusal", "pause"]

CHARACTERS_PER_TOKEN = 4  # For estimates.
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")  # The types that models accept.


@dataclass(frozen=True, slots=True)
class Text:
    text: str
    source: Source = "model"
    type: Literal["text"] = "text"


@dataclass(frozen=True, slots=True)
class Image:
    media_type: str
    data: str  # Base64.
    type: Literal["image"] = "image"


@dataclass(frozen=True, slots=True)
class Thinking:
    text: str
    opaque: JSONObject = field(
        default_factory=dict
    )  # Provider data such as signatures, sent back only to the same model.
    type: Literal["thinking"] = "thinking"


@dataclass(frozen=True, slots=True)
class ToolUse:
    id: str
    name: str
    arguments: JSONObject
    fault: str | None = None  # The error from parsing the arguments. A call with one never runs.
    opaque: JSONObject = field(default_factory=dict)
    type: Literal["tool_use"] = "tool_use"


@dataclass(frozen=True, slots=True)
class ToolResult:
    call_id: str
    text: str
    is_error: bool = False
    images: tuple[Image, ...] = ()
    type: Literal["tool_result"] = "tool_result"


Block = Text | Image | Thinking | ToolUse | ToolResult


class Encodable:
    @cached_property
    def encoded(self) -> dict[object, bytes]:
        """The serialized form of this value for each adapter, so that a long run encodes it once."""
        return {}


@dataclass(frozen=True)
class Message(Encodable):
    """One turn. A `tool` message holds the results of all the calls before it, in their order."""

    role: Literal["user", "assistant", "tool"]
    blocks: tuple[Block, ...]
    author: str = ""  # The provider and model of an assistant message.

    @property
    def text(self) -> str:
        return "".join(block.text for block in self.blocks if isinstance(block, Text))

    @property
    def calls(self) -> list[ToolUse]:
        return [block for block in self.blocks if isinstance(block, ToolUse)]


@dataclass(frozen=True)
class ToolSpec(Encodable):
    """A tool as the model sees it."""

    name: str
    description: str
    schema: JSONObject


@dataclass(frozen=True, slots=True)
class Usage:
    """Tokens used. Input includes the cached tokens, and output includes reasoning."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def total(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
        )
