"""File system checks that distinguish a missing path from an inaccessible one."""

import os
from pathlib import Path


def stat_or_none(path: str | Path, *, follow_symlinks: bool = True) -> os.stat_result | None:
    """None only if `path` is absent. Raises `OSError` if it is inaccessible, where `Path.exists()` returns False."""
    try:
        return os.stat(path, follow_symlinks=follow_symlinks)
    except FileNotFoundError, NotADirectoryError:
        return None


def path_exists(path: Path) -> bool:
    return stat_or_none(path) is not None
