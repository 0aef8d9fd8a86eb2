"""Read access, scratch directories and termination of a confined command."""

import os
import re
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import anyio
import mcp
import pytest

from doorkeep_servers import SESSION_META_KEY, Options, build_server
from doorkeep_servers.processes import get_safe_environment, open_child_process
from doorkeep_servers.sandbox import confine_command
from doorkeep_servers.shell import secret_scan
from support.endpoint import call_reply

pytestmark = pytest.mark.usefixtures("bubblewrap")

CERTIFICATE = "# Issuer: Test\n-----BEGIN CERTIFICATE-----\nTUlJQg==\n-----END CERTIFICATE-----\n"
PRIVATE_KEY = "-----BEGIN PRIVATE KEY-----\nhunter2\n-----END PRIVATE KEY-----\n"
CLEANUP_SCRIPT = "trap 'sleep 0.1; echo cleaned | tee cleaned; exit' TERM; touch started; sleep 60 & wait"


async def run_command(client, command, session_id=None):
    meta = {SESSION_META_KEY: session_id} if session_id else None
    return (await client.call_tool("run_command", {"command": command}, meta=meta)).content[0].text


async def wait_for_file(path):
    with anyio.fail_after(30):
        while not path.exists():
            await anyio.sleep(0.01)


def connect_shell(root, **options):
    return mcp.Client(build_server("shell", Options(root, **options)))


def run_git(directory, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", *identity, *arguments], cwd=directory, check=True, capture_output=True)


def run_confined(root, argv, network=False, **env):
    argv, env = confine_command(
        argv, cwd=root, env=get_safe_environment() | env, read=[], write=[root], network=network
    )
    return subprocess.run(argv, env=env, capture_output=True, text=True, timeout=30)


async def test_secret_files_are_hidden_at_any_depth(create_server, create_file, root):
    for name in (".env.local", "a/b/id_rsa", "a/.aws/credentials", "node_modules/x/.npmrc", "target.txt"):
        create_file(name, "hunter2\n")
    create_file("server.pem", CERTIFICATE + PRIVATE_KEY)
    create_file("a/.env", CERTIFICATE + "KEY=hunter2\n")
    (root / "link.env").symlink_to("target.txt")
    command = "grep -rsh hunter2 . | wc -l"
    assert await create_server("shell", allow_secrets=True).call_tool("run_command", command=command) == "7"
    assert await create_server("shell").call_tool("run_command", command=command) == "0"
    assert await create_server("shell").call_tool("run_command", command=f"mv a z; {command}") == "0"
    assert "secret files" in await create_server("shell").call_failing_tool("run_command", command="cp .env.local copy")
    await create_server("shell").call_failing_tool("run_command", command="mv z /tmp/")
    assert (root / "z/b/id_rsa").read_text() == "hunter2\n"


async def test_public_files_with_secret_names_are_readable(create_server, create_file):
    create_file(".venv/lib/site-packages/certifi/cacert.pem", CERTIFICATE * 2)
    create_file("test.env/pyvenv.cfg", "home = /usr/bin\n")
    command = "grep -c BEGIN .venv/lib/*/certifi/cacert.pem; ls test.env"
    assert await create_server("shell").call_tool("run_command", command=command) == "2\npyvenv.cfg"


async def test_secret_added_between_commands_is_hidden(create_file, root, monkeypatch):
    monkeypatch.setattr(secret_scan, "_TIMESTAMP_RESOLUTION_NS", 0)  # Cache every directory.
    create_file("a/b/file")
    async with connect_shell(root) as client:
        assert await run_command(client, "ls a/b") == "file"
        create_file("a/b/.env", "hunter2")
        assert "Permission denied" in await run_command(client, "cat a/b/.env")


@pytest.mark.parametrize("line_count", [10, 100])
@pytest.mark.parametrize("secret_length", [40, 3000])
async def test_truncation_leaves_no_partial_secret(create_server, create_file, secret_length, line_count):
    secret = "<" + "Q" * secret_length + ">"
    create_file("log", (secret * (3500 // len(secret)) + "\n") * line_count)
    shell = create_server("shell", mask_secrets=lambda text: text.replace(secret, "[masked]"))
    assert "Q" not in await shell.call_tool("run_command", command="cat log")


@pytest.mark.parametrize(("object_format", "index_version"), [("sha1", "2"), ("sha1", "4"), ("sha256", "2")])
@pytest.mark.parametrize("allow_secrets", [False, True])
async def test_git_ignores_hidden_tracked_files(
    create_server, create_file, root, object_format, index_version, allow_secrets
):
    for name in (".env", "a/.aws/config", "a/" + "long" * 40, "a/x.key", "notes.txt"):
        create_file(name, "hunter2\n" if name != "notes.txt" else "old\n")
    run_git(root, "init", f"--object-format={object_format}", "--initial-branch=fix.env")
    run_git(root, "add", ".")
    run_git(root, "commit", "-m", "Initial")
    run_git(root, "update-index", "--index-version", index_version)
    create_file("notes.txt", "new\n")
    index = (root / ".git/index").read_bytes()
    shell = create_server("shell", protected=(root / ".env",), allow_secrets=allow_secrets)
    text = await shell.call_tool("run_command", command="git status --short && git diff && git diff HEAD")
    assert text.startswith(" M notes.txt\ndiff") and text.count("+new") == 2 and "hunter2" not in text
    history = await shell.call_tool("run_command", command="git log -p -- .env notes.txt")
    assert "+old" in history and "hunter2" not in history
    assert (root / ".git/index").read_bytes() == index


@pytest.mark.parametrize("destination", ["/tmp", "~/archive", "/dev/shm", ".."])
@pytest.mark.parametrize("project_is_in_home", [False, True])
async def test_moved_file_is_recoverable(
    create_server, create_file, root, tmp_path, monkeypatch, destination, project_is_in_home
):
    monkeypatch.setenv("HOME", str(tmp_path if project_is_in_home else tmp_path / "user"))
    create_file("report.txt", "only copy")
    text = await create_server("shell").call_tool(
        "run_command", command=f"mkdir -p {destination} && mv report.txt {destination}/"
    )
    assert Path(*re.search(r" in (/\S+): (\S+)\.\]", text).groups()).read_text() == "only copy"


@pytest.mark.parametrize("destination", ["/dev/", "/dev/null", "/dev/pts/", "/", "/etc/", "/proc/"])
async def test_move_to_other_directories_fails(create_server, create_file, destination):
    report = create_file("report.txt", "only copy")
    await create_server("shell").call_failing_tool("run_command", command=f"mv report.txt {destination}")
    assert report.read_text() == "only copy"


async def test_scratch_files_are_isolated_per_session(root, home):
    async with connect_shell(root) as client:
        await run_command(client, "echo one > /tmp/note", "first")
        await run_command(client, "echo anonymous > /tmp/note")
        assert await run_command(client, "cat /tmp/note") == "anonymous"
    async with connect_shell(root) as client:
        assert await run_command(client, "cat /tmp/note", "first") == "one"
        assert "No such file" in await run_command(client, "cat /tmp/note", "second")
        assert "No such file" in await run_command(client, "cat /tmp/note")
        assert "Invalid session id" in await run_command(client, "touch ran", "../escape")
    [session_directory] = (home / "state/sessions").iterdir()  # The session `second` wrote no files.
    assert (session_directory.name, session_directory.stat().st_mode & 0o777) == ("first", 0o700)
    assert not (root / "ran").exists()


async def test_state_directory_inside_root_is_hidden(root, monkeypatch):
    monkeypatch.setenv("DOORKEEP_HOME", str(root / "data"))
    async with connect_shell(root) as client:
        await run_command(client, "echo one > /tmp/note", "first")
        assert await run_command(client, "find data -name note | wc -l", "second") == "0"


async def test_command_cleanup_does_not_affect_concurrent_command(root):
    async with connect_shell(root) as client, anyio.create_task_group() as task_group:
        script = f"touch started; until [ -e proceed ]; do sleep 0.01; done; touch /tmp/x {root}/finished"
        task_group.start_soon(run_command, client, script)
        await wait_for_file(root / "started")
        await run_command(client, "true")
        (root / "proceed").touch()
    assert (root / "finished").exists()


def test_scratch_files_persist_across_pause_until_session_deletion(project, home):
    project.configure({"shell": {"bundled": "shell"}})
    commands = ["echo stored > /tmp/note", "cat /tmp/note"]
    project.add_replies(*(call_reply("shell__run_command", {"command": command}) for command in commands), "Done.")
    _, result = project.run_json("run", "Go.", "--config", project.config_path)
    session_id = result["session"]
    for _ in commands:
        _, result = project.run_json("approve", session_id, result["pending"][0]["id"], "--config", project.config_path)
    assert "stored" in project.get_tool_results()[1]
    project.run_command("sessions", "delete", session_id)
    assert not list(home.rglob("note"))


async def test_command_timeout_overrides_tool_timeout(project):
    project.configure({"shell": {"bundled": "shell"}}, limits={"tool_timeout": 0.5})
    project.add_replies(call_reply("shell__run_command", {"command": "echo partial; sleep 60", "timeout": 2}), "Done.")
    await project.run(allow=["shell.run_command"])
    assert "partial\n[Stopped after 2 s" in project.get_tool_results()[0]


def test_file_moved_by_sandboxed_server_is_recoverable(create_file, root, home):
    assert run_confined(root, ["true"]).returncode == 0
    assert not list(home.glob("state/sandbox/*/*"))
    create_file("report.txt", "only copy")
    assert run_confined(root, ["mv", "report.txt", "/tmp/"]).returncode == 0
    assert [path.read_text() for path in home.glob("state/sandbox/scratch/*/tmp/report.txt")] == ["only copy"]


def test_scratch_symlink_does_not_redirect_mount_point(root, tmp_path, home):
    env = {"HOME": str(tmp_path / "user")}
    target = tmp_path / "target"
    scratch_directory = home / "scratch"
    target.mkdir()
    (scratch_directory / "home").mkdir(parents=True)
    (scratch_directory / "home/config").symlink_to(target)
    (tmp_path / "user/config/app").mkdir(parents=True)
    paths = {"read": [tmp_path / "user/config/app"], "write": [], "scratch_directory": scratch_directory}
    argv, env = confine_command(["/bin/sh", "-c", "ls ~/config"], cwd=root, env=env, network=False, **paths)
    assert subprocess.check_output(argv, env=env) == b"app\n"
    assert not list(target.iterdir())


def test_session_keyring_is_inaccessible(root):
    if subprocess.run("keyctl session - true", shell=True, capture_output=True).returncode:
        pytest.skip("keyctl is unavailable")
    script = "keyctl print %user:test-key; keyctl print $KEY_ID; grep test-key /proc/keys; echo finished"
    argv, env = confine_command(
        ["sh", "-c", script], cwd=root, env=get_safe_environment(), read=[], write=[], network=False
    )
    setup = 'export KEY_ID=$(keyctl add user test-key hunter2 @s); keyctl print $KEY_ID; exec "$@"'
    result = subprocess.run(["keyctl", "session", "-", "sh", "-c", setup, "sh", *argv], env=env, capture_output=True)
    assert result.stdout == b"hunter2\nfinished\n"  # The key is printed once, outside the sandbox.


@pytest.mark.parametrize("has_landlock", [True, False])
@pytest.mark.parametrize("socket_type", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
def test_abstract_socket_is_unreachable_with_network(root, http_server, monkeypatch, has_landlock, socket_type):
    if not has_landlock:
        monkeypatch.setattr("doorkeep_servers.sandbox.supervisor.get_landlock_abi", lambda: 0)
    address = f"\0doorkeep-test-{uuid.uuid4()}"
    client = "socket(AF_UNIX)" if socket_type == socket.SOCK_STREAM else "socketpair(type=SOCK_DGRAM)[0]"
    code = f"""from socket import *
socketpair(); create_connection(('127.0.0.1', {http_server.server_port})); print('connected')
{client}.connect({address!r})"""
    with socket.socket(socket.AF_UNIX, socket_type) as listener:
        listener.bind(address)
        if socket_type == socket.SOCK_STREAM:
            listener.listen()
        result = run_confined(root, [sys.executable, "-c", code], network=True)
    assert result.stdout == "connected\n" and "PermissionError" in result.stderr


async def test_timeout_runs_sigterm_handler_of_nested_script(create_server, create_file):
    create_file("job.sh", CLEANUP_SCRIPT)
    text = await create_server("shell").call_failing_tool(
        "run_command", command="sh job.sh; echo unreachable", timeout=2
    )
    assert text.startswith("cleaned\n[Stopped after 2 s")


async def test_cancellation_runs_sigterm_handler(root):
    async with connect_shell(root) as client, anyio.create_task_group() as task_group:
        task_group.start_soon(run_command, client, CLEANUP_SCRIPT)
        await wait_for_file(root / "started")
        task_group.cancel_scope.cancel()
    await wait_for_file(root / "cleaned")


@pytest.mark.parametrize("script", [CLEANUP_SCRIPT, "trap 'touch cleaned' TERM; touch started; sleep 60; sleep 60"])
async def test_sandboxed_server_gets_sigterm_and_then_sigkill(root, script):
    command = ["sh", "-c", f"exec 9>lock; flock 9; {script}"]
    argv, env = confine_command(command, cwd=root, env=get_safe_environment(), read=[], write=[root], network=False)
    async with open_child_process(argv, env=env):
        await wait_for_file(root / "started")
    assert (root / "cleaned").exists()
    subprocess.run(["flock", "--wait", "10", root / "lock", "true"], check=True)


async def test_chmod_does_not_bypass_path_protection(server_command, create_file, root, home):
    create_file("keys/id_rsa", "hunter2")
    config_file = create_file("config/team.yaml", "original")
    drop_capabilities = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    argv = [*drop_capabilities, *server_command, "shell", "--protect", str(config_file)]
    argv += ["--protect", str(root / "new/team.yaml")]
    parameters = mcp.StdioServerParameters(command=argv[0], args=argv[1:], cwd=root, env={"DOORKEEP_HOME": str(home)})
    async with mcp.Client(parameters) as client:
        assert "only the user" in await run_command(client, "mkdir new; touch new/team.yaml; chmod 0 new keys")
        assert "hunter2" not in await run_command(client, "chmod 700 keys; cat keys/id_rsa; chmod 0 config")
        assert "Permission denied" in await run_command(client, "chmod 700 config; echo changed > config/team.yaml")
    for name in ("keys", "config"):
        (root / name).chmod(0o700)
    assert config_file.read_text() == "original"
