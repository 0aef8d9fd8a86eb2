"""Returning a SQLite file's deleted pages to the file system, also when the disk is full."""

import os
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from doorkeep.errors import StoreError


def truncate_wal(connection: sqlite3.Connection, path: Path, timeout: float) -> None:
    """The WAL holds old versions of pages until it is truncated."""
    # A checkpoint blocks all writers while its busy handler waits for a reader, so poll instead.
    connection.execute("PRAGMA busy_timeout=0")
    deadline = time.monotonic() + timeout
    while connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
        if time.monotonic() > deadline:
            raise StoreError(
                f"Deleted text remains in {path}-wal: another process has had a transaction "
                f"open for {timeout} s. End that transaction and repeat the command."
            )
        time.sleep(0.02)


def rewrite_file[Result](path: Path, operation: Callable[[sqlite3.Connection], Result]) -> Result:
    """Apply `operation` to a copy of the database and overwrite `path` with the result. Needs no space at `path`."""
    with (
        closing(sqlite3.connect(path, timeout=1, isolation_level=None)) as original,
        closing(sqlite3.connect(":memory:", isolation_level=None)) as copy,
    ):
        _lock_exclusively(original, path)
        original.backup(copy)
        copy.execute("PRAGMA foreign_keys=ON")
        result = operation(copy)
        copy_path = _save_copy(copy, path)
        # Until this link is removed, opening `path` fails with the location of the copy.
        recovery_link = path.with_suffix(".recovery")
        try:
            recovery_link.symlink_to(copy_path)
        except OSError:
            shutil.rmtree(copy_path.parent)
            raise
        for suffix in ("-wal", "-shm"):
            with suppress(FileNotFoundError):
                os.truncate(f"{path}{suffix}", 0)
        # Closing `file` releases this process's locks on `path`, so it is opened only under the exclusive lock.
        with copy_path.open("rb") as source, path.open("r+b") as file:
            shutil.copyfileobj(source, file)
            file.truncate()
            os.fsync(file)
        recovery_link.unlink()
        shutil.rmtree(copy_path.parent)
    return result


def _lock_exclusively(connection: sqlite3.Connection, path: Path) -> None:
    connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
    try:
        connection.executescript("PRAGMA locking_mode=EXCLUSIVE; PRAGMA user_version")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
            raise
        raise StoreError(
            f"The disk is full, and {path} cannot be rewritten while another process has it open. "
            "Stop `doorkeep serve` and any other doorkeep process, then repeat the command."
        ) from None


def _save_copy(connection: sqlite3.Connection, path: Path) -> Path:
    """Write the compacted database to the first temporary directory that has space for it."""
    for parent in (None, "/dev/shm"):
        try:
            copy_path = Path(tempfile.mkdtemp(prefix="doorkeep-", dir=parent), path.name)
        except OSError:
            continue
        try:
            copy_path.touch(mode=0o600)
            connection.execute("VACUUM INTO ?", [str(copy_path)])
            with closing(sqlite3.connect(copy_path)) as saved:
                saved.execute("PRAGMA journal_mode=WAL")
            return copy_path
        except OSError, sqlite3.OperationalError:
            shutil.rmtree(copy_path.parent)
    raise StoreError(
        f"The disk is full, and there is no space for a temporary copy of {path}. "
        "Set TMPDIR to a directory on another disk and repeat the command."
    )
