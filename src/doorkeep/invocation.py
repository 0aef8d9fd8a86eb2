"""The input and the output of a tool call, for tools from any source."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from doorkeep.deadline import Deadline
from doorkeep.errors import ServerError
from doorkeep.messages import JSONObject


@dataclass(frozen=True, slots=True)
class Invocation:
    arguments: JSONObject
    deadline: Deadline
    on_progress: Callable[[float, float | None, str | None], None] = lambda progress, total, message: None
    context: object = None
    session_id: str = ""


@dataclass(frozen=True, slots=True)
class Blob:
    media_type: str
    data: str  # Base64.


@dataclass(frozen=True, slots=True)
class ToolOutput:
    text: str
    is_error: bool = False
    blobs: tuple[Blob, ...] = ()
    source: str | None = None  # SERVER.TOOL, if another tool produced `text`.


class CallLostError(ServerError):
    """The call may have reached the server, and no response arrived."""

    def __init__(self, message: str, *, is_retryable: bool = True) -> None:
        super().__init__(message)
        self.is_retryable = is_retryable  # False if the same read would fail in the same way.


class ToolSource(Protocol):
    """Replaces a server, as in a replay. Its calls pass the gate under that server's policy."""

    def list_tools(self) -> Mapping[str, JSONObject]:
        """The MCP definition of each tool, by name."""

    async def call_tool(self, name: str, invocation: Invocation) -> ToolOutput:
        """Raise `CallLostError` if the outcome is unknown."""


type ToolRunner = Callable[[Invocation], Awaitable[ToolOutput]]
