"""An approval is bound to a snapshot, which must change exactly when the call's effect does."""

import os

import pytest

from doorkeep_servers import snapshot_targets
from doorkeep_servers.files import snapshots

WRITE_CALL = ("write_file", {"path": "a", "content": "new"})
EDIT_CALL = ("edit_file", {"path": "a", "old_text": "30", "new_text": "60"})
MOVE_CALL = ("move_file", {"path": "a", "new_path": "b"})
DELETE_CALL = ("delete_file", {"path": "a"})


@pytest.fixture
def take_snapshot(files):
    return lambda tool, arguments: snapshot_targets("files", files.options, tool, arguments)


def test_snapshot_describes_each_file_type(take_snapshot, create_file, root):
    assert take_snapshot(*WRITE_CALL) == {"a": "absent"}
    create_file("a", "abc")
    assert take_snapshot(*MOVE_CALL) == {"a": "a file of 3 bytes (sha256 ba7816bf8f01)", "b": "absent"}
    (root / "link").symlink_to("a")
    assert take_snapshot("delete_file", {"path": "link"}) == {"link": "a link to a"}
    os.mkfifo(root / "fifo")
    assert take_snapshot("delete_file", {"path": "fifo"}) == {"fifo": "a special file"}
    create_file(".env", "KEY=value")
    assert take_snapshot("delete_file", {"path": ".env"}) == {".env": "not changeable (the call would fail)"}


@pytest.mark.parametrize("call", [WRITE_CALL, EDIT_CALL, MOVE_CALL, DELETE_CALL])
def test_snapshot_tracks_content_and_ignores_modification_time(take_snapshot, create_file, call):
    absent_snapshot = take_snapshot(*call)
    file = create_file("a", "timeout = 30\n")
    initial_snapshot = take_snapshot(*call)
    os.utime(file, (1, 1))
    assert take_snapshot(*call) == initial_snapshot != absent_snapshot
    create_file("a", "retries = 30\n")
    assert take_snapshot(*call) != initial_snapshot


@pytest.mark.parametrize("call", [WRITE_CALL, EDIT_CALL, DELETE_CALL])
@pytest.mark.parametrize(("path", "targets"), [("link", ["x/a", "y/a"]), ("link/a", ["x", "y"])])
def test_snapshot_changes_when_link_is_retargeted(take_snapshot, create_file, root, call, path, targets):
    create_file("x/a", "30")
    create_file("y/a", "30")
    states = []
    for target in targets:
        (root / "link").unlink(missing_ok=True)
        (root / "link").symlink_to(target)
        states.append(take_snapshot(call[0], call[1] | {"path": path})[path])
    assert states[0].startswith("a link to x/a") and states[1].startswith("a link to y/a")


@pytest.mark.parametrize("call", [WRITE_CALL, EDIT_CALL])
def test_snapshot_changes_when_failing_call_becomes_possible(take_snapshot, create_file, call):
    file = create_file("a", "30")
    file.chmod(0o444)
    assert "would fail" in take_snapshot(*call)["a"]
    file.chmod(0o644)
    assert "would fail" not in take_snapshot(*call)["a"]


async def test_edit_snapshot_ignores_other_lines_and_counts_matches(take_snapshot, files, create_file):
    create_file("a", "retries = 1\ntimeout = 30\n")
    initial_snapshot = take_snapshot(*EDIT_CALL)
    await files.call_tool("edit_file", path="a", old_text="retries = 1", new_text="# comment\nretries = 2")
    assert take_snapshot(*EDIT_CALL) == initial_snapshot
    create_file("a", "timeout = 30\ntimeout = 30\n")
    assert "2 matches" in take_snapshot("edit_file", EDIT_CALL[1] | {"replace_all": True})["a"]


def test_move_snapshot_covers_nested_entries_and_target(take_snapshot, create_file):
    create_file("a/sub/x")
    assert take_snapshot(*MOVE_CALL)["a"].startswith("a directory with 2 entries (sha256 ")
    create_file("a/sub/y")
    create_file("b")
    assert take_snapshot(*MOVE_CALL)["a"].startswith("a directory with 3 entries")
    assert take_snapshot(*MOVE_CALL)["b"].startswith("a file of 0 bytes")


async def test_snapshot_work_is_bounded_but_move_checks_every_entry(take_snapshot, files, create_file, monkeypatch):
    os.truncate(create_file("huge"), 10**11)
    assert "100,000,000,000 bytes (modified " in take_snapshot("delete_file", {"path": "huge"})["huge"]
    monkeypatch.setattr(snapshots, "MAX_LISTED_ENTRIES", 2)
    create_file("a/b/c/d/e/tls.key")
    assert "over 2 entries" in take_snapshot(*MOVE_CALL)["a"]
    assert "tls.key" in await files.call_failing_tool("move_file", **MOVE_CALL[1])
