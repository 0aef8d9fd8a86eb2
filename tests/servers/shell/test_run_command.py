import os
import subprocess

import anyio
import pytest

from doorkeep_servers import shell as shell_module


@pytest.fixture(params=["confined", "unconfined"])
def shell(request, create_server, monkeypatch):
    if request.param == "confined":
        request.getfixturevalue("bubblewrap")
    else:
        monkeypatch.setattr(shell_module, "get_unavailable_reason", lambda: "No bubblewrap.")
    return create_server("shell")


async def wait_for_lock_release(file):
    """Wait until no process holds a flock on `file`."""
    with anyio.fail_after(10):
        while subprocess.run(["flock", "-n", file, "true"]).returncode:
            await anyio.sleep(0.02)


async def test_command_reports_output_and_exit_status_with_filtered_environment(shell, root, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    assert await shell.call_tool("run_command", command="cat; pwd; echo err$MY_TOKEN >&2") == f"{root}\nerr"
    assert (await shell.call_failing_tool("run_command", command="echo no; exit 3")).startswith("no\n[Exit status 3.")
    assert "too long" in await shell.call_failing_tool("run_command", command="x" * 3_000_000)


async def test_long_output_retains_head_and_tail(shell):
    text = await shell.call_tool("run_command", command="seq 200000")
    assert text.startswith("1\n2\n") and text.endswith("\n200000") and "bytes omitted" in text
    assert len(text) < 17_000


async def test_timeout_terminates_process_group(shell, root):
    text = await shell.call_failing_tool("run_command", command="echo begun; flock lock sleep 60 & sleep 60", timeout=1)
    assert text.startswith("begun\n[Stopped after 1 s")
    await wait_for_lock_release(root / "lock")


async def test_cancellation_terminates_process_group(shell, root):
    async with anyio.create_task_group() as task_group:
        task_group.start_soon(lambda: shell.call_tool("run_command", command="flock lock sh -c 'touch up; sleep 60'"))
        while not (root / "up").exists():
            await anyio.sleep(0.01)
        task_group.cancel_scope.cancel()
    await wait_for_lock_release(root / "lock")


async def test_background_job_does_not_block_call(shell, root):
    command = "flock lock sh -c 'touch up; sleep 60' & until [ -e up ]; do sleep 0.01; done; echo done"
    assert await shell.call_tool("run_command", command=command) == "done"
    await wait_for_lock_release(root / "lock")


async def test_preview_and_annotations_report_confinement(shell, request):
    is_unconfined = request.node.callspec.params["shell"] == "unconfined"
    assert shell.preview_call("run_command", command="ls").startswith("UNCONFINED" if is_unconfined else "Confined")
    assert (await shell.list_tools())["run_command"].annotations.open_world_hint == is_unconfined


async def test_confined_command_is_restricted_to_root(bubblewrap, create_server, create_file, root, outside_file):
    create_file(".git/HEAD", "main")
    shell = create_server("shell", protected=(create_file("team.yaml", "original"),))
    await shell.call_failing_tool("run_command", command=f"cat {outside_file}")
    for target in (".git/HEAD", "team.yaml"):
        assert "Read-only" in await shell.call_failing_tool("run_command", command=f"echo x > {target}")
    await shell.call_tool("run_command", command="cat .git/HEAD > made")
    assert (root / "made").read_text() == "main"


async def test_network_access_requires_network_option(bubblewrap, create_server, http_server):
    command = f"python3 -c \"import socket; socket.create_connection(('127.0.0.1', {http_server.server_port}))\""
    assert "ConnectionRefusedError" in await create_server("shell").call_failing_tool("run_command", command=command)
    await create_server("shell", network=True).call_tool("run_command", command=command)


async def test_created_configuration_file_is_renamed(shell, create_server, root):
    shell = create_server("shell", protected=(root / "doorkeep.yaml",))
    assert "only the user" in await shell.call_failing_tool("run_command", command="echo x > doorkeep.yaml")
    [name] = os.listdir(root)
    assert name.startswith("doorkeep.yaml.refused-")


async def test_sandbox_setup_failure_prevents_execution(bubblewrap, create_server, root, outside_file):
    (root / "team.yaml").symlink_to(outside_file)
    shell = create_server("shell", protected=(root / "team.yaml",))
    assert "symbolic link" in await shell.call_failing_tool("run_command", command="touch ran")
    assert not (root / "ran").exists()
