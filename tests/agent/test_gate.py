"""The gate as an object: calls with any parent, and the journal entries that they leave."""

import pytest

from doorkeep import UsageError
from doorkeep.calls import USER_PARENT, Answer, CallParent
from doorkeep.errors import StoreError
from doorkeep.journal.entries import AnswerEntry, CallEntry, CompactionEntry, EndEntry, NoteEntry, ResultEntry
from doorkeep.messages import ToolResult, ToolUse
from support.endpoint import call_reply

NESTED_CALLS = [ToolUse("inner-read", "probe__read", {}), ToolUse("inner-write", "probe__write", {"n": 2})]


async def submit_nested_calls(host, session_id):
    """Submit `NESTED_CALLS` as children of the session's open call `outer`."""
    await host.tools()
    async with host._runs.open_run(session_id, {}, restore=True) as run:
        return await run.loop.gate.submit_calls(NESTED_CALLS, CallParent("call", "outer"))


async def test_direct_call_is_recorded_without_task_or_reply(project):
    async with project.create_host() as host:
        assert (await host.call("probe.write", {"n": 1})).outcome == "ok"
        [summary] = await host.sessions()
        entries = await host.transcript(summary.session)
        await host.call("probe.write", {"fail": True})
        with pytest.raises(UsageError, match="direct call"):
            await host.resume((await host.sessions())[0].session)
    assert [entry.type for entry in entries] == ["setup", "call", "decided", "answered", "decided", "finished", "ended"]
    assert (entries[1].parent, summary.title, summary.status) == (USER_PARENT, "Call probe.write", "done")


async def test_nested_call_pauses_and_continues_in_another_host(project):
    project.configure_trusted()
    project.add_replies(call_reply("probe__write", id="outer"), "Done.")
    session_id = (await project.run()).session
    async with project.create_host() as host:
        submission = await submit_nested_calls(host, session_id)
        assert (submission.status, [state.outcome for state in submission.calls]) == ("paused", ["ok", None])
        assert [request.id for request in await host.pending(session_id)] == ["outer", "inner-write"]
        await host.answer(session_id, ["inner-write"], Answer(True))

    async with project.create_host() as host:
        submission = await submit_nested_calls(host, session_id)
        assert (submission.status, [state.outcome for state in submission.calls]) == ("finished", ["ok", "ok"])
        assert (await host.deny(session_id, "outer")).status == "done"
    assert project.probe.calls == [("read", {}), ("write", {"n": 2})]
    assert len(project.get_tool_results()) == 1  # Only the reply's own call has a result in the history.


@pytest.mark.parametrize(
    "invalid_entry",
    [
        AnswerEntry("missing", Answer(True)),
        ResultEntry(ToolResult("missing", "Text."), "ok"),
        ResultEntry(ToolResult("finished", "Text."), "ok"),
        CallEntry(ToolUse("finished", "probe__read", {}), USER_PARENT),
        CallEntry(ToolUse("inner", "probe__read", {}), CallParent("call", "missing")),
        CompactionEntry(99, 0),
    ],
)
async def test_invalid_entry_is_rejected_before_any_entry_is_stored(project, invalid_entry):
    project.configure_trusted()
    project.add_replies(call_reply("probe__read", id="finished"), "Done.")
    async with project.create_host() as host:
        session_id = (await host.run("Go.")).session
        stored_entries = await host.transcript(session_id)
        session = await host.load_session(session_id)
        with pytest.raises(StoreError, match="was rejected"):
            await session.append_entries(NoteEntry("A note."), invalid_entry, EndEntry("failed"))
        assert await host.transcript(session_id) == stored_entries
        assert (await host.result(session_id)).output == "Done."


async def test_deeply_nested_direct_arguments_are_rejected(project):
    arguments = {}
    for _ in range(400):
        arguments = {"nested": arguments}
    async with project.create_host() as host:
        with pytest.raises(UsageError, match="levels deep"):
            await host.call("probe.write", arguments)
        assert await host.sessions() == []
