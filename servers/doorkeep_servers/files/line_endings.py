"""Preserves line endings. read_file hides the CR of CRLF, so changes use LF and the endings are then restored."""

import re
from itertools import chain, islice, repeat

from doorkeep_servers.files.diffing import find_changes


def normalize_endings(text: str) -> str:
    return text.replace("\r\n", "\n")


def restore_endings(old: str, content: str) -> str:
    """Return `content` with the line endings of `old`, the text that it replaces."""
    if "\n" not in old:
        return content
    old_lines = normalize_endings(old).split("\n")
    new_lines = normalize_endings(content).split("\n")
    # read_file does not show the final line ending either, so an edited copy keeps it.
    if old.endswith("\n") and new_lines[-1] and not set(filter(None, old_lines)).isdisjoint(new_lines):
        new_lines.append("")
    default_ending = _get_dominant_ending(old)
    if not _has_mixed_endings(old):
        return default_ending.join(new_lines)
    endings = _list_endings(old)
    new_endings: list[str] = []
    index = 0
    for change in find_changes(old_lines, new_lines):
        new_endings += endings[index : change.old_start]
        replaced_endings = endings[change.old_start : change.old_end]
        new_endings += _resize_endings(replaced_endings, change.new_end - change.new_start, default_ending)
        index = change.old_end
    return _join_lines(new_lines, _resize_endings(new_endings + endings[index:], len(new_lines) - 1, default_ending))


def replace_text(text: str, old_text: str, new_text: str) -> str:
    """Replace each match of `old_text`, regardless of its line endings. `old_text` and `new_text` must use LF."""
    parts = normalize_endings(text).split(old_text)
    result = new_text.join(parts)
    default_ending = _get_dominant_ending(text)
    if not _has_mixed_endings(text):
        return result.replace("\n", default_ending)
    endings = iter(_list_endings(text))
    old_count = old_text.count("\n")
    new_count = new_text.count("\n")
    new_endings = list(islice(endings, parts[0].count("\n")))
    for part in parts[1:]:
        new_endings += _resize_endings(list(islice(endings, old_count)), new_count, default_ending)
        new_endings += islice(endings, part.count("\n"))
    return _join_lines(result.split("\n"), new_endings)


def _list_endings(text: str) -> list[str]:
    return re.findall("\r?\n", text)


def _get_dominant_ending(text: str) -> str:
    return "\r\n" if 2 * text.count("\r\n") > text.count("\n") else "\n"


def _has_mixed_endings(text: str) -> bool:
    return 0 < text.count("\r\n") < text.count("\n")


def _resize_endings(endings: list[str], count: int, default_ending: str) -> list[str]:
    return list(islice(chain(endings, repeat(default_ending)), count))


def _join_lines(lines: list[str], endings: list[str]) -> str:
    return "".join(line + ending for line, ending in zip(lines, [*endings, ""], strict=True))
