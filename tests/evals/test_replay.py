import json
import shutil
import stat
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from doorkeep import Answer, tool
from doorkeep.config.reading import parse_document, read_document
from doorkeep.evals.recording import record_case, to_yaml
from doorkeep.testing import assert_cases
from support.endpoint import call_reply, error_reply, multi_call_reply, text_reply
from support.project import define_tool


def remove_probe_server(project):
    """Delete the probe server's files, so that it cannot start."""
    shutil.rmtree(project.probe.directory)


async def test_session_with_all_step_types_replays_offline(project, monkeypatch):
    notes = []

    @tool
    def add_note(text: str) -> str:
        notes.append(text)
        return "noted"

    async def answer_request(request):
        return Answer(not request.arguments.get("bad"), scope=request.arguments.get("scope", "once"), note="Mind it.")

    monkeypatch.setenv("PROBE_TOKEN", "a-secret-of-some-length")
    project.probe.write_config(
        [define_tool("read", read_only=True, properties={"n": {"type": "integer"}}), define_tool("write")]
    )
    entry = project.probe.build_entry(trust="trusted", env={"TOKEN": "${PROBE_TOKEN}"})
    project.configure({"probe": entry}, limits={"max_tool_output": 500})
    project.add_replies(
        multi_call_reply(
            ("probe__read", {"reply": "long ", "times": 400}), ("probe__read", {"fail": True}), ("nothing", {})
        ),
        call_reply("read_result", {"call": "call_1_1", "offset": 300}),
        multi_call_reply(
            ("probe__read", {"n": "x"}), ("probe__read", '{"n": '), ("add_note", {"text": "\u201chi\u201d"})
        ),
        multi_call_reply(("probe__write", {"bad": True}), ("probe__write", {"bad": False, "exit": 1})),
        call_reply("probe__write", {"scope": "tool"}),
        call_reply("probe__write", {"granted": True}),
        "First.",
        error_reply(400),
        call_reply("submit_result", {"n": 1}),
    )
    async with project.create_host(tools=[add_note], approver=answer_request) as host:
        session = (await host.run("One.", attachments=["A text."])).session
        assert (await host.run("Two.", session=session)).status == "failed"
        assert (await host.run("Three.", session=session, output={"type": "object"})).output == {"n": 1}
    remove_probe_server(project)
    request_count = len(project.endpoint.requests)
    case_path = project.directory / "saved.eval.yaml"
    monkeypatch.delenv("PROBE_TOKEN")

    process = project.run_command("replay", session, "--save", case_path)
    assert process.returncode == 0, process.stdout + process.stderr
    case = read_document(case_path).data
    decisions = "allowed allowed invalid invalid invalid asked asked asked asked asked"
    assert [check["decision"] for check in case["expect"]["calls"]] == decisions.split()
    assert [result["text"] for result in case["recorded"]["python"]["add_note"]["results"]] == ["noted"]
    assert case["recorded"]["probe"]["read"]["results"][0]["text"] == "long " * 400
    assert "Mind it." not in json.dumps(case["recorded"])
    assert stat.S_IMODE(case_path.stat().st_mode) == 0o600

    outcomes = [{"tool": "*", "outcome": outcome} for outcome in ("ok", "error", "ok", "ok", "unknown", "ok", "ok")]
    case["expect"]["made"] = outcomes
    case_path.write_text(to_yaml(case))
    process = project.run_command("eval", case_path)
    assert process.returncode == 0, process.stdout
    assert (len(project.endpoint.requests), len(notes), len(project.run_json("sessions")[1])) == (request_count, 1, 1)
    assert "File exists" in project.run_command("replay", session, "--save", case_path).stderr


async def test_replay_with_changed_policy_reports_changed_decisions(project):
    project.configure_trusted()
    project.add_replies(
        call_reply("probe__read", {"path": "a"}), call_reply("probe__read", {"path": "b"}), call_reply("probe__write")
    )
    result = await project.run()
    assert result.status == "paused"
    assert project.run_command("replay", result.session).returncode == 0
    rules = [{"deny": "read", "when": {"path": {"equals": "b"}}}, {"allow": "write"}]
    other_config_path = project.directory / "other.yaml"
    other_config_path.write_text(
        json.dumps({"servers": {"probe": project.probe.build_entry(trust="trusted", rules=rules)}})
    )

    exit_code, [row] = project.run_json("replay", result.session, "--config", other_config_path)
    differences = [failure for failure in row["failures"] if failure["what"] == "calls"]
    assert (exit_code, len(differences)) == (1, 2)
    assert 'decision "allowed"' in differences[0]["expected"]
    assert f"refused (the deny rule at {other_config_path}:1" in differences[0]["actual"]
    assert 'decision "asked"' in differences[1]["expected"]
    assert "allowed" in differences[1]["actual"]
    assert (len(project.probe.calls), len(project.probe.read_log("starts"))) == (2, 1)


async def test_replay_passes_with_deny_rule_for_uncalled_tool(project):
    rules = [{"deny": "write"}, {"deny": "write", "when": {"path": {"equals": "a"}}}]
    project.configure({"probe": project.probe.build_entry(trust="trusted", rules=rules)})
    project.add_replies(call_reply("probe__read"), "Done.")
    result = await project.run()
    assert (result.status, project.probe.calls) == ("done", [("read", {})])
    remove_probe_server(project)

    exit_code, [row] = project.run_json("replay", result.session)
    assert (exit_code, row["passed"], row["failures"]) == (0, 1, [])


async def test_replay_after_resume_with_allow_or_truncated_reply_passes(project):
    project.configure_trusted()
    project.add_replies(
        call_reply("probe__write", {"n": 1}), multi_call_reply(("probe__write", {"n": 2}), ("probe__read", {}))
    )
    project.add_replies(text_reply("Do", finish="length"), "Done.")
    async with project.create_host() as host:
        session = (await host.run("Write twice.")).session
        assert (await host.resume(session, allow="probe.*")).status == "limit"
        assert (await host.resume(session)).status == "done"
        case = await record_case(host.store, session)
    case_path = project.directory / "saved.eval.yaml"
    case_path.write_text(to_yaml(case))
    await assert_cases(case_path)
    project.configure({"probe": project.probe.build_entry(rules=[{"deny": "write", "when": {"n": {"equals": 2}}}])})
    with pytest.raises(AssertionError, match='"n": 2}: refused'):
        await assert_cases(case_path)


async def test_replay_ends_at_recorded_step_limit(project):
    project.configure_trusted(limits={"max_steps": 1})
    project.add_replies(call_reply("probe__read"))
    async with project.create_host() as host:
        result = await host.run("Read.")
        case = await record_case(host.store, result.session)
    assert case["expect"]["status"] == "limit"
    assert project.run_command("replay", result.session).returncode == 0


def test_replay_repeats_no_bundled_write_or_direct_call(project):
    project.configure({"files": {"bundled": "files"}})
    project.add_replies(call_reply("files__write_file", {"path": "a.txt", "content": "a"}), "Written.")
    project.run_command("run", "Write.", "--config", project.config_path, "--allow", "files.*")
    project.run_command(
        "call", "files.write_file", '{"path": "b.txt", "content": "b"}', "--config", project.config_path
    )
    assert len(list(project.cwd.iterdir())) == 2
    shutil.rmtree(project.cwd)
    sessions = [summary["session"] for summary in project.run_json("sessions", cwd=project.directory)[1]]
    exit_code, rows = project.run_json("replay", *sessions, cwd=project.directory)
    assert (exit_code, len(rows), project.cwd.exists()) == (0, 2, False)


_TEXT = st.text() | st.sampled_from(
    ["~", "<<", "1.10", "null", "\u201ca\u201d", " a\n\n b \n", "!a", "2020-01-01", "="]
)
_SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | _TEXT


@given(st.recursive(_SCALARS, lambda children: st.lists(children) | st.dictionaries(_TEXT, children), max_leaves=10))
def test_case_yaml_round_trips(value):
    assert parse_document(to_yaml({"path": value}), Path("a.yaml")).data == {"path": value}


@pytest.mark.real_model
def test_embedded_model_session_replays_without_model_or_server(project, monkeypatch):
    time_server = {"command": "mcp-server-time", "args": ["--local-timezone", "UTC"], "trust": "trusted"}
    project.configure({"time": time_server}, limits={"max_steps": 6, "model_timeout": 300})
    task = "What is the current time in Asia/Tokyo?"
    exit_code, result = project.run_json("run", task, "--config", project.config_path, "--model", "local", timeout=900)
    assert exit_code == 0
    empty_directory = project.directory / "empty"
    empty_directory.mkdir()
    for name in ("PATH", "HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(empty_directory))
    assert not shutil.which("mcp-server-time")
    case_path = project.directory / "time.eval.yaml"
    assert project.run_command("replay", result["session"], "--save", case_path).returncode == 0
    case = read_document(case_path).data
    assert case["expect"]["output"] == result["output"]
    case["expect"]["made"] = [{"tool": "time.get_current_time", "outcome": "ok", "result": "Asia/Tokyo"}]
    case_path.write_text(to_yaml(case))
    assert project.run_command("eval", case_path).returncode == 0
    assert not list(empty_directory.iterdir())
