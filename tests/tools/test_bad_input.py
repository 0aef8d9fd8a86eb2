"""Invalid server output. Each test asserts the cause in the error message, which rules out a timeout."""

import pytest

from support.endpoint import call_reply


@pytest.mark.parametrize("connection_mode", ["legacy-stdio", "modern-http", "legacy-json", "legacy-sse"])
async def test_oversized_or_malformed_response_fails_only_its_call(project, create_peer, connection_mode):
    peer = create_peer(connection_mode, limits={"tool_timeout": 30})
    async with project.create_host() as host:
        assert "over 64 MB" in (await host.call("peer.read", {"fault": "oversized"})).text
        assert "cannot be parsed" in (await host.call("peer.write", {"fault": "malformed"})).text
        assert (await host.call("peer.read")).outcome == "ok"
    assert len(peer.calls) == 3


@pytest.mark.parametrize("connection_mode", ["legacy-stdio", "modern-stdio", "legacy-sse"])
async def test_non_jsonrpc_lines_are_skipped(project, create_peer, connection_mode):
    create_peer(connection_mode)
    async with project.create_host() as host:
        assert (await host.call("peer.write", {"fault": "garbage"})).text == "write done"


@pytest.mark.parametrize(
    ("connection_mode", "server_config", "cause"),
    [
        ("legacy-stdio", {"endless": {"items": 1, "padding": 0, "step": 1}}, "does not end"),
        ("modern-stdio", {"endless": {"items": 5000, "padding": 0, "step": 1}}, "does not end"),
        ("legacy-stdio", {"endless": {"items": 1, "padding": 2**24, "step": 1}}, "does not end"),
        ("modern-http", {"endless": {"items": 1, "padding": 0, "step": 0}}, "does not end"),
        ("legacy-stdio", {"nested": 400}, "more than 64 levels"),
        ("legacy-stdio", {"nested": 100_000}, "nested too deeply"),
        ("legacy-http", {"nested": 100_000}, "nested too deeply"),
        ("legacy-sse", {"nested": 100_000}, "nested too deeply"),
    ],
)
async def test_unbounded_or_deeply_nested_listing_fails_only_its_server(
    project, create_peer, connection_mode, server_config, cause
):
    create_peer("legacy-stdio", "good")
    peer = create_peer(connection_mode, **server_config)
    notices = []
    async with project.create_host() as host:
        assert {tool.server for tool in await host.tools(notices.append)} == {"good"}
    assert cause in notices[-1].text
    max_page_count = 1000 if server_config == {"endless": {"items": 1, "padding": 0, "step": 1}} else 5
    assert len(peer.get_received_messages("tools/list")) <= max_page_count


@pytest.mark.parametrize("connection_mode", ["legacy-stdio", "modern-http", "legacy-json"])
async def test_read_with_oversized_response_is_not_retried(project, create_peer, connection_mode):
    peer = create_peer(connection_mode, limits={"tool_timeout": 30})
    project.add_replies(call_reply("peer__read", {"fault": "oversized"}), "Done.")
    await project.run()
    assert "over 64 MB" in project.get_tool_results()[0]
    assert len(peer.calls) == 1
