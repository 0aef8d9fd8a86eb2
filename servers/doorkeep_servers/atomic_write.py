"""Atomic, durable replacement of a file's content."""

import os
import secrets
import stat
from contextlib import suppress
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    """Create or replace `path`. During the write and after a crash, it contains either the old content or `data`.

    A symbolic link is followed, missing directories are created, and an existing file keeps its mode and owner.
    """
    target = Path(os.path.realpath(path))
    try:
        old_status = target.stat()
    except FileNotFoundError:
        old_status = None
    target.parent.mkdir(parents=True, exist_ok=True)
    temp_path = target.with_name(f".doorkeep-{secrets.token_hex(8)}.tmp")
    initial_mode = 0o600 if old_status else 0o666
    try:
        with open(temp_path, "xb", opener=lambda name, flags: os.open(name, flags, initial_mode)) as temp_file:
            temp_file.write(data)
            temp_file.flush()
            os.fsync(temp_file.fileno())
        if old_status:
            with suppress(AttributeError, OSError):  # Only root may change the owner, and Windows has no chown.
                os.chown(temp_path, old_status.st_uid, old_status.st_gid)
            temp_path.chmod(stat.S_IMODE(old_status.st_mode))
        temp_path.replace(target)
    finally:
        temp_path.unlink(missing_ok=True)
    _sync_directory(target.parent)


def _sync_directory(directory: Path) -> None:
    """Make the rename durable. Windows and some network file systems cannot fsync a directory."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
