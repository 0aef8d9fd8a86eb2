import pytest

from doorkeep.errors import ModelError
from doorkeep.messages import Text, ToolUse, Usage
from doorkeep.models.client import Request
from support.clients import USER_MESSAGE, build_stream, capture_request_body, fetch_reply, replay_reply
from support.endpoint import text_reply

COMPLETED_EVENT = {"type": "response.completed", "response": {"status": "completed"}}


def build_item_event(stage, index=None, **fields):
    event = {"type": f"response.output_item.{stage}", "item": fields}
    if index is not None:
        event["output_index"] = index
    return event


async def test_completed_reasoning_item_and_phase_are_resent():
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": []}
    content = [{"type": "output_text", "text": "Hi"}]
    events = [
        build_item_event("added", 0, **reasoning, encrypted_content="par"),
        build_item_event("done", 0, **reasoning, encrypted_content="partial no more", status="completed"),
        build_item_event("done", 1, **reasoning),
        build_item_event("done", 2, type="message", phase="commentary", content=content),
    ]
    _, body = await replay_reply(build_stream(*events, COMPLETED_EVENT), api="responses")
    assert body["input"][1:] == [
        reasoning | {"encrypted_content": "partial no more"},
        {"type": "message", "role": "assistant", "content": content, "phase": "commentary"},
    ]


async def test_items_without_output_index_are_matched_by_id():
    call = {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "f"}
    events = [
        build_item_event("added", **call),
        {"type": "response.output_text.delta", "item_id": "msg_1", "delta": "Hi"},
        {"type": "response.function_call_arguments.delta", "item_id": "fc_1", "delta": '{"n"'},
        build_item_event("done", type="message", id="msg_1", content=[{"type": "output_text", "text": "Hi"}]),
        build_item_event("done", **call, arguments='{"n":1}'),
    ]
    reply = await fetch_reply(build_stream(*events, COMPLETED_EVENT), api="responses")
    assert reply.message.blocks == (ToolUse("a", "f", {"n": 1}), Text("Hi"))


async def test_refusal_content_sets_stop_reason():
    refusal = build_item_event("done", 0, type="message", content=[{"type": "refusal", "refusal": "No."}])
    reply = await fetch_reply(build_stream(refusal, COMPLETED_EVENT), api="responses")
    assert (reply.stop, reply.message.text) == ("refusal", "No.")


async def test_usage_is_parsed_from_completed_and_failed_responses():
    usage = {
        "input_tokens": 100,
        "output_tokens": 20,
        "input_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 10},
        "output_tokens_details": {"reasoning_tokens": 5},
    }
    assert (await fetch_reply(text_reply("Hi", usage=usage), api="responses")).usage == Usage(100, 20, 60, 10, 5)
    failed_response = {"status": "failed", "usage": usage, "error": {"code": "server_error", "message": "Oops"}}
    with pytest.raises(ModelError, match="Oops") as exc_info:
        await fetch_reply(build_stream({"type": "response.failed", "response": failed_response}), api="responses")
    assert (exc_info.value.retryable, exc_info.value.usage.total) == (True, 120)


async def test_request_options_mapping():
    request = Request("m", [USER_MESSAGE], 3, "Be brief.", effort="max", response_schema={"type": "object"})
    body = await capture_request_body(request, provider="openai")
    assert (body["instructions"], body["max_output_tokens"], body["reasoning"]) == ("Be brief.", 16, {"effort": "max"})
    assert body["text"]["format"]["schema"] == {"type": "object"}
