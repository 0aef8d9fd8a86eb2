import json
import re
import signal
import subprocess

import pytest

from support.endpoint import call_reply, error_reply, stalled_reply
from support.project import COMMAND, wait_until

RESULT_KEYS = ["status", "output", "error", "session", "steps", "usage", "cost", "pending", "refused"]


def test_default_config_reads_working_directory(project, monkeypatch):
    monkeypatch.setenv("LLM_BASE_URL", project.endpoint.url)
    monkeypatch.setenv("LLM_MODEL", "any")
    (project.cwd / "a.txt").write_text("plum")
    project.add_replies(call_reply("files__read_file", {"path": "a.txt"}, text="Let me look."), "It says plum.\x1b[2J")
    process = project.run_command("run", "What is in a.txt?", stdin="piped words")
    assert (process.returncode, process.stdout) == (0, "It says plum.\\x1b[2J\n")
    assert re.search(r"step 1.*tokens.*files\.read_file.*step 2", process.stderr, re.DOTALL)
    assert "plum" in project.get_tool_results()[0]
    assert "piped words" in str(project.endpoint.requests[0]["messages"])


def test_approve_from_other_directory_uses_recorded_settings(project, tmp_path):
    (project.cwd / "schema.json").write_text('{"type": "object", "required": ["n"]}')
    project.add_replies(
        call_reply("probe__write", {"to": "x"}), call_reply("probe__read"), call_reply("submit_result", {"n": 1})
    )
    argv = ["run", "Go.", "--config", "../config.yaml", "--schema", "schema.json", "--allow", "probe.r*"]
    process = project.run_command(*argv)
    assert (process.returncode, process.stdout, project.probe.calls) == (3, "", [])

    approve_argv = re.search(r"doorkeep (approve .*)", process.stderr)[1].split()
    exit_code, result = project.run_json(*approve_argv, cwd=tmp_path)
    assert (exit_code, list(result), result["output"], result["steps"]) == (0, RESULT_KEYS, {"n": 1}, 3)
    assert project.probe.calls == [("write", {"to": "x"}), ("read", {})]
    assert [start["cwd"] for start in project.probe.read_log("starts")] == [str(project.cwd)] * 2
    assert "has restarted" not in project.get_tool_results()[0]  # No call was sent before the pause.

    assert project.run_command(*approve_argv).returncode == 2
    assert len(project.probe.calls) == 2


def test_deny_sends_note_and_continues(project):
    project.add_replies(call_reply("probe__write", {"to": "x"}), "Not written.")
    exit_code, paused = project.run_json("run", "Go.", "--config", project.config_path)
    [pending] = paused["pending"]
    assert (exit_code, list(pending)) == (3, ["id", "server", "tool", "arguments", "reason"])
    process_without_id = project.run_command("approve", paused["session"])
    assert (process_without_id.returncode, pending["id"] in process_without_id.stderr) == (2, True)
    exit_code, result = project.run_json("deny", paused["session"], pending["id"], "--note", "not today")
    assert (exit_code, [call["id"] for call in result["refused"]], project.probe.calls) == (0, [pending["id"]], [])
    assert "not today" in project.get_tool_results()[0]


def test_on_ask_deny_continues_and_events_are_json_lines(project):
    project.add_replies(call_reply("probe__write"), "Not written.")
    process = project.run_command("run", "Go.", "--config", project.config_path, "--on-ask", "deny", "--events")
    events = [json.loads(line) for line in process.stdout.splitlines()]
    assert (process.returncode, events[0]["type"], events[-1]["type"]) == (0, "run_started", "run_finished")
    assert "--on-ask deny" in events[-1]["result"]["refused"][0]["reason"]
    assert project.probe.calls == []


@pytest.mark.parametrize(
    ("replies", "argv", "expected_code", "status"),
    [([error_reply(401)], [], 1, "failed"), ([call_reply("nothing")], ["--max-steps", 1], 4, "limit")],
)
def test_unfinished_run_exits_non_zero(project, replies, argv, expected_code, status):
    project.add_replies(*replies)
    exit_code, result = project.run_json("run", "Go.", "--config", project.config_path, *argv)
    assert (exit_code, result["status"], result["output"]) == (expected_code, status, None)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_run_can_be_resumed(project, signal_number):
    project.add_replies(stalled_reply("Thinking"), "Done.")
    argv = [*COMMAND, "run", "Go.", "--config", project.config_path, "--json"]
    with subprocess.Popen(argv, cwd=project.cwd, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        wait_until(lambda: project.endpoint.requests)
        process.send_signal(signal_number)
        result = json.load(process.stdout)
    assert (process.returncode, result["status"]) == (130, "interrupted")
    assert project.run_command("resume", result["session"]).stdout == "Done.\n"


@pytest.mark.parametrize(
    ("argv", "expected_message"),
    [
        (["run", "Go.", "--config", "gone.yaml"], "Cannot read"),
        (["run", "Go.", "--model", "script:gone.yaml"], "Cannot read"),
        (["run", "Go.", "--model", "local", "--allow", "write"], "SERVER.TOOL"),
        (["run", "Go.", "--model", "local", "--max-steps", "0"], "greater than 0"),
        (["approve", "nope", "call"], "no session"),
    ],
)
def test_invalid_usage_exits_2_and_reports_cause(project, argv, expected_message):
    process = project.run_command(*argv)
    assert (process.returncode, expected_message in process.stderr) == (2, True), process.stderr


def test_scripted_model_needs_no_network(project):
    (project.cwd / "script.yaml").write_text("- {tool: files.list_files}\n- Listed.\n")
    assert project.run_command("run", "Go.", "--model", "script:script.yaml").stdout == "Listed.\n"


def test_tools_lists_decisions_and_call_counts_as_approval(project):
    project.configure(
        {"probe": project.probe.build_entry(trust="trusted", rules=[{"deny": "write", "when": {"n": {"min": 5}}}])}
    )
    exit_code, tools = project.run_json("tools", "--config", project.config_path)
    assert (exit_code, [(row["server"], row["tool"], row["decision"]) for row in tools]) == (
        0,
        [("probe", "read", "run"), ("probe", "write", "depends")],
    )
    assert (
        project.run_command("call", "probe.write", '{"n": 1}', "--config", project.config_path).stdout == "write done\n"
    )
    denied_process = project.run_command("call", "probe.write", '{"n": 9}', "--config", project.config_path)
    assert (denied_process.returncode, "deny rule" in denied_process.stderr) == (1, True)
    assert project.probe.calls == [("write", {"n": 1})]
