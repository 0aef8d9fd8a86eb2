"""The entries of a session. Their stored form is defined in codec.py.

Each has its `time`: when it was appended, in Unix seconds, or None if a release without that field wrote it.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from doorkeep.calls import Answer, CallParent, Outcome, ReasonCode
from doorkeep.events import Status
from doorkeep.messages import Image, JSONObject, Message, StopReason, Text, ToolResult, ToolUse, Usage


@dataclass(frozen=True, slots=True)
class SetupEntry:
    """The settings that another process needs to continue the session. The latest entry applies."""

    cwd: str
    config: str | None = None
    overrides: JSONObject = field(default_factory=dict)  # The model, and other overrides of the configuration.
    schema: JSONObject | None = None
    allow: tuple[str, ...] = ()
    on_ask: Literal["pause", "deny"] = "pause"
    overrides_time: float = field(default=0, compare=False)  # Unix time. A later file edit replaces `overrides`.
    has_context: bool = False  # The run received a `context`, which is not stored.
    policies: JSONObject = field(default_factory=dict)  # On a cluster: the submitting front end's, by server.
    type: Literal["setup"] = "setup"
    time: float | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class TaskEntry:
    """The user's message, which starts a run."""

    blocks: tuple[Text | Image, ...]
    type: Literal["tasked"] = "tasked"
    time: float | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class NoteEntry:
    """A message from the host to the model."""

    text: str
    restarted_instances: dict[str, str] = field(default_factory=dict)  # The new instance id of each restarted server.
    type: Literal["noted"] = "noted"
    time: float | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class ReplyEntry:
    message: Message
    stop: StopReason
    usage: Usage
    cost: float | None
    currency: str = "USD"
    is_constrained: bool = False  # The reply was requested with `response_format`.
    type: Literal["replied"] = "replied"
    time: float | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class UsageEntry:
    """A request that used tokens and added no reply."""

    usage: Usage
    cost: float | None
    currency: str = "USD"
    type: Literal["spent"] = "spent"
    time: float | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class CallEntry:
    """A call that is not part of a model's reply."""

    use: ToolUse
    parent: CallParent
    type: Literal["call"] = "call"
    time: float | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class DecisionEntry:
    """The gate's decision on a call, with its cause. The verdict `allow` is the intent to send it."""

    call_id: str
    server: str
    tool: str
    verdict: Literal["allow", "ask", "deny"]
    reason_code: ReasonCode
    reason: str
    has_side_effects: bool = False
    binding: str = ""  # Digest of the working directory, launch and definition that an approval is valid for.
    launch: str = ""
    instance_id: str = ""  # Identifies the stdio server's process.
    definition: JSONObject | None = None  # For replay. None if the session has already recorded this definition.
    removed_lines_digest: str = ""  # In entries without `targets`: digest of the removed lines in the approval preview.
    targets: dict[str, str] | None = None  # The state of each affected file when the approval was requested.
    type: Literal["decided"] = "decided"
    time: float | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class AnswerEntry:
    call_id: str
    answer: Answer
    type: Literal["answered"] = "answered"
    time: float | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class ResultEntry:
    result: ToolResult  # As the model is sent it.
    outcome: Outcome
    seconds: float = 0
    is_stored: bool = False  # The full text is in the store, under the call's id.
    type: Literal["finished"] = "finished"
    time: float | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class LoadedToolsEntry:
    """The tools that tool search has loaded from this entry on, as pairs of server and tool name."""

    tools: tuple[tuple[str, str], ...]
    type: Literal["loaded"] = "loaded"
    time: float | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class CompactionEntry:
    """How the messages so far are shortened for the model. Counts and indexes refer to all the session's messages."""

    cleared_count: int  # In this many leading messages, long results are replaced by references.
    summarised_count: int  # This many leading messages are replaced by `summary` and the user's texts.
    summary: str = ""
    user_text_start: int = 0  # The user's texts before this message index are dropped too.
    head_size: int = 0  # The characters retained of each result in the last cleared message.
    type: Literal["compacted"] = "compacted"
    time: float | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class EndEntry:
    status: Status
    error: str | None = None
    output: Any = None
    seconds: float = 0  # The time used so far of `run_timeout`.
    cause: str | None = None  # The limit's name or the kind of error.
    http_status: int | None = None  # Of the model request that failed.
    type: Literal["ended"] = "ended"
    time: float | None = field(default=None, compare=False)


Entry = (
    SetupEntry
    | TaskEntry
    | NoteEntry
    | ReplyEntry
    | UsageEntry
    | CallEntry
    | DecisionEntry
    | AnswerEntry
    | ResultEntry
    | LoadedToolsEntry
    | CompactionEntry
    | EndEntry
)
