import os
import stat
import unicodedata
from pathlib import Path

import anyio
import pytest


def read_tree(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


async def test_write_previews_diff_and_creates_directories(files, root):
    diff = files.preview_call("write_file", path="new/a.txt", content="hi\n")
    assert diff == "--- /dev/null\n+++ b/new/a.txt\n@@ -0,0 +1 @@\n+hi\n"
    assert not read_tree(root)
    await files.call_tool("write_file", path="new/a.txt", content="hi\n")
    assert read_tree(root) == {root / "new": False, root / "new/a.txt": b"hi\n"}


async def test_write_preserves_line_endings_bom_mode_and_symlinks(files, create_file, root):
    file = create_file("run.bat", "\ufeffold\r\n")
    file.chmod(0o750)
    (root / "alias").symlink_to(file)
    await files.call_tool("write_file", path="alias", content="a\nb\n")
    assert file.read_bytes() == "\ufeffa\r\nb\r\n".encode()
    assert stat.S_IMODE(file.stat().st_mode) == 0o750
    assert (root / "alias").is_symlink()


@pytest.mark.parametrize(
    ("original", "expected"),
    [
        (b"a\nb\nc\n", b"A\nB\nc\n"),
        (b"\xef\xbb\xbfa\r\nb\r\nc", b"\xef\xbb\xbfA\r\nB\r\nc"),
        (b"x\r\ny\r\nz\r\na\nb\r\n", b"x\r\ny\r\nz\r\nA\nB\r\n"),
        (b"caf\xe9\na\nb\n", b"caf\xe9\nA\nB\n"),
    ],
)
async def test_edit_preserves_unmodified_bytes(files, create_file, original, expected):
    file = create_file("f", original)
    assert "\n+B\n" in files.preview_call("edit_file", path="f", old_text="a\nb", new_text="A\nB")
    await files.call_tool("edit_file", path="f", old_text="a\nb", new_text="A\nB")
    assert file.read_bytes() == expected


async def test_edit_requires_exactly_one_match(files, create_file):
    file = create_file("f", "x x")
    assert "more than once" in await files.call_failing_tool("edit_file", path="f", old_text="x", new_text="y")
    assert "read_file" in await files.call_failing_tool("edit_file", path="f", old_text="z", new_text="y")
    assert "empty" in await files.call_failing_tool("edit_file", path="f", old_text="", new_text="y", replace_all=True)
    await files.call_tool("edit_file", path="f", old_text="x", new_text="y", replace_all=True)
    assert file.read_text() == "y y"


def test_oversized_diff_reports_line_counts(files, create_file):
    create_file("f", "".join(f"a{number}\nb{number}\n" for number in range(10_000)))
    assert "10,000 of the 20,000" in files.preview_call(
        "edit_file", path="f", old_text="a", new_text="c", replace_all=True
    )
    assert "\n+c\n" in files.preview_call("edit_file", path="f", old_text="a9999", new_text="c")


async def test_concurrent_edits_are_all_applied(files, create_file):
    file = create_file("f", "".join(f"<{number}>" for number in range(10)))
    async with anyio.create_task_group() as task_group:
        for number in range(10):
            task_group.start_soon(
                lambda number=number: files.call_tool(
                    "edit_file", path="f", old_text=f"<{number}>", new_text=str(number)
                )
            )
    assert file.read_text() == "0123456789"


async def test_failed_write_preserves_original_file(files, create_file, root, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    file = create_file("f", "old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    assert "No space" in await files.call_failing_tool("write_file", path="f", content="new")
    assert read_tree(root) == {file: b"old"}


async def test_oversized_and_read_only_files_are_rejected(files, create_file):
    create_file("big", "x" * 2_000_001)
    create_file("locked").chmod(0o444)
    assert "too large" in await files.call_failing_tool("edit_file", path="big", old_text="x", new_text="y")
    assert "read-only" in await files.call_failing_tool("write_file", path="locked", content="y")


async def test_move_never_overwrites(files, create_file, root):
    create_file("lib/a", "a")
    create_file("b", "b")
    assert "exists" in await files.call_failing_tool("move_file", path="b", new_path="lib/a")
    assert "into itself" in await files.call_failing_tool("move_file", path="lib", new_path="lib/sub")
    assert "the directory lib and the 1 " in files.preview_call("move_file", path="lib", new_path="src/lib")
    await files.call_tool("move_file", path="lib", new_path="src/lib")
    assert (root / "src/lib/a").read_text() == "a"


async def test_delete_is_not_recursive_and_does_not_follow_symlinks(files, create_file, root, outside_file):
    create_file("lib/a", "abc")
    (root / "link").symlink_to(outside_file)
    assert "not empty" in await files.call_failing_tool("delete_file", path="lib")
    assert "lib/a (3 bytes)" in files.preview_call("delete_file", path="lib/a")
    for path in ("lib/a", "lib", "link"):
        await files.call_tool("delete_file", path=path)
    await files.call_failing_tool("delete_file", path=".")
    assert not read_tree(root) and root.exists() and outside_file.exists()


@pytest.mark.parametrize(
    "path",
    [
        *(
            ".git/config",
            ".GIT/hooks/pre-commit",
            "sub/.git",
            "doorkeep.yaml",
            "sub/Doorkeep.Lock",
            ".env",
            "real.yaml",
        ),
        *("conf/team.yaml", "CONF/Team.yaml", "sub/../conf/team.yaml", "alias/team.yaml", "state/new", "later/x.yaml"),
    ],
)
async def test_reserved_and_protected_paths_are_immutable(create_server, create_file, root, path):
    for name in (".git/config", "conf/team.yaml", "state/journal", "sub/plain", "real.yaml"):
        create_file(name, "original")
    (root / "alias").symlink_to("conf")
    (root / "doorkeep.yaml").symlink_to("real.yaml")
    protected = (root / "conf/team.yaml", root / "state", root / "later/x.yaml")
    files = create_server("files", protected=protected, allow_secrets=True)
    initial_tree = read_tree(root)
    await files.call_failing_tool("write_file", path=path, content="x")
    await files.call_failing_tool("edit_file", path=path, old_text="original", new_text="x")
    await files.call_failing_tool("move_file", path=path, new_path="away")
    await files.call_failing_tool("move_file", path="sub/plain", new_path=path)
    await files.call_failing_tool("delete_file", path=path)
    assert read_tree(root) == initial_tree


async def test_ancestors_and_symlinks_of_protected_path_are_immutable(create_server, create_file, root):
    for name in ("conf/team.yaml", "app/.git/HEAD", "draft/x.yaml", "keys/a.pem"):
        create_file(name)
    (root / "alias").symlink_to("conf")
    files = create_server("files", protected=(root / "alias/team.yaml", root / "later/x.yaml"))
    for path in ("conf", "alias", "app", "keys"):
        await files.call_failing_tool("move_file", path=path, new_path="away")
    await files.call_failing_tool("move_file", path="draft", new_path="later")
    await files.call_failing_tool("delete_file", path="alias")
    await files.call_tool("write_file", path="conf/other.yaml", content="")


async def test_protected_files_are_readable_but_directories_are_not(create_server, create_file, root):
    create_file("state/journal", "original")
    files = create_server("files", protected=(root / "state", create_file("team.yaml", "servers:")))
    assert "no tool can access" in await files.call_failing_tool("read_file", path="state/journal")
    assert "no tool can access" in await files.call_failing_tool("list_files", path="state")
    assert await files.call_tool("read_file", path="team.yaml") == "1\tservers:"


async def test_read_only_option_removes_write_tools(create_server, root):
    files = create_server("files", read_only=True)
    assert list(await files.list_tools()) == ["read_file", "list_files", "find_files", "search_files"]
    await files.call_failing_tool("write_file", path="a", content="")
    assert not read_tree(root)


async def test_trailing_slash_or_tilde_path_creates_no_file(files, create_file, root, monkeypatch):
    monkeypatch.setenv("HOME", str(root.parent))
    create_file("a.txt", "original")
    initial_tree = read_tree(root.parent)
    assert "names a directory" in await files.call_failing_tool("move_file", path="a.txt", new_path="archive/")
    assert "names a directory" in await files.call_failing_tool("write_file", path="new/", content="")
    assert "outside the root" in await files.call_failing_tool("write_file", path="~/b.txt", content="")
    assert read_tree(root.parent) == initial_tree
    assert await files.call_tool("read_file", path=f"~/{root.name}/a.txt") == "1\toriginal"


@pytest.fixture(params=[False, True], ids=["rename_applies", "rename_is_no_op"])
def case_insensitive_disk(request, root, monkeypatch):
    """Simulates name lookup that ignores case and Unicode form. A rename to an alias is a no-op on Linux only."""

    def fold_name(name):
        return unicodedata.normalize("NFC", name).casefold()

    def resolve_alias(path):
        if not isinstance(path, int) and Path(path).parent == root:
            return next((root / name for name in os.listdir(root) if fold_name(name) == fold_name(path.name)), path)
        return path

    def rename_entry(source, target):
        if not (request.param and resolve_alias(source) == resolve_alias(target)):
            real_rename(resolve_alias(source), target)

    real_lstat = os.lstat
    real_rename = os.rename
    monkeypatch.setattr(os, "lstat", lambda path: real_lstat(resolve_alias(Path(path))))
    monkeypatch.setattr(os, "rename", rename_entry)


@pytest.mark.parametrize(("path", "new_path"), [("readme.md", "README.md"), ("cafe\u0301", "caf\xe9")])
async def test_rename_to_alias_of_same_file(files, create_file, root, case_insensitive_disk, path, new_path):
    create_file(path, "only copy")
    assert files.preview_call("move_file", path=path, new_path=new_path).startswith("Moves ")
    await files.call_tool("move_file", path=path, new_path=new_path)
    assert read_tree(root) == {root / new_path: b"only copy"}


async def test_move_to_existing_name_never_suggests_deletion(files, create_file, root):
    create_file("a", "lower")
    create_file("A", "upper")
    (root / "link").symlink_to(".")
    for new_path in ("a", "link/a", "A"):
        message = await files.call_failing_tool("move_file", path="a", new_path=new_path)
        assert "exists" in message and "delete" not in message
    assert (root / "A").read_text() == "upper"


async def test_inaccessible_file_is_not_reported_as_absent(files, create_file, monkeypatch):
    def deny_access(function):
        def call_with_denial(path, **options):
            if path in (file, str(file)):
                raise PermissionError(13, "Permission denied")
            return function(path, **options)

        return call_with_denial

    file = create_file("private/f", "old")
    monkeypatch.setattr(os, "stat", deny_access(os.stat))
    monkeypatch.setattr(os, "lstat", deny_access(os.lstat))
    assert "Permission denied" in await files.call_failing_tool("read_file", path="private/f")
    assert "Permission denied" in files.preview_call("write_file", path="private/f", content="new")
