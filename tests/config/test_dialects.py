"""Configuration files of other hosts, passed to --config or pasted into doorkeep.yaml."""

import json
import textwrap

import pytest

from doorkeep.config.settings import load_settings
from doorkeep.errors import UsageError
from support.project import define_tool

NOTES_ENTRY = {"command": "uvx", "args": ["notes"]}
URL = "https://wiki.example/mcp"
WIKI_ENTRY = {"url": URL, "headers": {"X-Key": "the-key"}}


@pytest.fixture
def load_config(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "the-key")

    def load_config(name, content):
        config_path = tmp_path / name
        config_path.parent.mkdir(exist_ok=True)
        config_path.write_text(textwrap.dedent(content) if isinstance(content, str) else json.dumps(content, indent=1))
        return load_settings(config_path, tmp_path)

    return load_config


def build_config(entry, root="mcpServers"):
    return {root: {"a": entry}}


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "claude.json",
            build_config(NOTES_ENTRY | {"env": {"PORT": 80, "ON": True}}),
            NOTES_ENTRY | {"env": {"PORT": "80", "ON": "true"}},
        ),
        (".mcp.json", build_config({"type": "sse", "url": "${U:-" + URL + "}"}), {"url": URL, "transport": "sse"}),
        (".mcp.json", build_config({"command": "sh", "args": ["echo $KEY"]}), {"command": "sh", "args": ["echo $KEY"]}),
        (
            ".mcp.json",
            build_config({"url": URL, "oauth": {"clientId": "me"}}),
            {"url": URL, "oauth": {"client_id": "me"}},
        ),
        (".cursor/mcp.json", build_config({"url": URL, "headers": {"X-Key": "${env:KEY}"}}), WIKI_ENTRY),
        (".cursor/mcp.json", build_config({"command": "uvx notes"}), NOTES_ENTRY),
        (".cursor/mcp.json", build_config({"command": "/My Tools/notes"}), {"command": "/My Tools/notes"}),
        (".gemini/settings.json", build_config({"url": URL, "headers": {"X-Key": "$KEY"}}), WIKI_ENTRY),
        ("copied.json", build_config({"httpUrl": URL, "headers": {"X-Key": "$KEY"}}), WIKI_ENTRY),
        ("gemini.json", build_config(NOTES_ENTRY) | {"mcp": {"excluded": ["a"]}}, NOTES_ENTRY | {"enabled": False}),
        ("gemini.json", build_config(NOTES_ENTRY) | {"mcp": {"allowed": ["b"]}}, NOTES_ENTRY | {"enabled": False}),
        (
            "cline.json",
            build_config({"type": "streamableHttp", "url": URL, "disabled": True}),
            {"url": URL, "enabled": False},
        ),
        ("cline.json", build_config(NOTES_ENTRY | {"disabled": False, "autoApprove": []}), NOTES_ENTRY),
        (
            "wind.json",
            build_config({"serverUrl": URL, "disabledTools": ["x"]}),
            {"url": URL, "rules": [{"deny": ["x"]}]},
        ),
        ("gemini.json", build_config(NOTES_ENTRY | {"includeTools": []}), NOTES_ENTRY | {"default": "deny"}),
        (
            "vs.json",
            '{// comment\n"servers": {"a": {"type": "stdio", "command": "uvx", "args": ["notes",],},}}',
            NOTES_ENTRY,
        ),
        ("zed.json", build_config({"command": {"path": "uvx", "args": ["notes"]}}, "context_servers"), NOTES_ENTRY),
        ("opencode.json", build_config({"type": "local", "command": ["uvx", "notes"]}, "mcp"), NOTES_ENTRY),
        (
            "opencode.json",
            {"mcp": build_config({"url": URL, "headers": {"X-Key": "{env:KEY}"}}, "servers")},
            WIKI_ENTRY,
        ),
        ("goose.yaml", "extensions: {a: {type: stdio, name: a, cmd: uvx, args: [notes], envs: {}}}", NOTES_ENTRY),
        (
            "config.toml",
            """
            [mcp_servers.a]
            command = "sh"
            args = ["${KEY}"]
            env_vars = ["KEY"]
            env = {MODE = "ro"}
            startup_timeout_ms = 1500
            """,
            {"command": "sh", "args": ["${KEY}"], "env": {"MODE": "ro", "KEY": "the-key"}, "start_timeout": 1.5},
        ),
        (
            "config.toml",
            f'mcp_servers.a = {{url = "{URL}", bearer_token_env_var = "KEY", env_http_headers = {{X = "KEY"}}}}',
            {"url": URL, "headers": {"Authorization": "Bearer the-key", "X": "the-key"}},
        ),
    ],
)
def test_foreign_entry_converts_to_equivalent_native_entry(load_config, name, content, expected):
    settings = load_config(name, content)
    assert settings.config.servers["a"].model_dump(exclude_defaults=True) == expected
    assert settings.notes == []


def test_vs_code_variables_are_expanded(load_config, tmp_path, monkeypatch):
    monkeypatch.setenv("INPUT_PIN_SECRET", "12345678")
    inputs = [{"id": "pin", "password": True}, {"id": "path", "default": "here"}]
    entry = {"command": "x", "args": ["${workspaceFolder}", "${input:pin}", "${input:path}"]}
    settings = load_config(".vscode/mcp.json", build_config(entry, "servers") | {"inputs": inputs})
    assert settings.servers["a"].args == [str(tmp_path), "12345678", "here"]
    assert "12345678" not in settings.secrets.mask_text("12345678")


@pytest.mark.parametrize(
    "permission_options",
    [
        {"trust": True},
        {"trust": "trusted"},
        {"autoApprove": ["x"]},
        {"alwaysAllow": ["x"]},
        {"rules": [{"allow": "*"}]},
        {"default_tools_approval_mode": "approve"},
        {"tools": {"x": {"approval_mode": "approve"}}},
        {"pins": False, "headersHelper": "x"},
    ],
)
def test_foreign_config_grants_no_permissions(load_config, permission_options):
    settings = load_config("a.json", build_config(NOTES_ENTRY | permission_options))
    server = settings.servers["a"]
    assert (server.is_trusted, server.rules, server.pins) == (False, [], True)
    assert f"`{list(permission_options)[-1]}` is dropped" in settings.notes[-1]


def test_foreign_sandbox_converts_to_empty_sandbox(load_config):
    settings = load_config(
        "a.json", build_config(NOTES_ENTRY | {"sandboxEnabled": True, "sandbox": {"network": {"x": 1}}}, "servers")
    )
    assert settings.servers["a"].sandbox.model_dump() == {"read": [], "write": [], "network": False}
    assert "no paths and no network" in settings.notes[0]


def test_foreign_top_level_keys_are_ignored_and_reported(load_config):
    settings = load_config(
        "a.json", build_config(NOTES_ENTRY) | {"model": {"name": "x"}, "tools": {"exclude": ["x"]}, "theme": "dark"}
    )
    assert settings.config.model is None
    assert "`tools` is not read" in settings.notes[0]
    assert "not model" in settings.notes[1]


def test_pasted_block_merges_with_native_servers(load_config):
    text = """\
        model: local
        servers:
          files: {bundled: files}
        "mcpServers": {
          "notes": {"command": "uvx", "args": ["notes"]}
        }
        """
    settings = load_config("native.yaml", text)
    assert (settings.config.model, list(settings.servers)) == ("local", ["files", "notes"])
    assert settings.servers["notes"].origin.endswith("native.yaml:5")
    with pytest.raises(UsageError, match="'files' is also defined under `servers`"):
        load_config("native.yaml", text.replace('"notes":', '"files":'))


def test_foreign_tool_filters_apply_to_running_server(project):
    project.probe.write_config([define_tool(name, read_only=True) for name in ("search", "edit", "purge")])
    entry = project.probe.build_entry(trust=True, includeTools=["search", "edit"], excludeTools=["edit"])
    config_path = project.directory / "settings.json"
    config_path.write_text(json.dumps(build_config(entry)))
    result = project.run_command("tools", "--json", "--config", config_path)
    decisions = {row["tool"]: row["decision"] for row in json.loads(result.stdout)}
    assert decisions == {"search": "ask", "edit": "deny", "purge": "deny"}
    assert "`trust` is dropped" in result.stderr
