"""A slow server delays only the runs that use it, and `model_timeout` does not limit a streaming reply."""

import asyncio
import json
import time

import anyio
import pytest

from doorkeep.events import Notice
from support.endpoint import RawResponse, call_reply, text_reply
from support.faulty_peer import Peer, wait_until_async


def encode_chunk(delta, finish_reason=None):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return f"data: {json.dumps({'choices': [choice]})}\n\n".encode()


async def test_model_timeout_does_not_limit_streaming_reply(project):
    def generate_chunks():
        for _ in range(15):
            time.sleep(0.1)
            yield encode_chunk({"content": "x"})
        yield encode_chunk({}, "stop") + b"data: [DONE]\n\n"

    project.configure({}, limits={"model_timeout": 1})
    project.add_replies(RawResponse(generate_chunks()))
    assert (await project.run()).output == "x" * 15


async def test_self_hosted_model_gets_extra_time_for_long_prompt(project):
    project.configure({}, limits={"model_timeout": 0.2})
    project.add_replies(text_reply("Done.", delay=0.6), text_reply("Late.", delay=30))
    assert (await project.run("word " * 20_000)).output == "Done."
    assert (await project.run("Short.")).status == "limit"


async def test_session_limit_hint_names_existing_option(project):
    project.configure_trusted()
    project.endpoint.replies = lambda request: call_reply("probe__read")
    result = await project.run(limits={"max_repeats": 2})
    assert result.status == "limit"
    assert "--max-repeats" not in result.error
    assert "limits=" in result.error


@pytest.mark.parametrize("is_cached", [False, True])
async def test_run_continues_while_optional_server_starts(project, monkeypatch, is_cached):
    monkeypatch.setattr("doorkeep.tools.mcp.connection._OPTIONAL_START_SECONDS", 0.1)
    peer = Peer(project.directory / "peer", "legacy-stdio")
    project.configure({"peer": peer.build_entry(protocol="legacy")})
    if is_cached:
        async with project.create_host() as host:
            await host.tools()
    peer.write_config(waits_for="go")
    project.endpoint.replies = lambda request: "Done."
    events = []
    async with project.create_host() as host:
        assert (await host.run("One.", on_event=events.append)).status == "done"
        assert bool(project.get_offered_names()) == is_cached
        (peer.directory / "go").touch()
        await host.tools()
        await host.run("Two.")
    assert any("has not started yet" in event.text for event in events if isinstance(event, Notice))
    assert project.get_offered_names() == ["peer__read", "peer__write"]


async def test_optional_servers_share_one_start_deadline(project, monkeypatch):
    monkeypatch.setattr("doorkeep.tools.mcp.connection._OPTIONAL_START_SECONDS", 0.3)
    monkeypatch.setattr("doorkeep.runtime.server_manager._SILENT_WAIT_SECONDS", 0.6)
    project.configure({f"silent{index}": {"command": "sleep", "args": ["100"]} for index in range(4)})
    project.add_replies("Done.")
    events = []
    assert (await project.run(on_event=events.append)).status == "done"
    notices = [event.text for event in events if isinstance(event, Notice)]
    assert ["has not started yet" in text for text in notices] == [True] * 4  # None is awaited after the deadline.


async def test_busy_server_list_change_does_not_block_other_runs(project, monkeypatch):
    monkeypatch.setattr("doorkeep.tools.mcp.connection._REFRESH_WAIT_SECONDS", 0.05)
    peer = Peer(project.directory / "peer", "legacy-stdio")
    project.configure(
        {"peer": peer.build_entry(protocol="legacy"), "probe": project.probe.build_entry(trust="trusted")}
    )
    project.add_replies(call_reply("probe__read"), "Done.")
    async with project.create_host() as host:
        await host.tools()
        busy_call = asyncio.create_task(host.call("peer.read", {"until": "go"}))
        await wait_until_async(lambda: peer.calls)
        peer.write_config(ignores=["tools/list"])
        await host.call("peer.read", {"announce": "tools"})
        with anyio.fail_after(30):
            assert (await host.run("Go.")).status == "done"
        assert len(peer.get_received_messages("tools/list")) == 2
        (peer.directory / "go").touch()
        assert (await busy_call).outcome == "ok"
