import os
import socket
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from doorkeep_servers import sandbox
from doorkeep_servers.processes import get_safe_environment
from doorkeep_servers.sandbox import SandboxUnavailable, confine_command
from doorkeep_servers.sandbox.packages import build_download_command


@pytest.fixture
def run_confined(bubblewrap, root):
    def run_confined(command, *, read=(), write=(), network=False, protected=(), **env):
        command = ["sh", "-c", command] if isinstance(command, str) else command
        path_options = {"read": read, "write": write, "protected": protected}
        argv, env = confine_command(
            command, cwd=root, env=get_safe_environment() | env, network=network, **path_options
        )
        return subprocess.run(argv, env=env, capture_output=True, text=True, timeout=30)

    return run_confined


def test_only_listed_paths_are_mounted(run_confined, create_file, root, outside_file):
    create_file("in/a", "text")
    create_file("out/keep")
    create_file("unlisted")
    path_options = {"read": [Path("in")], "write": [Path("out")]}
    assert run_confined("ls; cp in/a out/a", **path_options).stdout == "in\nout\n"
    assert (root / "out/a").read_text() == "text"
    for script in ("touch in/b", "touch new", f"cat {outside_file}", "ln in/a out/hard"):
        assert run_confined(script, **path_options).returncode, script


def test_home_directory_is_empty_scratch_mount(run_confined, tmp_path):
    (tmp_path / "me/.ssh").mkdir(parents=True)
    (tmp_path / "me/.npmrc").touch()
    result = run_confined("ls -A ~; touch ~/x /tmp/x", HOME=str(tmp_path / "me"))
    assert (result.returncode, result.stdout) == (0, "")
    assert not (tmp_path / "me/x").exists()


def test_protected_paths_are_enforced_inside_writable_directory(run_confined, create_file, root):
    protected = [
        create_file("a/b/team.yaml", "original"),
        create_file("a/.env", "KEY=hunter2"),
        create_file("a/state/sub/x", "hunter2").parents[1],
    ]
    path_options = {"write": [root, root / "a/state/sub"], "protected": protected}
    for script in ("echo x > a/b/team.yaml", "rm a/b/team.yaml", "mv a z", "mv a/b a/z", "touch a/state/sub/y"):
        assert run_confined(script, **path_options).returncode, script
    assert run_confined("cat a/b/team.yaml a/.env a/state/sub/x; touch a/b/other", **path_options).stdout == "original"
    assert (root / "a/b/other").exists()
    assert run_confined("cat a/state/sub/x", read=[root / "a/state/sub"], protected=protected).returncode


def test_read_path_inside_writable_directory_is_read_only(run_confined, create_file, root):
    file = create_file("docs/a", "original")
    run_confined("echo x > docs/a; mv docs old; mkdir docs; echo x > docs/a", read=[file], write=[root])
    assert file.read_text() == "original"


def test_unlisted_unix_socket_is_unreachable(run_confined, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("s")
        listener.listen()
        code = "import socket; socket.socket(socket.AF_UNIX).connect('../s')"
        assert "FileNotFoundError" in run_confined([sys.executable, "-c", code], network=True).stderr


@pytest.mark.parametrize("symlinks", [True, False])
def test_venv_script_starts_without_exposing_sibling_files(run_confined, tmp_path, symlinks):
    venv.create(tmp_path / "tool", symlinks=symlinks)
    (tmp_path / "tool/notes").touch()
    script = tmp_path / "tool/bin/server"
    script.write_text(f"#!{script.parent}/python\nimport os, sqlite3, sys\nprint(*os.listdir(sys.prefix))")
    script.chmod(0o755)
    (tmp_path / "server").symlink_to(script)
    result = run_confined(["server"], PATH=str(tmp_path))
    assert "lib" in result.stdout and "notes" not in result.stdout, result.stderr


def test_symlink_in_writable_directory_is_not_mounted(run_confined, root, outside_file):
    outside_file.chmod(0o755)
    (root / "npm").symlink_to(outside_file)
    assert run_confined(f"cat {outside_file}", write=[root], PATH=f"{root}:{os.defpath}").returncode
    with pytest.raises(SandboxUnavailable, match="symbolic link"):
        run_confined("true", read=[root / "npm"], write=[root])


def test_missing_path_error_includes_path(run_confined):
    with pytest.raises(SandboxUnavailable, match="typo, which does not exist"):
        run_confined("true", read=[Path("typo")])


@pytest.fixture
def launcher(tmp_path):
    """A fake `npx` that reports the secrets visible to its download step, and fails for the package `broken`."""
    script = tmp_path / "npx"
    script.write_text(
        '#!/bin/sh\ncase "$*" in *broken*) exit 1;;\n'
        '*--call*) echo "download key=$KEY $(cat $FILE /proc/*/environ | grep -c hunter2)" >> $npm_config_cache;;\n'
        '*) cat $npm_config_cache; echo "server key=$KEY";; esac'.replace("$FILE", f"{tmp_path}/project/data")
    )
    script.chmod(0o755)
    return str(script)


def test_download_runs_once_without_access_to_files_or_keys(run_confined, launcher, create_file, root):
    create_file("data", "hunter2")
    for _ in range(2):
        assert (
            run_confined([launcher, "pkg"], read=[root], KEY="hunter2").stdout
            == "download key= 0\nserver key=hunter2\n"
        )
    assert (
        run_confined([launcher, "pkg"], network=True).stdout == "server key=\n"
    )  # Other permissions use another cache.


def test_download_error_includes_registry_hint(run_confined, launcher):
    result = run_confined([launcher, "broken"])
    assert result.returncode and "npm_config_registry" in result.stderr and not result.stdout


@pytest.mark.parametrize(
    ("command", "expected_command"),
    [
        ("npx -y pkg@1 --key k", "npx -y --package pkg@1 --yes --call true"),
        ("npx -p pkg server .", "npx -p pkg --yes --call true"),
        ("uvx --python 3.12 pkg --repo .", "uvx --python 3.12 --from pkg --quiet true"),
        ("uvx --from=pkg -- server", "uvx --from=pkg --quiet true"),
    ],
)
def test_download_command_omits_server_arguments(command, expected_command):
    assert build_download_command(command.split()) == expected_command.split()


@pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap requires Linux")
@pytest.mark.parametrize(("bwrap", "cause"), [(None, "not installed"), ("/bin/false", "user namespaces")])
def test_missing_or_failing_bubblewrap_raises_sandbox_unavailable(root, monkeypatch, bwrap, cause):
    monkeypatch.setattr(sandbox.bubblewrap, "find_executable", lambda: bwrap)
    monkeypatch.setattr(sandbox, "get_unavailable_reason", sandbox.get_unavailable_reason.__wrapped__)
    with pytest.raises(SandboxUnavailable, match=cause):
        confine_command(["true"], cwd=root, env={}, read=[], write=[], network=False)
