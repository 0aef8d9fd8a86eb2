import asyncio
import datetime
import threading
from typing import Annotated, Literal

import anyio.to_thread
import pytest
from pydantic import BaseModel, Field

from doorkeep import UsageError, tool
from support.endpoint import call_reply
from support.faulty_peer import wait_until_async


class Location(BaseModel):
    city: str


@tool(read_only=True)
def get_forecast(
    location: Location,
    day: Annotated[datetime.date, Field(description="Which day")],
    schema: Literal["short", "long"] = "short",
    context=None,
) -> dict:
    """The weather on a day."""
    return {
        "city": location.city,
        "weekday": day.strftime("%A"),
        "user": context,
        "thread": threading.current_thread().name,
    }


async def run_with_tools(project, *tools, **options):
    project.configure({})
    async with project.create_host(tools=tools) as host:
        return await host.run("Go.", **options)


async def test_schema_is_derived_from_signature_without_context(project):
    project.add_replies("Done.")
    await run_with_tools(project, get_forecast)
    spec = project.endpoint.requests[0]["tools"][0]["function"]
    assert (spec["name"], spec["description"]) == ("get_forecast", "The weather on a day.")
    assert list(spec["parameters"]["properties"]) == ["location", "day", "schema"]
    assert spec["parameters"]["properties"]["day"]["description"] == "Which day"
    assert (spec["parameters"]["required"], spec["parameters"]["additionalProperties"]) == (["location", "day"], False)


async def test_sync_tool_receives_typed_arguments_and_context_in_worker_thread(project):
    arguments = {"location": {"city": "Kiel"}, "day": "2027-01-04"}
    project.add_replies(
        call_reply("get_forecast", arguments),
        call_reply("get_forecast", arguments | {"context": "admin"}),
        call_reply("get_forecast", arguments | {"day": "soon"}),
        "Done.",
    )
    await run_with_tools(project, get_forecast, context="user-7")
    valid_result, forged_context_result, invalid_date_result = project.get_tool_results()
    assert '"city":"Kiel","weekday":"Monday","user":"user-7"' in valid_result
    assert "MainThread" not in valid_result
    assert "not valid" in forged_context_result and "not valid" in invalid_date_result


async def test_tool_has_side_effects_by_default(project):
    @tool
    async def send_message() -> str:
        raise AssertionError("The tool ran without approval.")

    project.add_replies(call_reply("send_message"))
    result = await run_with_tools(project, send_message)
    assert (result.status, result.pending[0].server, result.pending[0].tool) == ("paused", "python", "send_message")


async def test_tool_exception_is_returned_to_model(project):
    @tool(read_only=True, name="lookup")
    async def find_order() -> str:
        raise KeyError("no such order")

    project.add_replies(call_reply("lookup"), "Sorry.")
    assert (await run_with_tools(project, find_order)).status == "done"
    assert "KeyError: 'no such order'" in project.get_tool_results()[0]


def test_decorated_tool_remains_callable():
    assert get_forecast(Location(city="Kiel"), datetime.date(2027, 1, 4))["weekday"] == "Monday"


@pytest.mark.parametrize("function", [lambda untyped: 1, lambda *args: 1])
def test_unsupported_signature_is_rejected(function):
    with pytest.raises(UsageError, match="cannot be a tool"):
        tool(function)


def test_duplicate_tool_name_is_rejected(project):
    with pytest.raises(UsageError, match="'get_forecast' is already in use"):
        project.create_host(tools=[get_forecast, get_forecast])


async def test_blocked_sync_tools_do_not_stall_other_runs(project):
    blocked_count = 45
    started = []
    release = threading.Event()

    @tool(read_only=True)
    def block_thread() -> str:
        started.append(True)
        release.wait()
        return "released"

    project.configure({})
    async with project.create_host(tools=[block_thread, get_forecast]) as host:
        blocked_calls = [asyncio.create_task(host.call("python.block_thread")) for _ in range(blocked_count)]
        try:
            await wait_until_async(lambda: len(started) == blocked_count)
            assert anyio.to_thread.current_default_thread_limiter().borrowed_tokens == 0
            result = await host.call("python.get_forecast", {"location": {"city": "Kiel"}, "day": "2027-01-04"})
            assert "Monday" in result.text
        finally:
            release.set()
        assert {result.text for result in await asyncio.gather(*blocked_calls)} == {"released"}
