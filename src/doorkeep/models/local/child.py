"""Runs a job in a child process, which replies in JSON lines: any notices, then a result or an error."""

import json
import os
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import IO, Any

import anyio
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream

from doorkeep.errors import ModelError, UsageError
from doorkeep_servers.processes import get_safe_environment, open_child_process, wait_for_exit

type Notify = Callable[[str], None]

# Prefixes of the variables that locate Python packages, the Hugging Face Hub and a GPU. None matches a token.
_INHERITED_PREFIXES = (
    "PYTHONPATH",
    "PYTHONHOME",
    "LD_LIBRARY_PATH",
    "HF_ENDPOINT",
    "HF_HUB_",
    "CUDA_VISIBLE_",
    "GGML_",
)


@asynccontextmanager
async def run_child_job(module: str, job: dict[str, Any], *, operation: str, notify: Notify) -> AsyncIterator[Any]:
    """Pass `job` to `module` in this package and yield its result. The child runs until the context exits."""
    # -P prevents imports from the working directory, such as a numpy.py.
    command = [sys.executable, "-P", "-m", "doorkeep.models.local", module]
    inherited_variables = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED_PREFIXES)}
    env = get_safe_environment() | inherited_variables
    # The log is a file because a full pipe would block the child.
    with tempfile.TemporaryFile() as log_file:
        async with open_child_process(command, env=env, stderr=log_file.fileno()) as process:
            message = await _submit_job(process, job, notify)
            if message is None:
                await wait_for_exit(process, timeout=5)
                raise ModelError(_format_exit_message(operation, process.returncode, log_file))
            kind, value = message
            if kind == "usage_error":
                raise UsageError(value)
            if kind != "result":
                raise ModelError(value)
            try:
                yield value
            finally:
                if process.returncode is not None:  # The caller received only a connection error.
                    notify(_format_exit_message(operation, process.returncode, log_file))


async def _submit_job(process: Process, job: dict[str, Any], notify: Notify) -> tuple[str, Any] | None:
    """Send `job` and forward notices. Return the final message's kind and value, or None if the pipe closes first."""
    assert process.stdin and process.stdout
    stdout = BufferedByteReceiveStream(process.stdout)
    with suppress(anyio.IncompleteRead, anyio.BrokenResourceError, ConnectionError):
        await process.stdin.send(json.dumps(job).encode() + b"\n")
        while True:
            kind, value = json.loads(await stdout.receive_until(b"\n", 1 << 20))
            if kind != "notice":
                return kind, value
            notify(value)
    return None


def _format_exit_message(operation: str, exit_status: int | None, log_file: IO[bytes]) -> str:
    log_size = log_file.seek(0, os.SEEK_END)
    log_file.seek(max(0, log_size - 4000))
    log_lines = log_file.read().decode(errors="replace").strip().splitlines()
    log_tail = "\n".join(log_lines[-15:])
    message = f"{operation} failed with exit status {exit_status}. {_select_hint(exit_status, log_tail)}"
    if log_tail:
        message += f"\nIts last output:\n{log_tail}"
    return message


def _select_hint(exit_status: int | None, log_tail: str) -> str:
    if exit_status in (-signal.SIGILL, 0xC000001D):  # The second value is STATUS_ILLEGAL_INSTRUCTION on Windows.
        return "This processor lacks instructions that xllamacpp's wheel requires (AVX2 on x64). Use another model."
    if "libgomp" in log_tail:
        return "Install the OpenMP runtime: `apt install libgomp1` or `dnf install libgomp`."
    if exit_status == -9 or "failed to allocate" in log_tail or "MemoryError" in log_tail:
        return "The process may be out of memory. Close other programs, or set a smaller `context_window`."
    if "failed to load model" in log_tail:
        return "The file is corrupt or too new for xllamacpp. Delete it and download it again, or upgrade xllamacpp."
    return "Retry, or select another model with --model."
