import datetime
import json
import sqlite3
from contextlib import closing

import pytest
from pydantic import BaseModel, field_validator

from doorkeep import UsageError
from support.endpoint import call_reply


class Part(BaseModel):
    name: str


class Summary(BaseModel):
    count: int
    parts: list[Part]

    @field_validator("count")
    @classmethod
    def is_even(cls, count):
        assert count % 2 == 0, "must be even"
        return count


VALID_ANSWER = {"count": 2, "parts": [{"name": "a"}]}


async def test_submit_result_ends_loop_after_errors_are_corrected(project):
    project.add_replies(
        "In prose.",
        call_reply("submit_result", {"count": "two"}),
        call_reply("submit_result", VALID_ANSWER | {"count": 3}),
        call_reply("submit_result", VALID_ANSWER),
    )
    result = await project.run(output=Summary)
    assert (result.status, result.output) == ("done", Summary(**VALID_ANSWER))
    assert "submit_result" in project.endpoint.requests[1]["messages"][-1]["content"]
    assert '"parts" is a required property' in project.get_tool_results()[0]
    assert "must be even" in project.get_tool_results()[1]
    assert all(request.get("tool_choice", "auto") == "auto" for request in project.endpoint.requests)


async def test_response_format_is_sent_in_final_request(project):
    project.configure_trusted(structured_output="response_format")
    project.add_replies(
        call_reply("probe__read"), "In prose.", '{"count": 3, "parts": []}', f"```json\n{json.dumps(VALID_ANSWER)}\n```"
    )
    result = await project.run(output=Summary)
    assert result.output == Summary(**VALID_ANSWER)
    assert ["response_format" in request for request in project.endpoint.requests] == [False, False, True, True]
    assert "submit_result" not in project.get_offered_names(0)
    assert "must be even" in project.endpoint.requests[3]["messages"][-1]["content"]


@pytest.mark.parametrize("mode", ["tool", "response_format"])
async def test_missing_valid_result_ends_with_limit_status(project, mode):
    project.configure({}, structured_output=mode, limits={"max_steps": 3})
    project.add_replies("One.", "Two.", "Three.")
    result = await project.run(output=Summary)
    assert (result.status, result.output) == ("limit", None)


async def test_non_object_answer_is_unwrapped(project):
    project.add_replies(
        call_reply("submit_result", {"result": [1, "x"]}), call_reply("submit_result", {"result": [1, 2]})
    )
    assert (await project.run(output={"type": "array", "items": {"type": "integer"}})).output == [1, 2]


async def test_output_class_is_restored_after_pause(project):
    project.add_replies(call_reply("probe__write"), call_reply("submit_result", VALID_ANSWER))
    async with project.create_host() as host:
        paused = await host.run("Go.", output=Summary)
        assert (await host.approve(paused.session, paused.pending[0].id)).output == Summary(**VALID_ANSWER)


@pytest.mark.parametrize("schema", [{"type": "strnig"}, {"$ref": "http://127.0.0.1:1/schema.json"}, int])
async def test_invalid_schema_is_rejected_before_any_request(project, schema):
    with pytest.raises(UsageError, match=r"(?i)schema"):
        await project.run(output=schema)
    assert project.endpoint.requests == []


DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


@pytest.mark.parametrize("mode", ["tool", "response_format"])
@pytest.mark.parametrize(
    ("schema", "invalid", "valid"),
    [
        ({"properties": {"a": {"format": "date"}}}, {"a": "next Tuesday"}, {"a": "2027-01-12"}),
        (DRAFT_7 | {"properties": {"a": {"format": "duration"}}}, {"a": "one day"}, {"a": "P1D"}),
        (
            {"properties": {"a": {"minimum": 0, "exclusiveMinimum": True}}, "dependentRequired": {"a": ["b"]}},
            {"a": 1},
            {"a": 1, "b": 2},
        ),
    ],
)
async def test_answer_must_satisfy_every_keyword(project, mode, schema, invalid, valid):
    project.configure({}, structured_output=mode)
    if mode == "tool":
        project.add_replies(call_reply("submit_result", invalid), call_reply("submit_result", valid))
    else:
        project.add_replies(json.dumps(invalid), json.dumps(invalid), json.dumps(valid))
    assert (await project.run(output=schema)).output == valid


async def test_pydantic_class_validates_its_own_formats(project):
    class Meeting(BaseModel):
        start: datetime.datetime

    project.configure({})
    project.add_replies(call_reply("submit_result", {"start": "2027-01-12T10:00"}))
    assert (await project.run(output=Meeting)).output.start == datetime.datetime(2027, 1, 12, 10)


@pytest.mark.parametrize(
    ("keyword", "value"),
    [("minimum", None), ("enum", None), ("properties", []), ("dependentRequired", "b"), ("exclusiveMinimum", True)],
)
async def test_invalid_keyword_value_is_rejected_with_its_location(project, keyword, value):
    with pytest.raises(UsageError, match=rf"at properties\.a\.{keyword}, "):
        await project.run(output={"properties": {"a": {keyword: value}}})


def test_schema_file_with_empty_keyword_exits_with_usage_error(project):
    (project.cwd / "schema.yaml").write_text("properties:\n  count:\n    minimum:\n")
    process = project.run_command("run", "Count.", "--config", project.config_path, "--schema", "schema.yaml")
    assert (process.returncode, project.endpoint.requests) == (2, [])
    assert "properties.count.minimum" in process.stderr


async def test_stored_session_with_null_keyword_still_resumes(project, home):
    project.add_replies(call_reply("probe__write"), call_reply("submit_result", {"count": 1}))
    paused = await project.run(output={"properties": {"count": {"minimum": 4711}}})
    with closing(sqlite3.connect(home / "state/sessions.db")) as database, database:
        update = """UPDATE entries SET entry = replace(entry, '"minimum":4711', '"minimum":null')"""
        database.execute(update)
    async with project.create_host() as host:
        assert (await host.approve(paused.session, paused.pending[0].id)).output == {"count": 1}
