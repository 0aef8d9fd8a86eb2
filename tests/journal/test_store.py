"""Each test runs on both stores, except those for SQLite's own files and queries."""

import asyncio
import sqlite3
import stat
from contextlib import closing

import pytest

from doorkeep.config.cluster import Cluster
from doorkeep.errors import StoreError, UsageError
from doorkeep.journal.entries import EndEntry, NoteEntry, SetupEntry, TaskEntry
from doorkeep.journal.store import SqliteStore, prune_sessions
from doorkeep.messages import Text
from support.cluster import Services

sqlite_only = pytest.mark.parametrize("store_factory", ["sqlite"], indirect=True)


@pytest.fixture(scope="module")
def services():
    with Services() as services:
        yield services


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.real_cluster)])
def store_factory(request, tmp_path):
    if request.param == "sqlite":
        return lambda: SqliteStore(tmp_path / "state")
    from doorkeep.cluster.postgres import PostgresStore

    cluster = Cluster(**request.getfixturevalue("services").create_database(), temporal="127.0.0.1:1")
    return lambda: PostgresStore(cluster, tmp_path / "state")


@pytest.fixture
async def store(store_factory):
    store = store_factory()
    yield store
    await store.close()


@pytest.fixture
async def other_store(store_factory):
    """The same sessions, as another process would have them."""
    store = store_factory()
    yield store
    await store.close()


async def create_session(store, session, task="Do it.", cwd="/work", source="typed"):
    await store.append_entries(session, 0, [SetupEntry(cwd), TaskEntry((Text(task, source),))])


@sqlite_only
async def test_store_files_are_private(store, tmp_path):
    await create_session(store, "a")
    await store.save_file("a", "picture.png", b"content")
    async with store.claim_session("a"):
        paths = [tmp_path / "state", *(tmp_path / "state").rglob("*")]
        assert {"sessions.db", "sessions.db-wal", "a.lock", "picture.png"} <= {path.name for path in paths}
        assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


@sqlite_only
async def test_newer_store_version_is_rejected_unmodified(store, tmp_path):
    await create_session(store, "a")
    await store.close()
    file = tmp_path / "state" / "sessions.db"
    with closing(sqlite3.connect(file)) as database:
        assert database.execute("PRAGMA user_version").fetchone()[0] >= 1
        database.execute("PRAGMA user_version = 99")
    before = file.read_bytes()
    for action in (store.load_entries("a"), store.delete_session("a"), create_session(store, "b")):
        with pytest.raises(StoreError, match="newer doorkeep"):
            await action
    assert file.read_bytes() == before


async def test_unknown_entry_type_is_rejected(store):
    await create_session(store, "a")
    await store.append_entries("a", 2, [NoteEntry("From the future.", type="revoked")])
    with pytest.raises(StoreError, match="corrupt, or was written by a newer"):
        await store.load_entries("a")


async def test_only_one_of_two_writers_appends_at_same_position(store, other_store):
    await create_session(store, "a")
    await other_store.append_entries("a", 2, [EndEntry("done")])
    with pytest.raises(StoreError, match="Another process"):
        await store.append_entries("a", 2, [NoteEntry("Late."), EndEntry("failed")])
    assert (await store.load_entries("a"))[2:] == [EndEntry("done")]
    with pytest.raises(StoreError, match="Another process"):
        await create_session(store, "a")


async def test_entries_round_trip_from_any_position(store):
    text = "größe, nul \0, quote ' \", percent %s, backslash \\u0000, 🚪"
    entries = [
        SetupEntry("/work"),
        TaskEntry((Text(text, "task"),)),
        NoteEntry(text),
        EndEntry("done", output={text: [1.5, None]}),
    ]
    await store.append_entries("a", 0, entries[:3])
    await store.append_entries("a", 3, entries[3:])
    for start in range(6):
        assert await store.load_entries("a", start) == entries[start:]
    for stored_text in ("replaced", text):
        await store.store_text("a", text, stored_text)
    assert (await store.load_text("a", text), await store.load_text("a", "other")) == (text, None)
    assert [summary.session for summary in await store.list_summaries("größe")] == ["a"]


async def test_summary_has_first_task_and_last_status(store):
    await create_session(store, "a", "The  first\ntask.")
    await create_session(store, "b")
    await store.append_entries(
        "a", 2, [EndEntry("done"), SetupEntry("/other"), TaskEntry((Text("More.", "task"),)), EndEntry("paused")]
    )
    summaries = [
        (summary.session, summary.status, summary.title, summary.cwd) for summary in await store.list_summaries()
    ]
    assert summaries == [("a", "paused", "The first task.", "/work"), ("b", "unfinished", "Do it.", "/work")]


async def test_delete_removes_session_and_its_data(store):
    await create_session(store, "a")
    await store.store_text("a", "call", "Long.")
    file = await store.save_file("a", "jar.txt", b"marmalade")
    await store.delete_session("a")
    for action in (store.load_entries("a"), store.delete_session("a")):
        with pytest.raises(UsageError, match="There is no session"):
            await action
    assert (await store.load_text("a", "call"), await store.list_summaries(), file.exists()) == (None, [], False)


async def test_claim_excludes_other_writers_and_leaves_no_lock_file(store, other_store, tmp_path):
    for first, second in ((store, other_store), (other_store, store), (store, store)):
        async with first.claim_session("a"):
            for _ in range(1 + (first is other_store)):  # A rejected claim must not release the lock.
                with pytest.raises(UsageError, match="being run elsewhere"):
                    async with second.claim_session("a"):
                        pass
    assert list(tmp_path.glob("state/sessions/*")) == []
    assert await store.list_summaries() == []


async def test_claim_waits_for_imminent_release(store, other_store):
    await create_session(store, "a")
    async with other_store.claim_session("a"):
        delete_task = asyncio.create_task(store.delete_session("a"))
        await asyncio.sleep(0)
        assert not delete_task.done()
    await delete_task
    assert await other_store.list_summaries() == []


@sqlite_only
async def test_delete_erases_text_from_disk(store, tmp_path):
    await create_session(store, "a", "The word is marmalade.")
    await store.store_text("a", "call", "marmalade " * 5000)
    await store.save_file("a", "jar.txt", b"marmalade")
    await store.delete_session("a")
    await store.close()
    assert not any(b"marmalade" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


async def test_prune_retains_recent_and_running_sessions(store):
    await create_session(store, "idle")
    await create_session(store, "running")
    assert await prune_sessions(store, 3600) == []
    async with store.claim_session("running"):
        assert await prune_sessions(store, 0) == ["idle"]
    assert [summary.session for summary in await store.list_summaries()] == ["running"]


@pytest.mark.parametrize(
    ("query", "match"),
    [
        ("PLAIN", "a"),
        ("100%", "b"),
        ("%", "b"),
        ('"größe" c:\\x', "c"),
        ("plain 100%", ""),
        ("typed", ""),
        ("' --", ""),
    ],
)
async def test_search_matches_terms_literally(store, query, match):
    for session, task in {"a": "Plain words", "b": "100% sure", "c": 'The "größe" of c:\\x'}.items():
        await create_session(store, session, task)
    assert "".join(summary.session for summary in await store.list_summaries(query)) == match


@sqlite_only
async def test_latest_session_and_typed_history_are_scoped_to_directory(store):
    await create_session(store, "old", "First.")
    await create_session(store, "new", "Piped.", source="task")
    await create_session(store, "hand", "Call probe.read", source="host")
    await create_session(store, "away", "Elsewhere.", cwd="/other")
    assert store.find_latest_session("/work") == "new"
    assert store.list_typed_lines("/work") == ["First."]


@pytest.mark.parametrize("session", ["../trust", "a/b", "", "a\0"])
async def test_session_id_is_never_used_as_path(store, session):
    with pytest.raises(UsageError, match="There is no session"):
        await store.delete_session(session)


async def test_every_append_counts_as_use_for_prune(store):
    await create_session(store, "a")
    [before] = await store.list_summaries()
    await store.append_entries("a", 2, [NoteEntry("A later step.")])
    [after] = await store.list_summaries()
    assert after.updated > before.updated and after.status == "unfinished"
