"""The handlers and routes of the HTTP API."""

import shlex
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from doorkeep.calls import Answer, ApprovalRequest
from doorkeep.config.base import Section
from doorkeep.config.reading import Document
from doorkeep.config.validation import validate_document
from doorkeep.errors import UsageError
from doorkeep.host import RunOptions
from doorkeep.journal.store import SessionSummary
from doorkeep.messages import JSONObject
from doorkeep.serializers import encode_call, encode_run_result, encode_session_summary
from doorkeep.web.openapi import JSON_MEDIA_TYPE, Operation, build_document
from doorkeep.web.operations import OPERATIONS, AnswerRequest, EventsQuery, ListQuery, TaskRequest
from doorkeep.web.run_manager import RunManager, encode_json

# Its arguments are an instance of the operation's `request_model`, and then the path parameters.
type Handler = Callable[..., Awaitable[Any]]


class Api:
    def __init__(
        self, run_manager: RunManager, default_model: str | None, format_request: Callable[[ApprovalRequest], list[str]]
    ) -> None:
        self.run_manager = run_manager
        self._host = run_manager.host
        self._default_model = default_model
        self._format_request = format_request
        handlers: dict[str, Handler] = {
            "start": self.start_run,
            "sessions": self.list_sessions,
            "state": self.get_run_state,
            "resume": self.resume_run,
            "cancel": self.cancel_run,
            "events": self.stream_events,
            "answer": self.answer_calls,
            "approvals": self.list_approvals,
            "openapi": self.get_openapi_document,
        }
        self.routes = [self._build_route(operation, handlers[operation.operation_id]) for operation in OPERATIONS]

    async def start_run(self, body: TaskRequest) -> JSONObject:
        return await self.resume_run(body, None)

    async def resume_run(self, body: TaskRequest, session_id: str | None) -> JSONObject:
        models = self._host.settings.config.models
        if body.model is not None and body.model not in models:
            raise UsageError(f"`model` must be a name under `models`: {', '.join(models) or 'there is none'}.")
        default_model = None if session_id else self._default_model
        options = RunOptions(typed=body.typed, model=body.model or default_model, output=body.output)
        if session_id:
            await self._require_owned_session(session_id)
        async with self.run_manager.reserve_slot(session_id):
            session_id = await self._host.submit(body.task, session=session_id, **options)
            await self.run_manager.start_run(session_id)
        return await self.get_run_state(body, session_id)

    async def answer_calls(self, body: AnswerRequest, session_id: str) -> JSONObject:
        await self._require_owned_session(session_id)
        answer = Answer(body.approve, note=body.note, by=body.by)
        async with self.run_manager.reserve_slot(session_id):
            try:
                pending_calls = await self._host.answer(session_id, body.calls, answer)
            except UsageError as error:
                raise HTTPException(409, str(error)) from None
            if not pending_calls:
                await self.run_manager.start_run(session_id)
        return await self.get_run_state(body, session_id)

    async def cancel_run(self, body: Section, session_id: str) -> JSONObject:
        await self.run_manager.cancel_run(session_id)
        return await self.get_run_state(body, session_id)

    async def get_run_state(self, query: Section, session_id: str) -> JSONObject:
        status = "running" if self.run_manager.is_running(session_id) else "unfinished"
        result = await self._host.result(session_id)
        return encode_run_result(result) if result else {"session": session_id, "status": status}

    async def list_sessions(self, query: ListQuery) -> list[JSONObject]:
        summaries = await self._host.sessions()
        encoded_summaries = []
        for summary in summaries[: query.limit]:
            if self.run_manager.is_running(summary.session):
                summary = replace(summary, status="running")
            encoded_summaries.append(encode_session_summary(summary))
        return encoded_summaries

    async def list_approvals(self, query: ListQuery) -> list[JSONObject]:
        paused_summaries = [summary for summary in await self._host.sessions() if summary.status == "paused"]
        approvals = []
        for summary in paused_summaries[: query.limit]:
            is_owned = await self._host.owns(summary.session)
            for request in await self._host.pending(summary.session):
                approvals.append(self._encode_approval(request, summary, is_owned=is_owned))
        return approvals

    async def stream_events(self, query: EventsQuery, session_id: str) -> StreamingResponse:
        events = self.run_manager.stream_events(session_id, query.after + 1, keep_open=query.follow)
        return StreamingResponse(events, media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})

    async def get_openapi_document(self, query: Section) -> JSONObject:
        return build_document(OPERATIONS)

    def _encode_approval(self, request: ApprovalRequest, summary: SessionSummary, *, is_owned: bool) -> JSONObject:
        return {
            "request": encode_call(request),
            "title": summary.title,
            "cwd": summary.cwd,
            "lines": self._format_request(request),
            "command": None if is_owned else shlex.join(["doorkeep", "approve", summary.session, request.id]),
        }

    async def _require_owned_session(self, session_id: str) -> None:
        if not await self._host.owns(session_id):
            hint = f"Continue it with `doorkeep resume {session_id}`."
            raise HTTPException(
                409, f"The session was created with a different working directory or configuration. {hint}"
            )

    async def _require_existing_session(self, session_id: str) -> None:
        try:
            await self._host.transcript(session_id)
        except UsageError as error:
            raise HTTPException(404, str(error)) from None

    def _build_route(self, operation: Operation, handler: Handler) -> Route:
        async def handle_request(request: Request) -> Response:
            parameters = await _parse_parameters(request, operation)
            if session_id := request.path_params.get("session"):
                await self._require_existing_session(session_id)
            result = await handler(parameters, *request.path_params.values())
            if isinstance(result, Response):
                return result
            return Response(encode_json(result), operation.status_code, media_type=JSON_MEDIA_TYPE)

        return Route(operation.path, handle_request, methods=[operation.method])


async def _parse_parameters(request: Request, operation: Operation) -> Section:
    """Validate the body of a POST, or the query of a GET, against `operation.request_model`."""
    data = await _read_json_body(request) if operation.method == "POST" else dict(request.query_params)
    last_event_id = request.headers.get("last-event-id")
    if operation.request_model is EventsQuery and last_event_id:
        data["after"] = last_event_id
    return validate_document(operation.request_model, Document(Path("request"), data))


async def _read_json_body(request: Request) -> JSONObject:
    try:
        data = from_json(await request.body() or b"{}", allow_inf_nan=False)
    except (ValueError, ClientDisconnect) as error:
        raise UsageError(f"The request body is not JSON: {error}.") from None
    if not isinstance(data, dict):
        raise UsageError('The request body must be a JSON object, such as {"task": "Summarise a.txt"}.')
    return data
