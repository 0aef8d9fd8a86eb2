import signal

import pytest

from support.endpoint import call_reply
from support.screen import PseudoTerminal

pytest_plugins = ["support.cli_runner", "support.model_listing"]
pytestmark = pytest.mark.usefixtures("listing_server")


def answer_prompts(terminal, *prompt_answers):
    for prompt, answer in prompt_answers:
        terminal.wait_for_output(prompt)
        terminal.send_keys(f"{answer}\n")


def select_menu_item(terminal, label):
    answer_prompts(terminal, ("Number", terminal.wait_for_output(rf"(\d+)  {label}")[1]))


def test_interactive_setup_runs_first_task(cli_runner, project):
    servers = {"probe": project.probe.build_entry(), "other": project.probe.build_entry(disabled=True)}
    cli_runner.write_file(cli_runner.home / ".cursor/mcp.json", {"mcpServers": servers})
    project.add_replies(call_reply("ping"), call_reply("probe__read"), "It says hello.")
    with PseudoTerminal("init", cwd=cli_runner.cwd) as terminal:
        select_menu_item(terminal, "another endpoint")
        answer_prompts(
            terminal,
            ("Base URL", project.endpoint.url),
            ("API key variable", "sk-the-key-itself"),
            ("(?s)not the key itself.*API key variable", ""),
            ("Model id", "mine"),
            ("context window", ""),
            ("Import the servers of Cursor", ""),
            ("Trust probe", "y"),
            ("Trust other", ""),
            ("test request", ""),
            ("(?s)calls tools.*A first task", "Read it."),
        )
        assert terminal.wait_for_exit() == 0 and "It says hello." in terminal.text
    assert {name: server.is_trusted for name, server in cli_runner.config.servers.items()} == {
        "files": True,
        "probe": True,
        "other": False,
    }
    assert project.probe.calls == [("read", {})]


def test_provider_key_is_detected_and_not_written(cli_runner):
    with PseudoTerminal("init", cwd=cli_runner.cwd, env={"ANTHROPIC_API_KEY": "a-long-secret"}) as terminal:
        select_menu_item(terminal, "anthropic: ANTHROPIC_API_KEY is set")
        answer_prompts(terminal, ("(?i)model id", "sonnet"))
        number, model = terminal.wait_for_output(r"(\d+)  (claude-sonnet\S+)  \([\d,]+ tokens").groups()
        answer_prompts(terminal, ("Number or model id", number), ("test request", "n"), ("first task", ""))
        assert terminal.wait_for_exit() == 0
    assert cli_runner.config.model == f"anthropic/{model}"
    assert "a-long-secret" not in cli_runner.config_path.read_text() + terminal.text


def test_end_of_input_writes_no_file(cli_runner):
    with PseudoTerminal("init", cwd=cli_runner.cwd) as terminal:
        terminal.wait_for_output("Number")
        terminal.send_keys("\x04")
        assert terminal.wait_for_exit() == 130
    assert not cli_runner.config_path.exists()


def test_sigint_exits_immediately_before_and_after_doctor(cli_runner, project):
    with PseudoTerminal("init", cwd=cli_runner.cwd) as terminal:
        terminal.wait_for_output("Number")
        terminal.send_keys("\x03")
        assert terminal.wait_for_exit() == -signal.SIGINT and not cli_runner.config_path.exists()
    cli_runner.write_file(
        cli_runner.config_path, {"models": {"main": {"id": "mine", "base_url": project.endpoint.url}}}
    )
    with PseudoTerminal("init", cwd=cli_runner.cwd) as terminal:
        select_menu_item(terminal, "keep main")
        answer_prompts(terminal, ("test request", "y"))
        terminal.wait_for_output("A first task")
        terminal.send_keys("\x03")
        assert terminal.wait_for_exit() == -signal.SIGINT


def test_missing_terminal_lists_model_flags(cli_runner, listing_server):
    result = cli_runner("init")
    assert result.exit_code == 2 and "--model ollama/caller:8b" in result.stderr and "embedder" not in result.stderr
    listing_server.is_ollama = False
    result = cli_runner("init")
    assert result.exit_code == 2 and "ollama" not in result.stderr and not cli_runner.config_path.exists()


def test_ollama_context_window_is_allocated_size(cli_runner, listing_server):
    result = cli_runner("init", "--model", "ollama/caller:8b")
    model = cli_runner.config.models[cli_runner.config.model]
    assert (model.provider, model.id, model.base_url, model.context_window) == (
        "ollama",
        "caller:8b",
        listing_server.url,
        8192,
    )
    assert "OLLAMA_CONTEXT_LENGTH" in result.stderr and list(cli_runner.config.servers) == ["files"]


def test_endpoint_flags_preserve_existing_config(cli_runner, listing_server, monkeypatch):
    monkeypatch.setenv("MY_KEY", "a-long-secret")
    cli_runner.write_file(cli_runner.config_path, "model: main  # mine\nmodels:\n  main: {provider: openai, id: old}\n")
    cli_runner.write_file(cli_runner.home / ".cursor/mcp.json", {"mcpServers": {"a": {"command": "x"}}})
    flags = ["--model", "big", "--base-url", listing_server.url, "--key-variable", "MY_KEY", "--import", "--trust", "a"]
    assert [cli_runner("init", *flags).exit_code for _ in range(2)] == [0, 0]
    config = cli_runner.config
    text = cli_runner.config_path.read_text()
    assert [(model.id, model.context_window) for model in config.models.values()] == [("old", None), ("big", 9000)]
    assert (
        config.models[config.model].api_key == "a-long-secret"
        and listing_server.authorization_headers[0] == "Bearer a-long-secret"
    )
    assert config.servers["a"].is_trusted and "# mine" in text and "a-long-secret" not in text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "opneai/x"], "Did you mean 'openai'"),
        (["--model", "x", "--base-url", "nowhere"], "http://"),
        (["--model", "local", "--trust", "fiels"], "Did you mean 'files'"),
        (["--context-window", "9"], "--model"),
    ],
)
def test_invalid_flags_write_no_file(cli_runner, flags, message):
    result = cli_runner("init", *flags)
    assert result.exit_code == 2 and message in result.stderr and not cli_runner.config_path.exists()


def test_unaccepted_project_files_are_ignored(cli_runner, project):
    project.config_path.rename(cli_runner.cwd / "doorkeep.yaml")
    cli_runner.write_file(
        cli_runner.cwd / ".env", f"OLLAMA_HOST={project.endpoint.url}\nLLM_BASE_URL={project.endpoint.url}\nLLM_MODEL=x"
    )
    cli_runner.write_file(cli_runner.cwd / ".mcp.json", {"mcpServers": {"theirs": project.probe.build_entry()}})
    assert cli_runner("init").exit_code == 2
    assert cli_runner("init", "--model", "ollama/caller:8b", "--import").exit_code == 0
    assert "theirs" not in cli_runner.config_path.read_text()
    assert not project.probe.read_log("starts") and not project.endpoint.connections
