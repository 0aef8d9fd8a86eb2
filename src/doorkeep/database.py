"""A SQLite file that is private to the user and knows its format's version."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any
lazy import asyncio

lazy from filelock import FileLock

from doorkeep.errors import StoreError
lazy from doorkeep.vacuum import rewrite_file, truncate_wal

LOCK_TIMEOUT = 30  # Seconds to wait for another connection's lock.

type Operation[Result] = Callable[[sqlite3.Connection], Result]

_DISK_FULL_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)


class Database:
    """`migrations[n]` takes the file from version n to n + 1.

    With `path=None` the data is in an unlinked temporary file, behind SQLite's bounded page cache.
    If the file is deleted or replaced while it is open, `on_replace` can read the old data before `path` is reopened.
    `run_query` and `begin_transaction` block while another connection has the write lock; the coroutines do not.
    """

    def __init__(self, path: Path | None, migrations: Sequence[str], on_replace: Operation[None] | None = None) -> None:
        self._path = path
        self._migrations = migrations
        self._on_replace = on_replace
        self._connection: sqlite3.Connection | None = None
        self._file_id: tuple[int, int] | None = None
        self._busy_timeout: float | None = None

    def run_query(self, statement: str, *parameters: object) -> list[Any]:
        with self._translate_errors(), self._use_connection(LOCK_TIMEOUT) as connection:
            return connection.execute(statement, parameters).fetchall()

    @contextmanager
    def begin_transaction(self, *, durable: bool = False) -> Iterator[sqlite3.Connection]:
        """Every commit survives a crash of the process; a durable one survives a power cut too."""
        with (
            self._translate_errors(),
            self._use_connection(LOCK_TIMEOUT) as connection,
            _begin_transaction(connection, durable),
        ):
            yield connection

    async def read_rows(self, statement: str, *parameters: object) -> list[Any]:
        return await self._retry_while_locked(lambda connection: connection.execute(statement, parameters).fetchall())

    async def run_write[Result](self, operation: Operation[Result], *, durable: bool = False) -> Result:
        """Run `operation` in a transaction."""
        return await self._retry_while_locked(partial(_run_transaction, operation, durable))

    async def run_erasure[Result](self, operation: Operation[Result]) -> Result:
        """Run a deleting `operation` in a transaction, then remove the deleted bytes from the file and its WAL.

        On a full disk `operation` is run again, on a copy of the database.
        """
        if not self._path:
            return await self.run_write(operation)
        with self._translate_errors():
            try:
                return await asyncio.to_thread(self._erase_in_place, operation)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode not in _DISK_FULL_CODES:
                    raise
            self.close()
            return await asyncio.to_thread(rewrite_file, self._path, operation)

    def detect_replacement(self) -> None:
        """Close the connection if `path` no longer names its file."""
        if self._connection and self._path:
            with self._translate_errors():
                if _get_file_id(self._path) == self._file_id:
                    return
                if self._on_replace:
                    self._on_replace(self._connection)
            self.close()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = self._busy_timeout = None

    def _erase_in_place[Result](self, operation: Operation[Result]) -> Result:
        assert self._path
        with closing(self._open_connection(LOCK_TIMEOUT)) as connection:
            change_count = connection.total_changes
            try:
                result = _run_transaction(operation, True, connection)
                # secure_delete misses the stale copies of rows that rebalancing leaves in pages still in use.
                if connection.total_changes > change_count or connection.execute("PRAGMA freelist_count").fetchone()[0]:
                    connection.execute("VACUUM")
            except sqlite3.OperationalError:
                with suppress(sqlite3.Error, StoreError):
                    truncate_wal(connection, self._path, 0)  # Frees the space that the failed statement used.
                raise
            truncate_wal(connection, self._path, LOCK_TIMEOUT)
            return result

    async def _retry_while_locked[Result](self, operation: Operation[Result]) -> Result:
        deadline, delay = time.monotonic() + LOCK_TIMEOUT, 0.001
        with self._translate_errors():
            while True:
                try:
                    with self._use_connection(0) as connection:
                        return operation(connection)
                except (sqlite3.OperationalError, TimeoutError) as error:
                    if not _is_locked(error) or time.monotonic() > deadline:
                        raise
                await asyncio.sleep(delay)
                delay = min(delay * 2, 0.05)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            if _is_locked(error):
                hint = f"Another process has held its lock for {LOCK_TIMEOUT} s. End that process's transaction."
            elif self._path:
                hint = "Check the free space and the permissions there, or set DOORKEEP_HOME to another directory."
            else:
                hint = "Check the free space in the temporary directory, or set TMPDIR to another one."
            raise StoreError(f"Cannot use {self._path or 'the temporary database'}: {error}. {hint}") from None

    @contextmanager
    def _use_connection(self, busy_timeout: float) -> Iterator[sqlite3.Connection]:
        self.detect_replacement()
        if not self._connection:
            try:
                self._connection = self._open_connection(busy_timeout)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode not in _DISK_FULL_CODES:
                    raise
                # The WAL index does not fit on the disk. An exclusive connection keeps it in memory.
                with closing(self._open_connection(busy_timeout, locking_mode="EXCLUSIVE")) as connection:
                    yield connection
                return
            self._file_id = _get_file_id(self._path) if self._path else None
        if busy_timeout != self._busy_timeout:
            self._connection.execute(f"PRAGMA busy_timeout={busy_timeout * 1000:.0f}")
            self._busy_timeout = busy_timeout
        yield self._connection

    def _open_connection(self, busy_timeout: float, locking_mode: str = "NORMAL") -> sqlite3.Connection:
        if self._path:
            _create_file(self._path)
        connection = sqlite3.connect(
            self._path or "", timeout=busy_timeout, isolation_level=None, check_same_thread=False
        )
        try:
            connection.execute(f"PRAGMA locking_mode={locking_mode}")
            if self._read_version(connection) < len(self._migrations):
                self._apply_migrations(connection, busy_timeout)
            connection.executescript("PRAGMA foreign_keys=ON; PRAGMA secure_delete=ON")
        except BaseException:
            connection.close()
            raise
        return connection

    def _read_version(self, connection: sqlite3.Connection) -> int:
        version: int = connection.execute("PRAGMA user_version").fetchone()[0]
        if version > len(self._migrations):
            raise StoreError(f"{self._path} was written by a newer doorkeep and was not modified. Upgrade to open it.")
        return version

    def _apply_migrations(self, connection: sqlite3.Connection, lock_timeout: float) -> None:
        # SQLite does not wait for its turn to switch to WAL, so two first starts need a lock of their own.
        with FileLock(f"{self._path}.lock", lock_timeout, mode=0o600) if self._path else nullcontext():
            if self._path and not self._path.stat().st_size:
                # A WAL index left by a deleted database may still be mapped by another process.
                Path(f"{self._path}-shm").unlink(missing_ok=True)
            connection.execute("PRAGMA journal_mode=WAL")
            for version in range(self._read_version(connection), len(self._migrations)):
                connection.executescript(
                    f"BEGIN; {self._migrations[version]}; PRAGMA user_version={version + 1}; COMMIT"
                )


@contextmanager
def _begin_transaction(connection: sqlite3.Connection, durable: bool) -> Iterator[None]:
    connection.execute("PRAGMA synchronous=FULL" if durable else "PRAGMA synchronous=NORMAL")
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


def _run_transaction[Result](operation: Operation[Result], durable: bool, connection: sqlite3.Connection) -> Result:
    with _begin_transaction(connection, durable):
        return operation(connection)


def _create_file(path: Path) -> None:
    if (recovery_link := path.with_suffix(".recovery")).is_symlink():
        raise StoreError(
            f"{path} is being rewritten, or its rewrite was interrupted. If no `doorkeep sessions` command is running, "
            f"move {recovery_link.readlink()} to {path}, and delete {recovery_link} and {path}-wal."
        )
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(FileExistsError):  # Closing a descriptor of an existing file would release this process's locks.
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))


def _get_file_id(path: Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except FileNotFoundError, NotADirectoryError:
        return None
    return status.st_dev, status.st_ino


def _is_locked(error: Exception) -> bool:
    """`TimeoutError` is from the migration's file lock."""
    return isinstance(error, TimeoutError) or getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
