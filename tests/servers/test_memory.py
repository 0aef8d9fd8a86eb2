import re
import shutil
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import anyio
import pytest

from doorkeep_servers import snapshot_targets


@pytest.fixture
def memory(create_server):
    return create_server("memory")


async def test_notes_persist_and_recall_ranks_by_relevance(memory, home):
    assert await memory.call_tool("recall", query="tea") == "[No notes found.]"
    assert not list(home.iterdir())
    for text in ("Deploys run on Fridays", "Ana likes tea", "Friday is pizza day"):
        await memory.call_tool("remember", text=text)
    first_result, second_result = (await memory.call_tool("recall", query='deploying "friday" (NEAR*')).split("\n")
    assert first_result.endswith("Deploys run on Fridays") and second_result.endswith("pizza day")
    assert (await memory.call_tool("recall")).startswith("Note 3 ")
    assert stat.S_IMODE((home / "state/memory.db").stat().st_mode) == 0o600


async def test_deleted_note_id_is_not_reused(memory):
    await memory.call_tool("remember", text="old")
    assert memory.preview_call("forget", id=1) == "Deletes note 1: old"
    await memory.call_tool("forget", id=1)
    assert await memory.call_tool("remember", text="new") == "Saved as note 2."
    assert "no note 1" in await memory.call_failing_tool("forget", id=1)
    assert await memory.call_tool("recall", query="old") == "[No notes found.]"


async def test_concurrent_initial_writes_succeed(memory):
    async with anyio.create_task_group() as task_group:
        for _ in range(8):
            task_group.start_soon(lambda: memory.call_tool("remember", text="note"))
    assert (await memory.call_tool("recall")).count("Note ") == 8


@pytest.mark.parametrize(("pragma", "cause"), [("user_version", "Upgrade"), ("application_id", "another program")])
async def test_newer_or_foreign_database_is_rejected_unmodified(create_server, tmp_path, pragma, cause):
    database_path = tmp_path / "notes/n.db"
    memory = create_server("memory", database=database_path)
    await memory.call_tool("remember", text="note")
    with closing(sqlite3.connect(database_path)) as connection:
        connection.execute(f"PRAGMA {pragma} = 2")
    original_content = database_path.read_bytes()
    with pytest.raises(ValueError, match=cause):
        await memory.list_tools()
    assert database_path.read_bytes() == original_content


@pytest.mark.parametrize(
    ("query", "expected_ids"),
    [
        ("绿茶", [1]),
        ("茶", [1]),
        ("用户喜欢什么", [1]),
        ("会議", [2]),
        ("ﾌﾟﾛｼﾞｪｸﾄ", [2]),
        ("python", [4, 3]),
        ("กาแฟ", [5]),
        ("咖啡", []),
    ],
)
async def test_recall_finds_word_in_text_without_spaces(memory, query, expected_ids):
    for text in (
        "用户喜欢喝绿茶。",
        "新プロジェクトの会議は金曜日です",
        "我用Python写代码",
        "Python 3",
        "ฉันชอบกาแฟมาก",
    ):
        await memory.call_tool("remember", text=text)
    output = await memory.call_tool("recall", query=query)
    assert list(map(int, re.findall(r"Note (\d+)", output))) == expected_ids


async def test_inaccessible_database_raises_error(create_server, tmp_path):
    """A symbolic link loop makes stat fail for root too, as a missing permission does for other users."""
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(ValueError, match="cannot be used"):
        await create_server("memory", database=tmp_path / "loop/memory.db").call_tool("recall")


@pytest.mark.parametrize("journal_mode", ["DELETE", "WAL"])
async def test_forget_erases_text_from_disk(create_server, tmp_path, journal_mode):
    database_path = tmp_path / "notes/memory.db"
    database_path.parent.mkdir()
    shutil.copy(Path(__file__).parents[1] / "formats/v1/state/memory.db", database_path)
    memory = create_server("memory", database=database_path)
    with closing(sqlite3.connect(database_path)) as other_connection:  # An open connection prevents WAL file deletion.
        other_connection.execute(f"PRAGMA journal_mode = {journal_mode}")
        other_connection.execute("SELECT * FROM notes").fetchall()
        assert await memory.call_tool("remember", text="zqxjkvw " * 150) == "Saved as note 2."
        for number in range(20):
            await memory.call_tool("remember", text=f"filler {number} " * 50)
        await memory.call_tool("forget", id=2)
        assert not [path for path in database_path.parent.iterdir() if b"qxjkvw" in path.read_bytes()]
    assert "The gate code is plum." in await memory.call_tool("recall", query="gate")


async def test_forget_snapshot_changes_when_note_appears(memory):
    assert snapshot_targets("memory", memory.options, "forget", {"id": 1}) == {"note 1": "absent"}
    await memory.call_tool("remember", text="note")
    assert snapshot_targets("memory", memory.options, "forget", {"id": 1}) == {"note 1": "present"}
