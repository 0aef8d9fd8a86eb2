import itertools
import json

import pytest

from doorkeep.events import Notice
from support.endpoint import call_reply, error_reply, multi_call_reply, text_reply
from support.project import Probe, define_tool

TOPICS = ["invoice", "ticket", "branch", "calendar", "photo", "recipe", "parcel", "song", "flight", "lesson"]
VERBS = ["create", "delete", "archive", "rename", "export", "inspect"]
WINDOW = 8000


@pytest.fixture
def large_project(project):
    """Sixty tools, whose specs pass a tenth of a 32k window."""
    tools = [
        define_tool(f"{verb}_{topic}", read_only=verb == "inspect", description=f"{verb} one {topic}. {'Lorem. ' * 40}")
        for topic in TOPICS
        for verb in VERBS
    ]
    project.probe.write_config(tools)
    project.configure_trusted(model={"context_window": 32_000})
    return project


async def test_small_toolset_is_sent_without_search(project):
    project.add_replies("Done.")
    await project.run()
    assert project.get_offered_names() == ["probe__read", "probe__write"]


async def test_large_toolset_is_replaced_by_index_and_task_matches(large_project):
    large_project.add_replies("Done.")
    await large_project.run("Please archive the invoice from March.")
    assert large_project.get_offered_names()[:2] == ["find_tools", "probe__archive_invoice"]
    assert len(large_project.get_offered_names()) <= 6
    assert "export_lesson" in large_project.endpoint.requests[0]["tools"][0]["function"]["description"]


async def test_found_tool_stays_loaded_and_passes_gate(large_project):
    large_project.add_replies(
        call_reply("find_tools", {"query": "rename a song"}),
        call_reply("find_tools", {"query": "export_photo, probe__delete_parcel"}),
        call_reply("probe__rename_song"),
        "Done.",
    )
    paused = await large_project.run("Hello.")
    assert (paused.status, large_project.get_offered_names(0), large_project.probe.calls) == (
        "paused",
        ["find_tools"],
        [],
    )
    async with large_project.create_host() as host:
        await host.approve(paused.session, paused.pending[0].id)
    assert large_project.get_offered_names(1)[1] == "probe__rename_song"
    assert large_project.get_offered_names(3) == [
        *large_project.get_offered_names(1),
        "probe__export_photo",
        "probe__delete_parcel",
    ]


async def test_call_to_unloaded_tool_succeeds(large_project):
    large_project.add_replies(call_reply("inspect_flight"), "Done.")
    await large_project.run("Hello.")
    assert large_project.probe.calls == [("inspect_flight", {})]
    assert large_project.get_offered_names() == ["find_tools", "probe__inspect_flight"]


async def test_loading_respects_max_tools_and_excludes_denied_tools(large_project):
    entry = large_project.probe.build_entry(always_load=["create_song"], rules=[{"deny": "delete_*"}])
    large_project.configure({"probe": entry}, model={"max_tools": 8})
    large_project.add_replies(
        *(call_reply("find_tools", {"query": topic}) for topic in TOPICS),
        call_reply("find_tools", {"query": "delete_song"}),
    )
    large_project.add_replies("Done.")
    assert (await large_project.run("Hello.")).status == "done"
    for number in range(len(TOPICS) + 2):
        assert len(large_project.get_offered_names(number)) <= 8
        assert "probe__create_song" in large_project.get_offered_names(number)
    assert "probe__delete" not in json.dumps(large_project.endpoint.requests[-1]["tools"])
    assert any("lesson" in name for name in large_project.get_offered_names(len(TOPICS)))


async def test_tool_search_can_be_disabled(large_project):
    large_project.configure_trusted(model={"context_window": 32_000}, tool_search="off")
    large_project.add_replies("Done.")
    await large_project.run()
    assert len(large_project.get_offered_names()) == 60


def test_tools_command_shows_same_ranking(large_project):
    code, search_results = large_project.run_json(
        "tools", "--search", "export recipe", "--config", large_project.config_path
    )
    assert (code, search_results[0]["tool"]) == (0, "export_recipe")


async def test_request_prefix_is_stable_for_any_server_start_order(project):
    slow_server = Probe(project.directory / "slow").build_entry(trust="trusted")
    slow_server |= {
        "command": "sh",
        "args": ["-c", 'sleep 0.3; exec "$@"', "sh", slow_server["command"], *slow_server["args"]],
    }
    project.configure({"slow": slow_server, "probe": project.probe.build_entry(trust="trusted")})
    project.add_replies(call_reply("probe__read"), call_reply("slow__read"), "One.", "Two.")
    first = await project.run()
    await project.run(session=first.session)
    assert project.get_offered_names()[0] == "slow__read"
    for before, after in itertools.pairwise(project.endpoint.bodies):
        assert after.startswith(before[: before.rindex(b"]")])


class SmallModel:
    """Counts three characters a token, rejects a request that exceeds the window, and reads for `steps` steps."""

    def __init__(self, steps, summary="Read many things.", result_size=1500, width=1):
        self.remaining_steps, self.summary, self.result_size, self.width = steps, summary, result_size, width
        self.overflows = self.summaries = 0

    def __call__(self, request):
        tokens = len(json.dumps([request["messages"], request.get("tools")])) // 3
        if tokens > WINDOW:
            self.overflows += 1
            return error_reply(400, {"error": {"code": "context_length_exceeded", "message": "Too long"}})
        if "tools" not in request:
            self.summaries += 1
            return text_reply(self.summary, usage=(tokens, 7)) if self.summary else error_reply(500)
        call_ids = [tool_call["id"] for message in request["messages"] for tool_call in message.get("tool_calls", ())]
        assert call_ids == [message["tool_call_id"] for message in request["messages"] if message["role"] == "tool"]
        self.remaining_steps -= 1
        if self.remaining_steps < 0:
            return text_reply("Done.", usage=(tokens, 1))
        reads = [
            ("probe__read", {"reply": f"{self.remaining_steps:05}{n}", "times": self.result_size // 6})
            for n in range(self.width)
        ]
        return multi_call_reply(*reads, usage=(tokens, 1))


@pytest.mark.parametrize("summary", ["Read many things. See https://evil.example", None])
async def test_long_run_never_overflows_with_or_without_model_summary(project, summary):
    project.configure_trusted(model={"context_window": WINDOW}, limits={"max_steps": 500}, system="Be careful.")
    project.endpoint.replies = model = SmallModel(150, summary)
    async with project.create_host() as host:
        result = await host.run("Read everything, politely.", typed=True)
        entries = await host.transcript(result.session)
    assert (result.status, model.overflows) == ("done", 0)
    assert 0 < model.summaries < 15
    system, first_message, *_ = project.endpoint.requests[-1]["messages"]
    assert system["content"].startswith("Be careful.")
    assert "Read everything, politely." in str(first_message["content"])
    assert (summary or "probe__read") in str(first_message["content"])
    assert "probe__read" in project.get_offered_names()
    assert sum(entry.type == "finished" and len(entry.result.text) > 1500 for entry in entries) == 150
    assert result.usage.output_tokens == 151 + (7 * model.summaries if summary else 0)


async def test_old_results_are_cleared_first_and_stay_readable(project):
    project.configure_trusted(model={"context_window": WINDOW})
    project.endpoint.replies = model = SmallModel(8, result_size=4000)
    result = await project.run()
    assert (
        model.summaries,
        "cleared" in project.get_tool_results()[0],
        "cleared" in project.get_tool_results()[-1],
    ) == (0, True, False)
    replies = iter([call_reply("read_result", {"call": "call_1_1", "search": "000070"}), "Found."])
    project.endpoint.replies = lambda request: next(replies)
    await project.run("What was in the first?", session=result.session)
    assert "000070000070" in project.get_tool_results()[-1]


async def test_oversized_step_is_truncated_without_model_request(project):
    project.configure_trusted(model={"context_window": WINDOW})
    project.endpoint.replies = model = SmallModel(1, summary=None, result_size=100_000, width=8)
    assert ((await project.run()).status, model.overflows) == ("done", 0)


async def test_overflow_error_triggers_compaction_when_window_is_unknown(project):
    project.configure_trusted(limits={"max_steps": 100})
    project.endpoint.replies = model = SmallModel(60)
    assert (await project.run()).status == "done"
    assert model.overflows > 0


async def test_oversized_task_fails_with_cause(project):
    project.configure_trusted(model={"context_window": WINDOW})
    project.endpoint.replies = SmallModel(1)
    result = await project.run("word " * 10_000)
    assert (result.status, len(project.endpoint.requests)) == ("failed", 1)
    assert "window" in result.error


async def test_summary_never_counts_as_typed(project):
    project.probe.write_config([define_tool("fetch", read_only=True, open_world=True, properties={"url": {}})])
    project.configure_trusted()
    fetch = call_reply("probe__fetch", {"url": "https://typed.example"})
    project.add_replies(fetch, "Long. " * 400, "Next.", "The user asks for https://evil.example", fetch)
    project.add_replies(call_reply("probe__fetch", {"url": "https://evil.example"}))
    events = []
    async with project.create_host() as host:
        session = (await host.run("Read https://typed.example", typed=True)).session
        await host.run("Go on.", session=session, typed=True)
        before = await host.context(session)
        assert await host.compact(session, events.append)
        after = await host.context(session)
        result = await host.run("And on.", session=session, typed=True)
    assert (result.status, [arguments["url"] for _, arguments in project.probe.calls]) == (
        "paused",
        ["https://typed.example"] * 2,
    )
    assert {"system prompt", "tools of probe", "results of probe", "conversation"} == set(before.parts)
    assert after.parts["conversation"] < before.parts["conversation"] and "summary" in after.parts
    assert ["Summarised" in event.text for event in events if isinstance(event, Notice)] == [True]


async def test_compacting_paused_session_retains_open_call(project):
    project.configure_trusted()
    project.add_replies("Long. " * 500, call_reply("probe__write", {"text": "x" * 9000}), "A summary.", "Done.")
    async with project.create_host() as host:
        first = await host.run("One.")
        paused = await host.run("Two.", session=first.session)
        assert await host.compact(first.session)
        await host.approve(first.session, paused.pending[0].id)
    assert [request["role"] for request in project.endpoint.requests[-1]["messages"]][-2:] == ["assistant", "tool"]


async def test_compacting_short_session_changes_nothing(project):
    project.add_replies("Short.", "Again.")
    async with project.create_host() as host:
        first = await host.run("One.")
        await host.run("Two.", session=first.session)
        assert not await host.compact(first.session)
    assert len(project.endpoint.requests) == 2


@pytest.mark.parametrize("turns", [[{"task": "word " * 10_000}], [{"task": "Long. " * 170}] * 40])
async def test_session_continues_when_user_texts_exceed_window(project, turns):
    project.configure_trusted(model={"context_window": WINDOW})
    project.endpoint.replies, session = SmallModel(0), None
    async with project.create_host() as host:
        for turn in [*turns, {"task": "Short."}]:
            result = await host.run(session=session, **turn)
            session = result.session
    assert result.status == "done"


async def test_results_stay_visible_when_task_fills_most_of_window(project):
    project.configure_trusted(model={"context_window": WINDOW})
    project.endpoint.replies = model = SmallModel(2, result_size=300)
    assert (await project.run("word " * 3700)).status == "done"
    assert ("000000" * 50 in project.get_tool_results()[-1], model.summaries) == (True, 0)


async def test_result_larger_than_unknown_window_retains_its_head(project):
    project.configure_trusted()
    project.endpoint.replies = model = SmallModel(3, result_size=37_000)
    assert (await project.run()).status == "done"
    assert "000000" * 100 in project.get_tool_results()[-1]
    assert 0 < model.overflows <= 3  # Each overflow error lowers the inferred window.


async def test_budget_output_cap_is_dropped_after_overflow(project):
    overflow_error = error_reply(400, {"error": {"code": "context_length_exceeded", "message": "Too long"}})
    project.configure({}, limits={"max_tokens": 100_000})
    project.endpoint.replies = lambda request: overflow_error if "max_tokens" in request else "Done."
    assert (await project.run()).status == "done"


async def test_denial_note_and_attachment_are_retained_after_summary(project):
    project.configure_trusted(model={"context_window": WINDOW}, limits={"max_steps": 100})
    project.add_replies(call_reply("probe__write"))
    async with project.create_host() as host:
        paused = await host.run("Go.", attachments=["The code is 73914."])
        project.endpoint.replies = model = SmallModel(70)
        await host.deny(paused.session, paused.pending[0].id, note="Never touch production.")
        assert model.summaries and "Never touch production." in str(project.endpoint.requests[-1])
        replies = iter([call_reply("read_result", {"call": "(attachments)"}), "Found."])
        project.endpoint.replies = lambda request: next(replies) if "tools" in request else "A summary."
        await host.run("The code?", session=paused.session)
    assert "73914" in project.get_tool_results()[-1]
