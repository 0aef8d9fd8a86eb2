"""A model that returns a predefined list of replies, for tests that use no network."""

from collections.abc import AsyncGenerator, Sequence
from pathlib import Path

from pydantic import Field, JsonValue, ValidationError

from doorkeep.config.base import Section
from doorkeep.errors import ModelError, UsageError
from doorkeep.messages import JSONObject, StopReason
from doorkeep.models.client import MessageStart, ModelClient, Request, StreamEvent
from doorkeep.models.reply_builder import ReplyBuilder
lazy from doorkeep.config.reading import read_document

_FORMAT_HINT = "A reply is a string, a call ({tool: NAME, arguments: {...}}), or {text: ..., calls: [CALL, ...]}."


class _ScriptedCall(Section):
    tool: str
    arguments: dict[str, JsonValue] | str = Field(default={})  # A string is sent verbatim, even if it is invalid JSON.
    id: str = ""


class _ScriptedReply(Section):
    text: str = ""
    calls: list[_ScriptedCall] = Field(default=[])
    stop: StopReason = "end"


class ScriptedModel(ModelClient):
    """Selects a reply by the request's assistant message count, so that a run can resume in another process."""

    def __init__(self, replies: Sequence[str | JSONObject], name: str = "The script", *, step_offset: int = 0) -> None:
        """`step_offset` is the number of replies that the session contained before this script."""
        if not isinstance(replies, list | tuple):
            raise UsageError(f"{name} must be a list of replies. {_FORMAT_HINT}")
        self._name = name
        self._step_offset = step_offset
        self._replies = [self._parse_reply(number, reply) for number, reply in enumerate(replies, 1)]

    @classmethod
    def from_file(cls, path: Path) -> ScriptedModel:
        return cls(read_document(path).data, f"The script {path}")

    def _parse_reply(self, reply_number: int, reply: object) -> _ScriptedReply:
        if isinstance(reply, str):
            reply = {"text": reply}
        elif isinstance(reply, dict) and "tool" in reply:
            call = dict(reply)
            reply = {"text": call.pop("text", ""), "calls": [call]}
        try:
            return _ScriptedReply.model_validate(reply)
        except ValidationError as error:
            keys = [f"`{key}`" for key in error.errors()[0]["loc"] if str(key).isidentifier()]
            location = ", ".join([f"reply {reply_number}", *keys])
            raise UsageError(f"{self._name} is malformed at {location}. {_FORMAT_HINT}") from None

    async def stream(self, request: Request) -> AsyncGenerator[StreamEvent]:
        if request.purpose == "summary":
            # The host then falls back to a list of the calls that were made.
            raise ModelError("A scripted model does not support summary requests.")
        step_index = request.summarised + sum(message.role == "assistant" for message in request.messages)
        reply_index = step_index - self._step_offset
        if reply_index >= len(self._replies):
            raise ModelError(f"{self._name} is exhausted: it has no reply {reply_index + 1}. Add a reply.")
        reply = self._replies[reply_index]

        builder = ReplyBuilder()
        builder.append_fragment("text", reply.text)
        for call_number, call in enumerate(reply.calls, 1):
            call_id = call.id or f"call_{step_index + 1}_{call_number}"
            builder.update_call(call_number, call_id, call.tool, call.arguments)
        builder.stop_reason = reply.stop
        builder.finish_reply()
        yield MessageStart("script")
        for event in builder.pending_events:
            yield event
