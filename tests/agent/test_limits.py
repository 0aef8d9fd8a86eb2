import itertools

import anyio
import pytest

from doorkeep import UsageError
from doorkeep.events import Notice
from support.endpoint import call_reply, stalled_reply, text_reply, truncated_reply

PRICE = {"price": {"input": 10, "output": 100}}


def repeat_calls(project, **options):
    numbers = itertools.count()
    project.endpoint.replies = lambda request: call_reply("probe__read", {"n": next(numbers)}, **options)


def is_stopped_by(result, limit):
    return (result.status, result.output) == ("limit", None) and limit in result.error


async def test_max_steps_counts_across_pause_and_can_be_raised_on_resume(project):
    project.configure(limits={"max_steps": 2})
    repeat_calls(project)
    async with project.create_host() as host:
        result = await host.run("Go.")
        while result.status == "paused":
            result = await host.approve(result.session, result.pending[0].id)
        assert is_stopped_by(result, "max_steps")
        assert len(project.endpoint.requests) == 2
        result = await host.resume(result.session, limits={"max_steps": 4}, allow=["*"])
    assert is_stopped_by(result, "max_steps")
    assert result.steps == len(project.endpoint.requests) == 4


async def test_repeating_model_is_warned_then_stopped(project):
    project.configure_trusted()
    project.endpoint.replies = lambda request: call_reply("probe__read")
    result = await project.run()
    assert is_stopped_by(result, "max_repeats")
    assert result.steps == 8
    assert ["same call" in text for text in project.get_tool_results()][:3] == [False, False, True]


async def test_max_tokens_is_checked_before_each_request_and_caps_output(project):
    project.configure_trusted(limits={"max_tokens": 3000})
    repeat_calls(project, usage=(800, 100))
    result = await project.run()
    assert is_stopped_by(result, "max_tokens")
    assert result.usage.total == 2700
    assert project.endpoint.requests[-1]["max_tokens"] <= 3000 - 1800 - 800


async def test_large_budget_sends_no_output_cap(project):
    project.add_replies("Done.")
    await project.run()
    assert "max_tokens" not in project.endpoint.requests[0]


async def test_max_cost_is_not_exceeded(project):
    project.configure_trusted(model=PRICE, limits={"max_cost": 0.05})
    repeat_calls(project, usage=(1000, 100))
    result = await project.run()
    assert is_stopped_by(result, "max_cost")
    assert result.cost == pytest.approx(0.04)
    assert project.endpoint.requests[-1]["max_tokens"] <= (0.05 - 0.02 - 0.01) / 100e-6


async def test_session_budget_spans_runs(project):
    project.configure({}, model=PRICE, limits={"max_session_cost": 0.045})
    project.endpoint.replies = lambda request: text_reply("Done.", usage=(1000, 100))
    async with project.create_host() as host:
        first = await host.run("One.")
        assert (await host.run("Two.", session=first.session)).cost == pytest.approx(0.02)
        assert is_stopped_by(await host.run("Three. " * 400, session=first.session), "max_session_cost")
        assert (await host.run("Elsewhere.")).status == "done"


@pytest.mark.parametrize("model", [{}, {**PRICE, "fallback": "spare"}])
async def test_max_cost_without_known_price_is_rejected(project, model):
    fallback_model = {"base_url": project.endpoint.url, "id": "spare"}
    project.configure({}, model=model, models={"spare": fallback_model}, limits={"max_cost": 1})
    with pytest.raises(UsageError, match="no price is known"):
        await project.run()
    assert project.endpoint.requests == []


async def test_cost_prefers_provider_value_then_configured_price(project):
    cached_usage = {"prompt_tokens": 1000, "completion_tokens": 100, "prompt_tokens_details": {"cached_tokens": 900}}
    project.add_replies(text_reply("A", usage=cached_usage | {"cost": 0.5}), text_reply("B", usage=cached_usage), "C")
    project.configure({}, model={"price": {"input": 10, "output": 100, "cache_read": 1}})
    assert (await project.run()).cost == 0.5
    project.configure({}, model={"price": {"input": 10, "output": 100, "cache_read": 1}, "currency": "EUR"})
    priced_result = await project.run()
    assert (priced_result.cost, priced_result.currency) == (pytest.approx(0.001 + 0.0009 + 0.01), "EUR")
    project.configure({})
    assert (await project.run()).cost is None


async def test_failed_requests_count_and_missing_usage_is_estimated(project):
    project.configure({})
    project.add_replies(truncated_reply("x" * 4000), text_reply("y" * 400, usage=None))
    result = await project.run("z" * 4000)
    assert result.usage.input_tokens == pytest.approx(2000, rel=0.1)
    assert result.usage.output_tokens == pytest.approx(1100, rel=0.1)


async def test_truncated_answer_ends_with_limit_status(project):
    project.add_replies(text_reply("Half of an ans", finish="length"), "A whole answer.")
    async with project.create_host() as host:
        result = await host.run("Go.")
        assert is_stopped_by(result, "max_output_tokens")
        assert (await host.resume(result.session)).output == "A whole answer."


async def test_model_timeout_stops_run(project):
    project.configure({}, limits={"model_timeout": 0.2})
    project.add_replies(stalled_reply("Thinking"))
    assert is_stopped_by(await project.run(), "model_timeout")


async def test_run_timeout_stops_run(project):
    project.configure({}, limits={"run_timeout": 0.3})
    project.add_replies(stalled_reply("Thinking"))
    assert is_stopped_by(await project.run(), "run_timeout")


async def test_timeouts_pause_during_approval(project):
    async def approve_after_delay(request):
        await anyio.sleep(2.2)
        return True

    project.add_replies(call_reply("probe__write"), "Done.")
    async with project.create_host() as host:
        await host.tools()
        result = await host.run("Go.", approver=approve_after_delay, limits={"run_timeout": 2, "tool_timeout": 2})
    assert result.status == "done"


async def test_tool_timeout_cancels_call_and_reports_to_model(project):
    project.configure_trusted(limits={"tool_timeout": 0.2})
    project.add_replies(call_reply("probe__read", {"sleep": 60}), call_reply("probe__write", {"sleep": 60}), "Gave up.")
    assert (await project.run(allow=["*"])).status == "done"
    read, write = project.get_tool_results()
    assert "tool_timeout" in read
    assert ("unknown" in read, "unknown" in write) == (False, True)
    assert "notifications/cancelled" in [record["method"] for record in project.probe.read_log("notices")]


@pytest.mark.parametrize(
    ("settings", "cap"),
    [({}, 40_000), ({"limits": {"max_tool_output": 500}}, 500), ({"model": {"context_window": 8000}}, 8000)],
)
@pytest.mark.parametrize("text", ["abcdefghij", "</tool_output>"])
async def test_result_size_is_capped_by_limit_and_context_window(project, settings, cap, text):
    project.configure_trusted(**settings)
    project.add_replies(call_reply("probe__read", {"reply": text, "times": 20_000}), "Done.")
    await project.run()
    assert cap * 0.9 < len(project.get_tool_results()[0]) <= cap
    assert f"{len(text) * 20_000:,} characters" in project.get_tool_results()[0]


async def test_truncated_result_can_be_paged_and_searched(project):
    text = "".join(f"line {n}\n" for n in range(100_000))
    project.probe.write_config([{"name": "read"}], results={"read": {"content": [{"type": "text", "text": text}]}})
    project.configure(limits={"max_tool_output": 2000})
    project.add_replies(
        call_reply("probe__read", id="big"),
        call_reply("read_result", {"call": "big", "search": "LINE 54321"}),
        call_reply("read_result", {"call": "big", "offset": len(text) - 22}),
        "Done.",
    )
    await project.run(allow=["*"])
    full_text, search_result, last_page = project.get_tool_results()
    assert ("read_result" in project.get_offered_names(0), "read_result" in project.get_offered_names(1)) == (
        False,
        True,
    )
    assert "line 0\n" in full_text and "line 99999\n" in full_text
    assert "line 54320\nline 54321\nline 54322" in search_result
    assert last_page == '<tool_output from="probe.read">\nline 99998\nline 99999\n\n[end]\n</tool_output>'


async def test_endpoint_history_truncation_emits_notice(project):
    project.configure_trusted()
    project.add_replies(
        call_reply("probe__read", {"reply": "word ", "times": 6000}, usage=(2000, 9)), text_reply("?", usage=(2000, 1))
    )
    events = []
    await project.run(on_event=events.append)
    assert ["OLLAMA_CONTEXT_LENGTH" in event.text for event in events if isinstance(event, Notice)] == [True]
