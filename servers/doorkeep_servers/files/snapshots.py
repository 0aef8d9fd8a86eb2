"""Short descriptions of a path's state. An approval is valid while the description is unchanged.

The descriptions are stored with pending approvals and compared as opaque values. Rewording one invalidates those.
"""

import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

MAX_HASHED_BYTES = 32_000_000  # A larger file is identified by its size and modification time.
MAX_LISTED_ENTRIES = 10_000
CONTEXT_CHARS = 80


def describe_state(path: Path) -> str:
    """A symbolic link at the end of `path` is not followed."""
    try:
        status = path.lstat()
    except FileNotFoundError:
        return "absent"
    if stat.S_ISLNK(status.st_mode):
        return f"a link to {path.readlink()}"
    if stat.S_ISDIR(status.st_mode):
        entries = list_entries(path)
        return f"a directory with {format_entry_count(entries)} (sha256 {_hash_strings(sorted(entries))})"
    if not stat.S_ISREG(status.st_mode):
        return "a special file"
    if status.st_size > MAX_HASHED_BYTES or not os.access(path, os.R_OK):
        modification_time = datetime.fromtimestamp(status.st_mtime, UTC)
        return f"a file of {status.st_size:,} bytes (modified {modification_time:%Y-%m-%d %H:%M:%S.%f} UTC)"
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return f"a file of {status.st_size:,} bytes (sha256 {digest[:12]})"


def describe_matches(text: str, old_text: str) -> str:
    """Hash only the matches of `old_text` and their lines, so that changes elsewhere in `text` have no effect."""
    match_count = text.count(old_text)
    noun = "match" if match_count == 1 else "matches"
    matches = islice(re.finditer(re.escape(old_text), text), MAX_LISTED_ENTRIES)
    digest = _hash_strings(_extract_context(match) for match in matches)
    return f"a file with {match_count:,} {noun} of old_text (in lines with sha256 {digest})"


def walk_entries(directory: Path) -> Iterator[str]:
    """Yield the relative path of every entry under `directory`. Symbolic links are not followed."""
    prefixes = [""]
    while prefixes:
        prefix = prefixes.pop()
        with os.scandir(directory / prefix) as entries:
            for entry in entries:
                yield prefix + entry.name
                if entry.is_dir(follow_symlinks=False):
                    prefixes.append(f"{prefix}{entry.name}/")


def list_entries(directory: Path) -> list[str]:
    return list(islice(walk_entries(directory), MAX_LISTED_ENTRIES + 1))


def format_entry_count(entries: list[str]) -> str:
    if len(entries) > MAX_LISTED_ENTRIES:
        return f"over {MAX_LISTED_ENTRIES:,} entries"
    return "1 entry" if len(entries) == 1 else f"{len(entries):,} entries"


def _extract_context(match: re.Match[str]) -> str:
    leading_context = match.string[max(0, match.start() - CONTEXT_CHARS) : match.start()]
    trailing_context = "" if match[0].endswith("\n") else match.string[match.end() : match.end() + CONTEXT_CHARS]
    return leading_context.rpartition("\n")[2] + match[0] + trailing_context.partition("\n")[0]


def _hash_strings(strings: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(strings).encode(errors="surrogatepass")).hexdigest()[:12]
