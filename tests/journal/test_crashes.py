"""Sessions whose process is killed, runs twice concurrently, or runs out of disk space, using the real command."""

import json
import os
import random
import re
import resource
import signal
import subprocess
import time
from collections import Counter
from contextlib import contextmanager

import anyio
import pytest

from doorkeep import UsageError
from doorkeep.journal.entries import ReplyEntry, ResultEntry
from support.endpoint import call_reply, error_reply, multi_call_reply, truncated_reply
from support.project import COMMAND, is_running, wait_until
from support.screen import PseudoTerminal
from support.strict import check_chat

SLOW = {"sleep": 60}
WRITES = 6

needs_prlimit = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")


@contextmanager
def start_command(project, *argv):
    argv = [*COMMAND, *argv, "--config", project.config_path]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(argv, cwd=project.cwd, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def allow_writes(project):
    project.configure({"probe": project.probe.build_entry(rules=[{"allow": "write"}])})


def fill_disk(process):
    """From now on, every write to a file fails in that process."""
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, 0))


async def get_only_session(host):
    [summary] = await host.sessions()
    return summary.session


async def test_killed_call_has_unknown_outcome_and_is_not_repeated_by_rule(project, home):
    allow_writes(project)
    project.add_replies(call_reply("probe__write", SLOW), call_reply("probe__write", SLOW))
    with start_command(project, "run", "Write."):
        wait_until(lambda: project.probe.calls)
    events = []
    async with project.create_host() as host:
        result = await host.resume(await get_only_session(host), allow=["*"], on_event=events.append)
    assert "outcome is unknown" in project.get_tool_results()[0]
    assert any(event.type == "notice" and "is unknown" in event.text for event in events)
    assert result.status == "paused"
    assert "sent before" in result.pending[0].reason
    assert project.probe.calls == [("write", SLOW)]
    assert list((home / "state" / "sessions").iterdir()) == []


async def test_claimed_session_rejects_other_process(project):
    allow_writes(project)
    project.add_replies(call_reply("probe__write", SLOW))
    with start_command(project, "run", "Write."):
        wait_until(lambda: project.probe.calls)
        async with project.create_host() as host:
            session = await get_only_session(host)
            before = await host.transcript(session)
            for action in (host.resume(session), host.run("More.", session=session), host.delete(session)):
                with pytest.raises(UsageError, match="being run elsewhere"):
                    await action
            assert await host.transcript(session) == before


async def test_concurrent_duplicate_approvals_run_call_once(project):
    project.add_replies(call_reply("probe__write", {"sleep": 0.2}), "Done.")
    paused = await project.run()
    argv = ("approve", paused.session, paused.pending[0].id)
    with start_command(project, *argv) as first, start_command(project, *argv) as second:
        assert sorted([first.wait(60), second.wait(60)]) == [0, 2]
    async with project.create_host() as host:
        with pytest.raises(UsageError, match="nothing was run"):
            await host.approve(*argv[1:])
    assert len(project.probe.calls) == 1


@needs_prlimit
async def test_full_disk_stops_run_before_next_write(project):
    allow_writes(project)
    project.add_replies(multi_call_reply(("probe__write", SLOW), ("probe__write", {"n": 2})), "Done.")
    with start_command(project, "run", "Write.") as process:
        wait_until(lambda: project.probe.calls)
        fill_disk(process)
        os.kill(project.probe.read_log("starts")[0]["pid"], signal.SIGKILL)  # This ends the slow call.
        error_text = process.communicate(timeout=60)[1]
    assert process.returncode == 1
    assert "free space" in error_text
    assert "Traceback" not in error_text
    assert project.probe.calls == [("write", SLOW)]
    async with project.create_host() as host:
        assert (await host.resume(await get_only_session(host))).status == "done"
    assert project.probe.calls == [("write", SLOW), ("write", {"n": 2})]


@needs_prlimit
def test_unrecordable_approval_runs_nothing(project):
    project.add_replies(call_reply("probe__write"))
    with PseudoTerminal("run", "Write.", "--config", project.config_path, cwd=project.cwd) as screen:
        screen.wait_for_output(r"\[y\]es")
        fill_disk(screen.process)
        screen.send_keys("y\n")
        assert screen.wait_for_exit() == 1
    assert "free space" in screen.text
    assert project.probe.calls == []


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM])
async def test_every_call_has_result_after_signal(project, interruption):
    allow_writes(project)
    project.add_replies(multi_call_reply(("probe__write", SLOW), ("probe__write", {"n": 2})), "Fine.")
    with start_command(project, "run", "Write.") as process:
        wait_until(lambda: project.probe.calls)
        process.send_signal(interruption)
        assert process.wait(60) == 130
    async with project.create_host() as host:
        assert (await host.run("Something else.", session=await get_only_session(host))).status == "done"
    check_chat("openai-compatible", project.endpoint.requests[-1])
    first, second = project.get_tool_results()
    assert "outcome is unknown" in first
    assert "dropped" in second
    assert project.probe.calls == [("write", SLOW)]


async def test_every_call_has_result_after_lost_connections(project):
    allow_writes(project)
    project.add_replies(
        call_reply("probe__write", {"exit": 1}),
        truncated_reply(call_reply("probe__write", {"n": 2})),
        error_reply(400),
        "Fine.",
    )
    failed = await project.run()
    assert failed.status == "failed"
    assert (await project.run("Something else.", session=failed.session)).status == "done"
    check_chat("openai-compatible", project.endpoint.requests[-1])
    [result] = project.get_tool_results()
    assert "outcome is unknown" in result


def write_with_retries(request):
    """Requests numbered writes, two per step, and repeats a write whose outcome is unknown."""
    messages = request["messages"]
    sent_writes = {
        tool_call["id"]: json.loads(tool_call["function"]["arguments"])
        for message in messages
        for tool_call in message.get("tool_calls", ())
    }
    write_counts = Counter(arguments["n"] for arguments in sent_writes.values())
    for message in messages:
        arguments = sent_writes.get(message.get("tool_call_id"))
        if (
            arguments
            and re.search("outcome is unknown. Check", message["content"])
            and write_counts[arguments["n"]] == 1
        ):
            return call_reply("probe__write", arguments)
    remaining_writes = [n for n in range(WRITES) if n not in write_counts]
    return (
        multi_call_reply(*(("probe__write", {"n": n, "sleep": 0.004}) for n in remaining_writes[:2]))
        if remaining_writes
        else "All written."
    )


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(int(os.environ.get("SOAK_ROUNDS", "200"))))
async def test_kill_at_random_point_loses_and_repeats_nothing(project, seed, record_property):
    generator = random.Random(seed)
    allow_writes(project)
    project.endpoint.replies = write_with_retries
    with start_command(project, "run", "Write.", "--events") as process:
        lines = [
            process.stdout.readline() for _ in range(generator.randint(1, 20))
        ]  # A full run prints about 23 lines.
        time.sleep(generator.uniform(0, 0.01))
        process.kill()
        lines += process.stdout.readlines()
    reported = [json.loads(line) for line in lines if line.endswith("\n")]
    await anyio.to_thread.run_sync(
        wait_until, lambda: not any(is_running(s["pid"]) for s in project.probe.read_log("starts"))
    )

    async def fail_append(request):
        return False

    async with project.create_host(approver=fail_append) as host:
        session = reported[0]["session"]
        before = await host.transcript(session)
        assert (await host.resume(session)).output == "All written."
        after = await host.transcript(session)

    assert after[: len(before)] == before
    recorded = {entry.result.call_id for entry in before if isinstance(entry, ResultEntry)}
    assert {event["call"]["id"] for event in reported if event["type"] == "tool_finished"} <= recorded
    steps = sum(event["type"] == "step_finished" for event in reported)
    assert sum(isinstance(entry, ReplyEntry) for entry in before) >= steps

    numbers = {
        use.id: use.arguments["n"] for entry in after if isinstance(entry, ReplyEntry) for use in entry.message.calls
    }
    finished = [entry for entry in after if isinstance(entry, ResultEntry)]
    assert sorted(entry.result.call_id for entry in finished) == sorted(numbers)
    unknown = {numbers[entry.result.call_id] for entry in finished if entry.outcome == "unknown"}
    sent = Counter(arguments["n"] for _, arguments in project.probe.calls)
    assert all(sent[n] == 1 or (sent[n] == 0 and n in unknown) for n in range(WRITES))
    for request in project.endpoint.requests:
        check_chat("openai-compatible", request)
    record_property("killed", "in a write" if unknown else f"after {before[-1].type}")
