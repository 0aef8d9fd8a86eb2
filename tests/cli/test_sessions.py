import asyncio
import base64
import json
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

from doorkeep import Answer, UsageError
from doorkeep.cli import root_command
from support.endpoint import call_reply, multi_call_reply
from support.project import COMMAND, define_tool


@pytest.fixture
def decided_session_id(project):
    """A session with a call that a rule allowed_line, one that a rule denied, and one that the approver denied."""
    rules = [{"deny": "write", "when": {"n": {"equals": 1}}}, {"allow": "read"}]
    project.configure({"probe": project.probe.build_entry(rules=rules)})
    read_call = ("probe__read", {"reply": "marmalade\x1b[2J\n```\n", "times": 100})
    project.add_replies(
        multi_call_reply(read_call, ("probe__write", {"n": 1}), ("probe__write", {"n": 2})), "Yes (once) to call_1_3"
    )

    async def deny_call(request):
        return Answer(False, note="not today", by="the night shift")

    return asyncio.run(project.run("Tidy up.", approver=deny_call, typed=True)).session


def invoke_command(*argv):
    """Run the command in the test process, and return its output."""
    return CliRunner().invoke(root_command, argv, catch_exceptions=False).output


def test_sessions_are_listed_searched_and_deleted(project, decided_session_id):
    project.add_replies("Hello.")
    newer_session_id = project.run_json("run", "Greet \x1b[2J me.", "--config", project.config_path)[1]["session"]
    assert [summary["session"] for summary in json.loads(invoke_command("sessions", "--json"))] == [
        newer_session_id,
        decided_session_id,
    ]
    assert "Greet \\x1b[2J me.\nAnd 1 older." in invoke_command("sessions", "list", "-n", "1")
    assert invoke_command("sessions", "search", "MARMALADE", "tidy").split()[0] == decided_session_id
    assert "No session matches" in invoke_command("sessions", "search", "marmalade", "greet")
    assert invoke_command("sessions", "prune", "--older-than", "1d") == "Deleted 0 sessions.\n"
    delete_process = project.run_command("sessions", "delete", "missing", newer_session_id)
    assert (delete_process.returncode, delete_process.stdout) == (2, f"Deleted {newer_session_id}.\n")
    assert json.loads(invoke_command("sessions", "prune", "--older-than", "0m", "--json")) == [decided_session_id]
    assert json.loads(invoke_command("sessions", "--json")) == []


def test_show_prints_decision_rule_and_approver(project, decided_session_id):
    text = invoke_command("show", decided_session_id)
    allowed_line = next(line for line in text.split("\n") if "Allowed:" in line)
    denied_line = next(line for line in text.split("\n") if "Refused:" in line)
    assert "probe.read (call_1_1)" in allowed_line
    assert "probe.write (call_1_2)" in denied_line
    assert project.config_path.name in allowed_line
    assert project.config_path.name in denied_line
    assert "\n  No to call_1_3, by the night shift\n    │ not today" in text
    assert "│ Yes (once) to call_1_3" in text  # The model's text is quoted, so it cannot imitate an entry.
    assert (
        text.count("marmalade\\x1b[2J")
        < 100
        <= invoke_command("show", decided_session_id, "--full").count("marmalade\\x1b[2J")
    )
    assert "\x1b" not in text

    markdown = invoke_command("show", decided_session_id, "--markdown")
    assert "## You\n\n```\nTidy up.\n```" in markdown
    assert "````\nmarmalade\\x1b[2J\n```\n" in markdown
    transcript = json.loads(invoke_command("show", decided_session_id, "--json"))
    assert (transcript["version"], transcript["session"]) == (1, decided_session_id)
    assert [entry["answer"]["by"] for entry in transcript["entries"] if entry["type"] == "answered"] == [
        "the night shift"
    ]


def test_session_commands_import_no_sdk(decided_session_id):
    for argv in (["sessions"], ["show", decided_session_id]):
        command = [sys.executable, "-X", "importtime", *COMMAND[1:], *argv]
        process = subprocess.run(command, capture_output=True, text=True, check=True)
        imported_modules = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
        assert "doorkeep.journal.store" in imported_modules
        assert not imported_modules & {"mcp", "openai", "anthropic", "rich", "prompt_toolkit", "doorkeep.host"}


async def test_continue_uses_latest_session_and_files_are_not_typed(project):
    project.probe.write_config([define_tool("read", read_only=True, properties={"url": {"type": "string"}})])
    (project.cwd / "links.txt").write_text("See https://example.com/a now")
    (project.cwd / "dot.png").write_bytes(b"\x89PNG\0")
    project.configure({"probe": project.probe.build_entry(trust="trusted")}, model={"vision": True})
    project.add_replies("First.", call_reply("probe__read", {"url": "https://example.com/a"}))
    async with project.create_host() as host:
        first_result = await host.run("One.", allow=["*"])
        await host.call("probe.read")
    exit_code, second_result = project.run_json("run", "Two.", "--continue", "--file", "links.txt", "--file", "dot.png")
    assert (exit_code, second_result["session"]) == (3, first_result.session)
    request_json = json.dumps(project.endpoint.requests[-1])
    assert "See https://example.com/a now" in request_json
    assert "data:image/png;base64," + base64.b64encode(b"\x89PNG\0").decode() in request_json


def test_no_save_stores_no_session(project, home):
    project.add_replies(call_reply("probe__write"), "It was refused.")
    exit_code, result = project.run_json("run", "Write marmalade.", "--no-save", "--config", project.config_path)
    assert (exit_code, len(result["refused"])) == (0, 1)
    assert not any(b"marmalade" in path.read_bytes() for path in home.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("argv", "expected_message"),
    [
        (["show", "missing"], "There is no session 'missing'"),
        (["run", "Go.", "--continue"], "none to continue"),
        (["run", "Go.", "--continue", "--no-save"], "cannot be continued with --no-save"),
        (["run", "Go.", "--file", "missing.txt"], "Cannot attach missing.txt"),
        (["run", "Go.", "--file", "."], "Is a directory"),
        (["run", "Go.", "--file", sys.executable], "is not text or an image|over 20 MB"),
        (["sessions", "prune", "--older-than", "30"], "a number and a unit"),
    ],
)
def test_invalid_usage_reports_cause(argv, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        invoke_command(*argv)


def test_shell_completes_commands_and_session_ids(project, decided_session_id, monkeypatch):
    monkeypatch.setenv("_DOORKEEP_COMPLETE", "bash_complete")
    for command_line, expected in {
        "doorkeep sess": "sessions",
        f"doorkeep show {decided_session_id[:2]}": decided_session_id,
    }.items():
        monkeypatch.setenv("COMP_WORDS", command_line)
        monkeypatch.setenv("COMP_CWORD", str(command_line.count(" ")))
        assert project.run_command().stdout == f"plain,{expected}\n"


@pytest.mark.parametrize(
    ("arguments", "option"),
    [
        (["run", "Go.", "--config", "a.yaml", "--config=b.yaml"], "--config"),
        (["run", "Go.", "--schema", "a.json", "--schema", "b.json"], "--schema"),
        (["batch", "tasks", "-j2", "--concurrency", "3"], "--concurrency"),
        (["servers", "--config", "a.yaml", "--config", "b.yaml"], "--config"),
        (["sessions", "prune", "--older-than", "9w", "--older-than", "1m"], "--older-than"),
    ],
)
def test_repeated_single_valued_option_is_rejected(arguments, option):
    with pytest.raises(UsageError, match=f"{option} takes one value, but was given 2 times"):
        invoke_command(*arguments)


def test_repeated_flag_and_option_like_arguments_are_accepted():
    assert invoke_command("sessions", "search", "--json", "--json", "--", "-n", "1", "-n", "2") == "[]\n"


def test_show_prints_timestamps(decided_session_id):
    for heading in ("The run started", "Allowed: probe.read .*", "The run ended: done"):
        assert re.search(
            rf"{heading} \(\d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d [+-]\d{{4}}\)\n", invoke_command("show", decided_session_id)
        )
