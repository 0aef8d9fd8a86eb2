"""Generates the stream events of one reply in each of the three APIs."""

import json
from dataclasses import dataclass


@dataclass
class Call:
    name: str
    arguments: object = None  # A string is sent verbatim, so it can be invalid JSON.
    id: str | None = None
    extra: dict | None = None  # Additional call fields, such as a signature. Chat Completions only.

    @property
    def text(self):
        if isinstance(self.arguments, str):
            return self.arguments
        return json.dumps({} if self.arguments is None else self.arguments)


@dataclass
class Turn:
    text: str | list[str] = ""  # A list specifies the fragments.
    calls: tuple[Call, ...] = ()
    thinking: str = ""
    finish: str | None = None  # A Chat Completions `finish_reason`: stop, tool_calls, length or content_filter.
    usage: tuple[int, int] | dict | None = (10, 5)  # Input and output token counts, or the API's usage object.
    delay: float = 0

    @property
    def fragments(self):
        return split_in_half(self.text) if isinstance(self.text, str) else self.text

    @property
    def finish_reason(self):
        if self.finish:
            return self.finish
        return "tool_calls" if self.calls else "stop"


def split_in_half(text):
    midpoint = len(text) // 2
    return [half for half in (text[:midpoint], text[midpoint:]) if half]


def encode_event(event):
    """Encode `event` as a server-sent event. A string is used as the data verbatim."""
    data = event if isinstance(event, str) else json.dumps(event)
    if isinstance(event, dict) and "type" in event:
        return f"event: {event['type']}\ndata: {data}\n\n".encode()
    return f"data: {data}\n\n".encode()


def encode_events(*events):
    """Return one chunk of bytes per event."""
    return [encode_event(event) for event in events]


def build_chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def build_usage(turn, *field_names):
    return dict(zip(field_names, turn.usage, strict=True)) if isinstance(turn.usage, tuple) else turn.usage


def generate_chat_events(turn, call_ids, build_reasoning_delta=lambda text: {"reasoning_content": text}):
    yield build_chunk(role="assistant", content="")
    yield from (build_chunk(**build_reasoning_delta(half)) for half in split_in_half(turn.thinking))
    yield from (build_chunk(content=fragment) for fragment in turn.fragments)
    for index, call in enumerate(turn.calls):
        function = {"name": call.name, "arguments": ""}
        first_fragment = {
            "index": index,
            "id": call_ids[index],
            "type": "function",
            "function": function,
            **(call.extra or {}),
        }
        yield build_chunk(tool_calls=[first_fragment])
        yield from (
            build_chunk(tool_calls=[{"index": index, "function": {"arguments": half}}])
            for half in split_in_half(call.text)
        )
    yield build_chunk(turn.finish_reason)
    if turn.usage:
        yield {"choices": [], "usage": build_usage(turn, "prompt_tokens", "completion_tokens")}
    yield "[DONE]"


def generate_messages_events(turn, call_ids):
    usage = build_usage(turn, "input_tokens", "output_tokens") or {}
    initial_usage = {**usage, "output_tokens": 1} if usage else {}
    yield {"type": "message_start", "message": {"content": [], "usage": initial_usage}}
    yield {"type": "ping"}
    blocks = []
    if turn.thinking:
        deltas = [{"type": "thinking_delta", "thinking": half} for half in split_in_half(turn.thinking)]
        signature = {"type": "signature_delta", "signature": f"signed:{turn.thinking}"}
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, [*deltas, signature]))
    if turn.text:
        blocks.append(({"type": "text", "text": ""}, [{"type": "text_delta", "text": text} for text in turn.fragments]))
    for call, call_id in zip(turn.calls, call_ids, strict=True):
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in split_in_half(call.text)]
        blocks.append(({"type": "tool_use", "id": call_id, "name": call.name, "input": {}}, deltas))
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    stop_reasons = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens", "content_filter": "refusal"}
    stop_reason = stop_reasons.get(turn.finish_reason, turn.finish_reason)
    final_usage = {"output_tokens": usage["output_tokens"]} if usage else {}
    yield {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": final_usage}
    yield {"type": "message_stop"}


def generate_responses_events(turn, call_ids):
    yield {"type": "response.created", "response": {"status": "in_progress", "error": None}}
    items = []
    if turn.thinking:
        item = {"type": "reasoning", "id": "rs_1", "summary": []}
        final_fields = {"summary": [{"type": "summary_text", "text": turn.thinking}]}
        final_fields["encrypted_content"] = f"signed:{turn.thinking}"
        items.append((item, "reasoning_summary_text", split_in_half(turn.thinking), final_fields))
    if turn.text:
        final_fields = {"content": [{"type": "output_text", "text": "".join(turn.fragments)}]}
        items.append(({"type": "message", "id": "msg_1", "content": []}, "output_text", turn.fragments, final_fields))
    for call, call_id in zip(turn.calls, call_ids, strict=True):
        item = {"type": "function_call", "id": f"fc_{call_id}", "call_id": call_id, "name": call.name, "arguments": ""}
        items.append((item, "function_call_arguments", split_in_half(call.text), {"arguments": call.text}))
    for index, (item, delta_type, deltas, final_fields) in enumerate(items):
        item_reference = {"output_index": index, "item_id": item["id"]}
        yield {"type": "response.output_item.added", "output_index": index, "item": item}
        yield from ({"type": f"response.{delta_type}.delta", **item_reference, "delta": delta} for delta in deltas)
        yield {"type": "response.output_item.done", "output_index": index, "item": item | final_fields}
    reason = {"length": "max_output_tokens", "content_filter": "content_filter"}.get(turn.finish)
    status = "incomplete" if reason else "completed"
    response = {
        "status": status,
        "incomplete_details": {"reason": reason} if reason else None,
        "output": [item | final_fields for item, _, _, final_fields in items],
        "usage": build_usage(turn, "input_tokens", "output_tokens"),
    }
    yield {"type": f"response.{status}", "response": response}


EVENTS = {"chat": generate_chat_events, "messages": generate_messages_events, "responses": generate_responses_events}
