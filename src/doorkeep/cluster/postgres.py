"""The journal in PostgreSQL. A session's row stores the id of its single writer, and every write checks that id."""

import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import anyio

from doorkeep.cluster.database import Postgres
from doorkeep.cluster.migrations import MIGRATIONS
from doorkeep.config.cluster import Cluster
from doorkeep.errors import StoreError
from doorkeep.journal import rows
from doorkeep.journal.entries import EndEntry, Entry, ResultEntry, TaskEntry
from doorkeep.journal.session_files import SessionFiles
from doorkeep.journal.store import SessionSummary

_FRONT_END_LEASE = timedelta(minutes=1)
_CLAIM_TIMEOUT_SECONDS = 3

# Every statement is idempotent, because `Postgres.run_query` repeats one whose commit outcome is unknown.
# A claim expires unless it is renewed. A worker's claim can also be taken over by a later `turn` on the same task
# queue, or by any process after the run has ended.
_CLAIM = """
INSERT INTO doorkeep_sessions AS old (id, writer, turn, task_queue, writer_until)
VALUES (%(session)s, %(writer)s, %(turn)s, %(task_queue)s, now() + %(lease)s)
ON CONFLICT (id) DO UPDATE
SET writer = excluded.writer, writer_until = excluded.writer_until, turn = coalesce(excluded.turn, old.turn),
    task_queue = excluded.task_queue, is_executing = false,
    crash_count = old.crash_count + (old.is_executing AND old.turn IS DISTINCT FROM %(released_turn)s)::integer
WHERE %(force)s OR old.writer = excluded.writer OR coalesce(excluded.turn > old.turn, true) AND (
    old.writer_until < now()
    OR old.task_queue = excluded.task_queue
    OR old.task_queue IS NOT NULL AND old.status <> 'unfinished')
RETURNING crash_count
"""
_CLAIMED_ROW = "id = %(session)s AND writer = %(writer)s"
_RENEW = f"UPDATE doorkeep_sessions SET writer_until = now() + %(lease)s WHERE {_CLAIMED_ROW}"
_RELEASE = f"""
WITH unused AS (DELETE FROM doorkeep_sessions WHERE {_CLAIMED_ROW} AND length = 0)
UPDATE doorkeep_sessions SET writer = NULL, writer_until = '-infinity', is_executing = false
WHERE {_CLAIMED_ROW} AND length > 0
"""
_APPEND = f"""
WITH claimed AS (
    UPDATE doorkeep_sessions SET length = length + cardinality(%(entries)b::text[]), append_id = %(append_id)s,
        updated = now(), writer_until = now() + %(lease)s,
        status = coalesce(%(status)s, status), title = coalesce(title, %(title)s), cwd = coalesce(cwd, %(cwd)s),
        crash_count = CASE WHEN %(is_progress)s THEN 0 ELSE crash_count END,
        is_executing = is_executing AND %(status)s::text IS NULL
    WHERE {_CLAIMED_ROW} AND length = %(position)s RETURNING id)
INSERT INTO doorkeep_entries SELECT id, %(position)s + number - 1, entry
FROM claimed, unnest(%(entries)b::text[]) WITH ORDINALITY AS new (entry, number) RETURNING 1
"""
_IS_APPENDED = f"SELECT 1 FROM doorkeep_sessions WHERE {_CLAIMED_ROW} AND append_id = %(append_id)s"
_DELETE = f"DELETE FROM doorkeep_sessions WHERE {_CLAIMED_ROW} RETURNING 1"
_IS_DELETED = "SELECT 1 WHERE NOT EXISTS (SELECT FROM doorkeep_sessions WHERE id = %(session)s AND length > 0)"
_STORE_TEXT = f"""
INSERT INTO doorkeep_kept SELECT id, %(key)s, %(text)s FROM doorkeep_sessions WHERE {_CLAIMED_ROW} FOR SHARE
ON CONFLICT (session, key) DO UPDATE SET text = excluded.text RETURNING 1
"""
_LIST_SUMMARIES = r"""
SELECT id, extract(epoch FROM updated)::float8, status, coalesce(title, ''), cwd FROM doorkeep_sessions
WHERE length > 0 AND NOT EXISTS (SELECT FROM unnest(%(patterns)s::text[]) AS pattern WHERE NOT EXISTS (
    SELECT FROM doorkeep_entries, unnest('{$.**.text, $.**.arguments.**}'::jsonpath[]) AS path,
        jsonb_path_query(replace(entry, '\u0000', '\u0020')::jsonb, path) AS matched
    WHERE session = id AND entry ILIKE pattern ESCAPE '!'
        AND jsonb_typeof(matched) NOT IN ('object', 'array') AND matched::text ILIKE pattern ESCAPE '!'))
ORDER BY updated DESC
"""


@dataclass
class Claim:
    store: PostgresStore
    session: str
    lease: timedelta
    crash_count: int = 0  # Workers lost while executing the run, since it last made progress.
    writer: str = field(default_factory=lambda: secrets.token_hex(16))
    loss_reason: str | None = None  # Once set, every write under this claim raises `StoreError` with this text.
    is_reusable: bool = False  # The next `PostgresStore.claim` in this task yields this claim.


# Per task, not per process: a stalled attempt and its successor can run in the same worker.
_current_claim: ContextVar[Claim | None] = ContextVar("claim", default=None)


class PostgresStore:
    def __init__(self, cluster: Cluster, state_directory: Path) -> None:
        self._database = Postgres(cluster, MIGRATIONS)
        self._cluster = cluster
        self._files = SessionFiles(state_directory)

    async def open(self) -> None:
        await self._database.get_pool()

    async def load_entries(self, session: str, start: int = 0) -> list[Entry]:
        statement = (
            "SELECT entry FROM doorkeep_entries WHERE session = %(id)s AND position >= %(start)s ORDER BY position"
        )
        result_rows = await self._database.run_query(statement, id=rows.validate_session_id(session), start=start)
        return rows.decode_rows(session, start, result_rows)

    async def append_entries(
        self, session: str, position: int, entries: Sequence[Entry], *, durable: bool = False
    ) -> None:
        """Every append is durable regardless of `durable`, because Temporal does not retry a run that has ended."""
        encoded_entries = [rows.encode_row(entry) for entry in entries]
        is_progress = any(map(_is_progress, entries))
        await self._execute_write(
            session,
            _APPEND,
            _IS_APPENDED,
            position=position,
            entries=encoded_entries,
            append_id=secrets.token_hex(8),
            is_progress=is_progress,
            **rows.summarize_entries(entries),
        )
        if is_progress and (claim := self._get_current_claim(session)):
            claim.crash_count = 0

    @asynccontextmanager
    async def claim_session(
        self, session: str, *, turn: float | None = None, released_turn: float | None = None, force: bool = False
    ) -> AsyncIterator[Claim]:
        """Acquire `session`. A worker's `turn` preempts any earlier turn immediately; `force` preempts any claim.

        `released_turn` is a turn whose worker did not crash, even if its release never reached the database.
        """
        current_claim = self._get_current_claim(session)
        if current_claim and current_claim.is_reusable:
            current_claim.is_reusable = False
            yield current_claim
            return
        lease = _FRONT_END_LEASE if turn is None else timedelta(seconds=self._cluster.takeover_after)
        task_queue = None if turn is None else self._cluster.task_queue
        claim = Claim(self, rows.validate_session_id(session), lease)

        async def try_acquire() -> bool:
            result_rows = await self._query_with_claim(
                claim, _CLAIM, turn=turn, released_turn=released_turn, task_queue=task_queue, force=force
            )
            if result_rows:
                [(claim.crash_count,)] = result_rows
            return bool(result_rows)

        await rows.acquire_claim(session, try_acquire, _CLAIM_TIMEOUT_SECONDS)
        context_token = _current_claim.set(claim)
        try:
            yield claim
        finally:
            _current_claim.reset(context_token)
            with anyio.CancelScope(shield=True):
                await self._query_with_claim(claim, _RELEASE)

    async def renew_claim(self, claim: Claim) -> None:
        await self._query_with_claim(claim, _RENEW)

    async def mark_executing(self, session: str) -> None:
        """From now on, a takeover of this task's claim counts as a crash."""
        await self._execute_write(
            session, f"UPDATE doorkeep_sessions SET is_executing = true WHERE {_CLAIMED_ROW} RETURNING 1"
        )

    async def mark_unfinished(self, session: str) -> None:
        """Set the status to `unfinished` until the next `EndEntry`, unless it is `done`."""
        statement = (
            "UPDATE doorkeep_sessions "
            "SET status = CASE status WHEN 'done' THEN status ELSE 'unfinished' END, updated = now() "
            "WHERE id = %(id)s AND length > 0 RETURNING 1"
        )
        if not await self._database.run_query(statement, id=rows.validate_session_id(session)):
            raise rows.create_not_found_error(session)

    async def is_unfinished(self, session: str) -> bool:
        statement = "SELECT 1 FROM doorkeep_sessions WHERE id = %(id)s AND length > 0 AND status = 'unfinished'"
        return bool(await self._database.run_query(statement, id=rows.validate_session_id(session)))

    async def store_text(self, session: str, key: str, text: str) -> None:
        await self._execute_write(session, _STORE_TEXT, key=key.encode(), text=text.encode())

    async def load_text(self, session: str, key: str) -> str | None:
        statement = "SELECT text FROM doorkeep_kept WHERE session = %(id)s AND key = %(key)s"
        result_rows = await self._database.run_query(statement, id=rows.validate_session_id(session), key=key.encode())
        return result_rows[0][0].decode() if result_rows else None

    async def save_file(self, session: str, name: str, content: bytes) -> Path:
        return self._files.save_file(session, name, content)

    async def list_summaries(self, search: str = "") -> list[SessionSummary]:
        result_rows = await self._database.run_query(_LIST_SUMMARIES, patterns=rows.build_like_patterns(search))
        return [SessionSummary(*row) for row in result_rows]

    async def delete_session(self, session: str) -> None:
        async with self.claim_session(session):
            statement = "SELECT 1 FROM doorkeep_sessions WHERE id = %(id)s AND length > 0"
            if not await self._database.run_query(statement, id=session):
                raise rows.create_not_found_error(session)
            await self._execute_write(session, _DELETE, _IS_DELETED)
        self._files.delete_files(session)

    async def close(self) -> None:
        await self._database.close()

    def _get_current_claim(self, session: str) -> Claim | None:
        claim = _current_claim.get()
        return claim if claim and claim.store is self and claim.session == session else None

    async def _query_with_claim(self, claim: Claim, statement: str, **parameters: object) -> list[Any]:
        return await self._database.run_query(
            statement, session=claim.session, writer=claim.writer, lease=claim.lease, **parameters
        )

    async def _execute_write(self, session: str, statement: str, commit_check: str = "", **parameters: Any) -> None:
        """Run `statement` under a claim. If it returns no row, `commit_check` tests if a prior attempt committed.

        A failed write invalidates the claim, so that a lost connection is never recorded as the end of the run.
        """
        claim = self._get_current_claim(session)
        if not claim:
            async with self.claim_session(session):
                return await self._execute_write(session, statement, commit_check, **parameters)
        if claim.loss_reason:
            raise StoreError(claim.loss_reason)
        try:
            with anyio.CancelScope(shield=True):  # A cancelled caller would not know whether the write committed.
                if await self._query_with_claim(claim, statement, **parameters):
                    return
                if not commit_check or not await self._query_with_claim(claim, commit_check, **parameters):
                    raise rows.create_conflict_error(session)
        except StoreError as error:
            claim.loss_reason = str(error)
            raise


def _is_progress(entry: Entry) -> bool:
    """Whether `entry` resets `crash_count`. An unknown outcome does not: every crash during a call produces one."""
    return isinstance(entry, TaskEntry | EndEntry) or (isinstance(entry, ResultEntry) and entry.outcome != "unknown")
