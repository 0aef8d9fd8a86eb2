"""The protocol of a session store, and its SQLite implementation."""

import os
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol
lazy import asyncio
lazy import logging

from doorkeep.database import Database, Operation
from doorkeep.errors import StoreError, UsageError
from doorkeep.journal.entries import EndEntry, Entry
from doorkeep.journal.locks import SessionLock
from doorkeep.journal.rows import (
    acquire_claim,
    build_like_patterns,
    create_busy_error,
    create_conflict_error,
    create_not_found_error,
    decode_rows,
    encode_row,
    summarize_entries,
    validate_session_id,
)
from doorkeep.journal.session_files import SessionFiles
from doorkeep.journal.snapshot import Snapshot
from doorkeep.text import replace_surrogates


@dataclass(frozen=True)
class SessionSummary:
    session: str
    updated: float  # Unix time.
    status: str
    title: str
    cwd: str


class Store(Protocol):
    async def load_entries(self, session: str, start: int = 0) -> list[Entry]:
        """The entries from index `start` on. Raise `UsageError` if `start` is 0 and there are none."""

    async def append_entries(
        self, session: str, position: int, entries: Sequence[Entry], *, durable: bool = False
    ) -> None:
        """Write `entries` from index `position` on. Raise `StoreError` if that index is already in use."""

    def claim_session(self, session: str) -> AbstractAsyncContextManager[object]:
        """Be the only writer of `session` until the block ends."""

    async def store_text(self, session: str, key: str, text: str) -> None:
        """Store a text that is too long for the history."""

    async def load_text(self, session: str, key: str) -> str | None: ...

    async def save_file(self, session: str, name: str, content: bytes) -> Path: ...

    async def list_summaries(self, search: str = "") -> list[SessionSummary]:
        """Newest first. With `search`, only the sessions that contain all its terms."""

    async def delete_session(self, session: str) -> None: ...

    async def close(self) -> None: ...


async def prune_sessions(store: Store, older_than: float) -> list[str]:
    """Delete the sessions that have been idle for `older_than` seconds and are not running. Return their ids."""
    cutoff = time.time() - older_than
    if isinstance(store, SqliteStore):
        return await store.prune_sessions(cutoff)
    deleted_ids = []
    for summary in await store.list_summaries():
        if summary.updated < cutoff:
            with suppress(UsageError):
                await store.delete_session(summary.session)
                deleted_ids.append(summary.session)
    return deleted_ids


_VERSION_1 = """
CREATE TABLE sessions (
    id TEXT PRIMARY KEY, updated REAL NOT NULL, status TEXT NOT NULL, title TEXT, cwd TEXT NOT NULL);
CREATE TABLE entries (
    session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE, position INTEGER NOT NULL, entry TEXT NOT NULL,
    PRIMARY KEY (session, position));
CREATE TABLE kept (
    session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE, key TEXT NOT NULL, text TEXT NOT NULL,
    PRIMARY KEY (session, key))
"""


type _SessionFilter = Callable[[str, float], bool]  # Takes a session's id and the Unix time of its last append.


@dataclass
class _Claim:
    lock: SessionLock
    snapshot: Snapshot | None = None  # Read from a deleted database, and not yet written to its replacement.
    saved_files: list[Path] = field(default_factory=list)
    lost_files: list[Path] = field(default_factory=list)  # Deleted together with the database.


class SqliteStore:
    """With `directory=None`, nothing outlasts the process."""

    def __init__(self, directory: Path | None) -> None:
        self._path = directory and directory / "sessions.db"
        self._database = Database(self._path, [_VERSION_1], self._snapshot_claimed_sessions)
        self._files = SessionFiles(directory)
        self._claims: dict[str, _Claim] = {}

    async def load_entries(self, session: str, start: int = 0) -> list[Entry]:
        statement = "SELECT entry FROM entries WHERE session = ? AND position >= ? ORDER BY position"
        return decode_rows(session, start, await self._read_rows(validate_session_id(session), statement, start))

    async def append_entries(
        self, session: str, position: int, entries: Sequence[Entry], *, durable: bool = False
    ) -> None:
        def insert_entries(connection: sqlite3.Connection) -> None:
            statement = "SELECT coalesce(max(position) + 1, 0) FROM entries WHERE session = ?"
            (entry_count,) = connection.execute(statement, [session]).fetchone()
            if position and not entry_count:
                raise StoreError(f"Session {session} was deleted during its run.")
            if position != entry_count:
                raise create_conflict_error(session)
            summary = {**summarize_entries(entries), "id": session, "now": time.time()}
            if not entry_count:
                connection.execute("INSERT INTO sessions VALUES (:id, :now, 'unfinished', NULL, :cwd)", summary)
            connection.execute(
                "UPDATE sessions SET updated = :now, status = coalesce(:status, status), "
                "title = coalesce(title, :title) WHERE id = :id",
                summary,
            )
            rows = [(session, index, encode_row(entry)) for index, entry in enumerate(entries, position)]
            connection.executemany("INSERT INTO entries VALUES (?, ?, ?)", rows)

        await self._write_rows(session, insert_entries, durable=durable)
        claim = self._claims.get(session)
        if claim and claim.lost_files and any(isinstance(entry, EndEntry) for entry in entries):
            paths = ", ".join(map(str, claim.lost_files))
            raise StoreError(f"The session is saved, but files that its tools returned were deleted: {paths}.")

    @asynccontextmanager
    async def claim_session(self, session: str) -> AsyncIterator[None]:
        if session in self._claims:
            raise create_busy_error(session)
        with self._files.translate_errors():
            lock = SessionLock(self._get_lock_path(session))

            async def try_acquire() -> bool:
                return lock.try_acquire()

            await acquire_claim(session, try_acquire, timeout=1)
        self._claims[session] = _Claim(lock)
        try:
            yield
        finally:
            del self._claims[session]
            lock.release()

    async def store_text(self, session: str, key: str, text: str) -> None:
        statement = "INSERT OR REPLACE INTO kept VALUES (?, ?, ?)"
        await self._write_rows(session, lambda connection: connection.execute(statement, [session, key, text]).close())

    async def load_text(self, session: str, key: str) -> str | None:
        rows = await self._read_rows(session, "SELECT text FROM kept WHERE session = ? AND key = ?", key)
        return rows[0][0] if rows else None

    async def save_file(self, session: str, name: str, content: bytes) -> Path:
        path = self._files.save_file(session, name, content)
        if claim := self._claims.get(session):
            claim.saved_files.append(path)
        return path

    async def list_summaries(self, search: str = "") -> list[SessionSummary]:
        patterns = build_like_patterns(search)
        term_condition = (
            "EXISTS (SELECT 1 FROM entries WHERE session = id AND entry LIKE ? ESCAPE '!' AND EXISTS ("
            "SELECT 1 FROM json_tree(entry) WHERE (key = 'text' OR fullkey LIKE '%.arguments%') "
            "AND json_quote(atom) LIKE ? ESCAPE '!'))"
        )
        condition = " AND ".join(term_condition for _ in patterns) or "1"
        parameters = [parameter for pattern in patterns for parameter in (pattern, pattern)]
        rows = await self._database.read_rows(
            f"SELECT id, updated, status, coalesce(title, ''), cwd FROM sessions WHERE {condition} "
            "ORDER BY updated DESC",
            *parameters,
        )
        return [SessionSummary(*row) for row in rows]

    def find_latest_session(self, cwd: Path) -> str:
        """The newest session of a working directory, excluding those of direct calls."""
        rows = self._database.run_query(
            "SELECT id FROM sessions JOIN entries ON session = id AND position = 1 WHERE cwd = ? "
            "AND json_extract(entry, '$.type') = 'tasked' "
            "AND json_extract(entry, '$.blocks[0].source') IS NOT 'host' ORDER BY updated DESC LIMIT 1",
            replace_surrogates(str(cwd)),
        )
        if not rows:
            raise UsageError(f"No session has run in {cwd}, so there is none to continue.")
        return str(rows[0][0])

    def list_typed_lines(self, cwd: Path) -> list[str]:
        """The tasks that the user typed in the latest sessions of `cwd`, oldest first."""
        rows = self._database.run_query(
            "SELECT json_extract(entry, '$.blocks[0].text') "
            "FROM (SELECT id, updated FROM sessions WHERE cwd = ? ORDER BY updated DESC LIMIT 30) "
            "JOIN entries ON session = id WHERE entry LIKE '{\"blocks\"%' "
            "AND json_extract(entry, '$.blocks[0].source') = 'typed' ORDER BY updated, position",
            replace_surrogates(str(cwd)),
        )
        return [line for (line,) in rows]

    async def delete_session(self, session: str) -> None:
        async with self.claim_session(session):
            if not await self._erase_sessions(lambda session_id, updated: session_id == session):
                raise create_not_found_error(session)

    async def delete_unclaimed_sessions(self, should_delete: _SessionFilter) -> list[str]:
        """Delete the matching sessions that are not running, compacting the file once. Returns their ids."""
        return await self._erase_sessions(
            lambda session, updated: should_delete(session, updated) and not self._is_claimed(session)
        )

    async def prune_sessions(self, cutoff: float) -> list[str]:
        """Delete what was last used before the Unix time `cutoff`, also the shell directories of unsaved sessions."""
        deleted_ids = await self.delete_unclaimed_sessions(lambda session, updated: updated < cutoff)
        saved_ids = {summary.session for summary in await self.list_summaries()}
        await asyncio.to_thread(self._files.prune_shell_directories, cutoff, saved_ids)
        return deleted_ids

    async def close(self) -> None:
        self._database.close()
        self._files.close()

    async def _erase_sessions(self, should_delete: _SessionFilter) -> list[str]:
        deleted_ids: list[str] = []  # On a full disk, `delete_rows` runs twice.
        errors: list[StoreError] = []

        def delete_rows(connection: sqlite3.Connection) -> None:
            rows = connection.execute("SELECT id, updated FROM sessions ORDER BY updated DESC").fetchall()
            for session, updated in rows:
                if not should_delete(session, updated):
                    continue
                try:
                    self._files.delete_files(session)
                except StoreError as error:  # The session remains listed, so that deleting it can be retried.
                    errors.append(error)
                    continue
                connection.execute("DELETE FROM sessions WHERE id = ?", [session])
                deleted_ids.append(session)

        await self._database.run_erasure(delete_rows)
        if errors:
            raise errors[0]
        return list(dict.fromkeys(deleted_ids))

    def _get_lock_path(self, session: str) -> Path:
        return self._files.get_directory(session).with_suffix(".lock")

    def _is_claimed(self, session: str) -> bool:
        if not os.path.lexists(path := self._get_lock_path(session)):
            return False
        lock = SessionLock(path)  # The file may be left from a killed process.
        is_free = lock.try_acquire()
        lock.release()
        return not is_free

    async def _read_rows(self, session: str, statement: str, *parameters: object) -> list[Any]:
        await self._restore_session(session)
        return await self._database.read_rows(statement, session, *parameters)

    async def _write_rows(self, session: str, operation: Operation[None], *, durable: bool = False) -> None:
        await self._restore_session(session)
        await self._database.run_write(operation, durable=durable)
        await self._restore_session(session)  # A commit to a deleted file is not durable.

    def _snapshot_claimed_sessions(self, connection: sqlite3.Connection) -> None:
        for session, claim in self._claims.items():
            if (snapshot := Snapshot.read(connection, session)).entry_rows:
                claim.snapshot = snapshot

    async def _restore_session(self, session: str) -> None:
        """If the database was deleted during the session's claim, write the session to the new one, or raise."""
        self._database.detect_replacement()
        while (claim := self._claims.get(session)) and (snapshot := claim.snapshot):
            message = f"{self._path} was deleted or replaced while session {session} was running"
            try:
                with self._files.translate_errors():
                    self._get_lock_path(session)  # Recreates the private directories.
                    if not claim.lock.try_reacquire():
                        raise create_busy_error(session)
                await self._database.run_write(snapshot.restore, durable=True)
            except (StoreError, UsageError) as error:
                raise StoreError(f"{message}, and the session cannot be saved again. {error}") from None
            claim.snapshot = None
            claim.lost_files = [path for path in claim.saved_files if not os.path.lexists(path)]
            logging.getLogger("doorkeep").warning("%s. That session's journal has been saved again.", message)
            self._database.detect_replacement()
