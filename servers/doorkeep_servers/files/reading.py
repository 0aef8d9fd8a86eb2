"""The read-only tools of the `files` server."""

import os
import pickle
import subprocess
import sys

import anyio

from doorkeep_servers.errors import ToolError
from doorkeep_servers.files.pages import PAGE_LINES, read_page
from doorkeep_servers.files.workspace import NO_MATCHES_NOTE, Workspace
from doorkeep_servers.processes import open_child_process
from doorkeep_servers.toolkit import PositiveInteger

MAX_ENTRIES = 500
SEARCH_TIMEOUT = 30


class Reader:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    def read_file(self, path: str, start_line: PositiveInteger = 1, max_lines: PositiveInteger = PAGE_LINES) -> str:
        """Read a text file, with line numbers."""
        with self.workspace.open_file(self.workspace.resolve_readable(path)) as file:
            return read_page(file, path, start_line, max_lines, self.workspace.options.mask_secrets)

    def list_files(self, path: str = ".") -> str:
        """List a folder. Subfolders end in /."""
        directory = self.workspace.resolve_readable(path)
        self.workspace.require_entry(directory)
        if not directory.is_dir():
            raise ToolError(f"{path} is a file. Call read_file on it.")
        names = sorted(os.listdir(directory))
        lines = []
        for name in names[:MAX_ENTRIES]:
            entry_path = directory / name
            suffix = "/" if os.path.isdir(entry_path) else ""
            # The path is relative to the root, because a small model copies it verbatim into its next call.
            lines.append(self.workspace.format_path(entry_path) + suffix)
        if len(names) > MAX_ENTRIES:
            lines.append(f"[{len(names) - MAX_ENTRIES} more: call find_files with a glob.]")
        return "\n".join(lines) or "[The directory is empty.]"

    async def find_files(self, glob: str, path: str = ".") -> str:
        """Find files by name in all subfolders, such as *.py."""
        return await self._run_search(path, glob, None)

    async def search_files(self, regex: str, path: str = ".", glob: str = "*") -> str:
        """Find lines of text in files."""
        return await self._run_search(path, glob, regex)

    async def _run_search(self, path: str, glob: str, regex: str | None) -> str:
        """Search in a child process, because a thread cannot be interrupted while it matches `regex`."""
        argv = [sys.executable, "-P", "-Wignore", "-m", "doorkeep_servers.files.search"]
        request = pickle.dumps((self.workspace, path, glob, regex))
        output = bytearray()
        with anyio.move_on_after(SEARCH_TIMEOUT) as timeout_scope:
            async with open_child_process(argv, env=os.environ, stderr=subprocess.STDOUT) as process:
                assert process.stdin and process.stdout
                await process.stdin.send(request)
                async for chunk in process.stdout:
                    output += chunk
                exit_code = await process.wait()
        text = output.decode(errors="replace").rstrip("\n")
        if timeout_scope.cancelled_caught:
            message = f"The search timed out after {SEARCH_TIMEOUT} s. Narrow path or glob, or simplify regex.\n{text}"
            raise ToolError(message.rstrip())
        if exit_code:
            raise ToolError(text)
        return text or NO_MATCHES_NOTE
