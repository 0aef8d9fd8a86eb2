import pytest

from doorkeep.errors import ModelError
from doorkeep.messages import Message, ToolResult, ToolSpec, ToolUse, Usage
from doorkeep.models.client import Request
from support.clients import USER_MESSAGE, build_stream, capture_request_body, fetch_reply, open_client, replay_reply
from support.endpoint import call_reply, error_reply, text_reply
from support.strict import PIXEL_IMAGE

ADAPTIVE_THINKING = {"type": "adaptive", "display": "summarized"}
END_EVENTS = ({"type": "message_delta", "delta": {"stop_reason": "end_turn"}}, {"type": "message_stop"})


def build_start_event(index, **block):
    return {"type": "content_block_start", "index": index, "content_block": block}


def build_delta_event(index, **fields):
    return {"type": "content_block_delta", "index": index, "delta": fields}


def build_budget_thinking(tokens):
    return {"type": "enabled", "budget_tokens": tokens}


@pytest.mark.parametrize(
    ("model", "options", "thinking", "effort"),
    [
        ("claude-opus-5-5", {}, None, None),
        ("claude-opus-5-5", {"effort": "xhigh"}, ADAPTIVE_THINKING, "xhigh"),
        ("claude-opus-5-5", {"thinking_budget": 2000}, ADAPTIVE_THINKING, None),
        ("claude-opus-5-5", {"effort": "none"}, None, "low"),
        ("claude-fable-5", {"effort": "none"}, None, "low"),
        ("claude-sonnet-5-5", {"effort": "none"}, {"type": "between_tools"}, None),
        ("claude-haiku-5-5", {"effort": "none"}, {"type": "disabled"}, None),
        ("claude-opus-4-6", {"effort": "xhigh"}, ADAPTIVE_THINKING, "high"),
        ("claude-opus-4-6", {"thinking_budget": 10}, build_budget_thinking(1024), None),
        ("claude-sonnet-4-20250514", {"effort": "low"}, build_budget_thinking(2048), None),
        ("claude-3-7-sonnet-latest", {"thinking_budget": 20_000}, build_budget_thinking(20_000), None),
        ("claude-haiku-4-5", {"thinking_budget": 9000, "max_output_tokens": 4000}, build_budget_thinking(2000), None),
        ("claude-haiku-4-5", {"effort": "high", "max_output_tokens": 500}, None, None),
    ],
)
async def test_thinking_parameters_match_model_version(model, options, thinking, effort):
    body = await capture_request_body(Request(model, [USER_MESSAGE], **options), provider="anthropic")
    assert (body.get("thinking"), body.get("output_config", {}).get("effort")) == (thinking, effort)
    assert body["max_tokens"] > (thinking or {}).get("budget_tokens", 0)
    assert body["cache_control"] == {"type": "ephemeral"}


@pytest.mark.parametrize(
    ("model", "effort", "expected"),
    [("claude-haiku-4-5", None, {"type": "any"}), ("claude-haiku-4-5", "low", None), ("claude-opus-5-5", None, None)],
)
async def test_required_tool_choice_is_sent_only_if_supported(model, effort, expected):
    request = Request(model, [USER_MESSAGE], tools=[ToolSpec("f", "", {})], tool_choice="required", effort=effort)
    assert (await capture_request_body(request, api="messages")).get("tool_choice") == expected


async def test_thinking_blocks_are_resent_unchanged_and_in_order():
    events = [
        build_start_event(0, type="thinking", thinking="", signature=""),
        build_delta_event(0, type="signature_delta", signature="sig"),
        build_start_event(1, type="redacted_thinking", data="sealed"),
        build_start_event(2, type="text", text=""),
        build_start_event(3, type="tool_use", id="a", name="f", input={}),
        build_delta_event(3, type="input_json_delta", partial_json='{"n":1}'),
        build_delta_event(2, type="text_delta", text="Hi"),
        build_start_event(4, type="server_tool_use", id="b", name="search", input={}),
        build_delta_event(4, type="input_json_delta", partial_json="{}"),
    ]
    _, body = await replay_reply(build_stream(*events, *END_EVENTS), api="messages")
    assert body["messages"][1]["content"][:2] == [
        {"type": "thinking", "thinking": "", "signature": "sig"},
        {"type": "redacted_thinking", "data": "sealed"},
    ]
    assert body["messages"][1]["content"][2:] == [
        {"type": "text", "text": "Hi"},
        {"type": "tool_use", "id": "a", "name": "f", "input": {"n": 1}},
    ]


async def test_thinking_binding_error_enables_drop_block():
    binding_error = error_reply(400, "messages.1.content.0: The block is bound to a different conversation.")
    replies = [binding_error, "One", "Two", binding_error, binding_error]
    async with open_client(replies, api="messages", headers={"Anthropic-Beta": "mine"}) as (client, endpoint):
        request = Request("claude-opus-5-5", [USER_MESSAGE])
        assert [(await client.complete(request)).message.text for _ in range(2)] == ["One", "Two"]
        with pytest.raises(ModelError, match="bound to"):
            await client.complete(request)
    expected_thinking = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    assert [body.get("thinking") for body in endpoint.requests] == [None, *[expected_thinking] * 4]
    assert endpoint.headers[-1]["anthropic-beta"] == "mine,thinking-binding-controls-2026-08-01"


async def test_input_tokens_include_cached_tokens():
    usage = {"input_tokens": 5, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 10, "output_tokens": 9}
    assert (await fetch_reply(text_reply("Hi", usage=usage), api="messages")).usage == Usage(75, 9, 60, 10)


@pytest.mark.parametrize(("reason", "stop"), [("pause_turn", "pause"), ("model_context_window_exceeded", "max_tokens")])
async def test_stop_reason_mapping(reason, stop):
    assert (await fetch_reply(text_reply("Hi", finish=reason), api="messages")).stop == stop


async def test_schema_enforcement_failure_sets_call_fault():
    reply = await fetch_reply(call_reply("f", {"n": 1}, finish="schema_enforcement_failed"), api="messages")
    assert "schema" in reply.message.calls[0].fault


async def test_images_are_sent_inside_tool_result():
    history = [
        USER_MESSAGE,
        Message("assistant", (ToolUse("a", "f", {}),)),
        Message("tool", (ToolResult("a", "", True, (PIXEL_IMAGE,)),)),
    ]
    [result] = (await capture_request_body(Request("m", history), provider="anthropic"))["messages"][2]["content"]
    assert result["is_error"]
    assert [block["source"]["data"] for block in result["content"]] == [PIXEL_IMAGE.data]


async def test_unenforceable_schema_falls_back_to_system_prompt():
    schema = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}}
    body = await capture_request_body(Request("m", [USER_MESSAGE], response_schema=schema), api="messages")
    assert "minimum" not in body["output_config"]["format"]["schema"]["properties"]["n"]
    assert schema["properties"]["n"]["minimum"] == 1
    for unenforceable_fields in ({"properties": {"free": {}}}, {"properties": {"free": True}}, {"description": "free"}):
        body = await capture_request_body(
            Request("m", [USER_MESSAGE], response_schema={"type": "object", **unenforceable_fields}), api="messages"
        )
        assert "output_config" not in body
        assert "free" in body["system"]


async def test_stop_field_is_renamed_to_stop_sequences():
    assert (await capture_request_body(Request("m", [USER_MESSAGE]), api="messages", body={"stop": ["x"]}))[
        "stop_sequences"
    ] == ["x"]
