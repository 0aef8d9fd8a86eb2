"""The `shell` server: runs a command, in the sandbox if bubblewrap is available."""

import os
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import anyio
from anyio.abc import Process
from pydantic import Field

from doorkeep_servers import Options
from doorkeep_servers.errors import ToolError
from doorkeep_servers.paths import (
    RESERVED_NAMES,
    create_state_directory,
    is_secret,
    path_exists,
    resolve_links,
    validate_root,
)
from doorkeep_servers.processes import get_safe_environment, open_child_process, stop_process_group, wait_for_exit
from doorkeep_servers.sandbox import SandboxUnavailable, confine_command, get_unavailable_reason
from doorkeep_servers.sandbox.scratch import describe_new_files, get_scratch_directory, list_files
from doorkeep_servers.shell.git_index import build_git_overrides
from doorkeep_servers.shell.output import OutputBuffer
from doorkeep_servers.shell.protected_files import is_absent, rename_created_files
from doorkeep_servers.shell.secret_scan import SecretScanner
from doorkeep_servers.toolkit import Tool, current_session_id

_DRAIN_TIMEOUT = 0.5  # A background job can keep the output pipe open indefinitely.


def build_tools(options: Options) -> list[Tool]:
    shell = Shell(options)
    has_network = options.network or bool(get_unavailable_reason())
    return [Tool(shell.run_command, open_world=has_network, preview_function=shell.preview_command)]


class Shell:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.root = validate_root(options)
        self.scanner = SecretScanner(self.root)
        self.instance_id = secrets.token_hex(8)
        self.sh_path = shutil.which("sh", path=os.defpath) or shutil.which("sh") or ""
        if not self.sh_path:
            raise ValueError("The shell server needs a POSIX `sh`. Add one to PATH, or remove this server.")

    async def run_command(self, command: str, timeout: Annotated[int, Field(ge=1, le=3600)] = 60) -> str:
        """Run a sh command in the project folder. timeout is in seconds."""
        scratch_directory = self._get_scratch_directory()
        output = OutputBuffer()
        with ExitStack() as cleanup:
            argv, env = await anyio.to_thread.run_sync(self._prepare_launch, command, scratch_directory, cleanup)
            scratch_files = await anyio.to_thread.run_sync(list_files, scratch_directory)
            absent_paths = [path for path in self.options.protected if is_absent(path, self.root)]
            try:
                async with open_child_process(argv, env=env, cwd=self.root, stderr=subprocess.STDOUT) as process:
                    has_exited = await _collect_output(process, output, timeout)
            finally:
                error_messages = rename_created_files(absent_paths, self.root)
        if not has_exited:
            error_messages.append(f"[Stopped after {timeout} s. Increase timeout, or run a faster command.]")
        elif process.returncode:
            error_messages.append(f"[Exit status {process.returncode}.{self._describe_restrictions()}]")
        text = await anyio.to_thread.run_sync(output.format_text, self.options.mask_secrets)
        notes = await anyio.to_thread.run_sync(describe_new_files, scratch_directory, scratch_files)
        text = "\n".join(filter(None, [text, *error_messages, *notes]))
        if error_messages:
            raise ToolError(text)
        return text or "[Done, with no output.]"

    def preview_command(self, command: str, timeout: int) -> str:
        if reason := get_unavailable_reason():
            return f"UNCONFINED: this command can access all your files and the network. {reason}"
        self._confine_command(_build_argv(self.sh_path, command), self._get_scratch_directory(), [], {})
        return f"Confined to {self.root}, {'WITH' if self.options.network else 'without'} the network."

    def _describe_restrictions(self) -> str:
        if get_unavailable_reason():
            return ""
        network = "" if self.options.network else ", without the network"
        secret_files = "" if self.options.allow_secrets else "; secret files cannot be read or removed"
        return f" Commands are confined to the project{network}; .git is read-only{secret_files}."

    def _get_scratch_directory(self) -> Path:
        """The directory depends on the permissions and the session id, or on this instance if there is no id."""
        session_id = current_session_id.get()
        if not session_id:
            return get_scratch_directory(self.instance_id)
        return get_scratch_directory((str(self.root), self.options.network, self.options.allow_secrets), session_id)

    def _prepare_launch(
        self, command: str, scratch_directory: Path, cleanup: ExitStack
    ) -> tuple[list[str], dict[str, str]]:
        argv = _build_argv(self.sh_path, command)
        if get_unavailable_reason():
            return argv, get_safe_environment()
        hidden_paths = [] if self.options.allow_secrets else self.scanner.find_secrets()
        protected_secrets = [path for path in map(resolve_links, self.options.protected) if is_secret(path.name)]
        replacements = {}
        for path, content in build_git_overrides(self.root, [*hidden_paths, *protected_secrets]).items():
            directory = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="git-", dir=create_state_directory()))
            replacements[path] = Path(directory, path.name)
            replacements[path].write_bytes(content)
            if path.name == "index":  # git compares the mtime of the index with those of its entries.
                shutil.copystat(path, replacements[path])
        return self._confine_command(argv, scratch_directory, hidden_paths, replacements)

    def _confine_command(
        self, argv: list[str], scratch_directory: Path, hidden_paths: Sequence[Path], replacements: dict[Path, Path]
    ) -> tuple[list[str], dict[str, str]]:
        reserved_paths = [self.root / name for name in RESERVED_NAMES]
        read_only_paths = [path for path in reserved_paths if not path.is_symlink() and path_exists(path)]
        try:
            return confine_command(
                argv,
                cwd=self.root,
                env=get_safe_environment(),
                read=read_only_paths,
                write=[self.root],
                network=self.options.network,
                protected=self.options.protected,
                hidden=hidden_paths,
                replacements=replacements,
                scratch_directory=scratch_directory,
            )
        except SandboxUnavailable as error:
            raise ToolError(f"The command was not run. Report the cause to the user: {error}") from error


def _build_argv(sh_path: str, command: str) -> list[str]:
    if "\0" in command:
        raise ToolError("`command` cannot contain a NUL character. Remove it.")
    return [sh_path, "-c", command]


async def _collect_output(process: Process, output: OutputBuffer, timeout: int) -> bool:
    """Whether `process` exited within `timeout` seconds."""
    assert process.stdin and process.stdout
    await process.stdin.aclose()
    async with anyio.create_task_group() as task_group:
        task_group.start_soon(output.read_stream, process.stdout)
        has_exited = await wait_for_exit(process, timeout, poll_interval=0.01)
        if not has_exited:
            await stop_process_group(process)  # The output of its SIGTERM handler is also collected.
        task_group.cancel_scope.deadline = anyio.current_time() + _DRAIN_TIMEOUT
    return has_exited
