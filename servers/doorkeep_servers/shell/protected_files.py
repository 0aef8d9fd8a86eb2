"""Renames protected files that a command creates. A mount cannot protect a path that does not exist yet."""

import os
import secrets
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from doorkeep_servers.paths import path_exists


def is_absent(path: Path, root: Path) -> bool:
    """Whether `path` is in `root` and does not exist. Raises OSError if a parent directory is inaccessible."""
    return path.parent.resolve().is_relative_to(root) and not path.is_symlink() and not path_exists(path)


def rename_created_files(absent_paths: Sequence[Path], root: Path) -> list[str]:
    """Rename the `absent_paths` that now exist as files. Return one error message per file."""
    error_messages = []
    for path in absent_paths:
        directory = path.parent.resolve()
        with suppress(PermissionError):
            if not directory.is_relative_to(root) or is_absent(path, root) or path.is_dir():
                continue
        _restore_parent_permissions(directory / path.name, root)
        if is_absent(path, root) or path.is_dir():
            continue
        new_path = path.rename(path.with_name(f"{path.name}.refused-{secrets.token_hex(4)}"))
        error_messages.append(
            f"[{path.name} is the host's configuration, which only the user may create. "
            f"It was renamed to {new_path.name}.]"
        )
    return error_messages


def _restore_parent_permissions(path: Path, root: Path) -> None:
    """The command may have removed the directory permissions that are needed to stat and rename `path`."""
    for parent in reversed(path.parents):
        if parent.is_relative_to(root) and parent.is_dir() and not os.access(parent, os.W_OK | os.X_OK):
            parent.chmod(parent.stat().st_mode | stat.S_IRWXU)
