"""The policies in config/ against the real servers' tool lists, and pins against server-everything.

Each example's server starts in the sandbox without a network, and none of its tools is called.
"""

import subprocess
from pathlib import Path

import anyio
import pytest

from doorkeep import Host
from doorkeep.config.reading import read_document
from doorkeep.tools.schemas import SchemaValidator
from doorkeep_servers.sandbox import get_unavailable_reason
from support.decisions import get_changes
from support.public_servers import RESOLUTION_CUTOFF

pytestmark = pytest.mark.real_servers

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "config"
ISSUE_ARGUMENTS = {"project_key": "OPS", "issue_type": "Bug", "summary": "It broke"}

EXPECTED_DECISIONS = {
    "developer.yaml": [
        ("allow", "git.git_status", {"repo_path": "."}),
        ("allow", "git.git_commit", {"repo_path": ".", "message": "Mend it"}),
        ("ask", "git.git_commit", {"repo_path": "..", "message": "Mend it"}),
        ("ask", "git.git_checkout", {"repo_path": ".", "branch_name": "main"}),
        ("deny", "git.git_reset", {"repo_path": "."}),
        ("allow", "files.read_text_file", {"path": "README.md"}),
        ("ask", "files.read_text_file", {"path": ".env.local"}),
        ("ask", "files.read_multiple_files", {"paths": ["README.md", "app/.ENV"]}),
        ("allow", "files.write_file", {"path": "src/a.py", "content": ""}),
        ("allow", "files.create_directory", {"path": "tests/new"}),
        ("ask", "files.write_file", {"path": "src/../Makefile", "content": ""}),
        ("deny", "files.write_file", {"path": "src/../.git/hooks/pre-commit", "content": ""}),
        ("deny", "files.move_file", {"source": "src/a", "destination": ".git/config"}),
        ("deny", "files.write_file", {"path": "doorkeep.yaml", "content": ""}),
        ("allow", "docs.query-docs", {"libraryId": "/pallets/click", "query": "options"}),
    ],
    "jira-job.yaml": [
        ("allow", "jira.jira_get_project_issues", {"project_key": "OPS"}),
        ("deny", "jira.jira_get_project_issues", {"project_key": "HR"}),
        ("allow", "jira.jira_get_issue", {"issue_key": "OPS-1"}),
        ("deny", "jira.jira_get_issue", {"issue_key": "HR-1"}),
        ("deny", "jira.jira_search", {"jql": "project = OPS"}),
        ("allow", "jira.jira_create_issue", ISSUE_ARGUMENTS),
        ("deny", "jira.jira_create_issue", ISSUE_ARGUMENTS | {"additional_fields": '{"project": {"key": "HR"}}'}),
        ("allow", "jira.jira_add_comment", {"issue_key": "OPS-1", "body": "Which version?"}),
        ("deny", "jira.jira_add_comment", {"issue_key": "OPS-1", "body": "Which version?", "public": True}),
        ("allow", "jira.jira_transition_issue", {"issue_key": "OPS-1", "transition_id": "11"}),
        ("deny", "jira.jira_delete_issue", {"issue_key": "OPS-1"}),
    ],
    "playwright.yaml": [
        ("allow", "browser.browser_navigate", {"url": "http://localhost:3000/login"}),
        ("ask", "browser.browser_navigate", {"url": "http://localhost:3000@other.example/"}),
        ("ask", "browser.browser_navigate", {"url": "file:///etc/passwd"}),
        ("ask", "browser.browser_tabs", {"action": "new", "url": "https://other.example"}),
        ("allow", "browser.browser_snapshot", {}),
        ("ask", "browser.browser_snapshot", {"filename": "src/a.py"}),
        ("allow", "browser.browser_console_messages", {"level": "error"}),
        ("ask", "browser.browser_click", {"target": "e1"}),
        ("deny", "browser.browser_evaluate", {"function": "() => 1"}),
    ],
}


@pytest.mark.parametrize("name", EXPECTED_DECISIONS)
async def test_example_policy_yields_expected_decisions(name, tmp_path, monkeypatch):
    if unavailable_reason := get_unavailable_reason():
        pytest.skip(unavailable_reason)
    for variable, value in {"URL": "https://jira.invalid", "USERNAME": "job", "API_TOKEN": "not-a-token"}.items():
        monkeypatch.setenv(f"JIRA_{variable}", value)
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    config = read_document(EXAMPLES_DIRECTORY / name).data
    for server in config["servers"].values():
        server |= {"sandbox": {"read": ["."]}, "start_timeout": 300}
        server["env"] = server.get("env", {}) | RESOLUTION_CUTOFF

    async def accept_review(review):
        return True

    notices = []
    async with Host.from_config(config, cwd=tmp_path, reviewer=accept_review) as host:
        await host.tools(lambda notice: notices.append(notice.text))
        # A failed server or a rule that matches no tool would emit a notice.
        assert [text for text in notices if not text.startswith("Waiting")] == []
        for verdict, label, arguments in EXPECTED_DECISIONS[name]:
            assert not SchemaValidator(host.resolve_tool(label).schema).find_errors(arguments)
            assert (await host.explain(label, arguments)).verdict == verdict, (label, arguments)
        if name == "jira-job.yaml":
            assert sum(server.offered_tool_count for server in host.describe_servers()) == 6
            assert (tmp_path / "jira-job.lock").exists()
    async with Host.from_config(config, cwd=tmp_path) as host:
        assert await host.tools()
        assert not get_changes(host)  # The pins still match after a restart.


@pytest.mark.parametrize("lock", [{}, {"lock": "doorkeep.lock"}])
@pytest.mark.parametrize("roots", [[], ["."]])
async def test_server_everything_pins_report_no_false_change(project, lock, roots):
    async def decline_elicitation(request):
        return None

    project.configure({"all": {"command": "mcp-server-everything", "roots": roots, "required": True}}, **lock)
    # The first connection closes immediately after the listing, and has no elicitor.
    assert project.run_command("trust", "all", "--yes", "--config", project.config_path).returncode == 0
    for elicitor in (decline_elicitation, None):
        async with project.create_host(elicitor=elicitor) as host:
            await host.call("all.echo", {"message": "Hello"})
            await anyio.sleep(0.5)  # No event signals that the tool list is complete.
            assert len(await host.tools()) >= 13
            assert not get_changes(host)
