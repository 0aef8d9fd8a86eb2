"""Reads a batch file: plain text with one task per line, or JSON Lines."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from pydantic import StrictBool, StrictInt
from pydantic_core import from_json

from doorkeep.config.base import Section
from doorkeep.config.reading import Document, read_text
from doorkeep.config.validation import validate_document
from doorkeep.errors import UsageError
from doorkeep.text import compute_digest, remove_invisible, to_single_line

_UNSUPPORTED_SUFFIXES = (".csv", ".tsv", ".yaml", ".yml", ".toml", ".xml", ".html")
_FORMAT_HINT = 'Use a .txt file with one task per line and no header, or JSON lines like {"task": "Summarize a.txt"}.'
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
_COLUMN_NAMES = frozenset({"id", "task", "tasks", "prompt", "prompts", "question", "questions", "sep="})
_HEADER_ROW = re.compile(r'"?\w*"?([,;\t])"?\w+"?(\1"?\w*"?)*')
_CELL_START_QUOTE = re.compile(r'(^|[,;\t])"(?:[^"]|"")*$')


class _TaskLine(Section):
    task: str
    id: str | StrictInt | None = None
    typed: StrictBool = False


@dataclass(frozen=True)
class Task:
    id: str | int  # The line's `id` field, or its line number if it has none.
    text: str
    typed: bool
    session: str


def read_tasks(path: Path, name: str) -> list[Task]:
    """Raise `UsageError` with the number of the first invalid line. The batch's `name` is part of each session id."""
    lines = _read_lines(path)
    is_json = "json" in path.suffix.lower() or any(text.startswith(("{", "[{")) for text in lines.values())
    if not is_json:
        _reject_table(path, lines)
    tasks: dict[str, Task] = {}
    occurrence_counts = Counter[str]()
    for line_number, text in lines.items():
        line = _parse_json_line(path, line_number, text) if is_json else _TaskLine(task=text)
        if not line.task.strip():
            raise UsageError(f"{path}:{line_number}: the task is empty.")
        task_id = line_number if line.id is None else line.id
        if str(task_id) in tasks:
            display_id = to_single_line(str(task_id), 80)
            raise UsageError(f"{path}:{line_number}: duplicate id '{display_id}'. Use a unique id for each task.")
        # The session id must not change if lines are added or moved, or an editor normalizes whitespace or Unicode.
        tokens = unicodedata.normalize("NFC", line.task).split()
        task_digest = compute_digest([name, line.id, tokens])
        occurrence_counts[task_digest] += 1
        session_id = compute_digest([task_digest, occurrence_counts[task_digest]])[:16]
        tasks[str(task_id)] = Task(task_id, line.task, line.typed, session_id)
    if not tasks:
        raise UsageError(f"{path} contains no task. Write one task per line.")
    return list(tasks.values())


def _parse_json_line(path: Path, line_number: int, text: str) -> _TaskLine:
    hint = 'Each line of this file should be one JSON object, like {"task": "Summarize a.txt"}.'
    try:
        data = from_json(text.encode(errors="replace"))
    except ValueError as error:
        raise UsageError(f"{path}:{line_number}: {str(error).replace('line 1 ', '')}. {hint}") from None
    if not isinstance(data, dict):
        raise UsageError(f"{path}:{line_number}: the JSON value is not an object. {hint}")
    return validate_document(_TaskLine, Document(Path(f"{path}:{line_number}"), data))


def _read_lines(path: Path) -> dict[int, str]:
    """Return the non-blank lines by number, without the byte order marks of concatenated files."""
    lines = {}
    for line_number, raw_line in enumerate(re.split(r"\r\n|\r|\n", read_text(path)), 1):
        text = raw_line.strip().removeprefix("\ufeff").strip()
        if match := _CONTROL_CHARACTER.search(text):
            raise UsageError(
                f"{path}:{line_number}: found the control character U+{ord(match[0]):04X}, so the file is corrupt or "
                "binary. Save it as UTF-8 text without that character."
            )
        if remove_invisible(text).strip():
            lines[line_number] = text
    return lines


def _reject_table(path: Path, lines: dict[int, str]) -> None:
    """A table's header, its other columns and the lines of a multi-line cell would each be run as a task."""
    if path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise UsageError(f"{path}: batch does not read {path.suffix} files. {_FORMAT_HINT}")
    for index, (line_number, text) in enumerate(lines.items()):
        if _is_header(text, is_first_line=index == 0):
            raise UsageError(
                f"{path}:{line_number}: '{to_single_line(text, 80)}' looks like a table's header. {_FORMAT_HINT}"
            )
        if text.count('"') % 2 and _CELL_START_QUOTE.search(text):
            raise UsageError(
                f"{path}:{line_number}: a quote is not closed, as in a multi-line CSV cell. {_FORMAT_HINT}"
            )


def _is_header(text: str, *, is_first_line: bool) -> bool:
    cells = [cell.strip('" ').casefold() for cell in re.split(r"[,;\t|]", text)]
    has_column_name = not _COLUMN_NAMES.isdisjoint(cells) and all(len(cell.split()) <= 2 for cell in cells)
    return has_column_name or (is_first_line and bool(_HEADER_ROW.fullmatch(text)))
