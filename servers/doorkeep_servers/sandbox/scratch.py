"""The host directories that back a sandbox's /tmp, /dev/shm and home, so that a file moved there is recoverable."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from doorkeep_servers.errors import ToolError
from doorkeep_servers.paths import get_state_directory

_MAX_REPORTED_FILES = 3


def get_scratch_directory(identity: object, session_id: object = None) -> Path:
    """Sandboxes share a directory only if `identity` and `session_id` are equal. It is created on demand."""
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    if not session_id:
        return get_state_directory() / "sandbox" / "scratch" / name
    if not isinstance(session_id, str) or not re.fullmatch(r"[\w-]{1,64}", session_id, re.ASCII):
        raise ToolError("Invalid session id in `_meta`: expected 1 to 64 ASCII letters, digits, '_' or '-'.")
    return get_state_directory() / "sessions" / session_id / f"shell-{name}"


def list_files(scratch_directory: Path) -> set[tuple[str, int]]:
    """Return the path and ctime of every entry that is not a directory."""
    files = set()
    pending_directories = [str(scratch_directory)]
    while pending_directories:
        with suppress(OSError), os.scandir(pending_directories.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending_directories.append(entry.path)
                else:
                    files.add((entry.path, entry.stat(follow_symlinks=False).st_ctime_ns))
    return files


def describe_new_files(scratch_directory: Path, previous_files: set[tuple[str, int]]) -> list[str]:
    """Return a note on the files written since `previous_files` was listed, or an empty list if there are none."""
    paths = [os.path.relpath(path, scratch_directory) for path, _ in list_files(scratch_directory) - previous_files]
    if not paths:
        return []
    paths.sort(key=lambda path: (path.count("/"), path))
    examples = ", ".join(paths[:_MAX_REPORTED_FILES])
    if len(paths) > _MAX_REPORTED_FILES:
        examples += f" and {len(paths) - _MAX_REPORTED_FILES:,} more"
    return [
        "[The sandbox has its own /tmp, /dev/shm and home directory, which later commands of this session share. "
        f"On the host, the files written there are in {scratch_directory}: {examples}.]"
    ]
