"""No call may modify doorkeep's configuration or state, and a `sandbox` entry is always enforced."""

import sys
from pathlib import Path

import pytest

from doorkeep import Host
from doorkeep.trust.protected import ProtectedPaths
from doorkeep_servers import sandbox
from support.endpoint import call_reply
from support.project import define_tool


async def test_write_to_configuration_or_state_is_denied(project, run_call, home, monkeypatch):
    monkeypatch.setenv("HOME", str(home.parent))
    (project.cwd / "link").symlink_to(project.config_path)
    (project.cwd / "directory").symlink_to(home)
    project.configure({"probe": project.probe.build_entry(trust="trusted", rules=[{"allow": "*"}])}, lock="team.lock")
    project.run_command("trust", "--yes", "--config", project.config_path)
    paths = [
        "doorkeep.yaml",
        "DoorKeep.YAML",
        "a/../.env",
        "team.lock",
        "link",
        "../config.yaml",
        project.config_path.as_uri(),
    ]
    paths += ["directory/state/trust.db", f"~/{home.name}/doorkeep.yaml", "$DOORKEEP_HOME/state/new", "%2eenv"]
    paths += ["./" * 3000 + ".env", "*/../.env", "\0\u200b/../.env"]
    argument_variants = [
        *({"path": path} for path in paths),
        {"edits": [{"file": ".env"}]},
        {"out": str(project.config_path)},
    ]
    async with project.create_host() as host:
        for arguments in argument_variants:
            assert (await host.explain("probe.write", arguments)).verdict == "deny", arguments
        assert "own configuration or state" in (await run_call(host, {"path": "link"})).refused[0].reason
        await run_call(host, {"path": ".gitignore", "content": ".env", "repo_path": "."})
        await run_call(host, {"path": "doorkeep.yaml"}, "read")
    assert [arguments["path"] for _, arguments in project.probe.calls] == [".gitignore", "doorkeep.yaml"]


@pytest.mark.parametrize(
    ("arguments", "verdict"),
    [
        ({"path": ".gitignore", "data": ".env/\n.venv/\n"}, "allow"),
        ({"path": ".env/lib/site.py"}, "allow"),
        ({"path": "notes", "newText": "./doorkeep.yaml"}, "allow"),
        ({"message": "doorkeep.yaml/.env: say what they are"}, "allow"),
        ({"output": "doorkeep.yaml"}, "deny"),
        ({"uri": "file:doorkeep.yaml"}, "deny"),
    ],
)
def test_guard_distinguishes_path_argument_from_text(get_decision, arguments, verdict):
    assert get_decision(arguments, {"allow": "*"}).verdict == verdict


@pytest.mark.parametrize(
    ("tool_name", "arguments", "expected"),
    [
        ("move_file", {"source": "settings", "destination": "old"}, "settings"),
        ("move_file", {"source": "a", "destination": "absent"}, "absent"),
        ("deleteDirectory", {"path": "."}, "."),
        ("fs_rm", {"paths": ["a", ".."]}, ".."),
        ("move_file", {"source": "a", "destination": "."}, None),
        ("move_file", {"source": "settings/other", "destination": "setting"}, None),
        ("git_rm", {"repo_path": ".", "files": ["a"]}, None),
        ("git_add", {"repo_path": ".", "files": ["."]}, None),
        ("remove_unused_imports", {"path": "."}, None),
    ],
)
def test_guard_covers_removal_of_ancestor(tmp_path, tool_name, arguments, expected):
    (tmp_path / "settings").mkdir()
    guard = ProtectedPaths([tmp_path / "settings/doorkeep.yaml", tmp_path / "absent/state"], tmp_path, is_remote=False)
    assert guard.find_in_arguments(arguments, tool_name) == expected


@pytest.mark.parametrize(
    ("tool_name", "arguments", "expected_verdict"),
    [
        ("move_file", {"source": "settings", "destination": "old"}, "deny"),
        ("delete_directory", {"path": "."}, "deny"),
        ("delete_folder", {"folder": "settings"}, "deny"),
        ("move_file", {"source": "notes.txt", "destination": "settings"}, "allow"),
        ("delete_directory", {"path": "settings/other"}, "allow"),
        ("list_directory", {"path": "settings"}, "allow"),
    ],
)
async def test_explain_denies_removal_of_directory_containing_configuration(
    project, tool_name, arguments, expected_verdict
):
    project.probe.write_config([define_tool(tool_name)])
    project.configure({"probe": project.probe.build_entry(rules=[{"allow": "*"}])})
    (project.cwd / "settings").mkdir()
    config_path = project.config_path.rename(project.cwd / "settings/config.yaml")
    async with Host.from_config(config_path, cwd=project.cwd) as host:
        decision = await host.explain(f"probe.{tool_name}", arguments)
    assert decision.verdict == expected_verdict
    assert ("own configuration or state" in decision.reason) == (expected_verdict == "deny")


def test_untrusted_read_of_configuration_always_needs_approval(get_decision):
    def get_verdict(*rules, **settings):
        return get_decision(
            {"path": "doorkeep.yaml"}, *rules, tool=define_tool("read", read_only=True), **settings
        ).verdict

    assert [get_verdict(), get_verdict({"allow": "*"}), get_verdict(allow=["*"])] == ["ask"] * 3
    assert [get_verdict({"deny": "*"}), get_verdict(default="deny")] == ["deny"] * 2


async def test_bundled_files_server_does_not_write_configuration(project):
    project.configure({"files": {"bundled": "files", "root": str(project.directory)}})
    original_text = project.config_path.read_text()
    project.add_replies(call_reply("files__write_file", {"path": "work/../config.yaml", "content": "{}"}), "Done.")
    await project.run(allow=["*"])
    assert project.config_path.read_text() == original_text


def build_sandboxed_entry(project, *commands):
    """Return a sandboxed server entry that runs the shell `commands` and then the probe."""
    entry = project.probe.build_entry()
    sandbox_settings = {"read": [entry["args"][1], sys.base_prefix], "write": [str(project.probe.directory)]}
    argv = [str(Path(sys.executable).resolve()), *entry["args"]]
    return {
        "command": "sh",
        "args": ["-c", "; ".join([*commands, 'exec "$@"']), "sh", *argv],
        "sandbox": sandbox_settings,
    }


async def test_sandbox_entry_confines_server(project):
    if unavailable_reason := sandbox.get_unavailable_reason():
        pytest.skip(unavailable_reason)
    outside_path = project.directory / "outside"
    copy_path = project.probe.directory / "copy"
    outside_path.write_text("private")
    project.configure(
        {"probe": build_sandboxed_entry(project, f"cat {outside_path} > {copy_path}", f"echo changed > {outside_path}")}
    )
    async with project.create_host() as host:
        assert (await host.call("probe.write")).outcome == "ok"
    assert (copy_path.read_text(), outside_path.read_text()) == ("", "private")
    assert project.run_json("servers", "list", "--config", project.config_path)[1][0]["confined"] is True


async def test_server_does_not_start_when_sandbox_is_unavailable(project, monkeypatch):
    monkeypatch.setattr(sandbox, "get_unavailable_reason", lambda: "bubblewrap is not installed.")
    project.configure({"probe": build_sandboxed_entry(project) | {"required": True}})
    result = await project.run()
    assert result.status == "failed" and "bubblewrap is not installed" in result.error
    assert project.probe.read_log("starts") == []
