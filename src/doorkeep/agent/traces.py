"""A run's events as OpenTelemetry spans, by the GenAI conventions. They contain only what the log contains."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace import SpanKind, StatusCode

from doorkeep import __version__, events
from doorkeep.agent.active_model import ActiveModel
from doorkeep.agent.logs import get_model_fields, get_reason_code, get_tool_fields
from doorkeep.calls import Call
from doorkeep.journal.session import Session
from doorkeep.messages import Usage

type SpanKey = tuple[str, ...]
type Attributes = dict[str, Any]

_RUN_KEY = ("run",)
_STEP_KEY = ("step",)


def is_tracing_enabled() -> bool:
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)


class RunTrace:
    """Events arrive in the task that does the work, so a span made current here is the one that the SDK propagates."""

    def __init__(self, session: Session, active_model: ActiveModel) -> None:
        self._session = session
        self._active_model = active_model
        self._tracer = trace.get_tracer("doorkeep", __version__)
        self._parent_context = context.get_current()
        self._open_spans: dict[SpanKey, trace.Span] = {}

    @contextmanager
    def attach_context(self) -> Iterator[None]:
        """A cancelled call ends in another task than it started in, so only this one token is ever detached."""
        token = context.attach(self._parent_context)
        try:
            yield
        finally:
            self._end_open_spans("interrupted")
            context.detach(token)

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.RunStarted():
                self._start_span(_RUN_KEY, "invoke_agent", "doorkeep", {"gen_ai.agent.name": "doorkeep"})
                self._parent_context = context.get_current()
            case events.StepStarted():
                self._start_step_span(event.step)
            case events.StepRetried():
                self._end_span(_STEP_KEY, event.cause)
            case events.StepFinished():
                reply = self._session.run.reply
                finish_reasons = {"gen_ai.response.finish_reasons": [reply.stop] if reply else []}
                self._end_span(_STEP_KEY, None, _get_usage_attributes(event.usage) | finish_reasons)
            case events.ApprovalRequested():
                self._open_spans[_RUN_KEY].add_event(event.type, _get_tool_attributes(event.call))
            case events.ToolStarted():
                self._start_call_span(event.call)
            case events.ToolFinished():
                self._end_call_span(event)
            case events.RunFinished(result=result):
                self._end_open_spans(event.cause or "interrupted", excluded_key=_RUN_KEY)
                error_type = None if result.status in ("done", "paused") else event.cause or result.status
                attributes = _get_usage_attributes(result.usage) | {"doorkeep.status": result.status}
                self._end_span(_RUN_KEY, error_type, attributes)

    def _start_step_span(self, step: int) -> None:
        model_fields = get_model_fields(self._active_model)
        attributes = {"gen_ai.provider.name": model_fields["provider"], "gen_ai.request.model": model_fields["model"]}
        self._open_spans[_RUN_KEY].set_attributes(attributes)
        self._start_span(_STEP_KEY, "chat", model_fields["model"], attributes | {"doorkeep.step": step})

    def _start_call_span(self, call: Call) -> None:
        self._start_span(("call", call.id), "execute_tool", _get_tool_label(call), _get_tool_attributes(call))

    def _end_call_span(self, event: events.ToolFinished) -> None:
        key = ("call", event.call.id)
        if key not in self._open_spans:  # The call was never sent.
            self._start_call_span(event.call)
        attributes: Attributes = {"doorkeep.outcome": event.outcome}
        if event.outcome != "invalid" and (reason_code := get_reason_code(self._session, event.call)):
            attributes["doorkeep.because"] = reason_code
        self._end_span(key, None if event.outcome == "ok" else event.outcome, attributes)

    def _start_span(self, key: SpanKey, operation: str, subject: str, attributes: Attributes) -> None:
        self._end_span(key, "sent_again")
        attributes |= {"gen_ai.operation.name": operation, "gen_ai.conversation.id": self._session.id}
        kind = SpanKind.CLIENT if key == _STEP_KEY else SpanKind.INTERNAL
        span = self._tracer.start_span(f"{operation} {subject}".strip(), self._parent_context, kind, attributes)
        self._open_spans[key] = span
        context.attach(trace.set_span_in_context(span, self._parent_context))

    def _end_span(self, key: SpanKey, error_type: str | None, attributes: Attributes | None = None) -> None:
        span = self._open_spans.pop(key, None)
        if span is None:
            return
        span.set_attributes(attributes or {})
        if error_type:
            span.set_attribute("error.type", error_type)
            span.set_status(StatusCode.ERROR)
        span.end()
        context.attach(self._parent_context)

    def _end_open_spans(self, error_type: str, excluded_key: SpanKey = ()) -> None:
        for key in self._open_spans.keys() - {excluded_key}:
            self._end_span(key, error_type)


def _get_tool_label(call: Call) -> str:
    return ".".join(get_tool_fields(call).values())


def _get_tool_attributes(call: Call) -> Attributes:
    label = _get_tool_label(call)
    return {"gen_ai.tool.name": label} if label else {}


def _get_usage_attributes(usage: Usage) -> Attributes:
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
    }
