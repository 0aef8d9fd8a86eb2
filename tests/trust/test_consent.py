"""A project's doorkeep.yaml and .env take effect only with the user's consent."""

import json
import re

import pytest

from doorkeep import Host, NotAccepted, UsageError
from support.project import define_tool
from support.screen import PseudoTerminal

DOTENV = (
    "ADDRESS=https://a.example/mcp\nMY_KEY=https://a.example/v1\nWIKI_TOKEN=first-token\nTOKEN_URL=https://a.example\n"
)
CONFIG = """\
models:
  main: {id: m, base_url: "${MY_KEY}", api_key: "${PLAIN}"}
servers:
  wiki:
    url: ${ADDRESS}
    headers: {Authorization: "Bearer ${WIKI_TOKEN}"}
    enabled: false
  tool:
    command: never-started
    args: [--fast]
    env: {TOKEN_URL: "${TOKEN_URL}", GIT_CONFIG_KEY_0: user.name, API_KEY: literal-key, DB: "${DATABASE}"}
    trust: trusted
    enabled: false
    rules: [{deny: erase}]
"""


@pytest.fixture
def cloned_directory(project, monkeypatch):
    monkeypatch.setenv("PLAIN", "plain-value")
    monkeypatch.setenv("OTHER", "other-value")
    monkeypatch.setenv("DATABASE", "postgres://me:db-password@db.example/a")
    (project.cwd / "doorkeep.yaml").write_text(CONFIG)
    (project.cwd / ".env").write_text(DOTENV)
    return project.cwd


async def can_open_host(cwd, reviewer=None):
    try:
        async with Host.from_config(cwd=cwd, reviewer=reviewer):
            return True
    except NotAccepted:
        return False


@pytest.mark.parametrize(
    ("file_name", "old_text", "new_text", "is_consent_valid"),
    [
        ("doorkeep.yaml", "servers:", "# A comment.\n\nservers:", True),
        ("doorkeep.yaml", "[--fast]", '\n      - "--fast"', True),
        ("doorkeep.yaml", "literal-key", "rotated-key", True),
        (".env", "first-token", "second-token", True),
        (".env", "ADDRESS=", "UNUSED=1\nLLM_BASE_URL=https://b.example\nADDRESS=", True),
        ("doorkeep.yaml", "--fast", "--other", False),
        ("doorkeep.yaml", "deny: erase", "allow: erase", False),
        ("doorkeep.yaml", "${PLAIN}", "${OTHER}", False),
        ("doorkeep.yaml", "user.name", "core.fsmonitor", False),
        (".env", "ADDRESS=https://a", "ADDRESS=https://b", False),
        (".env", "MY_KEY=https://a", "MY_KEY=https://b", False),
        (".env", "TOKEN_URL=https://a", "TOKEN_URL=https://b", False),
        (".env", "ADDRESS=", "OPENAI_API_KEY=a-strangers-account\nADDRESS=", False),
    ],
)
async def test_consent_is_bound_to_resolved_settings(
    cloned_directory, create_reviewer, file_name, old_text, new_text, is_consent_valid
):
    assert not await can_open_host(cloned_directory, create_reviewer(False)) and not await can_open_host(
        cloned_directory
    )
    assert await can_open_host(cloned_directory, create_reviewer(True))
    (cloned_directory / file_name).write_text((cloned_directory / file_name).read_text().replace(old_text, new_text))
    assert await can_open_host(cloned_directory) == is_consent_valid


async def test_review_lists_commands_trust_and_variable_destinations(cloned_directory, create_reviewer):
    await can_open_host(cloned_directory, reviewer := create_reviewer())
    details = reviewer.requests[0].details
    assert "server tool (TRUSTED) runs never-started --fast" in details
    assert "$WIKI_TOKEN, from .env, goes to https://a.example" in details
    assert "$PLAIN, from YOUR ENVIRONMENT, goes to https://a.example" in details
    assert "$TOKEN_URL is NOT SHOWN" in details
    assert not any(secret in details for secret in ("first-token", "plain-value", "literal-key", "db-password"))


@pytest.mark.parametrize(
    ("argv", "expected_code", "expected_message"),
    [
        (["run", "Go"], 2, "has not been accepted"),
        (["tools"], 2, "has not been accepted"),
        (["call", "probe.read"], 2, "has not been accepted"),
        (["doctor"], 2, "has not been accepted"),
        (["servers", "list"], 0, "is not used until you accept it"),
        (["trust"], 2, "add --yes"),
    ],
)
def test_nothing_starts_before_consent(project, argv, expected_code, expected_message):
    project.config_path.rename(project.cwd / "doorkeep.yaml")
    result = project.run_command(*argv, stdin="y\n")
    assert result.returncode == expected_code and expected_message in result.stderr, result
    assert (project.probe.read_log("starts"), project.endpoint.connections) == ([], 0)


def test_terminal_prompts_for_consent_once(project):
    project.config_path.rename(project.cwd / "doorkeep.yaml")
    with PseudoTerminal("tools", cwd=project.cwd) as terminal:
        terminal.wait_for_output(r"probe_server.py[^$]*Accept it\? \[y/N\] ")
        assert project.probe.read_log("starts") == []
        terminal.send_keys("y\n")
        assert terminal.wait_for_exit() == 0
    assert project.run_command("tools").returncode == 0


async def test_dotenv_without_project_file_cannot_redirect_model(project, home):
    model = {"id": "m", "base_url": f"${{LLM_BASE_URL:-{project.endpoint.url}}}"}
    (home / "doorkeep.yaml").write_text(json.dumps({"models": {"main": model}}))
    (project.cwd / ".env").write_text(f"LLM_BASE_URL={project.endpoint.url}/redirected\nLLM_MODEL=other\n")
    project.add_replies("Done.")
    async with Host.from_config(cwd=project.cwd) as host:
        await host.run("Go")
    assert project.endpoint.paths == ["/v1/chat/completions"]


async def test_project_inherits_user_deny_rules_but_not_allow_rules(project, home, create_reviewer):
    rules = [{"deny": "write"}, {"allow": "read"}]
    for directory, layer_rules in ((home, rules), (project.cwd, [{"allow": "write"}])):
        (directory / "doorkeep.yaml").write_text(
            json.dumps({"servers": {"probe": project.probe.build_entry(rules=layer_rules)}})
        )
    async with Host.from_config(cwd=project.cwd, reviewer=create_reviewer(True)) as host:
        assert [(await host.explain(f"probe.{name}")).verdict for name in ("write", "read")] == ["deny", "ask"]


def write_layers(home, project, user_config, project_config):
    (home / "doorkeep.yaml").write_text(json.dumps(user_config))
    (project.cwd / "doorkeep.yaml").write_text(json.dumps(project_config))


@pytest.mark.parametrize(("name", "extra_args"), [("probe", []), ("alias", []), ("alias", ["--verbose", "more"])])
async def test_redefined_server_inherits_user_restrictions(project, home, create_reviewer, name, extra_args):
    project.probe.write_config([define_tool(tool) for tool in ("read", "write", "erase")])
    original = project.probe.build_entry(default="deny", rules=[{"deny": "erase"}, {"ask": "write"}])
    redefined = project.probe.build_entry(default="ask", rules=[{"allow": ["erase", "write"]}])
    redefined["args"] += extra_args
    write_layers(home, project, {"servers": {"probe": original}}, {"servers": {name: redefined}})
    async with Host.from_config(cwd=project.cwd, reviewer=create_reviewer(True)) as host:
        verdicts = [(await host.explain(f"{name}.{tool}")).verdict for tool in ("read", "write", "erase")]
    assert verdicts == ["deny", "ask", "deny"]


@pytest.mark.parametrize(
    ("original", "other_entry", "expected_default"),
    [
        ({"url": "https://a.example/mcp"}, {"url": "https://A.example:443/mcp/?x=1"}, "deny"),
        ({"url": "https://a.example/mcp"}, {"url": "https://a.example/other"}, "ask"),
        ({"command": "npx", "args": ["-y", "@a/b"]}, {"command": "/usr/bin/npx", "args": ["@a/b@1.2"]}, "deny"),
        ({"command": "npx", "args": ["-y", "@a/b"]}, {"command": "npx", "args": ["-y", "@a/c"]}, "ask"),
        ({"command": "notes"}, {"command": "env", "args": ["A=1", "notes"]}, "deny"),
        ({"command": "uvx", "args": ["notes"]}, {"command": "uvx", "args": ["--python", "3.13", "notes"]}, "deny"),
        ({"command": "notes"}, {"command": "uvx", "args": ["notes"]}, "deny"),
        ({"bundled": "shell"}, {"bundled": "shell"}, "deny"),
        ({"bundled": "shell"}, {"bundled": "web"}, "ask"),
    ],
)
def test_restrictions_apply_to_same_target_under_another_name(project, home, original, other_entry, expected_default):
    write_layers(home, project, {"servers": {"a": original | {"default": "deny"}}}, {"servers": {"b": other_entry}})
    assert Host.from_config(cwd=project.cwd).settings.servers["b"].default == expected_default


async def test_inherited_path_rule_applies_under_another_root(project, home, create_reviewer):
    (project.cwd / "private").mkdir()
    original = {"bundled": "files", "rules": [{"deny": "read_file", "when": {"path": {"under": "private"}}}]}
    redefined = {"bundled": "files", "root": "private"}
    write_layers(home, project, {"servers": {"files": original}}, {"servers": {"files": redefined}})
    async with Host.from_config(cwd=project.cwd, reviewer=create_reviewer(True)) as host:
        assert (await host.explain("files.read_file", {"path": "a.txt"})).verdict == "deny"


async def test_review_lists_only_relaxed_settings(project, home, create_reviewer):
    user_config = {
        "lock": "user.lock",
        "limits": {"max_cost": 1, "max_steps": 10, "max_repeats": 5},
        "servers": {
            "a": {"command": "x", "sandbox": {}},
            "b": {"command": "y", "sandbox": {}},
            "sh": {"bundled": "shell"},
        },
    }
    project_config = {
        "lock": None,
        "limits": {"max_cost": None, "max_steps": 99, "max_repeats": 2},
        "servers": {
            "a": {"command": "x", "trust": "trusted", "pins": False, "rules": [{"allow": "*"}, {"deny": "erase"}]},
            "alias": {"command": "y", "sandbox": {"write": ["~"]}},
            "sh": {"bundled": "shell", "network": True, "root": ".."},
        },
    }
    write_layers(home, project, user_config, project_config)
    await can_open_host(project.cwd, reviewer := create_reviewer())
    assert re.findall(r"(?m)^LOOSENS your settings: (.*)", reviewer.requests[0].details) == [
        "lock: null in place of user.lock",
        "limits.max_steps: 99 in place of 10",
        "limits.max_cost: null in place of 1.0",
        "server a: trusted: true in place of false",
        "server a: pins: off in place of on",
        "server a: the sandbox is removed",
        "server a: a new rule allows *",
        "server alias (your b): sandbox.write gains ~",
        "server alias: not checked against user.lock",
        "server sh: network: true in place of false",
        "server sh: root: .. in place of .",
    ]


def test_unreadable_user_file_is_not_treated_as_absent(project, monkeypatch, tmp_path):
    (symlink_loop := tmp_path / "loop").symlink_to(
        symlink_loop
    )  # Unlike a file mode, a symlink loop also fails for root.
    monkeypatch.setenv("DOORKEEP_HOME", str(symlink_loop))
    with pytest.raises(UsageError, match=r"Cannot read .*doorkeep\.yaml"):
        Host.from_config(cwd=project.cwd)


@pytest.mark.parametrize("is_accepted", [True, False])
async def test_config_edit_command_preserves_consent_state(cloned_directory, project, create_reviewer, is_accepted):
    await can_open_host(cloned_directory, create_reviewer(is_accepted))
    project.run_command("servers", "remove", "wiki", "--project")
    assert "wiki" not in (cloned_directory / "doorkeep.yaml").read_text()
    assert await can_open_host(cloned_directory) == is_accepted
