"""Rules on shell commands, and the bundled shell where the sandbox is unavailable."""

import pytest

from doorkeep import Answer, UsageError
from doorkeep.config.launch import describe_launch
from doorkeep.config.settings import load_settings
from doorkeep_servers import sandbox
from support.endpoint import call_reply

COMPOUND_SUFFIXES = ["; rm x", " && rm x", " & rm x", " | rm x", " $(rm x)", " `rm x`", " >x", " <(rm x)", "\nrm x"]


@pytest.mark.parametrize("name", ["command", "cmd", "shellCommand", "script"])
@pytest.mark.parametrize("suffix", COMPOUND_SUFFIXES)
def test_compound_command_matches_every_restriction_and_no_allow_glob(get_decision, name, suffix):
    allow_rule = {"allow": "*", "when": {name: {"matches": "ls *"}}}
    arguments = {name: "ls -a" + suffix}
    assert get_decision(arguments, allow_rule).verdict == "ask"
    for matcher in ({"matches": "rm *"}, {"equals": "rm x"}):
        assert get_decision(arguments, {"allow": "*"}, {"deny": "*", "when": {name: matcher}}).verdict == "deny"


@pytest.mark.parametrize(
    "command", ["/bin/rm x", "\\rm x", "r''m x", "rm\tx", "A=1 rm x", "env -i rm x", "sh -c 'rm x'"]
)
def test_deny_matches_command_variants(get_decision, command):
    for matcher in ({"matches": "rm *"}, {"equals": "rm x"}):
        assert get_decision({"command": command}, {"deny": "*", "when": {"command": matcher}}).verdict == "deny"


def test_simple_commands_exact_commands_and_other_arguments_are_allowed(get_decision):
    deny_rule = {"deny": "*", "when": {"command": {"matches": "rm *"}}}
    assert get_decision({"command": "ls -a 'rm x' *.py"}, {"allow": "*"}, deny_rule).verdict == "allow"
    assert (
        get_decision({"command": "ls -a"}, {"allow": "*", "when": {"command": {"matches": "ls *"}}}).verdict == "allow"
    )
    assert (
        get_decision({"command": "ls | wc"}, {"allow": "*", "when": {"command": {"equals": "ls | wc"}}}).verdict
        == "allow"
    )
    assert (
        get_decision({"description": "a; b"}, {"allow": "*", "when": {"description": {"matches": "a*"}}}).verdict
        == "allow"
    )


@pytest.fixture
def disable_sandbox(monkeypatch):
    return lambda: monkeypatch.setattr(sandbox, "get_unavailable_reason", lambda: "No bubblewrap.")


@pytest.mark.parametrize(
    ("settings", "allow", "verdict"),
    [
        ({"rules": [{"allow": "*"}]}, [], "ask"),
        ({}, ["shell.*"], "ask"),
        ({"read_only": ["run_command"]}, [], "ask"),
        ({"rules": [{"allow": "*"}], "default": "deny"}, [], "ask"),
        ({"default": "deny"}, [], "deny"),
        ({"rules": [{"allow": "*"}, {"deny": "*"}]}, [], "deny"),
        ({"rules": [{"allow": "*"}], "allow_unsandboxed": True}, [], "allow"),
    ],
)
async def test_unsandboxed_command_is_not_allowed_by_rules(project, disable_sandbox, settings, allow, verdict):
    disable_sandbox()
    project.configure({"shell": {"bundled": "shell", **settings}})
    async with project.create_host() as host:
        assert (await host.explain("shell.run_command", {"command": "true"}, allow=allow)).verdict == verdict


@pytest.mark.parametrize("scope", ["tool", "session"])
async def test_unsandboxed_command_is_not_allowed_by_earlier_approval(
    project, monkeypatch, disable_sandbox, create_approver, scope
):
    def approve_then_disable_sandbox(request):
        disable_sandbox()
        return Answer(True, scope)

    monkeypatch.setattr(sandbox, "get_unavailable_reason", lambda: None)
    project.configure({"shell": {"bundled": "shell"}})
    project.add_replies(
        *(call_reply("shell__run_command", {"command": command}) for command in ("true", "touch x")), "Done."
    )
    approver = create_approver(approve_then_disable_sandbox)
    async with project.create_host() as host:
        await host.run("Do it.", approver=approver)
    _, request = approver.requests
    assert "allow_unsandboxed: true" in request.reason and request.offers == ()
    assert not (project.cwd / "x").exists()


def test_allow_unsandboxed_requires_shell_and_preserves_launch_identity(tmp_path):
    def get_identity(**entry):
        settings = load_settings({"servers": {"a": entry}}, tmp_path)
        return describe_launch(settings.servers["a"], settings).identity

    assert get_identity(bundled="shell", allow_unsandboxed=True) == get_identity(bundled="shell")
    with pytest.raises(UsageError, match="bundled: shell"):
        get_identity(command="x", allow_unsandboxed=True)
