"""Behaviour specific to `PostgresStore`. tests/journal/test_store.py covers the interface of both stores."""

import asyncio
import contextvars
import os
from contextlib import closing, suppress
from signal import SIGKILL, SIGSTOP
from urllib.parse import urlsplit

import pytest
lazy import psycopg

from doorkeep.config.cluster import Cluster
from doorkeep.errors import StoreError, UsageError
from doorkeep.journal.entries import EndEntry, NoteEntry, SetupEntry
from doorkeep.journal.store import prune_sessions
from support.project import wait_until
lazy from doorkeep.cluster.postgres import PostgresStore

pytestmark = pytest.mark.real_cluster


@pytest.fixture
def cluster(services):
    return Cluster(**services.create_database(), temporal="127.0.0.1:1")


@pytest.fixture
def store_factory(cluster, tmp_path):
    return lambda **changes: PostgresStore(cluster.model_copy(update=changes), tmp_path)


@pytest.fixture
async def store(store_factory):
    store = store_factory()
    await store.append_entries("a", 0, [SetupEntry("/work")])
    yield store
    await store.close()


def claim_in_other_task(store, **claim_options):
    """Acquire and release the claim on session `a` in a task with an empty context."""

    async def acquire_claim():
        async with store.claim_session("a", **claim_options):
            pass

    return asyncio.create_task(acquire_claim(), context=contextvars.Context())


@pytest.mark.parametrize(
    "write",
    [
        lambda store: store.append_entries("a", 1, [NoteEntry("Late.")]),
        lambda store: store.store_text("a", "k", "Late."),
    ],
)
async def test_later_turn_rejects_writes_of_earlier_turn(store, write):
    async with store.claim_session("a", turn=1):
        await claim_in_other_task(store, turn=2)
        with pytest.raises(StoreError, match="Another process"):
            await write(store)
    assert (await store.load_entries("a", 1), await store.load_text("a", "k")) == ([], None)


async def test_earlier_turn_cannot_preempt_later_turn(store):
    async with store.claim_session("a", turn=2):
        with pytest.raises(UsageError, match="being run elsewhere"):
            await claim_in_other_task(store, turn=1)
        await store.append_entries("a", 1, [EndEntry("done")])


async def test_worker_cannot_preempt_front_end_claim(store):
    async with store.claim_session("a"):
        with pytest.raises(UsageError, match="being run elsewhere"):
            await claim_in_other_task(store, turn=1)
        await store.append_entries("a", 1, [NoteEntry("In time.")])
    await claim_in_other_task(store, turn=1)


async def test_worker_claim_can_be_taken_after_end_entry(store):
    async with store.claim_session("a", turn=1):
        with pytest.raises(UsageError, match="being run elsewhere"):
            await claim_in_other_task(store)
        await store.append_entries("a", 1, [EndEntry("paused")])
        await claim_in_other_task(store)


async def test_unrenewed_front_end_claim_expires(store, services, cluster):
    async with store.claim_session("a"):
        services.execute_sql(
            "UPDATE doorkeep_sessions SET writer_until = writer_until - interval '1 hour'", cluster.database
        )
        await claim_in_other_task(store)
        with pytest.raises(StoreError, match="Another process"):
            await store.append_entries("a", 1, [NoteEntry("Late.")])


async def test_concurrent_opens_apply_each_migration_once(store_factory, services, cluster):
    stores = [store_factory() for _ in range(6)]
    await asyncio.gather(*(store.open() for store in stores))
    await asyncio.gather(*(store.close() for store in stores))
    assert services.execute_sql("SELECT version FROM doorkeep_format ORDER BY version", cluster.database) == [
        (1,),
        (2,),
    ]


async def test_newer_schema_is_rejected_and_unmodified(store, services, cluster):
    await store.close()
    services.execute_sql("INSERT INTO doorkeep_format VALUES (99)", cluster.database)
    for action in (
        store.load_entries("a"),
        store.delete_session("a"),
        store.append_entries("b", 0, [SetupEntry("/work")]),
    ):
        with pytest.raises(StoreError, match="newer doorkeep"):
            await action
    assert services.execute_sql("SELECT id, length FROM doorkeep_sessions", cluster.database) == [("a", 1)]


async def test_worker_of_other_queue_cannot_preempt_active_claim(store, store_factory):
    other_store = store_factory(task_queue="other")
    async with store.claim_session("a", turn=1):
        with pytest.raises(UsageError, match="being run elsewhere"):
            await claim_in_other_task(other_store, turn=2)
    await other_store.close()


async def test_reads_and_appends_wait_for_a_database_restart(store, services):
    services.control_postgres("stop")
    operations = asyncio.gather(store.load_entries("a"), store.append_entries("b", 0, [SetupEntry("/work")]))
    await asyncio.sleep(0.5)
    await asyncio.to_thread(services.control_postgres, "start")
    assert await operations == [[SetupEntry("/work")], None]
    assert await store.load_entries("b") == [SetupEntry("/work")]


async def test_outage_longer_than_the_timeout_raises_store_error(store, services, monkeypatch):
    monkeypatch.setattr("doorkeep.cluster.database._OUTAGE_SECONDS", 0)
    services.control_postgres("restart")
    with pytest.raises(StoreError, match="Cannot use postgresql://"):
        await store.load_entries("a")


class DisconnectingProxy:
    """Closes the next connection that sends `marker`, either before forwarding it or after the server's commit."""

    def __init__(self, port, after_commit):
        self.marker = None
        self._port = port
        self._after_commit = after_commit

    async def handle_client(self, client_reader, client_writer):
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", self._port)
        drop_reply = False

        async def forward_requests():
            nonlocal drop_reply
            with closing(server_writer), suppress(ConnectionError):
                while chunk := await client_reader.read(65536):
                    if self.marker and self.marker in chunk:
                        self.marker = None
                        drop_reply = True
                        if not self._after_commit:
                            return
                    server_writer.write(chunk)

        async def forward_replies():
            with closing(client_writer), suppress(ConnectionError):
                while (chunk := await server_reader.read(65536)) and not drop_reply:
                    client_writer.write(chunk)

        await asyncio.gather(forward_requests(), forward_replies())


@pytest.mark.parametrize("after_commit", [False, True])
async def test_write_with_unknown_commit_outcome_is_applied_exactly_once(store, store_factory, cluster, after_commit):
    port = urlsplit(cluster.database).port
    proxy = DisconnectingProxy(port, after_commit)
    async with await asyncio.start_server(proxy.handle_client, "127.0.0.1", 0) as server:
        proxy_port = server.sockets[0].getsockname()[1]
        proxied_store = store_factory(database=cluster.database.replace(f":{port}/", f":{proxy_port}/"))
        try:
            for position, marker in enumerate([b"INSERT INTO doorkeep_sessions", b"INSERT INTO doorkeep_entries"], 1):
                proxy.marker = marker
                await proxied_store.append_entries("a", position, [NoteEntry(str(position))])
                assert proxy.marker is None
            assert await store.load_entries("a", 1) == [NoteEntry("1"), NoteEntry("2")]
            proxy.marker = b"DELETE FROM doorkeep_sessions"
            await proxied_store.delete_session("a")
            assert (proxy.marker, await store.list_summaries()) == (None, [])
        finally:
            await proxied_store.close()


async def test_clients_behind_pgbouncer_share_no_statement_and_leave_no_lock(store_factory, services, cluster):
    with services.run_pgbouncer(cluster.database) as address:
        stores = {session: store_factory(database=address) for session in "abc"}
        entries = [SetupEntry("/work"), *(NoteEntry(str(index)) for index in range(10))]

        async def write_and_read(session, store):
            try:
                for position, entry in enumerate(entries):
                    await store.append_entries(session, position, [entry])
                    assert await store.load_entries(session) == entries[: position + 1]
            finally:
                await store.close()

        await asyncio.gather(*(write_and_read(session, store) for session, store in stores.items()))
        assert services.execute_sql("SELECT count(*) FROM pg_prepared_statements", address) == [(0,)]
        assert services.execute_sql("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'") == [(0,)]


def get_wal_writer_pid(services):
    """Return None while the server is recovering."""
    with suppress(psycopg.OperationalError, IndexError):
        return services.execute_sql("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'")[0][0]


@pytest.mark.parametrize("write_name", ["append", "store_text"])
async def test_write_survives_a_server_crash_with_synchronous_commit_off(store, services, cluster, write_name):
    services.execute_sql(f"ALTER DATABASE {cluster.database.rpartition('/')[2]} SET synchronous_commit = off")
    await store.close()
    wal_writer_pid = wait_until(lambda: get_wal_writer_pid(services))
    async with store.claim_session("a"):
        services.execute_sql("CHECKPOINT")
        os.kill(wal_writer_pid, SIGSTOP)  # Only a synchronous commit reaches the disk now.
        try:
            if write_name == "append":
                await store.append_entries("a", 1, [NoteEntry("Intent.")])
            else:
                await store.store_text("a", "k", "Text.")
        finally:
            os.kill(wal_writer_pid, SIGKILL)  # The server discards its shared memory and recovers from the log.
        await store.close()
        wait_until(lambda: get_wal_writer_pid(services) not in (None, wal_writer_pid), 120)
    expected = ([NoteEntry("Intent.")], None) if write_name == "append" else ([], "Text.")
    assert (await store.load_entries("a", 1), await store.load_text("a", "k")) == expected


async def test_prune_counts_every_append_as_use_and_deletes_all_rows(store, services, cluster):
    await store.append_entries("idle", 0, [SetupEntry("/work"), NoteEntry("marmalade")])
    await store.store_text("idle", "key", "marmalade")
    services.execute_sql("UPDATE doorkeep_sessions SET updated = updated - interval '1 day'", cluster.database)
    await store.append_entries("a", 1, [NoteEntry("Recent.")])
    assert await prune_sessions(store, 3600) == ["idle"]
    statement = (
        "SELECT id FROM doorkeep_sessions UNION SELECT session FROM doorkeep_entries "
        "UNION SELECT session FROM doorkeep_kept"
    )
    assert services.execute_sql(statement, cluster.database) == [("a",)]
