import json
import sys
from unittest.mock import Mock

import pytest

from doorkeep.config import editing
from support import sdk_server
from support.screen import PseudoTerminal

pytest_plugins = ["support.cli_runner"]

URL = "https://wiki.example/mcp"


def list_servers(cli_runner):
    return {row.pop("server"): row for row in json.loads(cli_runner("servers", "list", "--json").stdout)}


def test_added_server_is_callable_and_default_server_remains(cli_runner, project):
    entry = project.probe.build_entry()
    assert (
        cli_runner("servers", "add", "probe", "-e", "MODE=a=b", "--", entry["command"], *entry["args"]).exit_code == 0
    )
    assert cli_runner("call", "probe.read").stdout == "read done\n"
    assert project.probe.read_log("starts")[0]["env"]["MODE"] == "a=b"
    assert {name: row["trust"] for name, row in list_servers(cli_runner).items()} == {
        "files": "trusted",
        "probe": "untrusted",
    }
    assert cli_runner.config_path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("argv", [["AT=db://h", "notes", "B=2"], ["AT=db://h notes B=2"]])
def test_assignments_before_command_become_env(cli_runner, argv):
    cli_runner("servers", "add", "notes", "--", *argv)
    server = cli_runner.config.servers["notes"]
    assert (server.env, server.command, server.args) == ({"AT": "db://h"}, "notes", ["B=2"])


@pytest.mark.parametrize(
    "template", ['{"mcpServers": {%s}}', '"mcpServers": {%s}', '{"servers": {%s}}', "{%s}", "  %s, // ours\n", "%s,\n"]
)
def test_readme_snippet_is_imported_from_stdin(cli_runner, project, template):
    result = project.run_command(
        "servers", "import", "-", stdin=template % '"notes": {"command": "x", "trust": "trusted"}'
    )
    assert result.returncode == 0
    assert cli_runner.config.servers["notes"].command == "x" and not cli_runner.config.servers["notes"].is_trusted


@pytest.mark.parametrize("indent", [None, 2, "\t"])
def test_pasted_json_block_is_readable_and_editable(cli_runner, indent):
    json_block = json.dumps({"mcpServers": {"a": {"command": "x"}, "b": {"command": "y"}}}, indent=indent)
    cli_runner.write_file(
        cli_runner.config_path, f"servers:\n  own: {{command: z}}\n{json_block}\n# mine\nsystem: Be brief.\n"
    )
    assert list(list_servers(cli_runner)) == ["own", "a", "b"]
    assert [cli_runner("servers", *argv).exit_code for argv in (["remove", "a"], ["add", "c", "z"])] == [0, 0]
    assert list(list_servers(cli_runner)) == ["own", "c", "b"]
    assert cli_runner.config_path.read_text().endswith("# mine\nsystem: Be brief.\n")


def test_list_is_default_subcommand_and_allows_unset_variables(cli_runner):
    file = cli_runner.write_file(cli_runner.cwd / "other.yaml", "servers: {a: {command: x, env: {KEY: '${NOT_SET}'}}}")
    result = cli_runner("servers", "--config", file, "--json")
    assert json.loads(result.stdout)[0]["server"] == "a" and "NOT_SET is not set" in result.stderr
    assert cli_runner("servers", "--config", file, "remove", "a").exit_code == 2


def test_disabled_server_and_empty_search_are_reported(cli_runner, project):
    cli_runner.write_file(
        cli_runner.config_path,
        {"servers": {"probe": project.probe.build_entry(), "old": {"command": "x", "enabled": False}}},
    )
    result = cli_runner("call", "old.read")
    assert result.exit_code == 2 and "old is disabled" in result.stderr and project.probe.read_log("starts") == []
    assert "No tool matches" in cli_runner("tools", "--search", "marmalade").stderr


def test_call_prints_progress_to_stderr(cli_runner):
    cli_runner("servers", "add", "peer", "--", sys.executable, sdk_server.__file__)
    result = cli_runner("call", "peer.count")
    assert result.stdout == "counted\n" and "1/2 half way" in result.stderr


def test_header_variable_is_stored_unexpanded(cli_runner, monkeypatch):
    result = cli_runner("servers", "add", "wiki", URL, "--trust", "-H", "Authorization: Bearer ${WIKI_TOKEN}")
    assert result.exit_code == 0 and "WIKI_TOKEN is not set" in result.stderr
    monkeypatch.setenv("WIKI_TOKEN", "a-long-secret")
    cli_runner("servers", "add", "shell", "--bundled", "shell")
    wiki = cli_runner.config.servers["wiki"]
    assert (wiki.url, wiki.headers, wiki.is_trusted) == (URL, {"Authorization": "Bearer a-long-secret"}, True)
    assert "a-long-secret" not in cli_runner.config_path.read_text()


def test_script_path_is_stored_absolute(cli_runner):
    cli_runner.write_file(cli_runner.cwd / "server.py", "")
    cli_runner("servers", "add", "mine", "--", "python", "server.py", ".")
    assert cli_runner.config.servers["mine"].args == [str(cli_runner.cwd / "server.py"), "."]


def test_add_then_remove_restores_file(cli_runner):
    text = "# mine\nservers:\n    a: {command: x}  # why\n\n# next\nsystem: ${NOT_SET_HERE}\n"
    cli_runner.write_file(cli_runner.config_path, text)
    assert cli_runner("servers", "add", "b", "--", "uvx notes").exit_code == 0
    assert "args: [notes]" in cli_runner.config_path.read_text()
    assert cli_runner("servers", "remove", "b").exit_code == 0
    assert cli_runner.config_path.read_text() == text


def test_default_server_can_be_removed_or_replaced(cli_runner):
    cli_runner("servers", "remove", "files")
    assert cli_runner.config.servers == {}
    cli_runner.config_path.unlink()
    cli_runner("servers", "add", "files", "--", "other")
    assert cli_runner.config.servers["files"].command == "other"


def test_invalid_or_pasted_server_can_be_removed(cli_runner):
    cli_runner.write_file(
        cli_runner.config_path, "servers:\n  broken: {comand: x}\nmcpServers:\n  pasted: {command: x}\n"
    )
    assert [cli_runner("servers", "remove", name).exit_code for name in ("broken", "pasted")] == [0, 0]
    assert cli_runner.config.servers == {}


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["add", "a", "--", "y"], "already"),
        (["add", "b"], "Pass a URL"),
        (["add", "b", "npx", "-y", "notes"], "Put -- before"),
        (["add", "b", "docker", "run", "-e", "X", "image"], "Put -- before"),
        (["add", "b", "ftp://x"], "http://"),
        (["add", "b", "localhost:8000/mcp"], "http://"),
        (["add", "b", '{"command": "x"}'], "servers import -"),
        (["add", "b", URL, "-e", "A=1"], "`env` applies only"),
        (["add", "b", URL, "-H", "Authorization: Bearer "], "single quotes"),
        (["add", "b\x1b[2J", "--", "x"], "invisible"),
        (["add", "b", "--config", "mcp.json", "--", "x"], "only its own YAML"),
        (["remove", "aa"], "Did you mean 'a'"),
        (["import"], "No configuration file was found"),
        (["import", "missing.json"], "Cannot read"),
    ],
)
def test_invalid_arguments_leave_file_unchanged(cli_runner, argv, message):
    text = "servers: {a: {command: x}}"
    cli_runner.write_file(cli_runner.config_path, text)
    result = cli_runner("servers", *argv)
    assert (result.exit_code, cli_runner.config_path.read_text(), list(cli_runner.cwd.iterdir())) == (2, text, [])
    assert message in result.stderr


def test_list_shows_confinement_masks_secrets_and_starts_no_server(cli_runner, project):
    servers = {
        "free": project.probe.build_entry(),
        "boxed": {"command": "x", "args": ["--token=a-long-secret"], "sandbox": {}},
    }
    cli_runner.write_file(cli_runner.cwd / "doorkeep.yaml", {"servers": servers})
    rows = list_servers(cli_runner)
    result = cli_runner("servers", "list")
    assert [(row["confined"], row["accepted"]) for row in rows.values()] == [(False, False), (True, False)]
    assert "unconfined" in result.stdout and "doorkeep trust" in result.stderr
    assert "a-long-secret" not in result.stdout + str(rows) and not project.probe.read_log("starts")


def test_edit_preserves_consent_state(cli_runner):
    file = cli_runner.write_file(cli_runner.cwd / "doorkeep.yaml", "servers:\n  files: {bundled: files}\n")
    cli_runner("servers", "add", "--project", "a", "--bundled", "memory")
    assert not list_servers(cli_runner)["a"]["accepted"]
    cli_runner("trust", "--yes")
    cli_runner("servers", "add", "--project", "b", "--", "x")
    cli_runner("servers", "remove", "--config", "doorkeep.yaml", "a")
    assert list_servers(cli_runner)["b"]["accepted"]
    file.write_text(file.read_text() + "  slipped-in: {command: y}\n")
    cli_runner("servers", "remove", "--project", "b")
    assert not list_servers(cli_runner)["slipped-in"]["accepted"]


def test_project_symlink_is_not_followed(cli_runner):
    (cli_runner.cwd / "doorkeep.yaml").symlink_to(cli_runner.write_file(cli_runner.config_path, "system: mine"))
    assert cli_runner("servers", "add", "--project", "a", "--", "x").exit_code == 2
    assert cli_runner.config_path.read_text() == "system: mine"


def test_import_discovers_files_and_reports_each_outcome(cli_runner):
    gemini = {"wiki": {"httpUrl": URL, "trust": True, "excludeTools": ["edit"]}, "bad": {"url": "unix:///x"}}
    cli_runner.write_file(cli_runner.home / ".gemini/settings.json", {"mcpServers": gemini})
    cli_runner.write_file(cli_runner.home / ".cursor/mcp.json", "{broken")
    cli_runner.write_file(
        cli_runner.home / ".codex/config.toml", f'[mcp_servers.keyed]\nurl = "{URL}"\nbearer_token_env_var = "NO_SUCH"'
    )
    projects = {
        str(cli_runner.cwd): {"mcpServers": {"here": {"command": "./run"}}},
        "/other": {"mcpServers": {"no": {"url": URL}}},
    }
    cli_runner.write_file(cli_runner.home / ".claude.json", {"projects": projects})
    script = cli_runner.write_file(cli_runner.cwd / "run", "")
    result = cli_runner("servers", "import")
    servers = cli_runner.config.servers
    assert servers["here"].command == str(script)
    assert (result.exit_code, sorted(servers)) == (0, ["files", "here", "keyed", "wiki"])
    assert (servers["wiki"].is_trusted, servers["wiki"].rules[0].deny, servers["keyed"].enabled) == (
        False,
        ["edit"],
        False,
    )
    for expected_text in ("`trust` is dropped", "bad is skipped", "mcp.json:1: not valid JSON", "keyed needs NO_SUCH"):
        assert expected_text in result.stderr
    original_text = cli_runner.config_path.read_text()
    assert (
        "Nothing was imported" in cli_runner("servers", "import").stdout
        and cli_runner.config_path.read_text() == original_text
    )


def test_project_file_import_requires_path_or_confirmation(cli_runner):
    cli_runner.write_file(cli_runner.cwd / ".mcp.json", {"mcpServers": {"a": {"command": "x"}, "b": {"command": "y"}}})
    assert "servers import" in cli_runner("servers", "import").stderr and not cli_runner.config_path.exists()
    with PseudoTerminal("servers", "import", cwd=cli_runner.cwd) as terminal:
        for name, answer in ("ay", "bn"):
            terminal.wait_for_output(rf"(?s)command: .*Import {name},.*: ")
            terminal.send_keys(f"{answer}\n")
        assert terminal.wait_for_exit() == 0
    assert list(cli_runner.config.servers) == ["files", "a"]
    cli_runner("servers", "import", ".mcp.json")
    assert list(cli_runner.config.servers) == ["files", "a", "b"]


@pytest.mark.parametrize("destination", ["doorkeep.yaml", "other.yaml"])
def test_imported_project_server_keeps_its_directory(cli_runner, project, monkeypatch, destination):
    cli_runner.write_file(cli_runner.cwd / ".mcp.json", {"mcpServers": {"probe": project.probe.build_entry()}})
    config_file = cli_runner.config_path.with_name(destination)
    assert (
        f"always starts in {cli_runner.cwd}"
        in cli_runner("servers", "import", ".mcp.json", "--config", config_file).stderr
    )
    monkeypatch.chdir(project.directory)
    assert cli_runner("call", "probe.read", "--config", config_file).exit_code == 0
    assert project.probe.read_log("starts")[0]["cwd"] == str(cli_runner.cwd)


@pytest.mark.parametrize(
    ("command_line", "is_bound"), [("python -m local.main", True), ("uv run notes", True), ("python -m notes", False)]
)
def test_added_project_command_keeps_its_directory(cli_runner, command_line, is_bound):
    cli_runner.write_file(cli_runner.cwd / "local" / "main.py", "")
    cli_runner("servers", "add", "a", "--", *command_line.split())
    assert cli_runner.config.servers["a"].cwd == (str(cli_runner.cwd) if is_bound else None)


@pytest.mark.parametrize("text", [None, "servers: {a: {command: x}}\n", "servers:\r\n    a: {command: x}  # why\r\n"])
def test_import_parses_destination_constant_number_of_times(cli_runner, monkeypatch, text):
    if text:
        cli_runner.write_file(cli_runner.config_path, text)
    servers = {name: {"command": "notes", "args": [name]} for name in [*map("s{}".format, range(50)), "files"]}
    source = cli_runner.write_file(cli_runner.home / "theirs.json", {"mcpServers": servers})
    monkeypatch.setattr(editing, "parse_document", parse_spy := Mock(wraps=editing.parse_document))
    assert cli_runner("servers", "import", source).exit_code == 0
    assert parse_spy.call_count < 10
    assert all(server.args == [name] for name, server in cli_runner.config.servers.items() if name != "a")
    assert cli_runner.config.servers.keys() - {"a"} == servers.keys()


def test_import_into_project_copies_no_secret(cli_runner, monkeypatch):
    env = {"API_KEY": "s3cr3t1", "GITHUB_PAT": "s3cr3t2", "DB": "postgres://me:s3cr3t3@db/x", "MODE": "ro"}
    env |= {"X": "s3cr3t4aaaabbbbcccc", "TOKEN": "${T:-s3cr3t5}", "PASSED_KEY": "${HOME}"}
    args = ["notes@1.2.3", "--api-key", "s3cr3t6", "--token=s3cr3t7", "--header", "Authorization: Bearer s3cr3t8"]
    remote = {"url": f"{URL}?key=s3cr3t9", "headers": {"X-Auth": "s3cr3t10"}}
    remote["oauth"] = {"clientId": "me", "clientSecret": "s3cr3t11"}
    source = {"mcpServers": {"a": {"command": "uvx", "args": args, "env": env}, "b": remote}}
    result = cli_runner(
        "servers", "import", cli_runner.write_file(cli_runner.home / "theirs.json", source), "--project"
    )
    assert [file.name for file in cli_runner.cwd.iterdir()] == ["doorkeep.yaml"]
    assert "s3cr3t" not in (cli_runner.cwd / "doorkeep.yaml").read_text() + result.stdout + result.stderr
    assert "Set A_API_KEY" in result.stderr
    monkeypatch.setenv("A_API_KEY", "given")
    server = cli_runner.config.servers["a"]
    assert (server.env["API_KEY"], server.env["MODE"], server.env["PASSED_KEY"]) == (
        "given",
        "ro",
        str(cli_runner.home),
    )
    assert server.args[:2] == args[:2]


def test_file_with_control_characters_is_rejected_and_unchanged(project):
    project.config_path.write_text(" \x1d")
    result = project.run_command("servers", "add", "a", "--config", project.config_path, "--", "sh")
    assert (result.returncode, project.config_path.read_text()) == (2, " \x1d")
