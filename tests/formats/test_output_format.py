"""Golden tests of the commands' JSON output, the log and the HTTP API, including key order."""

import json
from importlib.resources import files
from pathlib import Path
from typing import get_args

import pytest

from doorkeep import ApprovalRequest, events
from doorkeep.calls import Call, Offer, Outcome, ReasonCode, Scope
from doorkeep.messages import Source, StopReason
from doorkeep.serializers import encode_event
from support.endpoint import call_reply, text_reply
from web.conftest import serve  # noqa: F401 (a fixture)

# Times, generated ids, temporary paths and prose. Their values are compared as "*".
VOLATILE_KEYS = {
    "at", "cwd", "lines", "reason", "seconds", "session", "start_seconds", "summary", "time",
    "tokens", "updated", "version",
}  # fmt: skip

CACHE_AND_REASONING = {"cache_read_tokens": 0, "cache_write_tokens": 0, "reasoning_tokens": 0}
STEP_USAGE = {"input_tokens": 5, "output_tokens": 4, **CACHE_AND_REASONING}
READ_CALL = {"id": "c1", "server": "probe", "tool": "read", "arguments": {}, "reason": "*"}
WRITE_CALL = {"id": "c2", "server": "probe", "tool": "write", "arguments": {"count": 1}, "reason": "*"}
PAUSED_RESULT = {
    "status": "paused",
    "output": None,
    "error": None,
    "session": "*",
    "steps": 2,
    "usage": {"input_tokens": 10, "output_tokens": 8, **CACHE_AND_REASONING},
    "cost": None,
    "pending": [WRITE_CALL],
    "refused": [],
    "currency": "USD",
}
SESSION_SUMMARY = {"session": "*", "updated": "*", "status": "paused", "title": "Go.", "cwd": "*"}


def assert_json_lines(text, *expected):
    def mask_volatile_values(data):
        return {key: "*" if key in VOLATILE_KEYS else value for key, value in data.items()}

    actual = [json.loads(line, object_hook=mask_volatile_values) for line in text.splitlines()]
    assert json.dumps(actual, indent=1) == json.dumps(expected, indent=1)


@pytest.fixture
def paused_run(project):
    """Script a run that makes an allowed call, then pauses on a second one."""
    project.configure_trusted()
    project.add_replies(
        call_reply("probe__read", id="c1", text="Reading.", thinking="Hm.", usage=(5, 4)),
        call_reply("probe__write", {"count": 1}, id="c2", usage=(5, 4)),
    )


@pytest.fixture
def run_command(project):
    return lambda *arguments: project.run_command(*arguments, "--config", project.config_path).stdout


def test_events_and_log_match_golden_json(project, paused_run, run_command):
    step = {"usage": STEP_USAGE, "cost": None, "seconds": "*", "context_window": None, "currency": "USD"}
    assert_json_lines(
        run_command("run", "Go.", "--events", "--log", "log.jsonl"),
        {"session": "*", "type": "run_started"},
        {"step": 1, "model": "main", "type": "step_started"},
        {"text": "H", "type": "thinking_delta"},
        {"text": "m.", "type": "thinking_delta"},
        {"text": "Read", "type": "text_delta"},
        {"text": "ing.", "type": "text_delta"},
        {"step": 1, **step, "type": "step_finished"},
        {"call": READ_CALL, "type": "tool_started"},
        {"call": READ_CALL, "outcome": "ok", "text": "read done", "seconds": "*", "type": "tool_finished"},
        {"step": 2, "model": "main", "type": "step_started"},
        {"step": 2, **step, "type": "step_finished"},
        {"call": WRITE_CALL, "type": "approval_requested"},
        {"result": PAUSED_RESULT, "cause": None, "type": "run_finished"},
    )
    model = {"provider": "openai-compatible", "model": "test-model"}
    tokens = {"input_tokens": 5, "output_tokens": 4, "seconds": "*"}
    read = {"call": 1, "server": "probe", "tool": "read"}
    write = {"call": 2, "server": "probe", "tool": "write"}
    records = [
        ("run_started", {"version": "*"}),
        ("step_started", {"step": 1, **model}),
        ("step_finished", {"step": 1, **tokens}),
        ("tool_started", {**read, "decision": "allow", "because": "read-only tool"}),
        ("tool_finished", {**read, "outcome": "ok", "seconds": "*"}),
        ("step_started", {"step": 2, **model}),
        ("step_finished", {"step": 2, **tokens}),
        ("approval_requested", {**write, "decision": "ask", "because": "not marked read-only"}),
        ("run_finished", {"status": "paused", "steps": 2, "input_tokens": 10, "output_tokens": 8, "seconds": "*"}),
    ]
    expected = [{"time": "*", "event": name, "session": "*", **fields} for name, fields in records]
    assert_json_lines((project.cwd / "log.jsonl").read_text(), *expected)


def test_remaining_event_types_match_golden_json():
    read_call = Call("c1", "probe", "read", {}, "")
    offer = Offer("A label.", "value", "count")
    request = ApprovalRequest("c2", "probe", "write", {"count": 1}, "", "s", {"a": "b"}, "+1", (offer,), (read_call,))
    request_fields = {
        "session": "*",
        "origins": {"a": "b"},
        "preview": "+1",
        "offers": [{"label": "A label.", "scope": "value", "argument": "count"}],
        "upcoming": [READ_CALL],
    }
    instances = [
        events.StepRetried("Overloaded.", 0.5, "ModelError"),
        events.ToolProgress(read_call, 1, 2, "Half."),
        events.Notice("A notice."),
        events.ApprovalRequested(request),
    ]
    assert_json_lines(
        "\n".join(json.dumps(encode_event(event)) for event in instances),
        {"reason": "*", "wait": 0.5, "cause": "ModelError", "type": "step_retried"},
        {"call": READ_CALL, "progress": 1, "total": 2, "message": "Half.", "type": "tool_progress"},
        {"text": "A notice.", "type": "notice"},
        {"call": WRITE_CALL | request_fields, "type": "approval_requested"},
    )


def test_run_and_sessions_output_matches_golden_json(project, paused_run, run_command):
    expected = PAUSED_RESULT | {"usage": {"input_tokens": 10, "output_tokens": 8}}
    del expected["currency"]
    assert_json_lines(run_command("run", "Go.", "--json"), expected)
    assert_json_lines(project.run_command("sessions", "--json").stdout, [SESSION_SUMMARY])


def test_batch_output_matches_golden_json(project, paused_run, run_command):
    (project.cwd / "tasks.jsonl").write_text('{"id": "first", "task": "Go."}')
    assert_json_lines(run_command("batch", "tasks.jsonl", "--json"), {"id": "first", "skipped": False, **PAUSED_RESULT})


def test_doctor_output_matches_golden_json(project, run_command):
    project.configure(model={"context_window": 100_000})
    project.add_replies(call_reply("doorkeep_check"), text_reply("Done."))
    finding_fields = {
        "server": "probe",
        "trust": "untrusted",
        "protocol": "2025-11-25",
        "start_seconds": "*",
        "tools": 2,
        "tokens": "*",
    }
    expected = [
        {"status": "ok", "subject": subject, "summary": "*", "failures": [], "warnings": [], "facts": subject_fields}
        for subject, subject_fields in [("configuration", {}), ("server probe", finding_fields), ("model main", {})]
    ]
    assert_json_lines(run_command("doctor", "--json"), expected)


def test_eval_report_matches_golden_json(project):
    case = {"name": "a", "config": {}, "task": "Go.", "replies": ["Done."], "expect": {"status": "paused"}}
    (project.cwd / "a.eval.yaml").write_text(json.dumps(case))
    expected = {
        "case": "a",
        "at": "*",
        "model": "scripted",
        "runs": 1,
        "passed": 0,
        "pass_rate": 0.0,
        "steps": 1.0,
        "tokens": "*",
        "cost": 0.0,
        "currency": "USD",
        "seconds": "*",
        "failures": [{"what": "status", "expected": "paused", "actual": "done"}],
        "notices": [],
    }
    assert_json_lines(project.run_command("eval", "a.eval.yaml", "--json").stdout, [expected])


def find_missing_paths(expected, actual, path=""):
    """Yield the path of each value in `expected` that `actual` lacks. Prose may differ, and arrays may grow."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            if key not in actual:
                yield f"{path}/{key}"
            elif not (key in ("description", "summary", "version") and isinstance(value, str)):
                yield from find_missing_paths(value, actual[key], f"{path}/{key}")
    elif isinstance(expected, list) and isinstance(actual, list):
        for index, value in enumerate(expected):
            if all(any(find_missing_paths(value, candidate)) for candidate in actual):
                yield f"{path}/{index}"
    elif expected != actual:
        yield path or "/"


def test_http_responses_and_openapi_document_match_golden_json(paused_run, serve):  # noqa: F811
    api = serve()
    started = api.post("/api/runs", json={"task": "Go.", "typed": False, "model": "main", "output": None})
    assert_json_lines(started.text, {"session": "*", "status": "running"})
    session = started.json()["session"]
    entries = [entry for entry in api.read_events(session) if entry.pop("position") is not None]
    assert_json_lines(api.get(f"/api/runs/{session}").text, PAUSED_RESULT)
    assert_json_lines(api.get("/api/runs").text, [SESSION_SUMMARY])
    request = WRITE_CALL | {"session": "*", "origins": {}, "preview": None, "offers": [], "upcoming": []}
    approval = {"request": request, "title": "Go.", "cwd": "*", "lines": "*", "command": None}
    assert_json_lines(api.get("/api/approvals").text, [approval])

    document = api.get("/openapi.json").json()
    released_document = json.loads(Path(__file__).with_name("openapi_v1.json").read_text())
    assert list(find_missing_paths(released_document, document)) == []

    schemas = document["components"]["schemas"]
    entries += map(json.loads, Path(__file__).with_name("entries.jsonl").read_text().splitlines())
    instances = [("CallEntry" if entry["type"] == "call" else entry["type"].title(), entry) for entry in entries]
    instances += [("RunResult", PAUSED_RESULT), ("Usage", STEP_USAGE), ("Call", READ_CALL), ("Waiting", approval)]
    instances += [("ApprovalRequest", request), ("SessionSummary", SESSION_SUMMARY)]
    for schema_name, instance in instances:
        assert list(schemas[schema_name]["properties"]) == list(instance)


def test_openapi_enums_list_every_value():
    schemas = json.loads(files("doorkeep.web").joinpath("schemas.json").read_text())
    for schema_name, key, literal_type in [
        ("Decided", "ground", ReasonCode),
        ("Finished", "outcome", Outcome),
        ("Answer", "scope", Scope),
        ("Offer", "scope", Scope),
        ("Text", "source", Source),
        ("Replied", "stop", StopReason),
        ("Ended", "status", events.Status),
        ("RunResult", "status", events.Status),
    ]:
        assert schemas[schema_name]["properties"][key]["enum"] == list(get_args(literal_type))
