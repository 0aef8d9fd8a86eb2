"""Child processes that terminate with their parent. The host also uses this module to start its servers."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import anyio
from anyio.abc import Process

GRACE_SECONDS = 1.0

# The second `read` returns when the parent's end of the pipe closes, which also happens on SIGKILL.
_WATCHDOG_SCRIPT = 'read group || exit; read _; kill -s TERM -- "-$group" && sleep 1 && kill -s KILL -- "-$group"'

_INHERITED_VARIABLES = frozenset(
    """HOME LOGNAME PATH SHELL TERM USER LANG LANGUAGE LC_ALL LC_CTYPE TZ TMPDIR TEMP TMP
    HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY SSL_CERT_FILE SSL_CERT_DIR NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE
    CURL_CA_BUNDLE APPDATA COMSPEC HOMEDRIVE HOMEPATH LOCALAPPDATA PATHEXT PROCESSOR_ARCHITECTURE PROGRAMDATA
    PROGRAMFILES SYSTEMDRIVE SYSTEMROOT USERNAME USERPROFILE WINDIR""".split()  # noqa: SIM905
)


def get_safe_environment() -> dict[str, str]:
    """Return only the environment variables that a program needs to run and to download packages."""
    return {name: value for name, value in os.environ.items() if name.upper() in _INHERITED_VARIABLES}


@asynccontextmanager
async def open_child_process(
    command: Sequence[str], *, env: Mapping[str, str], cwd: Path | None = None, stderr: int = subprocess.PIPE
) -> AsyncIterator[Process]:
    """Run `command` with pipes, in a new process group that is terminated when the block or this process exits."""
    async with AsyncExitStack() as stack:
        if sys.platform == "win32":
            # CreateProcess ignores PATHEXT, and npx is npx.cmd.
            command = [shutil.which(command[0], path=env.get("PATH")) or command[0], *command[1:]]
        else:
            watchdog = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG_SCRIPT],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={"PATH": os.defpath},
                cwd="/",
                start_new_session=True,
            )
            stack.enter_context(watchdog)
            stack.callback(watchdog.kill)
        with anyio.CancelScope(shield=True):
            process = await anyio.open_process(command, env=env, cwd=cwd, stderr=stderr, start_new_session=True)
        stack.push_async_callback(_close_process, process)
        if sys.platform != "win32" and watchdog.stdin:
            watchdog.stdin.write(b"%d\n" % process.pid)
        yield process


async def wait_for_exit(process: Process, timeout: float, poll_interval: float = 0.002) -> bool:
    """Whether `process` exits within `timeout`. `Process.wait` also waits for descendants that inherit its pipes."""
    with anyio.move_on_after(timeout):
        while process.returncode is None:
            await anyio.sleep(poll_interval)
    return process.returncode is not None


async def stop_process_group(process: Process) -> None:
    """Send SIGTERM, then SIGKILL after `GRACE_SECONDS`. The pipes stay open."""
    with anyio.CancelScope(shield=True):
        _signal_group(process, force=False)
        await wait_for_exit(process, GRACE_SECONDS)
        _signal_group(process, force=True)
        await wait_for_exit(process, GRACE_SECONDS)


async def _close_process(process: Process) -> None:
    with anyio.CancelScope(shield=True):
        await stop_process_group(process)
        with anyio.move_on_after(GRACE_SECONDS), suppress(OSError, anyio.BrokenResourceError):
            await process.aclose()


def _signal_group(process: Process, *, force: bool) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL if force else signal.SIGTERM)
