"""Rejects a change that would corrupt text which read_file or the host does not display verbatim.

The checks compare the old and the new text and keep no state, because an approved call may run in another process.
"""

import re
from collections import Counter
from collections.abc import Callable

from doorkeep_servers.errors import ToolError
from doorkeep_servers.files.diffing import find_changes
from doorkeep_servers.files.line_endings import normalize_endings
from doorkeep_servers.files.pages import UNDECODED_BYTE, Line, collect_page
from doorkeep_servers.frame_tag import ESCAPED_FRAME_TAG_PATTERN, FRAME_TAG
from doorkeep_servers.toolkit import PAGE_CHARS

MAX_OMITTED_CHARS = 500  # Per change, in a copy of a file that fits in one page.
SAMPLE_COUNT = 20
SAMPLE_CHARS = 20

_SEPARATOR = re.compile(r"\r(?!\n)|[\0\v\f\x1c-\x1e\x85\u2028\u2029]")
# The markers of read_file and of the host, which a model may copy into `content` instead of the omitted text.
_TRUNCATION_NOTE = re.compile(
    r"\[(?:More follows: call read_file with start_line=\d|\d+ more characters in this line"
    r"|cut: [\d,]+ characters in all|go on at offset \d|cleared to make room: read_result)"
)


def check_overwrite(path: str, old: str, new: str, mask: Callable[[str], str]) -> None:
    cause = _find_altered_text(old, new, mask) or _find_omitted_text(old, new)
    if cause:
        raise ToolError(
            f"{path} was not written: {cause}. Call edit_file to change a part. "
            "To discard the whole file, call delete_file first."
        )


def check_edit(path: str, old: str, old_text: str, new_text: str, mask: Callable[[str], str]) -> None:
    """`old`, `old_text` and `new_text` must use LF. `old_text` need not match."""
    if cause := _find_encoding_conflict(old, old_text, new_text):
        raise ToolError(f"{path} was not edited: it is not UTF-8, {cause}, or ask the user to convert it to UTF-8.")
    adds_escapes = _count_escaped_tags(new_text) > _count_escaped_tags(old_text)
    has_unmatched_escapes = _count_escaped_tags(old_text) > 0 and old_text not in old
    if (adds_escapes or has_unmatched_escapes) and FRAME_TAG.search(old):
        raise ToolError(
            f"{path} was not edited: it has a less-than sign before tool_output, which is shown as &lt;. "
            "Use the less-than sign in old_text and new_text."
        )
    masked = mask(old)
    if masked != old and mask(masked.replace(old_text, new_text)) != mask(old.replace(old_text, new_text)):
        raise ToolError(
            f"{path} was not edited: the edit may alter a masked secret. Use a longer old_text that is outside it."
        )


def _find_encoding_conflict(old: str, old_text: str, new_text: str) -> str | None:
    if not UNDECODED_BYTE.search(old):
        return None
    if not (old_text.isascii() and new_text.isascii()):
        return "so old_text and new_text must be ASCII. Edit only ASCII text"
    # In Shift-JIS, GBK and Big5, a byte from "0" upwards can be the second byte of a character.
    if old_text >= "0" and not all(part[-1:].isascii() for part in old.split(old_text)[:-1]):
        return "and a match of old_text may start inside a character. Start old_text at a space or a line's start"
    return None


def _find_altered_text(old: str, new: str, mask: Callable[[str], str]) -> str | None:
    if match := UNDECODED_BYTE.search(old):
        return f"line {_get_line_number(match)} is not UTF-8, so read_file cannot show it"
    if mask(old) != old:
        return "it contains a secret that read_file masks"
    match = FRAME_TAG.search(old)
    if match and len(FRAME_TAG.findall(new)) < len(FRAME_TAG.findall(old)):
        return f"line {_get_line_number(match)} has a less-than sign before tool_output, which is shown as &lt;"
    missing_separators = list(Counter(_SEPARATOR.findall(old)) - Counter(_SEPARATOR.findall(new)))
    if missing_separators:
        return f"content omits the control character {missing_separators[0]!a}, which the file contains"
    new_lines = set(_split_lines(new))
    for number, line in enumerate(_split_lines(old), 1):
        if len(line) > PAGE_CHARS and line not in new_lines:
            return f"line {number} has {len(line):,} characters, and read_file shows only {PAGE_CHARS:,}"
    return None


def _find_omitted_text(old: str, new: str) -> str | None:
    if len(_TRUNCATION_NOTE.findall(new)) > len(_TRUNCATION_NOTE.findall(old)):
        return "content includes a truncation note from a tool's output, instead of the file's text"
    old_lines = _split_lines(old)
    new_lines = _split_lines(new)
    first_page_lines = len(collect_page(map(Line, old_lines)))
    # The host may truncate even one page, and max_lines may select a part of it.
    is_copy = _is_copy(normalize_endings(old), normalize_endings(new))
    missing_lines = Counter(old_lines) - Counter(new_lines)  # A moved line does not count as omitted.
    for change in find_changes(old_lines, new_lines):
        removed_lines = [line for line in old_lines[change.old_start : change.old_end] if line in missing_lines]
        added_lines = new_lines[change.new_start : change.new_end]
        line_range = f"lines {change.old_start + 1} to {change.old_end}"
        # Text appended to a copy of the first pages would replace the lines that follow them.
        is_at_boundary = change.old_start <= first_page_lines or change.old_end == len(old_lines)
        replaces_tail = is_at_boundary and change.old_start > 0 and len(removed_lines) > 1
        if change.old_end > first_page_lines and (len(removed_lines) > len(added_lines) or replaces_tail):
            return f"content omits text in {line_range}, and one read_file call shows only {first_page_lines} lines"
        if is_copy and len("\n".join(removed_lines)) - len("\n".join(added_lines)) > MAX_OMITTED_CHARS:
            return f"content is a partial copy that omits text in {line_range}"
    return None


def _is_copy(old: str, new: str) -> bool:
    """Whether at least 80% of the samples of `new` occur in `old`."""
    stride = len(new) // SAMPLE_COUNT
    samples = [new[index * stride : index * stride + SAMPLE_CHARS] for index in range(SAMPLE_COUNT)]
    return stride >= SAMPLE_CHARS // 2 and sum(sample in old for sample in samples) >= 0.8 * SAMPLE_COUNT


def _split_lines(text: str) -> list[str]:
    return normalize_endings(text).removeprefix("\ufeff").removesuffix("\n").split("\n")


def _count_escaped_tags(text: str) -> int:
    return len(re.findall(ESCAPED_FRAME_TAG_PATTERN, text))


def _get_line_number(match: re.Match[str]) -> int:
    return match.string.count("\n", 0, match.start()) + 1
