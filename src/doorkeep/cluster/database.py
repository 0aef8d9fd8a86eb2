"""A PostgreSQL connection pool with schema migrations and retries.

Every statement runs in autocommit mode. With no open transaction, a process that stalls holds no lock.
No state outlives a statement on its connection, because a pooler may give that connection to another client.
"""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import anyio
import psycopg
from psycopg_pool import AsyncConnectionPool

from doorkeep.config.cluster import Cluster
from doorkeep.errors import StoreError
from doorkeep.owned_task import OwnedTask

_MAX_CONNECTIONS = 8
_CONNECT_SECONDS = 10
_STATEMENT_SECONDS = 60
_OUTAGE_SECONDS = 60
_RETRY_SECONDS = 0.25
_POOL_SECONDS = 5  # Limits the pool's own reconnection backoff, which would otherwise outlast an outage.
# SQLSTATE prefixes: connection failure, transaction rollback, too many connections, server shutdown or start-up.
_TRANSIENT_STATES = ("08", "40", "53300", "57P")


class Postgres:
    """`migrations[n]` upgrades the schema from version n to n + 1."""

    def __init__(self, cluster: Cluster, migrations: Sequence[str]) -> None:
        self._cluster = cluster
        self._migrations = migrations
        self._pool: OwnedTask[AsyncConnectionPool] | None = None

    async def get_pool(self) -> AsyncConnectionPool:
        self._pool = self._pool or OwnedTask(self._open_pool())
        try:
            return await self._pool.get_value()
        except StoreError:
            self._pool = None  # The next call reconnects.
            raise

    async def run_query(self, statement: str, **parameters: object) -> list[Any]:
        """Retry through an outage. `statement` must be idempotent: an attempt that failed may have committed.

        It can be cancelled only between attempts.
        """
        deadline = anyio.current_time() + _OUTAGE_SECONDS
        with self._translate_errors():
            while True:
                try:
                    return await self._execute_statement(statement, parameters)
                except psycopg.OperationalError as error:
                    is_transient = error.sqlstate is None or error.sqlstate.startswith(_TRANSIENT_STATES)
                    if not is_transient or anyio.current_time() > deadline:
                        raise
                await anyio.sleep(_RETRY_SECONDS)

    async def _execute_statement(self, statement: str, parameters: dict[str, object]) -> list[Any]:
        with anyio.fail_after(_STATEMENT_SECONDS, shield=True):
            pool = await self.get_pool()
            try:
                async with pool.connection() as connection:
                    cursor = await connection.execute(statement, parameters)
                    return await cursor.fetchall() if cursor.description else []
            except psycopg.OperationalError:
                await pool.check()  # After a server restart, the other connections are also broken.
                raise

    async def close(self) -> None:
        pool = self._pool
        self._pool = None
        if pool:
            await pool.close()

    @asynccontextmanager
    async def _open_pool(self) -> AsyncIterator[AsyncConnectionPool]:
        address = self._cluster.database
        options: dict[str, Any] = {
            "password": self._cluster.password,
            "connect_timeout": _CONNECT_SECONDS,
            "autocommit": True,
            "client_encoding": "utf8",
            "prepare_threshold": None,
        }
        with self._translate_errors():  # Connect directly first, because a pool retries without reporting the error.
            async with await psycopg.AsyncConnection.connect(address, **options) as connection:
                if await self._get_schema_version(connection) < len(self._migrations):
                    await self._apply_migrations(connection)
        async with AsyncConnectionPool(
            address,
            kwargs=options,
            min_size=1,
            max_size=_MAX_CONNECTIONS,
            timeout=_POOL_SECONDS,
            reconnect_timeout=_POOL_SECONDS,
        ) as pool:
            yield pool

    async def _get_schema_version(self, connection: psycopg.AsyncConnection) -> int:
        try:
            cursor = await connection.execute("SELECT max(version) FROM doorkeep_format")
        except psycopg.errors.UndefinedTable:
            return 0
        [(version,)] = await cursor.fetchall()
        if version > len(self._migrations):
            address = self._cluster.database
            raise StoreError(f"{address} was written by a newer doorkeep and was not modified. Upgrade to open it.")
        return int(version)

    async def _apply_migrations(self, connection: psycopg.AsyncConnection) -> None:
        """Each migration is one query string, and so one transaction, whose end releases the lock."""
        for version in range(await self._get_schema_version(connection), len(self._migrations)):
            with suppress(psycopg.errors.UniqueViolation):  # Another process applied this migration first.
                await connection.execute(
                    "SELECT pg_advisory_xact_lock(hashtext('doorkeep_migration')); "
                    "CREATE TABLE IF NOT EXISTS doorkeep_format (version integer PRIMARY KEY); "
                    f"INSERT INTO doorkeep_format VALUES ({version + 1}); {self._migrations[version]}"
                )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (psycopg.Error, TimeoutError) as error:
            first_line = str(error).partition("\n")[0]  # Later lines can quote the contents of a row.
            cause = first_line.rstrip(".") or "the request timed out"
            raise StoreError(
                f"Cannot use {self._cluster.database}: {cause}. Check the server, and `cluster` in the configuration."
            ) from None
