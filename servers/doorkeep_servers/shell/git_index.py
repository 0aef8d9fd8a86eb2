"""Keeps git working when tracked files are hidden, and keeps their content out of its diffs."""

import hashlib
import os
import re
import struct
from collections.abc import Sequence
from pathlib import Path

from doorkeep_servers.paths import is_inside, resolve_links

_HEADER_BYTES = 12
_STAT_BYTES = 40
# Bits in the first byte of an index entry's flags.
_ASSUME_UNCHANGED = 0x80
_EXTENDED = 0x40


def build_git_overrides(root: Path, hidden_paths: Sequence[Path]) -> dict[Path, bytes]:
    """Return files to mount, by path: each index with `hidden_paths` marked assume-unchanged, and git attributes.

    This does not run git, which would execute the repository's hooks and configuration outside the sandbox.
    """
    overrides: dict[Path, bytes] = {}
    attributes = b""
    for work_tree in _list_ancestors(hidden_paths, root):
        names = [os.fsencode(path.relative_to(work_tree)) for path in hidden_paths if work_tree in path.parents]
        try:
            git_directory = _find_git_directory(work_tree)
            index_path = resolve_links(git_directory / "index")
            if not (index_path.is_file() and index_path.is_relative_to(root)) or is_inside(index_path, hidden_paths):
                continue
            if content := _mark_entries(index_path.read_bytes(), names, _detect_hash_algorithm(git_directory)):
                overrides[index_path] = content
                attributes += b"".join(map(_format_no_diff_attributes, names))
        except OSError, ValueError, IndexError, struct.error:  # git itself reports a corrupt repository.
            continue
    if attributes:
        overrides[Path("/etc/gitattributes")] = attributes
    return overrides


def _list_ancestors(paths: Sequence[Path], root: Path) -> set[Path]:
    ancestors: set[Path] = set()
    for path in paths:
        ancestors.update(parent for parent in path.parents if parent.is_relative_to(root))
    return ancestors


def _find_git_directory(work_tree: Path) -> Path:
    git_path = work_tree / ".git"
    if git_path.is_file():  # In a submodule, this file contains the path of the git directory.
        return work_tree / os.fsdecode(git_path.read_bytes()).removeprefix("gitdir:").strip()
    return git_path


def _detect_hash_algorithm(git_directory: Path) -> str:
    config_path = git_directory / "config"
    if config_path.is_file() and re.search(rb"(?i)objectformat\s*=\s*sha256", config_path.read_bytes()):
        return "sha256"
    return "sha1"


def _format_no_diff_attributes(name: bytes) -> bytes:
    pattern = re.sub(rb"[^\w./-]", b"?", name)  # Replaces whitespace and glob characters.
    return b"/%s -diff\n/%s/** -diff\n" % (pattern, pattern)


def _mark_entries(original: bytes, names: Sequence[bytes], algorithm: str) -> bytes | None:
    """Mark the entries at or below `names` as assume-unchanged, or return None. See `man gitformat-index`."""
    signature, version, entry_count = struct.unpack_from(">4sII", original)
    if signature != b"DIRC" or (version < 4 and not any(name in original for name in names)):
        return None
    hash_size = hashlib.new(algorithm).digest_size
    prefixes = tuple(name + b"/" for name in names)
    content = bytearray(original[:-hash_size])
    offset = _HEADER_BYTES
    name = b""
    for _ in range(entry_count):
        flags_offset = offset + _STAT_BYTES + hash_size
        name_offset = flags_offset + (4 if original[flags_offset] & _EXTENDED else 2)
        shared_prefix = b""
        if version == 4:  # Each name is prefix-compressed against the previous name.
            removed_length, name_offset = _read_varint(original, name_offset)
            shared_prefix = name[: len(name) - removed_length]
        name_end = original.index(0, name_offset)
        name = shared_prefix + original[name_offset:name_end]
        if (name + b"/").startswith(prefixes):
            content[flags_offset] |= _ASSUME_UNCHANGED
        offset = name_end + (1 if version == 4 else 8 - (name_end - offset) % 8)
    if original.startswith(content):
        return None
    return bytes(content) + hashlib.new(algorithm, content).digest()


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the integer at `offset` and the offset that follows it."""
    value = data[offset] & 0x7F
    while data[offset] & 0x80:
        offset += 1
        value = (value + 1) << 7 | data[offset] & 0x7F
    return value, offset + 1
