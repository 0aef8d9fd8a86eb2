"""Access to the stored sessions without loading a configuration or opening a host."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
lazy import asyncio

from doorkeep.errors import UsageError
lazy from doorkeep.config import directories
lazy from doorkeep.journal.store import SqliteStore


@asynccontextmanager
async def open_store() -> AsyncIterator[SqliteStore]:
    store = SqliteStore(directories.get_state_directory())
    try:
        yield store
    finally:
        await store.close()


def query_store[Result](query: Callable[[SqliteStore], Awaitable[Result]]) -> Result:
    async def run_query() -> Result:
        async with open_store() as store:
            return await query(store)

    return asyncio.run(run_query())


def resolve_session_id(session_id: str | None, *, use_latest: bool, save: bool) -> str | None:
    """Return the id of the session to continue, or None for a new session."""

    async def find_latest_session(store: SqliteStore) -> str:
        return store.find_latest_session(directories.get_working_directory())

    if session_id and use_latest:
        raise UsageError("Pass a SESSION or --continue, not both.")
    if (session_id or use_latest) and not save:
        raise UsageError("A stored session cannot be continued with --no-save. Omit --no-save, or start a new session.")
    return query_store(find_latest_session) if use_latest else session_id
