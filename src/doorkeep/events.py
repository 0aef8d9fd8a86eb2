"""The events that a run emits. Every front end is built on them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from doorkeep.calls import Call, Outcome
from doorkeep.messages import Usage

Status = Literal["done", "failed", "paused", "limit", "interrupted"]


@dataclass(frozen=True)
class RunResult:
    status: Status
    output: Any
    error: str | None
    session: str
    steps: int
    usage: Usage
    cost: float | None  # None if a price is unknown.
    pending: list[Call] = field(default_factory=list)
    refused: list[Call] = field(default_factory=list)
    currency: str = "USD"


@dataclass(slots=True)
class RunStarted:
    session: str
    type: Literal["run_started"] = "run_started"


@dataclass(slots=True)
class StepStarted:
    step: int
    model: str
    type: Literal["step_started"] = "step_started"


@dataclass(slots=True)
class TextDelta:
    text: str
    type: Literal["text_delta"] = "text_delta"


@dataclass(slots=True)
class ThinkingDelta:
    text: str
    type: Literal["thinking_delta"] = "thinking_delta"


@dataclass(slots=True)
class StepRetried:
    """The deltas since `StepStarted` must be discarded: the step starts again."""

    reason: str
    wait: float
    cause: str = ""  # The kind of error, without its message.
    type: Literal["step_retried"] = "step_retried"


@dataclass(slots=True)
class StepFinished:
    step: int
    usage: Usage
    cost: float | None
    seconds: float
    context_window: int | None
    currency: str
    type: Literal["step_finished"] = "step_finished"


@dataclass(slots=True)
class ApprovalRequested:
    call: Call
    type: Literal["approval_requested"] = "approval_requested"


@dataclass(slots=True)
class ToolStarted:
    call: Call
    type: Literal["tool_started"] = "tool_started"


@dataclass(slots=True)
class ToolProgress:
    call: Call
    progress: float
    total: float | None
    message: str | None
    type: Literal["tool_progress"] = "tool_progress"


@dataclass(slots=True)
class ToolFinished:
    """Every call ends with one of these, whether it ran or not."""

    call: Call
    outcome: Outcome
    text: str
    seconds: float
    type: Literal["tool_finished"] = "tool_finished"


@dataclass(slots=True)
class Notice:
    text: str
    type: Literal["notice"] = "notice"


@dataclass(slots=True)
class RunFinished:
    result: RunResult
    cause: str | None = None  # The limit's name or the kind of error, without its message.
    type: Literal["run_finished"] = "run_finished"


Event = (
    RunStarted
    | StepStarted
    | TextDelta
    | ThinkingDelta
    | StepRetried
    | StepFinished
    | ApprovalRequested
    | ToolStarted
    | ToolProgress
    | ToolFinished
    | Notice
    | RunFinished
)
type Listener = Callable[[Event], None]
