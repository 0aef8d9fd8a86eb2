"""A run's events as log records that can be shared: counts, configured names and fixed codes, and no other text."""

import logging
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from doorkeep import __version__, events
from doorkeep.agent.active_model import ActiveModel
from doorkeep.calls import Call
from doorkeep.deadline import Deadline
from doorkeep.journal.session import Session

LOGGER = logging.getLogger("doorkeep.run")


def get_model_fields(active_model: ActiveModel) -> dict[str, str]:
    settings = active_model.get_model().settings
    provider = settings.provider or "python"
    is_path = provider in ("local", "script")
    return {"provider": provider, "model": PurePath(settings.id).name if is_path else settings.id}


def get_tool_fields(call: Call) -> dict[str, str]:
    """A call without a server was never resolved, so its name is model-generated text and is omitted."""
    return {"server": call.server, "tool": call.tool} if call.server else {}


def get_reason_code(session: Session, call: Call) -> str | None:
    decision = session.calls[call.id].decision_entry
    return decision.reason_code if decision else None


@dataclass(frozen=True)
class RunLog:
    session: Session
    active_model: ActiveModel
    deadline: Deadline
    _call_numbers: dict[str, int] = field(default_factory=dict)  # Logged in place of ids, which the model chooses.

    def __call__(self, event: events.Event) -> None:
        event_fields = self._get_event_fields(event)
        if event_fields is None:
            return
        fields = {"session": self.session.id}
        fields |= {name: value for name, value in event_fields.items() if value is not None}
        text = " ".join(f"{name}={value!r}" for name, value in fields.items())
        LOGGER.info("%s %s", event.type, text, extra={"doorkeep": {"event": event.type, **fields}})

    def _get_event_fields(self, event: events.Event) -> dict[str, Any] | None:
        match event:
            case events.RunStarted():
                return {"version": __version__}
            case events.StepStarted():
                return {"step": event.step, **get_model_fields(self.active_model)}
            case events.StepRetried():
                return {"error": event.cause, "wait": round(event.wait, 3)}
            case events.StepFinished():
                return {"step": event.step, **_get_usage_fields(event, event.seconds)}
            case events.ApprovalRequested():
                return self._get_call_fields(event.call, "ask")
            case events.ToolStarted():
                return self._get_call_fields(event.call, "allow")
            case events.ToolFinished():
                call_fields = self._get_call_fields(event.call, "deny" if event.outcome == "refused" else None)
                return call_fields | {"outcome": event.outcome, "seconds": round(event.seconds, 3)}
            case events.RunFinished(result=result):
                end_fields = {"status": result.status, "error": event.cause, "steps": result.steps}
                return end_fields | _get_usage_fields(result, self.deadline.elapsed_seconds)
        return None

    def _get_call_fields(self, call: Call, verdict: str | None) -> dict[str, Any]:
        call_number = self._call_numbers.setdefault(call.id, len(self._call_numbers) + 1)
        reason_code = get_reason_code(self.session, call) if verdict else None
        return {"call": call_number, **get_tool_fields(call), "decision": verdict, "because": reason_code}


def _get_usage_fields(source: events.StepFinished | events.RunResult, seconds: float) -> dict[str, Any]:
    return {
        "input_tokens": source.usage.input_tokens,
        "output_tokens": source.usage.output_tokens,
        "cost": source.cost,
        "currency": source.currency if source.cost else None,
        "seconds": round(seconds, 3),
    }
