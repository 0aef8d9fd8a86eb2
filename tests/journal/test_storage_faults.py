"""The SQLite store when its directory is deleted, its disk is full, or another process holds its lock."""

import asyncio
import json
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from doorkeep.errors import StoreError, UsageError
from doorkeep.journal.entries import EndEntry, NoteEntry, SetupEntry, TaskEntry
from doorkeep.journal.store import SqliteStore, prune_sessions
from doorkeep.messages import Text
from support.endpoint import call_reply
from support.project import COMMAND


@pytest.fixture
def state_directory(home):
    return home / "state"


@pytest.fixture
async def store(state_directory):
    store = SqliteStore(state_directory)
    yield store
    await store.close()


async def create_session(store, session, task="Do it."):
    await store.append_entries(session, 0, [SetupEntry("/work"), TaskEntry((Text(task, "typed"),))])


def find_files_containing(directory, text):
    """In a child process, because closing a database's file here would release this process's SQLite locks."""
    return subprocess.run(["grep", "-rlF", text, directory], capture_output=True, text=True).stdout.split()


def script_write_after(project, action):
    """The model calls `action`, then requests one write, then answers."""

    def run_action(request):
        if len(project.endpoint.requests) > 1:
            return "Done."
        action()
        return call_reply("probe__write")

    project.endpoint.replies = run_action


def test_session_is_saved_again_after_state_directory_is_deleted(project, state_directory):
    script_write_after(project, lambda: shutil.rmtree(state_directory))
    process = project.run_command("run", "Write marmalade.", "--allow", "*", "--json", "--config", project.config_path)
    assert process.returncode == 0 and "was deleted or replaced" in process.stderr
    entries = project.run_json("show", json.loads(process.stdout)["session"])[1]["entries"]
    types = [entry["type"] for entry in entries]
    assert types == ["setup", "tasked", "replied", "decided", "finished", "replied", "ended"]
    assert state_directory.stat().st_mode & 0o077 == 0


def test_run_fails_before_side_effect_if_state_directory_cannot_be_recreated(project, state_directory):
    def replace_with_file():
        shutil.rmtree(state_directory)
        state_directory.touch()

    script_write_after(project, replace_with_file)
    process = project.run_command("run", "Write.", "--allow", "*", "--config", project.config_path)
    assert process.returncode == 1 and "cannot be saved again" in process.stderr
    assert project.probe.calls == []


@pytest.mark.parametrize("delete", [shutil.rmtree, lambda directory: (directory / "sessions.db").unlink()])
async def test_only_claimed_sessions_are_restored_and_stay_claimed(store, state_directory, delete):
    other_store = SqliteStore(state_directory)
    await create_session(store, "idle")
    async with store.claim_session("running"):
        await create_session(store, "running")
        await store.store_text("running", "call", "Long result.")
        delete(state_directory)
        await create_session(other_store, "new")
        await store.append_entries("running", 2, [EndEntry("done")])
        with pytest.raises(UsageError, match="being run elsewhere"):
            await other_store.delete_session("running")
    await store.close()
    assert {summary.session for summary in await other_store.list_summaries()} == {"running", "new"}
    assert len(await other_store.load_entries("running")) == 3
    assert await other_store.load_text("running", "call") == "Long result."
    await other_store.close()


async def test_restore_never_overwrites_another_writers_session(store, state_directory):
    other_store = SqliteStore(state_directory)
    async with store.claim_session("a"):
        await create_session(store, "a")
        shutil.rmtree(state_directory)
        await create_session(other_store, "a", "Another task.")
        with pytest.raises(StoreError, match="Another process"):
            await store.append_entries("a", 2, [NoteEntry("Late.")])
    assert [summary.title for summary in await other_store.list_summaries()] == ["Another task."]
    await other_store.close()


async def test_ending_reports_tool_files_deleted_with_state_directory(store, state_directory):
    async with store.claim_session("a"):
        await create_session(store, "a")
        await store.save_file("a", "chart.png", b"content")
        shutil.rmtree(state_directory)
        with pytest.raises(StoreError, match=r"were deleted: .*chart\.png"):
            await store.append_entries("a", 2, [EndEntry("done")])
    assert len(await store.load_entries("a")) == 3


async def test_append_waits_for_write_lock_without_blocking_event_loop(store, state_directory):
    await create_session(store, "a")
    with closing(sqlite3.connect(state_directory / "sessions.db", isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        append_task = asyncio.create_task(store.append_entries("a", 2, [EndEntry("done")]))
        await asyncio.sleep(0.01)
        assert len(await store.load_entries("a")) == 2 and not append_task.done()
    await append_task
    assert len(await store.load_entries("a")) == 3


async def test_lock_timeout_names_the_lock(store, state_directory, monkeypatch):
    await create_session(store, "a")
    monkeypatch.setattr("doorkeep.database.LOCK_TIMEOUT", 0.01)
    with closing(sqlite3.connect(state_directory / "sessions.db", isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreError, match="Another process has held its lock"):
            await store.append_entries("a", 2, [EndEntry("done")])


@pytest.mark.parametrize("arguments", [("delete", "a"), ("prune", "--older-than", "0m")])
async def test_deleted_text_is_erased_while_another_process_has_database_open(
    project, store, state_directory, arguments
):
    await create_session(store, "a", "The word is marmalade.")
    await store.store_text("a", "call", "marmalade " * 5000)
    assert find_files_containing(state_directory, "marmalade")
    assert project.run_command("sessions", *arguments).returncode == 0
    assert find_files_containing(state_directory, "marmalade") == []


async def test_deleted_text_is_erased_from_pages_shared_with_other_sessions(store, state_directory):
    generator = random.Random(1)
    lengths = {f"session-{index:02}": 2 for index in range(40)}
    for session in lengths:
        await create_session(store, session)
    for session in generator.choices(list(lengths), k=1500):
        await store.append_entries(session, lengths[session], [NoteEntry(session * generator.randint(1, 100))])
        lengths[session] += 1
    for session in lengths:
        await store.delete_session(session)
        assert find_files_containing(state_directory, session) == []


async def test_prune_shrinks_database_of_format_version_1(store, state_directory):
    shutil.copytree(Path(__file__).parents[1] / "formats" / "v1" / "state", state_directory)
    await create_session(store, "large")
    await store.store_text("large", "call", "x" * 2_000_000)
    assert "large" in await prune_sessions(store, 0)
    assert sum(path.stat().st_size for path in state_directory.glob("sessions.db*")) < 100_000


async def test_prune_deletes_idle_shell_directories_of_unsaved_sessions(store, state_directory, tmp_path):
    sessions_directory = state_directory / "sessions"
    for path in ("unsaved/shell-tmp/cache", "on-cluster/shell-tmp", "running/shell-tmp"):
        (sessions_directory / path).mkdir(parents=True)
    (sessions_directory / "on-cluster/chart.png").touch()
    (sessions_directory / "unsaved/shell-tmp/cache/link").symlink_to(tmp_path)
    (sessions_directory / "unsaved/shell-tmp/cache").chmod(0o500)
    tmp_path.chmod(0o755)
    await create_session(store, "running")
    await prune_sessions(store, 3600)
    assert (sessions_directory / "unsaved").is_dir()
    async with store.claim_session("running"):
        await prune_sessions(store, 0)
    assert {path.name for path in sessions_directory.iterdir()} == {"on-cluster", "running"}
    assert tmp_path.stat().st_mode & 0o777 == 0o755


# Runs in a mount namespace where `directory` is a small tmpfs.
FULL_DISK_SCRIPT = """
import contextlib, json, os, shutil, subprocess, sys
source, directory, *command = sys.argv[1:]
shutil.copytree(source, directory + "/state")
with contextlib.suppress(OSError), open(directory + "/filler", "wb", buffering=0) as filler:
    while filler.write(bytes(4096)):
        pass
assert shutil.disk_usage(directory).free == 0

def run_json(*arguments):
    environment = os.environ | {"DOORKEEP_HOME": directory, "TMPDIR": directory}
    return json.loads(subprocess.check_output([*command, *arguments, "--json"], env=environment))

before = [summary["session"] for summary in run_json("sessions")]
deleted = run_json("sessions", "prune", "--older-than", "1d")
free_bytes = shutil.disk_usage(directory).free
print(json.dumps([before, deleted, free_bytes, run_json("show", "recent")["entries"], os.listdir("/dev/shm")]))
"""


@pytest.mark.parametrize("has_wal", [False, True])
async def test_prune_frees_space_on_full_disk(store, state_directory, tmp_path, has_wal):
    sandbox = ["bwrap", "--bind", "/", "/", "--dev", "/dev", "--size", "4000000", "--tmpfs", tmp_path]
    if not shutil.which("bwrap") or subprocess.run([*sandbox, "true"]).returncode:
        pytest.skip("needs bubblewrap")
    await create_session(store, "old")
    await store.close()
    with closing(sqlite3.connect(state_directory / "sessions.db", isolation_level=None)) as connection:
        connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, has_wal)
        connection.execute("UPDATE sessions SET updated = 0")
        await store.store_text("old", "call", "x" * 2_000_000)
        await create_session(store, "recent", "y" * 200_000)
        await store.close()
    command = [*sandbox, sys.executable, "-c", FULL_DISK_SCRIPT, state_directory, tmp_path, *COMMAND]
    before, deleted, free_bytes, entries, remaining_files = json.loads(subprocess.check_output(command))
    assert (before, deleted, remaining_files) == (["recent", "old"], ["old"], [])
    assert free_bytes > 1_900_000
    assert entries[1]["blocks"][0]["text"] == "y" * 200_000


async def test_interrupted_rewrite_names_the_complete_copy(store, state_directory, tmp_path):
    state_directory.mkdir()
    (state_directory / "sessions.recovery").symlink_to(tmp_path / "copy.db")
    with pytest.raises(StoreError, match=r"move \S+copy\.db to \S+sessions\.db"):
        await store.list_summaries()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
async def test_unsaved_sessions_use_bounded_memory_and_leave_no_file(project, home):
    def get_resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    project.configure({})
    project.add_replies("First.", "Second.")
    async with project.create_host(save=False) as host:
        session = (await host.run("Remember marmalade.")).session
        resident_bytes = get_resident_bytes()
        for index in range(100):
            await host.store.store_text(session, str(index), "x" * 1_000_000)
        assert get_resident_bytes() - resident_bytes < 30_000_000
        assert await host.store.load_text(session, "0") == "x" * 1_000_000
        assert (await host.run("More.", session=session)).output == "Second."
        await host.delete(session)
        assert await host.sessions() == []
    assert find_files_containing(home, "marmalade") == []
