import asyncio
import json

import anyio
import pytest

from doorkeep import Answer, Host, UsageError, tool
from doorkeep.events import RunFinished, TextDelta, ToolStarted
from support.endpoint import call_reply, error_reply, multi_call_reply, stalled_reply, text_reply, truncated_reply
from support.project import define_tool


async def approve_call(request):
    return True


async def test_tool_results_are_sent_to_model_until_it_answers(project):
    project.configure_trusted()
    project.add_replies(
        call_reply("probe__read", {"reply": "42"}, usage=(100, 10)), text_reply("It is 42.", usage=(120, 5))
    )
    result = await project.run()
    assert (result.status, result.output, result.steps) == ("done", "It is 42.", 2)
    assert (result.usage.input_tokens, result.usage.output_tokens) == (220, 15)
    assert project.get_tool_results() == ['<tool_output from="probe.read">\n42\n</tool_output>']
    assert project.endpoint.requests[0]["stream"] is True


async def test_session_retains_conversation(project):
    project.add_replies("Paris.", "Two million.")
    async with project.create_host() as host:
        first = await host.run("Capital of France?")
        second = await host.run("Its size?", session=first.session)
    assert (second.session, second.steps) == (first.session, 1)
    contents = [
        message["content"] for message in project.endpoint.requests[1]["messages"] if message["role"] != "system"
    ]
    assert contents == ["Capital of France?", "Paris.", "Its size?"]


async def test_reads_run_concurrently_and_side_effects_run_in_order(project):
    log, both_reading = [], asyncio.Barrier(2)

    @tool(read_only=True)
    async def read_value(name: str) -> str:
        log.append(f"start {name}")
        await both_reading.wait()  # This never returns if reads run sequentially.
        log.append("end")
        return name

    @tool
    async def change_value(name: str) -> str:
        log.append(f"start {name}")
        await anyio.sleep(0.01)
        log.append("end")
        return name

    step = [
        ("read_value", "a"),
        ("read_value", "b"),
        ("change_value", "c"),
        ("change_value", "d"),
        ("read_value", "e"),
        ("read_value", "f"),
    ]
    project.configure({}, limits={"tool_timeout": 5})
    project.add_replies(multi_call_reply(*((name, {"name": value}) for name, value in step)), "Done.")
    async with project.create_host(tools=[read_value, change_value], approver=approve_call) as host:
        await host.run("Go.")
    assert ", ".join(log) == "start a, start b, end, end, start c, end, start d, end, start e, start f, end, end"
    assert [text.split("\n")[1] for text in project.get_tool_results()] == list("abcdef")


async def test_intent_is_recorded_before_call_is_sent(project):
    last_entries = []

    @tool
    async def change_value() -> str:
        async with project.create_host() as other:
            [session] = await other.sessions()
            last_entries.append((await other.transcript(session.session))[-1])
        return "changed"

    project.configure({})
    project.add_replies(call_reply("change_value"), "Done.")
    async with project.create_host(tools=[change_value]) as host:
        await host.run("Go.", allow=["python.change_value"])
    assert (last_entries[0].verdict, last_entries[0].tool, last_entries[0].has_side_effects) == (
        "allow",
        "change_value",
        True,
    )


async def test_unknown_tool_error_lists_similar_names(project):
    project.add_replies(call_reply("probe__raed"), "Sorry.")
    await project.run()
    assert "The most similar names are: probe__read" in project.get_tool_results()[0]
    assert project.probe.calls == []


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ({"n": "five"}, 'n: "five" is not of type "integer"'),
        ({}, '"n" is a required property'),
        ("[1,2]", "not valid"),
        ('{"n": 1', "not valid"),
        ('{"n": 1, "x": "\\ud800"}', "not valid"),
    ],
)
async def test_invalid_arguments_never_reach_tool(project, arguments, expected_error):
    project.probe.write_config([define_tool("count", properties={"n": {"type": "integer"}}, required=["n"])])
    project.add_replies(call_reply("probe__count", arguments), call_reply("probe__count", {"n": 5}), "Done.")
    result = await project.run(allow=["probe.*"])
    assert result.status == "done"
    assert expected_error in project.get_tool_results()[0]
    assert project.probe.calls == [("count", {"n": 5})]
    json.loads(project.endpoint.requests[1]["messages"][-2]["tool_calls"][0]["function"]["arguments"])


async def test_missing_file_error_names_directory_to_list(project):
    (project.cwd / "lib").mkdir()
    project.configure({"files": {"bundled": "files"}})
    project.add_replies(call_reply("files__read_file", {"path": "lib/gone.py"}), "Sorry.")
    await project.run()
    assert "list_files" in project.get_tool_results()[0]
    assert "lib" in project.get_tool_results()[0].partition("gone.py")[2]


async def test_denial_result_includes_approver_and_note(project):
    async def deny_call(request):
        return Answer(False, note="use staging")

    project.add_replies(call_reply("probe__write"), "Understood.")
    result = await project.run(approver=deny_call)
    assert (result.status, [pending_call.tool for pending_call in result.refused]) == ("done", ["write"])
    assert "the user denied it" in project.get_tool_results()[0]
    assert "use staging" in project.get_tool_results()[0]
    assert project.probe.calls == []


async def test_invalid_approver_return_value_runs_nothing(project):
    async def return_invalid_answer(request):
        return "no"

    project.add_replies(call_reply("probe__write"))
    with pytest.raises(UsageError, match="must return a bool or an Answer"):
        await project.run(approver=return_invalid_answer)
    assert project.probe.calls == []


async def test_paused_run_continues_in_call_order(project):
    project.configure_trusted()
    project.add_replies(
        multi_call_reply(("probe__read", {"n": 1}), ("probe__write", {"n": 2}), ("probe__write", {"n": 3})), "Done."
    )
    async with project.create_host() as host:
        paused = await host.run("Go.")
        second, third = paused.pending
        assert project.probe.calls == [("read", {"n": 1})]
        paused_result = await host.approve(paused.session, third.id)
        assert (paused_result.status, paused_result.pending, len(project.probe.calls)) == ("paused", [second], 1)
        final_result = await host.deny(paused.session, second.id)
        with pytest.raises(UsageError, match="not waiting"):
            await host.approve(paused.session, third.id)
    assert final_result.status == "done"
    assert project.probe.calls == [("read", {"n": 1}), ("write", {"n": 3})]


async def test_earlier_approval_does_not_cover_reused_call_id(project):
    project.add_replies(
        call_reply("probe__write", {"n": 1}, id="same"), call_reply("probe__write", {"n": 2}, id="same")
    )
    async with project.create_host() as host:
        paused = await host.run("Go.")
        second_result = await host.approve(paused.session, "same")
        assert second_result.pending[0].id != "same"
        with pytest.raises(UsageError):
            await host.approve(paused.session, "same")
    assert project.probe.calls == [("write", {"n": 1})]


async def test_new_task_skips_pending_calls(project):
    project.add_replies(call_reply("probe__write"), "Fine.")
    async with project.create_host() as host:
        paused = await host.run("Go.")
        result = await host.run("Never mind.", session=paused.session)
    assert (result.status, result.pending, project.probe.calls) == ("done", [], [])
    assert "new task" in project.get_tool_results()[0]


async def test_call_signature_is_resent_after_resume(project):
    signature = {"extra_content": {"google": {"thought_signature": "abc"}}}
    project.add_replies(call_reply("probe__write", extra=signature), "Done.")
    paused = await project.run()
    async with project.create_host() as host:
        await host.approve(paused.session, paused.pending[0].id)
    sent_messages = project.endpoint.requests[1]["messages"][-2]["tool_calls"][0]
    assert sent_messages["extra_content"] == signature["extra_content"]


@pytest.mark.parametrize(
    "failed_reply", [error_reply(500, headers={"retry-after-ms": "1"}), truncated_reply(), truncated_reply(clean=True)]
)
async def test_failed_request_is_retried_without_duplicate_text(project, failed_reply):
    project.add_replies(failed_reply, "Whole.")
    result = await project.run()
    assert (result.status, result.output, result.steps) == ("done", "Whole.", 1)


async def test_truncated_stream_runs_no_calls_and_fails(project):
    project.add_replies(*[truncated_reply(call_reply("probe__write"), clean=True)] * 3)
    result = await project.run(allow=["*"])
    assert (result.status, result.output, project.probe.calls) == ("failed", None, [])
    assert len(project.endpoint.requests) == 3


async def test_rejected_request_is_not_retried_and_run_is_resumable(project):
    project.add_replies(error_reply(400, "No such model"), "Now it works.")
    async with project.create_host() as host:
        failed = await host.run("Go.")
        assert (failed.status, len(project.endpoint.requests)) == ("failed", 1)
        assert "No such model" in failed.error
        assert (await host.resume(failed.session)).output == "Now it works."
        assert (await host.resume(failed.session)).output == "Now it works."
    assert len(project.endpoint.requests) == 2


async def test_empty_reply_is_not_an_answer(project):
    project.add_replies("", "")
    assert (await project.run()).status == "failed"
    assert "empty" in project.endpoint.requests[1]["messages"][-1]["content"]


async def test_effort_is_set_per_step_and_omitted_when_unset(project):
    project.configure_trusted(effort={"first": "high", "later": "low"})
    project.add_replies(call_reply("probe__read"), "Done.", "Done.")
    await project.run()
    project.configure_trusted()
    await project.run()
    assert [request.get("reasoning_effort") for request in project.endpoint.requests] == ["high", "low", None]


async def test_concurrent_runs_use_their_own_approvers(project):
    def generate_reply(request):
        last = request["messages"][-1]
        return last["content"] if last["role"] == "tool" else call_reply("probe__write", {"reply": last["content"]})

    def create_approver(verdict):
        async def return_verdict(request):
            return verdict

        return return_verdict

    project.endpoint.replies = generate_reply
    async with project.create_host() as host:
        results = await asyncio.gather(
            *(host.run(f"task {n}", approver=create_approver(n % 2 == 0)) for n in range(20))
        )
    assert [f"task {n}\n" in result.output for n, result in enumerate(results)] == [True, False] * 10
    assert (len(project.probe.calls), len(project.probe.read_log("starts"))) == (10, 1)


async def test_stream_yields_all_run_events(project, capfd):
    project.configure_trusted()
    project.add_replies(call_reply("probe__read"), "The answer.")
    async with project.create_host() as host, host.stream("Go.") as stream:
        events = [event async for event in stream]
    kinds = " ".join(dict.fromkeys(event.type for event in events))
    assert kinds == "run_started step_started step_finished tool_started tool_finished text_delta run_finished"
    assert "".join(event.text for event in events if isinstance(event, TextDelta)) == events[-1].result.output
    assert capfd.readouterr() == ("", "")


async def test_exiting_stream_interrupts_run(project):
    project.add_replies(call_reply("probe__write", {"sleep": 60}))
    async with project.create_host() as host:
        async with host.stream("Go.", allow=["*"]) as stream:
            async for event in stream:
                if isinstance(event, ToolStarted):
                    break
        [session] = await host.sessions()
        assert session.status == "interrupted"
        assert (await host.transcript(session.session))[-2].outcome == "unknown"


async def test_closing_host_interrupts_active_runs(project):
    project.add_replies(stalled_reply("Thinking"))
    events = []
    async with project.create_host() as host:
        run_task = asyncio.create_task(host.run("Go.", on_event=events.append))
        while not any(isinstance(event, TextDelta) for event in events):
            await anyio.sleep(0.01)
    assert (await run_task).status == "interrupted"
    assert isinstance(events[-1], RunFinished)


async def test_library_misuse_raises_descriptive_errors(project):
    with pytest.raises(UsageError, match="async with"):
        await project.create_host().run("Go.")
    with pytest.raises(TypeError, match="Did you mean 'approver'"):
        Host.from_config({}, aprover=approve_call)
    with pytest.raises(UsageError, match="no session 'nope'"):
        await project.run(session="nope")
    with pytest.raises(UsageError, match="empty"):
        await project.run("  ")


async def test_on_ask_overrides_host_approver(project):
    project.add_replies(call_reply("probe__write"), "Not written.")
    async with project.create_host(approver=approve_call) as host:
        assert len((await host.run("Go.", on_ask="deny")).refused) == 1
        with pytest.raises(UsageError, match="on_ask"):
            await host.run("Go.", on_ask="refuse")
    assert project.probe.calls == []


@pytest.mark.parametrize("failure", [asyncio.CancelledError, SystemExit])
async def test_tool_exception_does_not_end_or_loop_run(project, failure):
    @tool(read_only=True)
    async def read_value() -> str:
        raise failure

    project.configure_trusted()
    project.add_replies(multi_call_reply(("read_value", {}), ("probe__read", {})), "Done.")
    async with project.create_host(tools=[read_value]) as host:
        assert (await host.run("Go.")).status == "done"
    assert (failure.__name__ in project.get_tool_results()[0], len(project.probe.calls)) == (True, 1)


async def test_outer_timeout_cancels_python_tool(project):
    @tool(read_only=True)
    async def wait_forever() -> str:
        await anyio.sleep_forever()

    project.configure({}, limits={"tool_timeout": 0.05})
    project.add_replies(call_reply("wait_forever"), "Gave up.")
    async with project.create_host(tools=[wait_forever]) as host:
        await host.run("Go.")
    assert "tool_timeout" in project.get_tool_results()[0]


async def test_finished_run_is_rejected_for_different_schema(project):
    project.add_replies("Prose.")
    async with project.create_host() as host:
        result = await host.run("Go.")
        with pytest.raises(UsageError, match="violates the `output` schema"):
            await host.resume(result.session, output={"type": "object"})


async def test_approval_is_invalidated_when_write_would_remove_new_lines(project):
    notes, previews = project.cwd / "notes.txt", []
    notes.write_text("old\nend\n")

    async def edit_then_approve(request):
        previews.append(request.preview)
        notes.write_text("my own work\nend\n")
        return len(previews) == 1

    project.configure({"files": {"bundled": "files"}})
    project.add_replies(call_reply("files__write_file", {"path": "notes.txt", "content": "new\n"}), "Not written.")
    await project.run(approver=edit_then_approve)
    assert (["-my own work" in preview for preview in previews], notes.read_text()) == (
        [False, True],
        "my own work\nend\n",
    )


async def test_explain_refuses_secret_like_gate(project):
    project.configure({"probe": project.probe.build_entry(env={"API_TOKEN": "plum-73914-plum"})})
    async with project.create_host() as host:
        assert (await host.explain("probe.write", {"text": "plum-73914-plum"})).verdict == "deny"


async def test_call_written_as_text_is_not_answer_and_never_runs(project):
    call_text = '{"name": "probe__write", "arguments": {}}'
    project.add_replies(call_text, "In words.", call_text, call_text)
    assert (await project.run(allow=["*"])).output == "In words."
    assert ((await project.run(allow=["*"])).status, project.probe.calls) == ("failed", [])
