import os
import tracemalloc

import pytest

from doorkeep_servers.files import reading


async def test_lines_are_numbered_and_paginated(files, create_file):
    create_file("a.txt", "\ufeffone\r\ntwo\r\nthree")
    assert await files.call_tool("read_file", path="a.txt") == "1\tone\n2\ttwo\n3\tthree"
    page = await files.call_tool("read_file", path="a.txt", start_line=2, max_lines=1)
    assert page == "2\ttwo\n[More follows: call read_file with start_line=3.]"
    assert "ends at line 3" in await files.call_failing_tool("read_file", path="a.txt", start_line=4)


async def test_long_line_is_truncated_with_bounded_memory(files, create_file):
    create_file("big.txt", "x" * 20_000_000 + "\nlast\n")
    await files.list_tools()
    tracemalloc.start()
    page = await files.call_tool("read_file", path="big.txt")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 5_000_000
    assert "19984000 more characters" in page
    assert await files.call_tool("read_file", path="big.txt", start_line=2) == "2\tlast"


async def test_binary_and_special_files_are_rejected(files, create_file, root):
    create_file("lib/a.png", b"\x89PNG\0\0")
    os.mkfifo(root / "pipe")
    for path in ("lib/a.png", "pipe"):
        assert "not a text file" in await files.call_failing_tool("read_file", path=path)
        assert "not a text file" in await files.call_failing_tool("write_file", path=path, content="x")
    assert "list_files" in await files.call_failing_tool("read_file", path="lib")
    assert "read_file" in await files.call_failing_tool("list_files", path="lib/a.png")


async def test_missing_path_error_suggests_nearest_existing_directory(files, create_file):
    create_file("lib/a.py")
    assert 'list_files on "lib"' in await files.call_failing_tool("read_file", path="lib/deep/b.py")
    assert 'list_files on "."' in await files.call_failing_tool("list_files", path="nowhere")


async def test_listing_returns_root_relative_paths_up_to_limit(files, create_file, monkeypatch):
    for name in ("lib/a.py", "lib/sub/b.py", "lib/z.py"):
        create_file(name)
    assert await files.call_tool("list_files") == "lib/"
    assert await files.call_tool("list_files", path="lib") == "lib/a.py\nlib/sub/\nlib/z.py"
    monkeypatch.setattr(reading, "MAX_ENTRIES", 2)
    assert "[1 more" in await files.call_tool("list_files", path="lib")


async def test_invalid_argument_errors_include_cause(files):
    assert "read_file takes: path, start_line" in await files.call_failing_tool("read_file", file="a")
    assert "NUL" in await files.call_failing_tool("read_file", path="a\0b")
    assert "too long" in await files.call_failing_tool("write_file", path="a" * 5000, content="")
    assert "read_file" in await files.call_failing_tool("cat")


async def test_path_traversal_and_symlink_escapes_are_rejected(files, root, outside_file):
    (root / "link").symlink_to(outside_file)
    (root / "up").symlink_to("..")
    (root / "loop").symlink_to("loop")
    for path in (str(outside_file), "../outside.txt", "link", "up/outside.txt", "nowhere/../link", "loop/../link"):
        assert "private" not in await files.call_failing_tool("read_file", path=path)
        await files.call_failing_tool("write_file", path=path, content="x")
        assert "private" not in (files.preview_call("write_file", path=path, content="x") or "")
    await files.call_failing_tool("list_files", path="up")
    assert outside_file.read_text() == "private text"


@pytest.mark.parametrize("name", [".env", "a/.ENV.local", "prod.env", "tls.key", "id_ed25519", ".ssh/config", ".npmrc"])
async def test_secret_files_require_allow_secrets(create_server, files, create_file, root, name):
    (root / "alias").symlink_to(create_file(name, "hunter2"))
    for path in (name, "alias"):
        assert "allow_secrets" in await files.call_failing_tool("read_file", path=path)
        assert "hunter2" not in files.preview_call("write_file", path=path, content="")
    await files.call_failing_tool("move_file", path=name, new_path="plain.txt")
    assert "hunter2" in await create_server("files", allow_secrets=True).call_tool("read_file", path=name)


@pytest.mark.parametrize("name", [".env.example", "id_rsa.pub", "keys.py", "environment.yml"])
async def test_non_secret_files_with_similar_names_are_readable(files, create_file, name):
    create_file(name, "fine")
    assert await files.call_tool("read_file", path=name) == "1\tfine"


async def test_find_follows_nested_ignore_files(files, create_file):
    create_file(".gitignore", "build/\n*.gen.py\n!\n")
    create_file("lib/.gitignore", "!keep.gen.py\n/local.py\n")
    for name in ("a.py", "a.txt", "x.gen.py", "build/b.py", "lib/keep.gen.py", "lib/local.py", "lib/x/local.py"):
        create_file(name)
    create_file("lib/x/y.gen.py")
    assert await files.call_tool("find_files", glob="*.py") == "a.py\nlib/keep.gen.py\nlib/x/local.py"
    assert await files.call_tool("find_files", glob="lib/**/*.py", path="lib/x") == "lib/x/local.py"
    assert await files.call_tool("find_files", glob="*", path="build") == "build/b.py"


async def test_search_skips_secret_protected_and_ignored_files(create_server, create_file, root, outside_file):
    create_file("a.txt", "one\r\nprivate text\r\n")
    for name in (".env", ".ssh/config", ".git/config", "state/journal", "lib/ignored"):
        create_file(name, "private text")
    create_file("lib/.gitignore", "ignored")
    create_file("a.bin", b"private text\0")
    (root / "link").symlink_to(outside_file)
    (root / "up").symlink_to("..")
    os.mkfifo(root / ".gitignore")
    files = create_server("files", protected=(root / "state",))
    assert await files.call_tool("search_files", regex="^priv.*t$") == "a.txt:2:private text"
    assert "allow_secrets" in await files.call_failing_tool("search_files", regex="p", path=".env")


async def test_search_counts_lines_across_blocks_and_limits_matches(files, create_file):
    create_file("a.log", "filler line\n" * 300_000 + "x" * 5000 + "needle\n" * 200)
    create_file("a.txt", "needle")
    matches = (await files.call_tool("search_files", regex="needle", glob="*.log")).split("\n")
    assert matches[:2] == ["a.log:300001:" + "x" * 100 + "needle", "a.log:300002:needle"]
    assert len(matches) == 101 and "Only the first 100" in matches[-1]


async def test_invalid_or_backtracking_regex_returns_error(files, create_file, monkeypatch):
    create_file("a.txt", "a" * 100 + "!")
    assert "not valid" in await files.call_failing_tool("search_files", regex="(")
    monkeypatch.setattr(reading, "SEARCH_TIMEOUT", 0.5)
    assert "simplify" in await files.call_failing_tool("search_files", regex="(a+)+$")


async def test_search_does_not_import_from_working_directory(files, create_file, root, monkeypatch):
    create_file("pathspec.py", "raise SystemExit('imported')")
    monkeypatch.chdir(root)
    assert await files.call_tool("search_files", regex="raise", path="pathspec.py") == (
        "pathspec.py:1:raise SystemExit('imported')"
    )
