"""Tests the behaviour that the three adapters share."""

import json
from itertools import repeat

import pytest

from doorkeep.errors import ModelError
from doorkeep.messages import Message, Text, Thinking, ToolResult, ToolSpec, ToolUse, Usage
from doorkeep.models.adapters import base
from doorkeep.models.client import BlockDelta, Request
from support.clients import APIS, USER_MESSAGE, build_stream, fetch_reply, open_client, replay_reply
from support.endpoint import RawResponse, call_reply, multi_call_reply, text_reply, truncated_reply
from support.streams import EVENTS, encode_events
from support.strict import PIXEL_IMAGE

pytestmark = pytest.mark.parametrize("api", APIS)
TOOLS = [ToolSpec("f", "Does it.", {"type": "object"})]


async def test_stream_emits_uniform_event_sequence(api):
    async with open_client([call_reply("f", {"n": 1}, id="a", text="Hi", thinking="Hm")], api=api) as (client, _):
        events = [event async for event in client.stream(Request("m", [USER_MESSAGE]))]
    assert [type(event).__name__ for event in events] == [
        "MessageStart",
        *["BlockStart", "BlockDelta", "BlockDelta"] * 3,
        *["BlockStop"] * 3,
        "MessageStop",
    ]
    assert "".join(event.text for event in events if isinstance(event, BlockDelta)) == 'HmHi{"n": 1}'
    thinking, text, tool_use = (event.block for event in events[-4:-1])
    assert (type(thinking), thinking.text, text, tool_use) == (Thinking, "Hm", Text("Hi"), ToolUse("a", "f", {"n": 1}))
    assert (events[-1].stop, events[-1].usage) == ("tool_use", Usage(10, 5))


async def test_invalid_arguments_set_call_fault(api):
    expected_faults = {
        "[1,2]": "one JSON object",
        '"{}"': "one JSON object",
        '{"path": "a': "not valid JSON",
        '{"a":1}{"a":2}': "not valid JSON",
        '{"a": NaN}': "not valid JSON",
        '{"a": [1e999]}': "out of range",
        '{"a": "\\ud800"}': "not valid JSON",
        '{"a": "\ud800"}': "not valid Unicode",
        '{"a":' + "[" * 100 + "]" * 100 + "}": "nested more than",
        '{"a":' + "[" * 50_000: "not valid JSON",
    }
    reply, body = await replay_reply(multi_call_reply(("f", ""), *(("f", text) for text in expected_faults)), api=api)
    empty_call, *invalid_calls = reply.message.calls
    assert (empty_call.arguments, empty_call.fault) == ({}, None)
    for tool_use, expected in zip(invalid_calls, expected_faults.values(), strict=True):
        assert tool_use.arguments == {}
        assert expected in tool_use.fault
    assert "NaN" not in json.dumps(body)


@pytest.mark.parametrize("arguments", ['{"path": "a', ""])
async def test_call_truncated_by_output_limit_has_fault(api, arguments):
    reply = await fetch_reply(multi_call_reply(("f", {"n": 1}), ("f", arguments), finish="length"), api=api)
    assert reply.stop == "max_tokens"
    assert [tool_use.fault for tool_use in reply.message.calls] == [None, "the call was truncated by the output limit"]


async def test_call_in_filtered_reply_has_fault(api):
    reply = await fetch_reply(call_reply("f", {"n": 1}, finish="content_filter"), api=api)
    assert (reply.stop, reply.message.calls[0].fault) == ("refusal", "the provider stopped the reply")


async def test_lone_surrogates_are_replaced(api):
    deltas = []
    reply = call_reply("f\ud800", id="a\udc00", text=["a\ud83d", "\ude00 \ud800", "b"], thinking="\udc00")
    async with open_client([reply], api=api) as (client, endpoint):
        reply = await client.complete(Request("m", [Message("user", (Text("caf\udce9"),))]), deltas.append)
    assert reply.message.text == "".join(delta.text for delta in deltas if delta.kind == "text") == "a😀 \ufffdb"
    assert "\\ud" not in repr(reply)
    assert "caf\ufffd" in endpoint.bodies[0].decode()


@pytest.mark.parametrize("clean", [True, False])
async def test_truncated_stream_raises_retryable_error(api, clean):
    with pytest.raises(ModelError, match="truncated") as exc_info:
        await fetch_reply(truncated_reply(call_reply("f", {"n": 1}), clean=clean), api=api)
    assert exc_info.value.retryable
    assert exc_info.value.usage == (Usage(10, 1) if api == "messages" else None)


async def test_stream_truncated_inside_event_raises_error(api):
    with pytest.raises(ModelError, match="truncated"):
        await fetch_reply(RawResponse([b'data: {"type": "mess']), api=api)


async def test_reply_completes_if_response_stays_open(api, monkeypatch):
    monkeypatch.setattr(base, "DRAIN_TIMEOUT", 0.01)
    chunks = encode_events(*EVENTS[api](text_reply("Hi"), []))
    reply = await fetch_reply(RawResponse(chunks, termination="hang"), api=api)
    assert reply.message.text == "Hi"


async def test_non_streaming_json_response_is_parsed(api):
    function = {"name": "f", "arguments": '{"n": 1}'}
    message = {"content": "Hi", "tool_calls": [{"id": "a", "function": function}]}
    response_body = {
        "chat": {"choices": [{"message": message}], "usage": {"prompt_tokens": 10, "completion_tokens": 5}},
        "messages": {
            "content": [
                {"type": "text", "text": "Hi"},
                {"type": "tool_use", "id": "a", "name": "f", "input": {"n": 1}},
            ],
            "usage": {"input_tokens": 10, "output_tokens": 5},
        },
        "responses": list(EVENTS["responses"](call_reply("f", {"n": 1}, text="Hi"), ["a"]))[-1]["response"],
    }[api]
    reply = await fetch_reply(RawResponse([json.dumps(response_body, indent=1).encode()], headers={}), api=api)
    assert reply.message.blocks == (Text("Hi"), ToolUse("a", "f", {"n": 1}))
    assert (reply.stop, reply.usage) == ("tool_use", Usage(10, 5))


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (RawResponse([b"<html>\n<title>Welcome</title>"]), "is not a model API: <html> <title>Welcome"),
        (RawResponse([b'{"error": {"message": "Busy"}}']), "Busy"),
        (RawResponse([b'[{"error": {"message": "Busy"}}]']), "Busy"),
        (build_stream({"type": "error", "error": {"message": "Busy"}}), "Busy"),
        (build_stream("[1]"), "malformed reply"),
        (build_stream("nonsense"), "malformed reply"),
        (build_stream("[" * 50_000), "malformed reply"),
        (RawResponse([]), "truncated"),
    ],
)
async def test_invalid_http_200_body_raises_error(api, reply, expected):
    with pytest.raises(ModelError, match=expected):
        await fetch_reply(reply, api=api)


async def test_stream_over_size_limit_raises_error(api, monkeypatch):
    monkeypatch.setattr(base, "MAX_STREAM_BYTES", 1 << 20)
    with pytest.raises(ModelError, match="more than 1 MB") as exc_info:
        await fetch_reply(RawResponse(repeat(b"x" * 50_000)), api=api)
    assert not exc_info.value.retryable


async def test_consecutive_requests_share_byte_prefix(api):
    async with open_client([call_reply("f", thinking="Hm"), "Done"], api=api) as (client, endpoint):
        first_reply = await client.complete(Request("m", [USER_MESSAGE], 900, "Be brief.", TOOLS, effort="high"))
        history = [
            USER_MESSAGE,
            first_reply.message,
            Message("tool", (ToolResult(first_reply.message.calls[0].id, "ok"),)),
        ]
        await client.complete(Request("m", history, 800, "Be brief.", TOOLS, effort="low"))
    first_body, second_body = endpoint.bodies
    shared_prefix = first_body[: first_body.rindex(b"],")]
    assert second_body.startswith(shared_prefix)
    assert all(text in shared_prefix for text in (b"Be brief.", b"Does it.", b"Hello"))
    assert endpoint.connections == 1


async def test_message_encoding_is_cached_per_model_settings(api):
    message = Message("user", (Text("See"), PIXEL_IMAGE))
    for vision in (True, False, True):
        async with open_client(["Hi"], api=api, vision=vision) as (client, endpoint):
            await client.complete(Request("m", [message]))
        request_body = endpoint.bodies[0].decode()
        assert (PIXEL_IMAGE.data in request_body, "does not support images" in request_body) == (vision, not vision)
    assert len(message.encoded) == 2


async def test_reasoning_is_not_sent_to_other_model(api):
    _, body = await replay_reply(text_reply("Hi", thinking="private"), "other", api=api)
    assert "private" not in json.dumps(body)
