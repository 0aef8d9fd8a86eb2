"""The JSON form of the shared types. Keys and their order are a public format, independent of the attribute names."""

from typing import TYPE_CHECKING, assert_never

from doorkeep import events
from doorkeep.calls import ApprovalRequest, Call, Listing, Offer
from doorkeep.messages import JSONObject, Usage

if TYPE_CHECKING:
    from doorkeep.journal.store import SessionSummary


def encode_usage(usage: Usage) -> JSONObject:
    return {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cache_read_tokens": usage.cache_read_tokens,
        "cache_write_tokens": usage.cache_write_tokens,
        "reasoning_tokens": usage.reasoning_tokens,
    }


def encode_call(call: Call) -> JSONObject:
    """An `ApprovalRequest` has its own keys after those of a `Call`."""
    data = {"id": call.id, "server": call.server, "tool": call.tool, "arguments": call.arguments, "reason": call.reason}
    if not isinstance(call, ApprovalRequest):
        return data
    return {
        **data,
        "session": call.session,
        "origins": dict(call.origins),
        "preview": call.preview,
        "offers": [_encode_offer(offer) for offer in call.offers],
        "upcoming": [encode_call(upcoming_call) for upcoming_call in call.upcoming],
    }


def _encode_offer(offer: Offer) -> JSONObject:
    return {"label": offer.label, "scope": offer.scope, "argument": offer.argument}


def encode_run_result(result: events.RunResult) -> JSONObject:
    return {
        "status": result.status,
        "output": result.output,
        "error": result.error,
        "session": result.session,
        "steps": result.steps,
        "usage": encode_usage(result.usage),
        "cost": result.cost,
        "pending": [encode_call(call) for call in result.pending],
        "refused": [encode_call(call) for call in result.refused],
        "currency": result.currency,
    }


def encode_event(event: events.Event) -> JSONObject:
    return {**_encode_event_fields(event), "type": event.type}


def _encode_event_fields(event: events.Event) -> JSONObject:
    match event:
        case events.TextDelta() | events.ThinkingDelta() | events.Notice():
            return {"text": event.text}
        case events.RunStarted():
            return {"session": event.session}
        case events.StepStarted():
            return {"step": event.step, "model": event.model}
        case events.StepRetried():
            return {"reason": event.reason, "wait": event.wait, "cause": event.cause}
        case events.StepFinished():
            return {
                "step": event.step,
                "usage": encode_usage(event.usage),
                "cost": event.cost,
                "seconds": event.seconds,
                "context_window": event.context_window,
                "currency": event.currency,
            }
        case events.ApprovalRequested() | events.ToolStarted():
            return {"call": encode_call(event.call)}
        case events.ToolProgress():
            return {
                "call": encode_call(event.call),
                "progress": event.progress,
                "total": event.total,
                "message": event.message,
            }
        case events.ToolFinished():
            return {
                "call": encode_call(event.call),
                "outcome": event.outcome,
                "text": event.text,
                "seconds": event.seconds,
            }
        case events.RunFinished():
            return {"result": encode_run_result(event.result), "cause": event.cause}
        case _:
            assert_never(event)


def encode_session_summary(summary: SessionSummary) -> JSONObject:
    return {
        "session": summary.session,
        "updated": summary.updated,
        "status": summary.status,
        "title": summary.title,
        "cwd": summary.cwd,
    }


def encode_listing(listing: Listing) -> JSONObject:
    """The stored form in pins, the lock file and the server cache."""
    return {"tools": listing.tools, "instructions": listing.instructions}


def decode_listing(data: JSONObject) -> Listing:
    return Listing(tools=data.get("tools", {}), instructions=data.get("instructions", ""))
