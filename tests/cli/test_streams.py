"""The command when stdout, stderr or the whole terminal cannot be written to."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from support.endpoint import call_reply
from support.project import COMMAND, is_running, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")

START_SHELL = "import os; os.login_tty(0); os.execvp('bash', ['bash', '--norc', '-i'])"


def run_redirected(project, redirection, *arguments):
    """stdin is the write end of a pipe without a reader, so that `>&0` is a broken pipe."""
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = ["sh", "-c", f'exec "$@" {redirection} </dev/null', "sh", *COMMAND, *arguments]
    with open(write_end) as stdin:
        return subprocess.run(command, cwd=project.cwd, stdin=stdin, capture_output=True, text=True, timeout=90)


def get_statuses(project):
    return [summary["status"] for summary in project.run_json("sessions")[1]]


@pytest.mark.parametrize(
    ("redirection", "cause"),
    [(">/dev/full", "No space left on device"), (">&-", "Bad file descriptor"), (">&0", "Broken pipe")],
)
def test_unwritable_stdout_is_reported_without_traceback(project, redirection, cause):
    process = run_redirected(project, redirection, "sessions", "--json")
    assert process.returncode == 1
    assert process.stderr.startswith(f"doorkeep: Cannot write to stdout: {cause}.") and process.stderr.count("\n") == 1


@pytest.mark.parametrize("redirection", [">/dev/full", "2>/dev/full", ">&- 2>&-"])
def test_session_is_saved_despite_unwritable_output(project, redirection):
    project.add_replies(call_reply("probe__write"), "Done.")
    options = ["--events"] if redirection == ">/dev/full" else []
    process = run_redirected(
        project, redirection, "run", "Write.", "--allow", "*", "--config", project.config_path, *options
    )
    assert process.returncode == 1 and "Traceback" not in process.stderr
    assert process.stdout == ("Done.\n" if redirection == "2>/dev/full" else "")
    assert get_statuses(project) == ["done"]


def test_batch_starts_no_task_after_stdout_fails(project):
    project.add_replies("Done.", "Done.")
    (project.cwd / "tasks.txt").write_text("First\nSecond\n")
    process = run_redirected(project, ">&0", "batch", "tasks.txt", "-j", "1", "--config", project.config_path)
    assert (process.returncode, len(project.endpoint.requests)) == (1, 1)


@pytest.mark.parametrize("subcommand", ["run Write.", "chat"])
def test_closing_terminal_during_call_records_interruption(project, subcommand):
    project.add_replies(call_reply("probe__write", {"sleep": 60}))
    master_descriptor, slave_descriptor = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "HISTFILE": os.devnull}
    with subprocess.Popen(
        [sys.executable, "-c", START_SHELL], stdin=slave_descriptor, cwd=project.cwd, env=environment
    ) as shell:
        with open(master_descriptor, "r+b", buffering=0) as terminal:
            os.close(slave_descriptor)
            terminal.write(f"{' '.join(COMMAND)} {subcommand} --allow '*' --config {project.config_path}\r".encode())
            if subcommand == "chat":
                output = b""
                while b"/help" not in output:
                    output += terminal.read(4096)
                terminal.write(b"Write.\r")
            wait_until(lambda: project.probe.calls)
            pid = os.tcgetpgrp(master_descriptor)
        assert shell.wait(30) in (-signal.SIGHUP, 128 + signal.SIGHUP, 0)
    wait_until(lambda: not is_running(pid))
    assert get_statuses(project) == ["interrupted"]
