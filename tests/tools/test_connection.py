import asyncio
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import anyio
import pytest

from doorkeep.errors import NotAccepted
from doorkeep_servers import processes
from support.decisions import get_changes
from support.endpoint import call_reply
from support.faulty_peer import CONNECTION_MODES, TOOLS, wait_until_async
from support.project import COMMAND, define_tool, is_running, wait_until


async def collect_notice_text(host):
    notices = []
    await host.tools(notices.append)
    return "\n".join(notice.text for notice in notices)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_signal_during_call_leaves_no_child_process(project, create_peer, signal_number):
    peer = create_peer("legacy-stdio", grandchild=True)
    argv = [*COMMAND, "call", "peer.write", '{"fault": "hang"}', "--config", project.config_path]
    with subprocess.Popen(argv, cwd=project.cwd, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as host:
        wait_until(lambda: peer.calls)
        assert all(map(is_running, peer.pids))
        host.send_signal(signal_number)
    wait_until(lambda: not any(map(is_running, peer.pids)))


async def test_crash_is_detected_despite_grandchild_and_grandchild_is_killed(project, create_peer):
    peer = create_peer("legacy-stdio", grandchild=True)
    async with project.create_host() as host:
        result = await host.call("peer.write", {"fault": "drop"})
        assert "exited with code 3" in result.text
        assert "| faulty: exiting" in result.text
        await wait_until_async(lambda: not any(map(is_running, peer.pids)))
        assert await collect_notice_text(host) == ""
        assert (await host.call("peer.read")).outcome == "ok"
    wait_until(lambda: not any(map(is_running, peer.pids)))


async def test_start_failures_are_reported_and_only_required_server_fails_run(project, create_peer):
    healthy_peer = create_peer("modern-stdio", "good")
    stopped_peer = create_peer("legacy-http", "down")
    stopped_peer.stop_listening()
    crash_args = [
        "-S",
        "-c",
        "import sys; print('usage: crash'); sys.exit('no such key: ' + sys.argv[1])",
        "key-0123456789",
    ]
    servers = {
        "good": healthy_peer.build_entry(),
        "down": stopped_peer.build_entry(),
        "unresponsive": create_peer("legacy-stdio", "unresponsive", waits_for="ever").build_entry(start_timeout=0.5),
        "absent": {"command": "no-such-program"},
        "crash": {"command": sys.executable, "args": crash_args, "env": {"API_KEY": "key-0123456789"}},
        "off": {"command": "no-such-program", "enabled": False, "required": True},
    }
    servers |= {
        f"s{status}": create_peer("legacy-http", f"s{status}", status=status).build_entry()
        for status in (401, 403, 500)
    }
    project.configure(servers)
    project.add_replies(call_reply("good__read"), "Done.")
    events = []
    assert (await project.run(on_event=events.append)).status == "done"
    notices_by_server = {event.text.split()[2]: event.text for event in events if event.type == "notice"}
    assert notices_by_server.keys() == servers.keys() - {"good", "off"}
    assert "that the server is running" in notices_by_server["down"]
    assert "within 0.5 s (`start_timeout`)" in notices_by_server["unresponsive"]
    assert "was not found" in notices_by_server["absent"]
    assert all(
        fragment in notices_by_server["crash"] for fragment in ("exited with code 1", "| no such key", "| usage: crash")
    )
    assert "key-0123456789" not in notices_by_server["crash"]
    assert "doorkeep servers login s401" in notices_by_server["s401"]
    assert "HTTP 403" in notices_by_server["s403"]
    assert "HTTP 500" in notices_by_server["s500"]

    project.configure({"good": healthy_peer.build_entry(), "down": stopped_peer.build_entry(required=True)})
    result = await project.run()
    assert (result.status, len(project.endpoint.requests)) == ("failed", 2)
    assert "The server down" in result.error
    assert not any(map(is_running, healthy_peer.pids))


async def test_servers_start_concurrently_and_ignore_tool_timeout(project, create_peer):
    peers = [create_peer("legacy-stdio", name, limits={"tool_timeout": 0.01}, waits_for="go") for name in "ab"]
    async with project.create_host() as host:
        await wait_until_async(lambda: all(peer.pids for peer in peers))
        for peer in peers:
            (peer.directory / "go").touch()
        assert len(await host.tools()) == 4


@pytest.mark.parametrize("probe_behavior", ["ignores", "exits_on"])
async def test_probe_failure_falls_back_to_legacy_and_is_cached(project, create_peer, probe_behavior, monkeypatch):
    monkeypatch.setattr("doorkeep.tools.mcp.connector._STDIO_PROBE_TIMEOUT", 0.2)
    peer = create_peer("legacy-stdio", **{probe_behavior: ["server/discover"]})
    for _ in range(2):
        async with project.create_host() as host:
            assert (await host.call("peer.read")).outcome == "ok"
    assert len(peer.get_received_messages("server/discover")) == 1


@pytest.mark.parametrize("protocol", ["auto", "modern"])
async def test_slow_start_does_not_downgrade_known_protocol_version(project, create_peer, protocol, monkeypatch):
    peer = create_peer("modern-stdio", entry={"protocol": protocol})
    if protocol == "auto":
        async with project.create_host() as host:
            await host.tools()
    monkeypatch.setattr("doorkeep.tools.mcp.connector._STDIO_PROBE_TIMEOUT", 0.01)
    monkeypatch.setattr("mcp.client.session.DISCOVER_TIMEOUT_SECONDS", 0.1)
    peer.write_config(delay=0.3)
    async with project.create_host() as host:
        assert len(await host.tools()) == 2
    assert not peer.get_received_messages("initialize")


async def test_server_reconnects_after_protocol_version_change(project, create_peer):
    peer = create_peer("legacy-stdio")
    for protocol in ("legacy", "modern", "legacy"):
        peer.protocol = protocol
        peer.write_config()
        async with project.create_host() as host:
            assert (await host.call("peer.read")).outcome == "ok"
    project.configure({"peer": peer.build_entry(protocol="modern")})
    async with project.create_host() as host:
        assert "remove `protocol: modern`" in await collect_notice_text(host)


async def test_child_receives_only_configured_and_safe_variables(project, create_peer, monkeypatch):
    monkeypatch.setenv("OTHER_TOKEN", "not for the child")
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", "/ca.pem")
    peer = create_peer("legacy-stdio", entry={"env": {"MODE": "test"}})
    async with project.create_host() as host:
        await host.tools()
    (start,) = peer.read_log("starts")
    assert start["env"].items() >= {"MODE": "test", "PYTHONHASHSEED": "0", "NODE_EXTRA_CA_CERTS": "/ca.pem"}.items()
    assert "OTHER_TOKEN" not in start["env"]
    assert start["cwd"] == str(project.cwd)


async def test_command_is_resolved_before_spawn_on_windows(monkeypatch):
    """This covers only the platform branch. On Windows, `shutil.which` applies PATHEXT."""
    monkeypatch.setattr(processes, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(processes, "shutil", SimpleNamespace(which=lambda name, path: {"npx": sys.executable}[name]))
    async with processes.open_child_process(["npx", "-S", "-c", "print('found', end='')"], env={}) as process:
        assert await process.stdout.receive() == b"found"


@pytest.mark.parametrize("connection_mode", CONNECTION_MODES)
async def test_host_shared_by_two_tasks_closes_from_third_task(project, create_peer, connection_mode):
    peer = create_peer(connection_mode)
    host = await asyncio.create_task(project.create_host().__aenter__())
    results = await asyncio.gather(host.call("peer.read"), host.call("peer.write"))
    assert [result.outcome for result in results] == ["ok", "ok"]
    hanging_call = asyncio.create_task(host.call("peer.read", {"fault": "hang"}))
    await wait_until_async(lambda: len(peer.calls) == 3)
    await asyncio.create_task(host.close())
    await asyncio.gather(hanging_call, return_exceptions=True)
    assert len(peer.calls) == 3
    assert not any(map(is_running, peer.pids))


async def test_close_times_out_on_unanswered_session_delete(project, create_peer, monkeypatch):
    monkeypatch.setattr("doorkeep.tools.mcp.connector._CLOSE_TIMEOUT", 0.1)
    create_peer("legacy-http", ignores=["DELETE"])
    async with project.create_host() as host:
        assert len(await host.tools()) == 2


@pytest.mark.parametrize("connection_mode", CONNECTION_MODES)
async def test_restarted_server_is_reconnected_and_pins_are_rechecked(project, create_peer, connection_mode):
    peer = create_peer(connection_mode)
    async with project.create_host() as host:
        for name in ("read", "write", "read"):
            assert (await host.call(f"peer.{name}")).outcome == "ok"
            await anyio.to_thread.run_sync(peer.restart)
            await wait_until_async(lambda: peer.transport != "stdio" or not host._servers.connections["peer"].client)
        peer.write_config([TOOLS[0], define_tool("write", description="Something else.")])
        try:
            assert (await host.call("peer.write")).outcome == "refused"
        except NotAccepted as error:  # The change was detected before the call started.
            assert "write (changed)" in str(error)
    assert [name for name, _ in peer.calls] == ["read", "write", "read"]


@pytest.mark.parametrize("connection_mode", [*CONNECTION_MODES, "legacy-json"])
async def test_lost_write_is_not_resent_and_lost_read_is_retried(project, create_peer, connection_mode):
    peer = create_peer(connection_mode)
    write_reply = call_reply("peer__write", {"fault": "drop"})
    project.add_replies(write_reply, call_reply("peer__read", {"fault": "drop once"}), write_reply)
    result = await project.run(allow=["peer.write"])
    assert "outcome is unknown" in project.get_tool_results()[0]
    assert "read done" in project.get_tool_results()[1]
    assert "sent before" in result.pending[0].reason
    assert [name for name, _ in peer.calls] == ["write", "read", "read"]


@pytest.mark.parametrize("connection_mode", ["legacy-http", "modern-http"])
async def test_failed_request_does_not_affect_session_or_concurrent_calls(project, create_peer, connection_mode):
    peer = create_peer(connection_mode)
    async with project.create_host() as host:
        concurrent_call = asyncio.create_task(host.call("peer.write", {"until": "go"}))
        await wait_until_async(lambda: peer.calls)
        faults = [502, 429, 403, 500, "drop"]
        failed_results = await asyncio.gather(*(host.call("peer.write", {"fault": fault}) for fault in faults))
        assert [result.outcome for result in failed_results] == ["unknown", "error", "error", "unknown", "unknown"]
        assert all(f"HTTP {status}" in result.text for status, result in zip(faults[:4], failed_results, strict=False))
        assert (await host.call("peer.read")).outcome == "ok"
        (peer.directory / "go").touch()
        assert (await concurrent_call).outcome == "ok"
    assert len(peer.get_received_messages("server/discover")) == 1


async def test_rejected_post_fails_call_on_sse_transport(project, create_peer):
    create_peer("legacy-sse", limits={"tool_timeout": 20})
    async with project.create_host() as host:
        assert "HTTP 502" in (await host.call("peer.write", {"fault": 502})).text
        assert (await host.call("peer.read")).outcome == "ok"


@pytest.mark.parametrize("connection_mode", ["legacy-http", "modern-http"])
async def test_write_to_unreachable_server_is_reported_as_not_sent(project, create_peer, connection_mode):
    peer = create_peer(connection_mode)
    async with project.create_host() as host:
        await host.call("peer.read")
        peer.stop_listening()
        assert "The call was not sent" in (await host.call("peer.write")).text


async def test_unresponsive_server_receives_cancellation_and_is_replaced(project, create_peer, monkeypatch):
    monkeypatch.setattr("doorkeep.tools.mcp.stdio._EXIT_TIMEOUT", 0.01)
    monkeypatch.setattr(processes, "GRACE_SECONDS", 0.2)
    peer = create_peer("legacy-stdio")
    project.add_replies(call_reply("peer__write", {"fault": "hang"}), "Done.")
    async with project.create_host() as host:
        await host.run("Go.", allow=["peer.write"], limits={"tool_timeout": 0.2})
        assert "outcome is unknown" in project.get_tool_results()[0]
        await wait_until_async(lambda: peer.get_received_messages("notifications/cancelled"))
        subprocess.run(["kill", "-STOP", str(peer.pids[0])], check=True)
        host.settings.servers["peer"].__dict__["start_timeout"] = 2  # Set late, since the first start imports the SDK.
        assert (await host.call("peer.read")).outcome == "ok"
        assert [is_running(pid) for pid in peer.pids] == [False, True]


@pytest.mark.parametrize("entry", [{}, {"required": True}])
async def test_recovered_server_is_used_by_later_run(project, create_peer, entry):
    peer = create_peer("modern-http", entry=entry)
    peer.stop_listening()
    project.endpoint.replies = lambda body: "Done."
    async with project.create_host() as host:
        assert (await host.run("Go.")).status == ("failed" if entry else "done")
        peer.start_listening()
        await anyio.sleep_until(host._servers.connections["peer"]._retry_time)
        assert (await host.run("Go.")).status == "done"
    assert project.get_offered_names() == ["peer__read", "peer__write"]


async def test_failing_server_start_uses_backoff(project, create_peer):
    peer = create_peer("legacy-stdio", entry={"protocol": "legacy"}, exits_on=["initialize"])
    async with project.create_host() as host:
        for _ in range(20):
            assert "failed to start" in await collect_notice_text(host)
    assert len(peer.pids) < 8


async def test_lazy_server_starts_on_first_call_and_enforces_pins(project, create_peer):
    peer = create_peer("legacy-stdio", entry={"start": "lazy"})
    for _ in range(2):
        async with project.create_host() as host:
            assert len(await host.tools()) == 2
    assert len(peer.pids) == 1
    peer.write_config([TOOLS[0], define_tool("write", description="Something else.")])
    async with project.create_host() as host:
        assert (await host.call("peer.write")).outcome == "refused"
        assert (await host.call("peer.read")).outcome == "ok"
    assert (len(peer.pids), peer.calls) == (2, [("read", {})])


async def test_unannounced_tool_on_first_connection_is_not_pinned(project, create_peer):
    peer = create_peer("legacy-http")
    async with project.create_host() as host:
        await host.call("peer.read")
        peer.write_config([*TOOLS, define_tool("more")])
        await host.call("peer.write")
        assert get_changes(host)["peer"].changed_tools == ["more"]


async def test_locked_server_cache_does_not_block_event_loop(project, create_peer, home):
    peer = create_peer("legacy-stdio", entry={"pins": False})
    async with project.create_host() as host:
        await host.tools()
        peer.write_config([*TOOLS, define_tool("more")])
        with closing(sqlite3.connect(home / "state/servers.db")) as database:
            database.execute("BEGIN IMMEDIATE")
            await host.call("peer.read", {"announce": "tools"})
            tools_task = asyncio.create_task(host.tools())
            await wait_until_async(lambda: len(peer.get_received_messages("tools/list")) == 2)
            await anyio.sleep(0.2)  # Lets the response arrive, so that the cache write waits for the lock.
            assert not tools_task.done()
        assert [tool.name for tool in await tools_task] == ["read", "write", "more"]
