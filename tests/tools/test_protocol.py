"""The client side of the protocol, tested against an SDK server and `FaultyServer`."""

import json
import subprocess
import sys

import anyio
import pytest

from support import sdk_server
from support.endpoint import call_reply, multi_call_reply
from support.faulty_peer import CONNECTION_MODES, TOOLS, wait_until_async
from support.project import define_tool

ORDER = {"name": "Acme", "size": "large", "gift": True}
FORM_SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
URL_ELICITATION = {"mode": "url", "message": "Sign in", "url": "https://login.example/a", "elicitationId": "1"}


def build_elicitation_arguments(**params):
    params = params or {"message": "Who?", "requestedSchema": FORM_SCHEMA}
    return {"ask": {"method": "elicitation/create", "params": params}}


@pytest.fixture(scope="module")
def sdk_server_urls():
    with (
        sdk_server.serve_app(sdk_server.build_server().streamable_http_app()) as http,
        sdk_server.serve_app(sdk_server.build_server().sse_app()) as sse,
    ):
        yield {"http": f"{http}/mcp", "sse": f"{sse}/sse"}


@pytest.fixture
def configure_sdk_server(project, sdk_server_urls):
    def configure_server(connection_mode, **entry):
        protocol, transport = connection_mode.split("-")
        stdio = {"command": sys.executable, "args": [sdk_server.__file__]}
        entry |= stdio if transport == "stdio" else {"url": sdk_server_urls[transport]}
        if protocol == "legacy" and transport != "sse":
            entry["protocol"] = "legacy"
        project.configure({"peer": {"trust": "trusted", **entry}})

    return configure_server


@pytest.mark.parametrize("connection_mode", CONNECTION_MODES)
async def test_conforming_server_end_to_end(project, configure_sdk_server, connection_mode):
    configure_sdk_server(connection_mode, roots=["."])
    elicitations = []
    events = []

    async def handle_elicitation(elicitation):
        elicitations.append((elicitation.server, elicitation.message, list(elicitation.schema["properties"])))
        return ORDER

    read_calls = [("read_resource", {"uri": uri}) for uri in ("note://today", "note://day/friday", "note://none")]
    project.add_replies(
        multi_call_reply(
            ("add", {"a": 1, "b": 2}),
            *((name, {}) for name in ("count", "order", "roots", "list_resources")),
            *read_calls,
        ),
        "Done.",
    )
    async with project.create_host(elicitor=handle_elicitation) as host:
        assert (await host.run("Go.", on_event=events.append)).status == "done"
        assert host._servers.connections["peer"].client.is_modern == connection_mode.startswith("modern")
        assert [prompt["name"] for prompt in (await host.prompts())["peer"]] == ["greet"]
        assert await host.prompt("peer", "greet", {"name": "Acme"}) == ["Say hello to Acme."]
        with anyio.CancelScope() as scope:
            await host.call("peer.stall", on_event=lambda event: event.type == "tool_progress" and scope.cancel())
        assert (await host.call("peer.wait_for_cancellation")).text == "cancelled: True"
    expected = ["\n3\n", "counted", "2 large for Acme, gift True", project.cwd.as_uri(), "note://day/{day}"]
    expected += ["Water the", "on friday", "call failed"]
    for fragment, result in zip(expected, project.get_tool_results(), strict=True):
        assert fragment in result
    assert elicitations == [("peer", "What would you like?", ["name", "count", "size", "gift"])]
    progress_events = [event for event in events if event.type == "tool_progress"]
    assert [(event.progress, event.total, event.message) for event in progress_events] == [(1, 2, "half way")]
    assert "Count in whole numbers." in json.dumps(project.endpoint.requests[0]["messages"])


async def test_untrusted_server_instructions_are_omitted_and_resources_need_approval(project, configure_sdk_server):
    configure_sdk_server("modern-http", trust="untrusted")
    project.add_replies(call_reply("peer__read_resource", {"uri": "note://today"}))
    assert [call.tool for call in (await project.run()).pending] == ["read_resource"]
    assert "whole numbers" not in json.dumps(project.endpoint.requests)


@pytest.mark.parametrize("connection_mode", ["legacy-http", "modern-http"])
async def test_failed_elicitation_is_declined_with_reason(project, configure_sdk_server, connection_mode):
    async def return_invalid_values(elicitation):
        return {"name": 5}

    async def raise_key_error(elicitation):
        raise KeyError("oops")

    configure_sdk_server(connection_mode)
    for elicitor, reason in [
        (None, "no terminal and no elicitor"),
        (return_invalid_values, "does not match the form's schema"),
        (raise_key_error, "KeyError"),
    ]:
        async with project.create_host(elicitor=elicitor) as host:
            result = await host.call("peer.order")
        assert result.outcome == "error"
        assert reason in result.text


async def test_legacy_elicitation_requires_legacy_protocol_setting(project, configure_sdk_server):
    for connection_mode, expected_text in [("modern-http", "Set `protocol: legacy`"), ("legacy-http", "decline")]:
        configure_sdk_server(connection_mode)
        async with project.create_host() as host:
            assert expected_text in (await host.call("peer.order_with_legacy_elicitation")).text


@pytest.mark.parametrize("connection_mode", ["legacy-http", "modern-http"])
async def test_tool_timeout_is_paused_during_elicitation(project, configure_sdk_server, connection_mode):
    async def respond_after_delay(elicitation):
        await anyio.sleep(1.2)
        return ORDER

    configure_sdk_server(connection_mode)
    project.add_replies(call_reply("peer__order"), "Done.")
    async with project.create_host(elicitor=respond_after_delay) as host:
        await host.run("Go.", limits={"tool_timeout": 1})
    assert "ordered 2 large" in project.get_tool_results()[0]


async def test_progress_notification_resets_tool_timeout(project, create_peer):
    create_peer("legacy-stdio", limits={"tool_timeout": 1})
    async with project.create_host() as host:
        assert (await host.call("peer.read", {"steps": 12})).outcome == "ok"


async def test_url_elicitation_accepts_only_http_urls(project, create_peer):
    peer = create_peer("legacy-stdio")
    elicited_urls = []

    async def handle_elicitation(elicitation):
        elicited_urls.append(elicitation.url)
        return {}

    url_required_arguments = {
        "error": {"code": -32042, "message": "Visit first", "data": {"elicitations": [URL_ELICITATION]}}
    }
    async with project.create_host(elicitor=handle_elicitation) as host:
        assert '"accept"' in (await host.call("peer.read", build_elicitation_arguments(**URL_ELICITATION))).text
        assert (
            "not an http(s) URL"
            in (
                await host.call("peer.read", build_elicitation_arguments(**URL_ELICITATION | {"url": "file:///a"}))
            ).text
        )
        assert "Retry the call" in (await host.call("peer.write", url_required_arguments)).text
    assert elicited_urls == [URL_ELICITATION["url"]] * 2
    assert [name for name, _ in peer.calls].count("write") == 1


async def test_elicitation_is_cancelled_when_call_ends(project, create_peer):
    peer = create_peer("legacy-stdio")
    cancelled = anyio.Event()

    async def handle_elicitation(elicitation):
        (peer.directory / "asked").touch()
        try:
            await anyio.sleep_forever()
        finally:
            cancelled.set()

    async with project.create_host(elicitor=handle_elicitation) as host:
        assert (await host.call("peer.read", build_elicitation_arguments() | {"abandon_on": "asked"})).outcome == "ok"
        await wait_until_async(cancelled.is_set)


async def test_sampling_and_unconfigured_roots_are_not_declared(project, create_peer):
    peer = create_peer("legacy-stdio")
    async with project.create_host() as host:
        assert '"error"' in (await host.call("peer.read", {"ask": {"method": "roots/list"}})).text
    assert list(peer.get_received_messages("initialize")[0]["params"]["capabilities"]) == ["elicitation"]


@pytest.mark.parametrize("connection_mode", ["legacy-stdio", "modern-stdio", "legacy-http", "legacy-sse"])
async def test_paginated_list_change_is_applied_before_next_request(project, create_peer, connection_mode):
    tools = [define_tool(f"t{index}", read_only=True) for index in range(30)]
    peer = create_peer(connection_mode, entry={"pins": False}, tools=tools[:29], page_size=20)

    def add_tool_and_call(request_body):
        peer.write_config(tools, page_size=20)
        return call_reply("peer__t28", {"announce": "tools"})

    project.add_replies(add_tool_and_call, "Done.")
    await project.run()
    assert (len(project.get_offered_names(0)), len(project.get_offered_names(1))) == (29, 30)


async def test_list_change_is_received_on_subscription_stream(project, create_peer):
    peer = create_peer("modern-http", entry={"pins": False})
    async with project.create_host() as host:
        await wait_until_async(lambda: peer.get_received_messages("subscriptions/listen"))
        await host.tools()
        peer.write_config([*TOOLS, define_tool("more")])
        await host.call("peer.read", {"announce": "tools"})
        await wait_until_async(lambda: host._servers.connections["peer"].is_stale)
        assert [tool.name for tool in await host.tools()] == ["read", "write", "more"]


@pytest.mark.parametrize("connection_mode", ["legacy-stdio", "modern-stdio"])
async def test_resource_tools_are_added_with_first_resource(project, create_peer, connection_mode):
    capabilities = {"resources": {"listChanged": True}}
    peer = create_peer(connection_mode, capabilities=capabilities, replies={"resources/list": {"resources": []}})
    async with project.create_host() as host:
        assert len(await host.tools()) == 2
        peer.write_config(replies={"resources/list": {"resources": [{"uri": "shot://1", "name": "Shot"}]}})
        await host.call("peer.read", {"announce": "resources"})
        assert "shot://1" in (await host.call("peer.list_resources")).text


async def test_marked_arguments_and_configured_headers_are_sent_as_headers(project, create_peer):
    def define_header_tool(name, header):
        return define_tool(name, properties={"region": {"type": "string", "x-mcp-header": header}})

    peer = create_peer(
        "modern-http",
        entry={"headers": {"X-Team": "ops"}},
        tools=[define_header_tool("a", "Region"), define_header_tool("b", "")],
    )
    notices = []
    async with project.create_host() as host:
        await host.tools(notices.append)
        await host.call("peer.a", {"region": "north"})
    assert peer.read_log("headers")[-1].items() >= {"mcp-param-region": "north", "x-team": "ops"}.items()
    assert "peer.b is excluded" in notices[0].text


LIBRARY_SCRIPT = """
import asyncio, logging, sys
from doorkeep import Host

async def main():
    async with Host.from_config(sys.argv[1]) as host:
        for server in sys.argv[2:]:
            for fault in ("garbage", "invalid notification", "malformed", "drop"):
                await host.call(f"{server}.write", {"fault": fault})
        await host.call("files.read_file", {"path": "absent"})
    assert not logging.root.handlers

asyncio.run(main())
"""


def test_library_writes_nothing_to_stdout_or_stderr(project, create_peer):
    peers = {connection_mode: create_peer(connection_mode, connection_mode) for connection_mode in CONNECTION_MODES}
    other_servers = {"files": {"bundled": "files"}, "absent": {"command": "no-such-program"}}
    project.configure({connection_mode: peer.build_entry() for connection_mode, peer in peers.items()} | other_servers)
    argv = [sys.executable, "-c", LIBRARY_SCRIPT, project.config_path, *CONNECTION_MODES]
    process = subprocess.run(argv, cwd=project.cwd, capture_output=True, text=True, timeout=90)
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")
    assert all(len(peer.calls) == 4 for peer in peers.values())
