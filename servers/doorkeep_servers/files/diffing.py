"""Line diffs in linear time. difflib needs quadratic or cubic time for reordered or repeated lines."""

import io
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

CONTEXT_LINES = 3
MAX_ALIGNED_LINES = 100_000  # A longer span between the first and last difference is reported as one change.
MAX_REPLACED_LINES = 3_000  # A diff that both removes and adds more lines than this is abridged.
ABRIDGED_CHANGES = 10
ABRIDGED_LINES = 10


class Change(NamedTuple):
    """`old[old_start:old_end]` is replaced by `new[new_start:new_end]`."""

    old_start: int
    old_end: int
    new_start: int
    new_end: int


def find_changes(old: Sequence[str], new: Sequence[str]) -> list[Change]:
    """Return the changes that turn `old` into `new`, in order. They are exact, but not always minimal."""
    span = _trim_equal_lines(old, new, Change(0, len(old), 0, len(new)))
    if max(span.old_end - span.old_start, span.new_end - span.new_start) > MAX_ALIGNED_LINES:
        return [span]
    # Runs of three lines are aligned first, because a single equal line, such as a blank one, is often a coincidence.
    changes: list[Change] = []
    for region in _align_lines(old, new, span, run_length=3):
        changes += _align_lines(old, new, region, run_length=1)
    return changes


def format_diff(name: str, old_text: str | None, new_text: str, mask: Callable[[str], str]) -> str:
    """Return a unified diff. `old_text` is None for a new file. `mask` must preserve the line count."""
    old = _split_lines(old_text or "")
    new = _split_lines(new_text)
    changes = find_changes(old, new)
    if not changes:
        return f"Creates the empty file {name}." if old_text is None else f"{name} is unchanged."
    removed_count = sum(change.old_end - change.old_start for change in changes)
    added_count = removed_count + len(new) - len(old)
    summary = ""
    max_lines = None
    if min(removed_count, added_count) > MAX_REPLACED_LINES:
        effect = "Only their order changes." if Counter(old) == Counter(new) else f"It will have {len(new):,} lines."
        summary = f"Changes {removed_count:,} of the {len(old):,} lines of {name}, too many for a diff. {effect}\n"
        summary += "The first changes:\n"
        changes = changes[:ABRIDGED_CHANGES]
        max_lines = ABRIDGED_LINES
    masked_old = _split_lines(mask(old_text or ""))
    masked_new = _split_lines(mask(new_text))
    old_name = "/dev/null" if old_text is None else f"a/{name}"
    lines = [summary, f"--- {old_name}\n+++ b/{name}\n"]
    for hunk in _group_changes(changes):
        lines += _format_hunk(masked_old, masked_new, hunk, max_lines)
    return "".join(lines)


def _split_lines(text: str) -> list[str]:
    return io.StringIO(text).readlines()  # Unlike `str.splitlines`, this splits at LF only.


def _trim_equal_lines(old: Sequence[str], new: Sequence[str], span: Change) -> Change:
    old_start, old_end, new_start, new_end = span
    while old_start < old_end and new_start < new_end and old[old_start] == new[new_start]:
        old_start += 1
        new_start += 1
    while old_start < old_end and new_start < new_end and old[old_end - 1] == new[new_end - 1]:
        old_end -= 1
        new_end -= 1
    return Change(old_start, old_end, new_start, new_end)


def _align_lines(old: Sequence[str], new: Sequence[str], span: Change, run_length: int) -> Iterator[Change]:
    """Split `span` at each run of `run_length` equal lines."""
    while True:
        span = _trim_equal_lines(old, new, span)
        if span.old_start == span.old_end and span.new_start == span.new_end:
            return
        old_index, new_index = _find_common_run(old, new, span, run_length)
        yield Change(span.old_start, old_index, span.new_start, new_index)
        span = Change(old_index, span.old_end, new_index, span.new_end)


def _find_common_run(old: Sequence[str], new: Sequence[str], span: Change, run_length: int) -> tuple[int, int]:
    """Return the indexes of the first run common to both sides of `span`, or its end, in time linear in the offset."""
    old_runs: dict[tuple[str, ...], int] = {}
    new_runs: dict[tuple[str, ...], int] = {}
    for offset in range(max(span.old_end - span.old_start, span.new_end - span.new_start)):
        old_index = span.old_start + offset
        new_index = span.new_start + offset
        old_run = tuple(old[old_index : min(old_index + run_length, span.old_end)])
        new_run = tuple(new[new_index : min(new_index + run_length, span.new_end)])
        if old_run == new_run:
            return old_index, new_index
        if old_run and old_run in new_runs:
            return old_index, new_runs[old_run]
        if new_run and new_run in old_runs:
            return old_runs[new_run], new_index
        old_runs.setdefault(old_run, old_index)
        new_runs.setdefault(new_run, new_index)
    return span.old_end, span.new_end


def _group_changes(changes: list[Change]) -> list[list[Change]]:
    hunks: list[list[Change]] = []
    for change in changes:
        if not hunks or change.old_start - hunks[-1][-1].old_end > 2 * CONTEXT_LINES:
            hunks.append([])
        hunks[-1].append(change)
    return hunks


def _format_hunk(old: list[str], new: list[str], hunk: list[Change], max_lines: int | None) -> Iterator[str]:
    first_change = hunk[0]
    last_change = hunk[-1]
    leading_count = min(CONTEXT_LINES, first_change.old_start)
    # In an abridged diff, the lines after the last change may be part of a change that is omitted.
    trailing_count = 0 if max_lines else min(CONTEXT_LINES, len(old) - last_change.old_end)
    old_range = _format_range(first_change.old_start - leading_count, last_change.old_end + trailing_count)
    new_range = _format_range(first_change.new_start - leading_count, last_change.new_end + trailing_count)
    yield f"@@ -{old_range} +{new_range} @@\n"
    index = first_change.old_start - leading_count
    for change in hunk:
        yield from _format_lines(" ", old[index : change.old_start])
        yield from _format_lines("-", old[change.old_start : change.old_end], max_lines)
        yield from _format_lines("+", new[change.new_start : change.new_end], max_lines)
        index = change.old_end
    yield from _format_lines(" ", old[index : index + trailing_count])


def _format_range(start: int, end: int) -> str:
    line_count = end - start
    if line_count == 1:
        return str(end)
    first_line_number = start + 1 if line_count else start
    return f"{first_line_number},{line_count}"


def _format_lines(prefix: str, lines: list[str], max_lines: int | None = None) -> Iterator[str]:
    for line in lines[:max_lines]:
        yield prefix + line if line.endswith("\n") else f"{prefix}{line}\n\\ No newline at end of file\n"
    if max_lines and len(lines) > max_lines:
        yield f"\\ {len(lines) - max_lines:,} more lines {'removed' if prefix == '-' else 'added'}\n"
