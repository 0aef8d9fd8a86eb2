"""The real embedded model, through the command. Each task asks for a value that the model cannot guess."""

import json

import pytest

from real.test_servers import build_server_entry, list_public_servers

pytestmark = pytest.mark.real_model

FILES_SERVER = {"files": {"bundled": "files", "read_only": True}}


def run_task(project, task, servers, *options):
    """Return the run's result, and the tool name and text of each successful call."""
    project.configure(servers, limits={"max_steps": 8, "model_timeout": 300})
    process = project.run_command(
        "run", task, "--config", project.config_path, "--model", "local", "--events", *options, timeout=900
    )
    events = [json.loads(line) for line in process.stdout.splitlines()]
    assert process.returncode == 0, process.stderr
    finished_events = [event for event in events if event["type"] == "tool_finished" and event["outcome"] == "ok"]
    return events[-1]["result"], [(event["call"]["tool"], event["text"]) for event in finished_events]


def test_model_lists_and_reads_files(project):
    (project.cwd / "notes").mkdir()
    (project.cwd / "notes" / "tuesday.txt").write_text("The codeword is marzipan.\n")
    result, calls = run_task(project, "List notes/, read the file in it and tell me the codeword.", FILES_SERVER)
    assert "marzipan" in result["output"].lower()
    assert [name for name, _ in calls] == ["list_files", "read_file"]


def test_model_submits_structured_result(project):
    (project.cwd / "README.md").write_text("The service listens on port 48213.\n")
    schema = {"type": "object", "properties": {"port": {"type": "integer"}}, "required": ["port"]}
    (project.directory / "schema.json").write_text(json.dumps(schema))
    task = "Read README.md. Which port does the service listen on?"
    result, calls = run_task(project, task, FILES_SERVER, "--schema", project.directory / "schema.json")
    assert result["output"] == {"port": 48213}
    assert calls[-1][0] == "submit_result"


def test_model_calls_time_server(project):
    servers = {"time": {"command": "mcp-server-time", "args": ["--local-timezone", "UTC"], "trust": "trusted"}}
    result, calls = run_task(project, "What is the current time in Asia/Tokyo?", servers)
    assert calls[0][0] == "get_current_time"
    assert json.loads(calls[0][1])["timezone"] == "Asia/Tokyo"
    assert result["output"]


def test_model_finds_tool_among_twelve_servers_in_8k_window(project):
    servers = {
        name: build_server_entry(server.entry) | {"required": True}
        for name, server in list_public_servers(project).items()
    }
    servers["time"] |= {"trust": "trusted"}
    result, calls = run_task(project, "What is the current time in Asia/Tokyo?", servers)
    assert "get_current_time" in [name for name, _ in calls]
    assert result["output"]
