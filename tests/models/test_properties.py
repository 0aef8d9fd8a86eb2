import json
from codecs import BOM_UTF8
from functools import cache

import anyio
import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from doorkeep.config.models import ModelSettings
from doorkeep.errors import ModelError
from doorkeep.messages import Image, Message, Text, Thinking, ToolResult, ToolUse, Usage
from doorkeep.models.client import Request
from doorkeep.models.lookup import _create_adapter
from doorkeep.models.providers import apply_provider_defaults
from support.clients import APIS, USER_MESSAGE
from support.streams import EVENTS, Call, Turn, encode_events
from support.strict import MODELS, PIXEL_IMAGE, check_request

text_values = st.text('ab \n\r"\\:é€😀\u2028\x85', max_size=6)
edge_case_strings = st.text(st.sampled_from("a. \n/é\x00\ud800"), max_size=5)
arguments = st.dictionaries(
    text_values, st.none() | st.integers() | text_values | st.lists(text_values, max_size=2), max_size=2
)
turns = st.builds(Turn, text_values, st.lists(st.builds(Call, st.just("f"), arguments), max_size=2), text_values)


@cache
def get_adapter(provider, **entry):
    """Return an adapter that never connects to `base_url`, because a socket would not preserve chunk boundaries."""
    return _create_adapter(apply_provider_defaults(ModelSettings(base_url="http://127.0.0.1/v1", **entry), provider))


def parse_reply(api, chunks):
    async def generate_chunks():
        for chunk in chunks:
            yield chunk

    async def post_body(_):
        return httpx2.Response(200, content=generate_chunks())

    adapter = get_adapter("openai-compatible", api=api)
    adapter.api_client.post_body = post_body
    adapter.api_client.transport.release_response = httpx2.Response.aclose
    return anyio.run(adapter.complete, Request("m", [USER_MESSAGE]))


@pytest.mark.parametrize("api", APIS)
@settings(max_examples=60)
@given(turns, st.sampled_from([b"\n", b"\r\n", b"\r"]), st.booleans(), st.lists(st.integers(1, 300), min_size=1))
def test_reply_is_independent_of_chunk_boundaries(api, turn, newline, is_multiline, chunk_sizes):
    events = EVENTS[api](turn, ["a", "b"][: len(turn.calls)])
    payloads = []
    for event in events:
        payload = event if event == "[DONE]" else json.dumps(event, ensure_ascii=False, indent=is_multiline or None)
        payloads.append(payload.replace("\n", "\ndata:"))
    body = BOM_UTF8 + b": ping\n\n".join(encode_events(*payloads))
    body = body.replace(b"\n", newline)
    remaining_bytes = body
    chunks = []
    while remaining_bytes:
        size = chunk_sizes[len(chunks) % len(chunk_sizes)]
        chunks.append(remaining_bytes[:size])
        remaining_bytes = remaining_bytes[size:]
    reply = parse_reply(api, chunks)
    assert reply == parse_reply(api, [body])
    assert (reply.message.text, reply.usage) == (turn.text, Usage(10, 5))
    assert [tool_use.arguments for tool_use in reply.message.calls] == [call.arguments for call in turn.calls]


def iterate_json_locations(value):
    """Yield every (container, key) pair in a JSON value."""
    if not isinstance(value, dict | list):
        return
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        yield from iterate_json_locations(value[key])


@pytest.mark.parametrize("api", APIS)
def test_wrong_value_type_yields_valid_reply_or_model_error(api):
    turn = Turn(["Hi"], (Call("f", "{}"),), "H")
    events = json.loads(json.dumps(list(EVENTS[api](turn, ["a"]))))
    outcomes = set()
    for container, key in list(iterate_json_locations(events)):
        original = container[key]
        for replacement in (None, 7, "x", [{}], {"x": 1}):
            container[key] = replacement
            try:
                reply = parse_reply(api, encode_events(*map(json.dumps, events)))
            except ModelError:
                outcomes.add("error")
            else:
                outcomes.add("reply")
                assert json.loads(get_adapter("openai-compatible", api=api).build_body(Request("m", [reply.message])))
        container[key] = original
    assert outcomes == {"error", "reply"}


@st.composite
def generate_history(draw):
    """Generate a history. The author "self" is a placeholder for the model under test."""
    images = st.sampled_from([PIXEL_IMAGE, Image("image/svg+xml", "PHN2Zy8+")])
    user_messages = st.builds(
        Message, st.just("user"), st.lists(st.builds(Text, edge_case_strings) | images, max_size=2).map(tuple)
    )
    history = [draw(user_messages)]
    for step in range(draw(st.integers(0, 4))):
        is_same_author = draw(st.booleans())
        blocks = []
        for block_index, kind in enumerate(draw(st.lists(st.sampled_from(["text", "thinking", "call"]), max_size=4))):
            if kind == "call":
                call_id = (
                    draw(st.sampled_from(["call_", "functions.f:", "x" * 70, "é", "abcdefg"])) + f"{step}{block_index}"
                )
                opaque = {} if is_same_author else {"extra_content": {"FOREIGN": 1}}
                blocks.append(ToolUse(call_id, draw(edge_case_strings), draw(arguments), opaque=opaque))
            elif kind == "text":
                blocks.append(Text(draw(edge_case_strings)))
            elif is_same_author:
                item = {"type": "reasoning", "encrypted_content": "signed:Hm"}
                blocks.append(Thinking("Hm", draw(st.sampled_from([{}, {"signature": "signed:Hm"}, {"item": item}]))))
            else:
                blocks.append(
                    Thinking("FOREIGN", {"field": "reasoning", "signature": "FOREIGN", "item": {"FOREIGN": 1}})
                )
        history.append(Message("assistant", tuple(blocks), "self" if is_same_author else "other/model"))
        image_tuples = st.lists(images, max_size=2).map(tuple)
        results = [
            ToolResult(call.id, draw(edge_case_strings), draw(st.booleans()), draw(image_tuples))
            for call in history[-1].calls
        ]
        if results:
            history.append(Message("tool", tuple(results)))
        history += draw(st.lists(user_messages, max_size=2))
    return history


@settings(max_examples=120)
@given(generate_history(), st.booleans())
def test_any_history_encodes_to_valid_request_for_every_provider(history, vision):
    for provider, model in MODELS.items():
        messages = [
            Message(message.role, message.blocks, f"{provider}/{model}") if message.author == "self" else message
            for message in history
        ]
        body = get_adapter(provider, vision=vision).build_body(Request(model, messages, system="Be brief.")).decode()
        check_request(provider, json.loads(body))
        assert "FOREIGN" not in body
        assert vision or PIXEL_IMAGE.data not in body
