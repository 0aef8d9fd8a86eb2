"""The operations of the HTTP API and their request models. Their texts are part of the OpenAPI document."""

from pydantic import ConfigDict, Field, PositiveInt, StrictBool

from doorkeep.config.base import Section
from doorkeep.messages import JSONObject
from doorkeep.web.openapi import Operation, build_reference, describe_content


class TaskRequest(Section):
    model_config = ConfigDict(title="Task")

    task: str | None = Field(None, alias="task", description="Needed for a new session.")
    typed: StrictBool = Field(
        False, alias="typed", description="The user typed the task, so its URLs may be read without approval."
    )
    model: str | None = Field(None, alias="model", description="A name under `models` in the configuration.")
    output: JSONObject | None = Field(None, alias="output", description="A JSON Schema that the answer must fit.")


class AnswerRequest(Section):
    model_config = ConfigDict(title="Reply")

    calls: list[str] = Field(alias="calls", min_length=1)
    approve: StrictBool = Field(alias="approve")
    note: str = Field("", alias="note", description="Passed on to the model.")
    by: str = Field("API", alias="by", max_length=100, description="Who answered, for the journal. It is not checked.")


class ListQuery(Section):
    limit: PositiveInt = Field(50, alias="limit", description="How many sessions to read, newest first.")


class EventsQuery(Section):
    after: int = Field(
        -1, alias="after", ge=-1, lt=2**31, description="The last id seen. The header Last-Event-ID overrides it."
    )
    follow: bool = Field(False, alias="follow", description="Keep the stream open after the run has ended or paused.")


_STATE_RESPONSE = describe_content({"anyOf": [build_reference("RunResult"), build_reference("Unfinished")]})
_SESSIONS_RESPONSE = describe_content({"items": build_reference("SessionSummary"), "type": "array"})
_APPROVALS_RESPONSE = describe_content({"items": build_reference("Waiting"), "type": "array"})
_DOCUMENT_RESPONSE = describe_content({"additionalProperties": True, "type": "object"})
_ENTRY_SCHEMA_NAMES = (
    "Setup", "Tasked", "Noted", "Replied", "Spent", "CallEntry", "Decided", "Answered", "Finished", "Loaded",
    "Compacted", "Ended",
)  # fmt: skip
_EVENTS_RESPONSE = describe_content({"anyOf": list(map(build_reference, _ENTRY_SCHEMA_NAMES))}, "text/event-stream")

OPERATIONS = (
    Operation(
        "POST",
        "/api/runs",
        "start",
        summary="Start a task in a new session.",
        response=_STATE_RESPONSE,
        request_model=TaskRequest,
        status_code=202,
    ),
    Operation(
        "GET",
        "/api/runs",
        "sessions",
        summary="The sessions, newest first.",
        response=_SESSIONS_RESPONSE,
        request_model=ListQuery,
    ),
    Operation(
        "GET",
        "/api/runs/{session}",
        "state",
        summary="The result of a session's last run, once it has ended or paused.",
        response=_STATE_RESPONSE,
    ),
    Operation(
        "POST",
        "/api/runs/{session}",
        "resume",
        summary="Continue a session with a new task or, without one, resume its unfinished run.",
        response=_STATE_RESPONSE,
        request_model=TaskRequest,
        status_code=202,
    ),
    Operation(
        "POST",
        "/api/runs/{session}/cancel",
        "cancel",
        summary="Interrupt a run. It can be resumed.",
        response=_STATE_RESPONSE,
    ),
    Operation(
        "GET",
        "/api/runs/{session}/events",
        "events",
        summary="A session's journal as server-sent events. "
        "An id is an entry's position; `text_delta` events have none.",
        response=_EVENTS_RESPONSE,
        request_model=EventsQuery,
    ),
    Operation(
        "POST",
        "/api/runs/{session}/answers",
        "answer",
        summary="Approve or deny pending calls. The run continues when none is pending.",
        response=_STATE_RESPONSE,
        request_model=AnswerRequest,
        status_code=202,
    ),
    Operation(
        "GET",
        "/api/approvals",
        "approvals",
        summary="The calls that wait for an answer.",
        response=_APPROVALS_RESPONSE,
        request_model=ListQuery,
    ),
    Operation("GET", "/openapi.json", "openapi", summary="This document.", response=_DOCUMENT_RESPONSE),
)
