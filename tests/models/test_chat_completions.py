import json

import pytest

from doorkeep.errors import ModelError
from doorkeep.messages import Message, ToolResult, ToolSpec, ToolUse, Usage
from doorkeep.models.client import Request
from support.clients import USER_MESSAGE, build_stream, capture_request_body, fetch_reply, replay_reply
from support.endpoint import RawResponse, call_reply, text_reply
from support.streams import build_chunk
from support.strict import PIXEL_IMAGE

ARGS_1 = '{"n":1}'
ARGS_2 = '{"n":2}'


def build_call_chunk(index=None, call_id=None, name=None, arguments=None):
    fragment = {"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}
    return build_chunk(tool_calls=[{key: value for key, value in fragment.items() if value is not None}])


CALL_STREAM_CASES = {
    "no index": (
        [
            build_call_chunk(None, "a", "f", '{"n"'),
            build_call_chunk(None, "b", "g", '{"n"'),
            build_call_chunk(arguments=":2}"),
            build_call_chunk(None, "a", "", ":1}"),
        ],
        [("a", "f", 1), ("b", "g", 2)],
    ),
    "no index or id": (
        [build_call_chunk(None, "", "f", ARGS_1), build_call_chunk(None, "", "f", ARGS_2)],
        [("", "f", 1), ("", "f", 2)],
    ),
    "index always 0": (
        [build_call_chunk(0, "a", "f", ARGS_1), build_call_chunk(0, "b", "f", ARGS_2)],
        [("a", "f", 1), ("b", "f", 2)],
    ),
    "id changes": (
        [build_call_chunk(0, "a", "f", ""), build_call_chunk(0, "b", "", '{"n"'), build_call_chunk(0, "c", "", ":1}")],
        [("a", "f", 1)],
    ),
    "index from 1, interleaved": (
        [
            build_call_chunk(1, "a", "f"),
            build_call_chunk(2, "b", "g"),
            build_call_chunk(1, arguments=ARGS_1),
            build_call_chunk(2, arguments=ARGS_2),
        ],
        [("a", "f", 1), ("b", "g", 2)],
    ),
    "id missing or null": (
        [build_call_chunk(0, None, "f", ARGS_1), build_call_chunk(1, "null", "f", ARGS_1)],
        [("", "f", 1), ("", "f", 1)],
    ),
    "one call twice": ([build_call_chunk(0, "a", "f", ARGS_1), build_call_chunk(1, "a", "f", ARGS_1)], [("a", "f", 1)]),
    "duplicate adds arguments": (
        [build_call_chunk(0, "a", "f"), build_call_chunk(1, "a", "f", ARGS_1)],
        [("a", "f", 1)],
    ),
    "one call across indexes": (
        [build_call_chunk(0, "a", "f", '{"n"'), build_call_chunk(1, "a", None, ":1}")],
        [("a", "f", 1)],
    ),
    "one id for two calls": (
        [build_call_chunk(0, "a", "f", ARGS_1), build_call_chunk(1, "a", "f", ARGS_2)],
        [("a", "f", 1), ("", "f", 2)],
    ),
    "name repeated": (
        [build_call_chunk(0, "a", "f", '{"n"'), build_call_chunk(0, "a", "f", ":1"), build_call_chunk(0, "", "", "}")],
        [("a", "f", 1)],
    ),
    "name in second fragment": ([build_call_chunk(0, "a"), build_call_chunk(0, None, "f", ARGS_1)], [("a", "f", 1)]),
    "arguments as an object": ([build_call_chunk(0, "a", "f", {"n": 1})], [("a", "f", 1)]),
    "an empty fragment": ([build_call_chunk(0, "a", "f", ARGS_1), build_call_chunk(1)], [("a", "f", 1)]),
    "early finish reason": (
        [build_call_chunk(0, "a", "f", '{"n"'), build_chunk("stop"), build_call_chunk(0, arguments=":1}")],
        [("a", "f", 1)],
    ),
    "no choices": ([{"choices": []}, {"choices": None}, build_call_chunk(0, "a", "f", ARGS_1), {}], [("a", "f", 1)]),
}


@pytest.mark.parametrize(("events", "expected"), CALL_STREAM_CASES.values(), ids=CALL_STREAM_CASES)
async def test_call_fragments_are_assembled(events, expected):
    reply = await fetch_reply(build_stream(*events, build_chunk("stop"), "[DONE]"))
    assert reply.message.calls == [ToolUse(call_id, name, {"n": value}) for call_id, name, value in expected]
    assert reply.stop == "tool_use"


async def test_missing_finish_reason_is_truncation_unless_configured():
    events = build_stream(build_chunk(content="Hi"), "[DONE]")
    with pytest.raises(ModelError, match="truncated"):
        await fetch_reply(events)
    assert (await fetch_reply(events, sends_finish_reason=False)).stop == "end"
    with pytest.raises(ModelError, match="truncated"):
        await fetch_reply(build_stream(build_chunk(content="Hi")), sends_finish_reason=False)


@pytest.mark.parametrize(
    ("events", "stop"),
    [
        ([build_chunk("sensitive")], "refusal"),
        ([build_chunk(refusal="No."), build_chunk("stop")], "refusal"),
        ([build_chunk("length"), build_chunk("stop")], "max_tokens"),
        ([build_chunk("eos_token")], "end"),
    ],
)
async def test_finish_reason_mapping(events, stop):
    assert (await fetch_reply(build_stream(*events))).stop == stop


TOKEN_COUNTS = {"prompt_tokens": 100, "completion_tokens": 20}
TOKEN_DETAILS = {
    "prompt_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 10},
    "completion_tokens_details": {"reasoning_tokens": 5},
}


@pytest.mark.parametrize(
    ("events", "usage"),
    [
        ([], None),
        ([{"usage": {"prompt_tokens": 100, "completion_tokens": 1}}, {"usage": TOKEN_COUNTS}], Usage(100, 20)),
        ([{"choices": [{"usage": TOKEN_COUNTS}]}], Usage(100, 20)),
        ([{"x_groq": None}, {"x_groq": {"usage": TOKEN_COUNTS}}], Usage(100, 20)),
        ([{"usage": TOKEN_COUNTS | TOKEN_DETAILS}], Usage(100, 20, 60, 10, 5)),
        ([{"usage": TOKEN_COUNTS | {"prompt_cache_hit_tokens": 64}}], Usage(100, 20, 64)),
        ([{"usage": TOKEN_COUNTS | {"total_tokens": 150}}], Usage(100, 50, reasoning_tokens=30)),
        ([{"usage": {"prompt_tokens": -5, "completion_tokens": float("nan")}}], None),
    ],
)
async def test_usage_parsing(events, usage):
    assert (await fetch_reply(build_stream(build_chunk("stop", content="Hi"), *events))).usage == usage


@pytest.mark.parametrize(
    ("fields", "cost"),
    [
        ({"cost": 0.5, "cost_details": {"upstream_inference_cost": 2}}, 0.5),
        ({"cost": 0.5, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}}, 2.5),
        ({"cost": -1}, None),
        ({"cost": {"total": 1}}, None),
    ],
)
async def test_provider_reported_cost_parsing(fields, cost):
    assert (await fetch_reply(text_reply("Hi", usage=TOKEN_COUNTS | fields))).cost == cost


async def test_reasoning_is_resent_once_in_original_field():
    events = [build_chunk(reasoning_content="A", reasoning="A"), build_chunk(reasoning_content="", reasoning="B")]
    _, body = await replay_reply(build_stream(*events, build_chunk("stop", content="Hi")))
    assert body["messages"][1] == {"role": "assistant", "content": "Hi", "reasoning_content": "AB"}


async def test_reasoning_details_are_merged_unless_encrypted():
    text = {"type": "reasoning.text", "index": 0}
    encrypted_details = [{"type": "reasoning.encrypted", "index": 0, "data": data} for data in "xy"]
    details = [
        text | {"text": "A", "signature": ""},
        text | {"text": "B"},
        text | {"signature": "s"},
        *encrypted_details,
    ]
    _, body = await replay_reply(
        build_stream(
            *(build_chunk(reasoning_details=[detail]) for detail in details), build_chunk("stop", content="Hi")
        )
    )
    assert body["messages"][1]["reasoning_details"] == [text | {"text": "AB", "signature": "s"}, *encrypted_details]


@pytest.mark.parametrize(("model", "expected"), [("m", {"sig": [1]}), ("other", None)])
async def test_opaque_call_field_is_resent_only_to_same_model(model, expected):
    _, body = await replay_reply(call_reply("f", extra={"extra_content": {"sig": [1]}}), model)
    assert body["messages"][1]["tool_calls"][0].get("extra_content") == expected


async def test_images_are_sent_after_last_tool_result():
    assistant_message = Message("assistant", (ToolUse("a", "f", {}), ToolUse("b", "f", {})))
    results = Message(
        "tool", (ToolResult("a", "Shot.", images=(PIXEL_IMAGE,)), ToolResult("b", "Gone.", is_error=True))
    )
    body = await capture_request_body(Request("m", [USER_MESSAGE, assistant_message, results]), vision=True)
    first_result, second_result, image_message = body["messages"][2:]
    assert (first_result["content"], second_result["content"], image_message["role"]) == (
        "Shot.",
        "Error: Gone.",
        "user",
    )
    assert image_message["content"][1]["image_url"]["url"] == f"data:image/png;base64,{PIXEL_IMAGE.data}"


@pytest.mark.parametrize(
    ("provider", "options", "expected"),
    [
        ("ollama", {}, {}),
        ("ollama", {"effort": "low", "seed": 0}, {"reasoning_effort": "low", "seed": 0}),
        ("openrouter", {"effort": "low"}, {"reasoning": {"effort": "low"}}),
        ("openrouter", {"effort": "low", "thinking_budget": 9}, {"reasoning": {"max_tokens": 9}}),
        ("deepseek", {"effort": "none"}, {"thinking": {"type": "disabled"}}),
        (
            "glm",
            {"effort": "xhigh"},
            {"thinking": {"type": "enabled", "clear_thinking": False}, "reasoning_effort": "max"},
        ),
        ("mistral", {"seed": 1, "temperature": 0}, {"random_seed": 1, "temperature": 0}),
        ("groq", {"max_output_tokens": 5}, {"max_completion_tokens": 5}),
    ],
)
async def test_request_options_per_provider(provider, options, expected):
    body = await capture_request_body(Request("m", [USER_MESSAGE], **options), provider=provider)
    common_fields = ("model", "messages", "stream", "stream_options", "cache_control", "tool_stream")
    assert {key: value for key, value in body.items() if key not in common_fields} == expected


async def test_tool_choices_omit_and_efforts_overrides_apply():
    overrides = {"provider": "openrouter", "tool_choices": ["auto"], "omit": ["seed"], "efforts": {"none": "low"}}
    tools = [ToolSpec("f", "", {"type": "object"})]
    for choice, expects_tools in (("required", True), ("none", False)):
        body = await capture_request_body(
            Request("m", [USER_MESSAGE], tools=tools, tool_choice=choice, effort="none", seed=1), **overrides
        )
        assert ("tools" in body, body["reasoning"]) == (expects_tools, {"effort": "low"})
        assert not body.keys() & {"seed", "tool_choice"}


async def test_response_schema_uses_configured_format():
    request = Request("m", [USER_MESSAGE], response_schema={"type": "object", "title": "Verdict"})
    assert (await capture_request_body(request))["response_format"]["json_schema"]["schema"] == request.response_schema
    body = await capture_request_body(request, provider="deepseek")
    assert body["response_format"] == {"type": "json_object"}
    assert "Verdict" in body["messages"][-1]["content"]


async def test_non_streaming_calls_are_not_merged():
    tool_calls = [{"function": {"name": "f", "arguments": ""}}] * 2
    body = json.dumps({"choices": [{"message": {"tool_calls": tool_calls}}]}).encode()
    reply = await fetch_reply(RawResponse([body]))
    assert len(reply.message.calls) == 2
