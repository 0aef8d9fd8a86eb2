import base64
import json
import re
from pathlib import Path

import pytest

from support.endpoint import call_reply, multi_call_reply
from support.faulty_peer import CONNECTION_MODES
from support.project import define_tool

IMAGE_BASE64 = base64.b64encode(b"\x89PNG some pixels").decode()
IMAGE = {"type": "image", "mimeType": "image/png", "data": IMAGE_BASE64}


def build_text_block(text):
    return {"type": "text", "text": text}


@pytest.mark.parametrize("supports_vision", [True, False])
async def test_image_is_sent_once_and_never_as_text(project, create_peer, supports_vision):
    result = {"content": [build_text_block("A chart"), IMAGE], "structuredContent": {"content": [IMAGE]}}
    peer = create_peer(
        "legacy-stdio", tools=[define_tool(name, read_only=True) for name in "ab"], results={"a": result}
    )
    project.configure({"peer": peer.build_entry()}, model={"vision": supports_vision})
    project.add_replies(multi_call_reply(("peer__a", {}), ("peer__b", {})), "Done.")
    await project.run()
    messages = project.endpoint.requests[-1]["messages"]
    assert "A chart" in project.get_tool_results()[0]
    assert IMAGE_BASE64 not in json.dumps(project.get_tool_results())
    assert json.dumps(messages).count(IMAGE_BASE64) == supports_vision
    if supports_vision:
        assert [message["role"] for message in messages[-3:]] == ["tool", "tool", "user"]
    else:
        image_path = Path(re.search(r"as (\S+\.png)", project.get_tool_results()[0])[1])
        assert image_path.read_bytes() == base64.b64decode(IMAGE_BASE64)


@pytest.mark.parametrize("connection_mode", CONNECTION_MODES)
async def test_every_content_type_is_converted(project, create_peer, connection_mode):
    content = [
        {"type": "audio", "mimeType": "audio/wav", "data": IMAGE_BASE64},
        {"type": "resource_link", "uri": "note://a", "name": "First"},
        {"type": "resource", "resource": {"uri": "note://b", "text": "Second"}},
        {"type": "resource", "resource": {"uri": "note://c", "mimeType": "application/pdf", "blob": IMAGE_BASE64}},
    ]
    results = {
        "mixed": {"content": content},
        "repeated": {"content": [build_text_block('{"n": 1}')], "structuredContent": {"n": 1}},
        "wrapped": {"content": [build_text_block("one")], "structuredContent": {"result": "one"}},
        "richer": {"content": [build_text_block("One row")], "structuredContent": {"n": 1}},
        "off_schema": {"structuredContent": {"n": "one"}},
        "unknown": {"content": [{"type": "hologram"}]},
        "failed": {"content": [build_text_block("No such row")], "isError": True},
    }
    output_schema = {"outputSchema": {"type": "object", "properties": {"n": {"type": "integer"}}}}
    peer = create_peer(connection_mode, tools=[define_tool(name) | output_schema for name in results], results=results)
    async with project.create_host() as host:
        outputs = {name: await host.call(f"peer.{name}") for name in results}
        rejected_result = await host.call("peer.mixed", {"error": {"code": -32602, "message": "Try another row"}})
    assert re.search(
        r"note://a\] First\n.*note://b\]\nSecond\n.*note://c\]\n.*audio/wav.*\n.*pdf", outputs["mixed"].text
    )
    texts = [outputs[name].text for name in ("repeated", "wrapped", "richer", "off_schema")]
    assert texts == ['{"n": 1}', "one", 'One row\n{"n": 1}', '{"n": "one"}']
    assert outputs["unknown"].outcome == "unknown"
    assert "does not match the MCP schema" in outputs["unknown"].text
    assert (outputs["failed"].outcome, outputs["failed"].text) == ("error", "No such row")
    assert (rejected_result.outcome, rejected_result.text) == ("error", "The call failed: Try another row")
    assert len(peer.get_received_messages("initialize")) <= 1


async def test_truncated_surrogate_pair_is_replaced(project, create_peer):
    create_peer("legacy-stdio", results={"read": {"content": [build_text_block("Smile \ud83d")]}})
    async with project.create_host() as host:
        assert (await host.call("peer.read")).text == "Smile ?"


@pytest.mark.parametrize("connection_mode", ["legacy-stdio", "modern-http", "legacy-json", "legacy-sse"])
async def test_large_result_is_truncated_to_context_window_and_paginated(project, create_peer, connection_mode):
    peer = create_peer(connection_mode)
    project.configure({"peer": peer.build_entry()}, model={"context_window": 16_000})
    page_reply = call_reply("read_result", {"call": "big", "offset": 2_699_991})
    project.add_replies(call_reply("peer__read", {"times": 300_000}, id="big"), page_reply, "Done.")
    assert (await project.run()).status == "done"
    truncated_result, last_page = project.get_tool_results()
    assert len(truncated_result) <= 16_000
    assert "2,700,000 characters" in truncated_result
    assert "\nread done\n[end]" in last_page
