"""The child process that runs find_files and search_files. It reads a pickled request and streams the matches."""

import codecs
import os
import pickle
import re
import stat
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from pathspec import GitIgnoreSpec

from doorkeep_servers.errors import ToolError
from doorkeep_servers.files.ignore_rules import (
    IgnoreRules,
    add_directory_rules,
    get_prefix_length,
    is_ignored,
    load_inherited_rules,
    normalize_name,
)
from doorkeep_servers.files.workspace import NO_MATCHES_NOTE, Workspace, open_text_file
from doorkeep_servers.paths import is_secret

MAX_MATCHES = 100
MAX_SKIPPED_NAMES = 10  # Per cause.
BLOCK_BYTES = 1 << 20
MAX_LINE_BYTES = 1 << 26
EXCERPT_CHARS = 200

# A regex with this syntax may match a line although it does not match the block that contains the line.
_LINE_BOUND_SYNTAX = re.compile(r"\\[AZz]|\(\?<?!")


class SkipCause(NamedTuple):
    """The reason why a path was not searched completely."""

    message: str
    kind: Literal["binary", "encoding", "line_length", "os_error"]


type SkippedPaths = dict[SkipCause, list[str]]

_BINARY = SkipCause("Not searched (binary, or UTF-16 without a byte order mark)", "binary")
_UTF_16 = SkipCause("Not searched (UTF-16, not UTF-8)", "encoding")
_INVALID_UTF_8 = SkipCause("Not valid UTF-8, so only ASCII text can match", "encoding")
_LINE_TOO_LONG = SkipCause(f"Searched only up to a line of over {MAX_LINE_BYTES >> 20} MB", "line_length")


def find_matches(
    workspace: Workspace, path: str, glob: str, regex: str | None, skipped_paths: SkippedPaths
) -> Iterator[str]:
    """Yield the lines that match `regex`, or the paths that match `glob` if `regex` is None."""
    start_path = workspace.resolve_readable(path)
    workspace.require_entry(start_path)
    try:
        name_filter = GitIgnoreSpec.from_lines([normalize_name(glob)])
        pattern = None if regex is None else re.compile(regex, re.MULTILINE)
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise ToolError(f"The pattern is not valid: {error}. Escape special characters with a backslash.") from error
    if stat.S_ISDIR(start_path.stat().st_mode):
        base_directory = start_path
        files = _walk_files(workspace, start_path, load_inherited_rules(workspace.root, start_path), skipped_paths)
    else:
        base_directory = start_path.parent
        workspace.open_file(start_path).close()
        files = iter([(str(start_path), ())])

    prefix_lengths = (get_prefix_length(base_directory), get_prefix_length(workspace.root))
    for file_path, rules in files:
        if glob != "*" and not _matches_glob(file_path, name_filter, prefix_lengths):
            continue
        if pattern is not None:
            for match in _search_file(file_path, pattern, workspace.options.mask_secrets, rules, skipped_paths):
                yield f"{workspace.format_path(Path(file_path))}:{match}"
        elif not is_ignored(file_path, rules):
            yield workspace.format_path(Path(file_path))


def _matches_glob(path: str, name_filter: GitIgnoreSpec, prefix_lengths: tuple[int, ...]) -> bool:
    return any(name_filter.match_file(normalize_name(path[length:])) for length in prefix_lengths)


def _walk_files(
    workspace: Workspace, directory: Path, rules: IgnoreRules, skipped_paths: SkippedPaths
) -> Iterator[tuple[str, IgnoreRules]]:
    """Yield the readable regular files. Symbolic links are not followed, since they could loop or leave the root."""
    try:
        workspace.resolve_readable(str(directory))
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except ToolError:
        return
    except OSError as error:
        skipped_paths.setdefault(_convert_os_error(error), []).append(str(directory))
        return
    rules = add_directory_rules(directory, rules)
    for entry in entries:
        if entry.is_file(follow_symlinks=False):
            if workspace.options.allow_secrets or not is_secret(entry.name):
                yield entry.path, rules
        elif entry.is_dir(follow_symlinks=False) and entry.name != ".git" and not is_ignored(entry.path + "/", rules):
            yield from _walk_files(workspace, Path(entry.path), rules, skipped_paths)


def _search_file(
    path: str,
    pattern: re.Pattern[str],
    mask_secrets: Callable[[str], str],
    rules: IgnoreRules,
    skipped_paths: SkippedPaths,
) -> Iterator[str]:
    causes: set[SkipCause] = set()
    has_prefilter = not _LINE_BOUND_SYNTAX.search(pattern.pattern)
    first_line_number = 1
    for raw_block in _read_blocks(path, causes):
        # `pattern` is never applied to `raw_block`: the match result would reveal a secret one character at a time.
        block = mask_secrets(raw_block)
        may_match = not has_prefilter or pattern.search(block)
        # `rules` are evaluated last, because that costs more than searching a small file.
        if (may_match or len(block) > BLOCK_BYTES // 4) and is_ignored(path, rules):
            return
        if may_match:
            yield from _search_block(block, pattern, first_line_number)
        first_line_number += block.count("\n")
    if causes and not is_ignored(path, rules):
        for cause in causes:
            skipped_paths.setdefault(cause, []).append(path)


def _search_block(block: str, pattern: re.Pattern[str], first_line_number: int) -> Iterator[str]:
    for line_number, line in enumerate(block.removesuffix("\n").split("\n"), first_line_number):
        if match := pattern.search(line):
            excerpt_start = max(0, match.start() - EXCERPT_CHARS // 2) if len(line) > EXCERPT_CHARS else 0
            yield f"{line_number}:{line[excerpt_start : excerpt_start + EXCERPT_CHARS]}"


def _read_blocks(path: str, causes: set[SkipCause]) -> Iterator[str]:
    """Yield blocks of complete lines. If a part of `path` cannot be searched, add the cause to `causes`."""
    try:
        file = open_text_file(path)
        if file is None:
            with open(path, "rb") as binary_file:
                has_bom = binary_file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            causes.add(_UTF_16 if has_bom else _BINARY)
            return
        with file:
            while data := file.read(BLOCK_BYTES):
                line_remainder = file.readline(MAX_LINE_BYTES)
                data += line_remainder
                if len(line_remainder) == MAX_LINE_BYTES:
                    causes.add(_LINE_TOO_LONG)
                    data = data[: data.rfind(b"\n") + 1]
                    file.seek(0, os.SEEK_END)
                block = data.decode("utf-8-sig", "replace")
                if block.count("\ufffd") > data.count("\ufffd".encode()):
                    causes.add(_INVALID_UTF_8)
                if block:
                    yield block.replace("\r\n", "\n")
    except OSError as error:
        causes.add(_convert_os_error(error))


def _convert_os_error(error: OSError) -> SkipCause:
    return SkipCause(f"Not searched ({error.strerror})", "os_error")


def _describe_skipped_paths(workspace: Workspace, skipped_paths: SkippedPaths, has_matches: bool) -> Iterator[str]:
    if skipped_paths and not has_matches:
        yield NO_MATCHES_NOTE
    for cause, paths in sorted(skipped_paths.items()):
        if cause.kind == "binary" and has_matches:  # Most projects contain images, which would clutter every result.
            continue
        names = ", ".join(workspace.format_path(Path(path)) for path in paths[:MAX_SKIPPED_NAMES])
        if len(paths) > MAX_SKIPPED_NAMES:
            names += f" and {len(paths) - MAX_SKIPPED_NAMES} more"
        yield f"[{cause.message}: {names}]"


def _generate_output(workspace: Workspace, path: str, glob: str, regex: str | None) -> Iterator[str]:
    skipped_paths: SkippedPaths = {}
    matches = find_matches(workspace, path, glob, regex, skipped_paths)
    has_matches = False
    for match in islice(matches, MAX_MATCHES):
        yield match
        has_matches = True
    if next(matches, None):
        yield f"[Only the first {MAX_MATCHES} are shown. Narrow the search to see others.]"
    yield from _describe_skipped_paths(workspace, skipped_paths, has_matches)


def main() -> None:
    with open(sys.stdout.fileno(), "w", buffering=1, encoding="utf-8", errors="replace", newline="\n") as stdout:
        try:
            for line in _generate_output(*pickle.load(sys.stdin.buffer)):
                print(line, file=stdout)
        except (ToolError, OSError, UnicodeError) as error:
            print(error, file=stdout)
            sys.exit(1)


if __name__ == "__main__":
    main()
