"""Twelve public servers, through the host. No call here reaches outside this machine."""

import json
import socket
import subprocess
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from doorkeep import Host
from doorkeep_servers.processes import get_safe_environment
from support import strict
from support.decisions import get_changes
from support.endpoint import call_reply
from support.project import wait_until
from support.screen import PseudoTerminal

pytestmark = pytest.mark.real_servers

NO_TELEMETRY_ENV = {
    "DO_NOT_TRACK": "1",
    "CHROME_DEVTOOLS_MCP_NO_USAGE_STATISTICS": "1",
    "CHROME_DEVTOOLS_MCP_NO_UPDATE_CHECKS": "1",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
}
EVERYTHING_ENTRY = {"command": "mcp-server-everything", "args": ["stdio"]}
# Express would listen on every interface.
LOOPBACK_PRELOAD_SCRIPT = """
const { Server } = require("net"), listen = Server.prototype.listen;
Server.prototype.listen = function (port, ...rest) { return listen.call(this, port, "127.0.0.1", ...rest); };
"""


@dataclass(frozen=True)
class PublicServer:
    entry: dict
    min_tool_count: int
    offline_call: tuple[str, dict, str] | None = None  # The tool's name, the arguments and a substring of the result.


def build_server_entry(entry):
    return entry | {"env": NO_TELEMETRY_ENV | entry.get("env", {}), "start_timeout": 300}


def list_public_servers(project):
    cwd = str(project.cwd)
    endpoint_url = project.endpoint.url
    atlassian_env = {
        "JIRA_URL": endpoint_url,
        "JIRA_PERSONAL_TOKEN": "none",
        "CONFLUENCE_URL": endpoint_url,
        "CONFLUENCE_PERSONAL_TOKEN": "none",
    }
    thought = {"thought": "One", "thoughtNumber": 1, "totalThoughts": 1, "nextThoughtNeeded": False}
    entities = {"entities": [{"name": "Kiel", "entityType": "city", "observations": []}]}
    return {
        "everything": PublicServer(EVERYTHING_ENTRY, 13, ("echo", {"message": "hello"}, "hello")),
        "filesystem": PublicServer(
            {"command": "mcp-server-filesystem", "args": [cwd]},
            14,
            ("read_text_file", {"path": "a.txt"}, "some text"),
        ),
        "memory": PublicServer(
            {"command": "mcp-server-memory", "env": {"MEMORY_FILE_PATH": f"{cwd}/m"}},
            9,
            ("create_entities", entities, "Kiel"),
        ),
        "thinking": PublicServer(
            {"command": "mcp-server-sequential-thinking"},
            1,
            ("sequentialthinking", thought, "thoughtHistory"),
        ),
        "playwright": PublicServer({"command": "playwright-mcp", "args": ["--headless"]}, 25),
        "notion": PublicServer({"command": "notion-mcp-server"}, 24),
        "chrome": PublicServer({"command": "chrome-devtools-mcp", "args": ["--no-usage-statistics"]}, 30),
        "context7": PublicServer({"command": "context7-mcp"}, 2),
        "git": PublicServer({"command": "mcp-server-git"}, 12, ("git_status", {"repo_path": cwd}, "a.txt")),
        "time": PublicServer(
            {"command": "mcp-server-time"}, 2, ("get_current_time", {"timezone": "Asia/Tokyo"}, "+09:00")
        ),
        "fetch": PublicServer({"command": "mcp-server-fetch"}, 1),
        "atlassian": PublicServer({"command": "mcp-atlassian", "env": atlassian_env | {"TOOLSETS": "all"}}, 90),
    }


def run_git(project, *arguments):
    return subprocess.run(["git", *arguments], cwd=project.cwd, check=True, capture_output=True, text=True).stdout


@pytest.fixture(autouse=True)
def repository(project):
    (project.cwd / "a.txt").write_text("some text")
    run_git(project, "init")
    run_git(project, "config", "user.name", "Test")
    run_git(project, "config", "user.email", "test@example.com")


@contextmanager
def run_everything_server(project, transport):
    if transport == "stdio":
        yield EVERYTHING_ENTRY
        return
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    preload_path = project.directory / "loopback.cjs"
    preload_path.write_text(LOOPBACK_PRELOAD_SCRIPT)
    env = get_safe_environment() | {"PORT": str(port), "NODE_OPTIONS": f"--require {preload_path}"}
    log_path = project.directory / "everything.log"
    with (
        log_path.open("w") as log_file,
        subprocess.Popen(["mcp-server-everything", transport], env=env, stdout=log_file, stderr=log_file) as server,
    ):
        try:
            wait_until(lambda: f"on port {port}" in log_path.read_text())
            yield {"url": f"http://127.0.0.1:{port}/{'sse' if transport == 'sse' else 'mcp'}"}
        finally:
            server.kill()


@pytest.mark.parametrize(
    "name",
    "everything filesystem memory thinking playwright notion chrome context7 git time fetch atlassian".split(),  # noqa: SIM905
)
async def test_server_connects_matches_pins_and_is_accepted_by_all_providers(project, name):
    server = list_public_servers(project)[name]
    project.configure({name: build_server_entry(server.entry)})
    notices = []
    async with project.create_host() as host:
        tools = await host.tools(notices.append)
        assert [notice.text for notice in notices if not notice.text.startswith("Waiting")] == []
        assert len(tools) >= server.min_tool_count
        if server.offline_call:
            tool_name, arguments, expected_text = server.offline_call
            call_result = await host.call(f"{name}.{tool_name}", arguments)
            assert call_result.outcome == "ok"
            assert expected_text in call_result.text
        # `ToolStatus` does not expose the portable schema that providers receive.
        specs = [registered_tool.spec for registered_tool in host._registry.catalog]
    async with project.create_host() as host:
        await host.tools()
        assert get_changes(host) == {}
    for provider in strict.MODELS:
        assert await strict.run_conversation(provider, specs)


@pytest.mark.parametrize("transport", ["stdio", "streamableHttp", "sse"])
async def test_server_everything_tools_resources_and_prompts_work(project, transport):
    async def answer_elicitation(request):
        return {} if request.url else {"name": "Acme"}

    tool_cases = {
        "echo": ({"message": "hello"}, "Echo: hello"),
        "get-annotated-message": ({"messageType": "success", "includeImage": True}, "image/png"),
        "get-env": ({}, "PATH"),
        "get-resource-links": ({"count": 2}, "[link to the resource demo://"),
        "get-resource-reference": ({"resourceType": "Blob"}, "saved for the user"),
        "get-structured-content": ({"location": "Chicago"}, "temperature"),
        "get-sum": ({"a": 2, "b": 3}, "is 5"),
        "get-tiny-image": ({}, "image/png"),
        "get-roots-list": ({}, project.cwd.as_uri()),
        "gzip-file-as-resource": ({"data": "data:text/plain,hello", "outputType": "resource"}, "application/gzip"),
        "toggle-simulated-logging": ({}, "Started"),
        "toggle-subscriber-updates": ({}, "Started"),
        "trigger-long-running-operation": ({"duration": 1, "steps": 2}, "completed"),
        "trigger-elicitation-request": ({}, "Acme"),
        "trigger-url-elicitation": ({"url": project.endpoint.url}, "accept"),
        "list_resources": ({}, "{resourceId}"),
        "read_resource": ({"uri": "demo://resource/dynamic/text/7"}, "Resource 7"),
    }
    prompt_cases = {
        "simple-prompt": ({}, "simple prompt"),
        "args-prompt": ({"city": "Kiel"}, "Kiel"),
        "completable-prompt": ({"department": "Sales", "name": "Acme"}, "Acme"),
        "resource-prompt": ({"resourceType": "Text", "resourceId": "3"}, "Resource 3"),
    }
    events = []
    with run_everything_server(project, transport) as entry:
        project.configure({"all": entry | {"roots": ["."]}})
        async with project.create_host(elicitor=answer_elicitation) as host:
            assert {tool.name for tool in await host.tools()} == tool_cases.keys()
            for name, (arguments, expected_text) in tool_cases.items():
                call_result = await host.call(f"all.{name}", arguments, events.append)
                assert (name, call_result.outcome) == (name, "ok"), call_result.text
                assert expected_text in call_result.text
            for resource in map(json.loads, (await host.call("all.list_resources")).text.splitlines()):
                uri = resource.get("uri") or resource["uri_template"].format(resourceId=1)
                assert (await host.call("all.read_resource", {"uri": uri})).text.startswith(f"[resource {uri}]")
            assert {prompt["name"] for prompt in (await host.prompts())["all"]} == prompt_cases.keys()
            for name, (arguments, expected_text) in prompt_cases.items():
                assert expected_text in (await host.prompt("all", name, arguments))[0]
            assert get_changes(host) == {}
    assert any(event.type == "tool_progress" for event in events)


@pytest.mark.parametrize("transport", ["stdio", "streamableHttp", "sse"])
async def test_server_everything_pins_report_no_false_change(project, transport, monkeypatch):
    async def decline_elicitation(request):
        return None

    with run_everything_server(project, transport) as entry:
        project.configure({"all": entry})
        for home_index in range(4):
            monkeypatch.setenv("DOORKEEP_HOME", str(project.directory / f"home{home_index}"))
            for connection_index in range(home_index, home_index + 3):
                elicitor = decline_elicitation if connection_index % 2 else None
                async with Host.from_config(project.config_path, elicitor=elicitor) as host:
                    await host.tools()
                    if connection_index % 3:
                        assert (await host.call("all.echo", {"message": "hello"})).outcome == "ok"
                        await host.tools()
                    assert get_changes(host) == {}
        assert project.run_command("tools", "--config", project.config_path).returncode == 0
        with PseudoTerminal("tools", "--config", project.config_path, cwd=project.cwd) as terminal:
            assert terminal.wait_for_exit() == 0


def check_single_approved_call(project, tool, arguments, count_effects):
    project.add_replies(call_reply(tool, arguments), "Done.")
    exit_code, paused_result = project.run_json("run", "Do it.", "--config", project.config_path)
    assert (exit_code, count_effects()) == (3, 0)
    approve_argv = ["approve", paused_result["session"], paused_result["pending"][0]["id"]]
    assert (project.run_command(*approve_argv).returncode, count_effects()) == (0, 1)
    assert (project.run_command(*approve_argv).returncode, count_effects()) == (2, 1)


def test_filesystem_server_edits_once_after_approval(project):
    project.configure({"fs": {"command": "mcp-server-filesystem", "args": ["."]}})
    edit = {"path": "a.txt", "edits": [{"oldText": "text", "newText": "text!"}]}
    check_single_approved_call(project, "fs__edit_file", edit, lambda: (project.cwd / "a.txt").read_text().count("!"))


def test_git_server_commits_once_after_approval(project):
    project.configure({"git": {"command": "mcp-server-git"}})
    run_git(project, "add", "a.txt")
    commit = {"repo_path": str(project.cwd), "message": "Add a"}
    check_single_approved_call(
        project, "git__git_commit", commit, lambda: int(run_git(project, "rev-list", "--all", "--count"))
    )


def test_server_everything_over_http_runs_once_after_approval(project):
    """The tool fetches the URL in `data`, so a local HTTP server counts its executions."""
    fetched_paths = []

    class RecordingHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            fetched_paths.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"hello")

    with (
        HTTPServer(("127.0.0.1", 0), RecordingHandler) as http_server,
        run_everything_server(project, "streamableHttp") as entry,
    ):
        threading.Thread(target=http_server.serve_forever, daemon=True).start()
        project.configure({"all": entry})
        source = {"data": f"http://127.0.0.1:{http_server.server_port}/a"}
        check_single_approved_call(project, "all__gzip-file-as-resource", source, lambda: len(fetched_paths))
        http_server.shutdown()
