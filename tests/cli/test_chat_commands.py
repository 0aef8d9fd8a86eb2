"""The chat's slash commands, and the chat with piped input."""

import pytest

from doorkeep.cli.chat.commands import execute_line
from doorkeep.cli.chat.state import Chat
from doorkeep.cli.ui.progress import ProgressPrinter
from doorkeep.errors import UsageError
from support.endpoint import call_reply
from support.project import define_tool


class AcceptingTerminal:
    async def ask_review(self, review):
        print(review.details)
        return True


@pytest.fixture
async def execute_lines(project, capsys):
    """An async function that executes input lines and returns their output with normalized whitespace."""
    async with project.create_host() as host:
        chat = Chat(host, ProgressPrinter(live=False), AcceptingTerminal(), {"allow": ()}, is_typed=True, is_saved=True)
        await chat.switch_session(None)

        async def execute_lines(*lines):
            for line in lines:
                await execute_line(chat, line)
            return " ".join("".join(capsys.readouterr()).split())

        yield execute_lines


async def test_run_stops_at_budget_and_resumes_after_increase(project, execute_lines):
    project.add_replies(call_reply("nothing"), "At last.")
    assert await execute_lines("/budget max_steps=1") == "max_steps 1"
    assert "At last." not in await execute_lines("Go.")
    assert "At last." in await execute_lines("/budget max_steps 5", "/resume")


async def test_new_clears_history_and_resume_restores_it(project, execute_lines):
    project.add_replies("One.", "Two.", "Three.")
    await execute_lines("About apples.", "/new", "/etc/hosts is a path, not a command.")
    assert "apples" not in str(project.endpoint.requests[-1])
    session_id = (await execute_lines("/sessions apples")).split()[0]
    assert "About apples." in await execute_lines(f"/resume {session_id}")
    await execute_lines("And more.")
    assert "apples" in str(project.endpoint.requests[-1])


async def test_resume_prints_last_exchange_without_attachments(project, execute_lines):
    project.add_replies("One.")
    (project.cwd / "a.txt").write_text("marmalade")
    await execute_lines("First.", "See @a.txt", "/new")  # The second run fails, because no reply is scripted.
    session_id = (await execute_lines("/sessions")).split()[0]
    output = await execute_lines(f"/resume {session_id}")
    assert "See @a.txt" in output and "One." not in output and "marmalade" not in output


async def test_servers_are_listed_and_restarted(project, execute_lines):
    assert await execute_lines("/tools wri") == "probe.write ask A tool."
    assert await execute_lines("/servers") == "probe up untrusted 2 tools"
    project.probe.write_config([define_tool("write", description="Now it [bold]differs.")])
    assert "probe.write withheld" in await execute_lines("/restart probe", "/tools")
    assert "differs" in await execute_lines("/trust")
    assert await execute_lines("/tools") == "probe.write ask Now it [bold]differs."


async def test_context_is_shown_and_compacted(project, execute_lines):
    assert await execute_lines("/compact") == "There is nothing to compact."
    project.add_replies("marmalade " * 2000, "Two.", "It was about jam.", "Three.")
    assert "probe" in await execute_lines("One.", "Two.", "/context")
    assert "The context now takes" in await execute_lines("/compact")
    await execute_lines("Three.")
    assert "about jam" in str(project.endpoint.requests[-1])
    assert "marmalade" not in str(project.endpoint.requests[-1])


async def test_help_lists_every_command(execute_lines):
    output_tokens = (await execute_lines("/help")).split()
    names = ["model", "effort", "budget", "servers", "restart", "tools", "trust", "sessions", "new", "help"]
    assert {f"/{name}" for name in names} <= set(output_tokens)


async def test_invalid_command_raises_usage_error_without_model_request(project, execute_lines):
    for line, error_pattern in {
        "/modle": "Did you mean 'model'",
        "/model nothing": "No model is named",
        "/effort enormous": "takes one of",
        "/budget max_step 3": "Did you mean 'max_steps'",
        "/budget max_steps many": "takes a number",
        "/budget max_steps 0": "greater than 0",
        "/restart": "requires a SERVER argument",
        "/resume": "has no unfinished run",
        "/resume missing": "There is no session",
        "/probe:missing": "There is no prompt",
        "See @probe:note://a": "has no resources",
    }.items():
        with pytest.raises(UsageError, match=error_pattern):
            await execute_lines(line)
    assert project.endpoint.requests == []


def test_piped_lines_are_not_typed_input_and_pause_exits_chat(project):
    project.configure_trusted()
    project.probe.write_config([define_tool("read", read_only=True, properties={"url": {"type": "string"}})])
    (project.cwd / "a.txt").write_text("marmalade")
    project.add_replies("**One.**", call_reply("probe__read", {"url": "https://example.com/a"}))
    process = project.run_command("--config", project.config_path, stdin="See @a.txt\n\nGet https://example.com/a\ny\n")
    assert (process.returncode, process.stdout) == (3, "**One.**\n")
    assert "doorkeep approve" in process.stderr
    assert "marmalade" not in str(project.endpoint.requests)
    assert project.probe.calls == []
