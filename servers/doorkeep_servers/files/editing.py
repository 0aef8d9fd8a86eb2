"""The modifying tools of the `files` server. A tool, its preview and its snapshot share one `_plan_*` method."""

import os
import secrets
import stat
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from doorkeep_servers.atomic_write import write_atomically
from doorkeep_servers.errors import ToolError
from doorkeep_servers.files.diffing import format_diff
from doorkeep_servers.files.line_endings import normalize_endings, replace_text, restore_endings
from doorkeep_servers.files.loss_checks import check_edit, check_overwrite
from doorkeep_servers.files.snapshots import (
    describe_matches,
    describe_state,
    format_entry_count,
    list_entries,
    walk_entries,
)
from doorkeep_servers.files.workspace import Workspace
from doorkeep_servers.paths import fold_name

MAX_FILE_BYTES = 2_000_000
BOM = "\ufeff"

_write_lock = threading.Lock()  # Prevents a lost update between concurrent edits of one file.


class WritePlan(NamedTuple):
    path: Path
    old_content: str | None  # None if the file does not exist.
    new_content: str


class MovePlan(NamedTuple):
    source: Path
    target: Path
    entries: list[str]  # The first entries under `source`, if it is a directory.


class Editor:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    def write_file(self, path: str, content: str) -> str:
        """Create or replace a text file."""
        with _write_lock:
            plan = self._plan_write(path, content)
            _apply_write(plan)
        action = "Created" if plan.old_content is None else "Replaced"
        return f"{action} {self.workspace.format_path(plan.path)}."

    def edit_file(self, path: str, old_text: str, new_text: str, replace_all: bool = False) -> str:
        """Replace exact text in a file."""
        with _write_lock:
            plan = self._plan_edit(path, old_text, new_text, replace_all)
            _apply_write(plan)
        return f"Edited {self.workspace.format_path(plan.path)}."

    def move_file(self, path: str, new_path: str) -> str:
        """Move or rename a file or folder."""
        with _write_lock:
            source, target, _ = self._plan_move(path, new_path)
            if _is_directory(source):  # `_plan_move` validates only the first entries of a large directory.
                self._validate_entries(source, walk_entries(source))
            target.parent.mkdir(parents=True, exist_ok=True)
            if self._is_alias(source, target):
                _rename_to_alias(source, target)
            else:
                os.rename(source, target)
        return f"Moved {path} to {new_path}."

    def delete_file(self, path: str) -> str:
        """Delete a file or an empty folder."""
        with _write_lock:
            target = self._plan_delete(path)
            if _is_directory(target):
                os.rmdir(target)
            else:
                os.unlink(target)
        return f"Deleted {path}."

    def preview_write(self, path: str, content: str) -> str:
        return self._format_diff(self._plan_write(path, content))

    def preview_edit(self, path: str, old_text: str, new_text: str, replace_all: bool) -> str:
        return self._format_diff(self._plan_edit(path, old_text, new_text, replace_all))

    def preview_move(self, path: str, new_path: str) -> str:
        source, target, entries = self._plan_move(path, new_path)
        entries_clause = f" and the {format_entry_count(entries)} in it" if entries else ""
        return f"Moves {self._describe_entry(source)}{entries_clause} to {self.workspace.format_path(target)}."

    def preview_delete(self, path: str) -> str:
        return f"Deletes {self._describe_entry(self._plan_delete(path))}. This cannot be undone."

    def snapshot_write(self, path: str, content: str) -> dict[str, str]:
        state = self._describe_target(path, follow_symlinks=True)
        return {path: state + _get_failure_suffix(lambda: self._plan_write(path, content))}

    def snapshot_edit(self, path: str, old_text: str, new_text: str, replace_all: bool) -> dict[str, str]:
        def describe_file(target: Path) -> str:
            if not os.path.isfile(target):
                return describe_state(target)
            return describe_matches(normalize_endings(self._load_content(target)), normalize_endings(old_text))

        state = self._describe_target(path, follow_symlinks=True, describe_path=describe_file)
        return {path: state + _get_failure_suffix(lambda: self._plan_edit(path, old_text, new_text, replace_all))}

    def snapshot_move(self, path: str, new_path: str) -> dict[str, str]:
        source_state = self._describe_target(path, follow_symlinks=False)
        source_state += _get_failure_suffix(lambda: self._plan_move(path, new_path))
        return {new_path: self._describe_target(new_path, follow_symlinks=False), path: source_state}

    def snapshot_delete(self, path: str) -> dict[str, str]:
        state = self._describe_target(path, follow_symlinks=False)
        return {path: state + _get_failure_suffix(lambda: self._plan_delete(path))}

    def _describe_target(
        self, path: str, *, follow_symlinks: bool, describe_path: Callable[[Path], str] = describe_state
    ) -> str:
        """Describe the state of the target of `path`, including its real path if a symbolic link is traversed."""
        try:
            target = self.workspace.resolve_writable(path, follow_symlinks=follow_symlinks)
            state = describe_path(target)
        except ToolError, OSError:
            return "not changeable"
        if target == Path(os.path.normpath(self.workspace.expand_path(path))):
            return state
        return f"a link to {self.workspace.format_path(target)}, which is {state}"

    def _plan_write(self, path: str, content: str) -> WritePlan:
        target = self.workspace.resolve_writable(path)
        _require_file_name(path)
        if not self.workspace.has_entry(target):
            return WritePlan(target, None, content)
        old_content = self._load_content(target)
        if old_content.startswith(BOM):
            content = BOM + content.removeprefix(BOM)
        new_content = restore_endings(old_content, content)
        check_overwrite(path, old_content, new_content, self.workspace.options.mask_secrets)
        return WritePlan(target, old_content, new_content)

    def _plan_edit(self, path: str, old_text: str, new_text: str, replace_all: bool) -> WritePlan:
        target = self.workspace.resolve_writable(path)
        old_content = self._load_content(target)
        if not old_text:
            raise ToolError("old_text is empty. Set it to the text to replace, or call write_file.")
        normalized_content, old_text, new_text = map(normalize_endings, (old_content, old_text, new_text))
        added_chars = normalized_content.count(old_text) * (len(new_text) - len(old_text))
        if added_chars > MAX_FILE_BYTES:
            raise ToolError(f"The edit would add over {MAX_FILE_BYTES:,} characters to {path}. Use a shorter new_text.")
        check_edit(path, normalized_content, old_text, new_text, self.workspace.options.mask_secrets)
        match_index = normalized_content.find(old_text)
        if match_index < 0:
            raise ToolError(
                f"old_text is not in {path}. Call read_file and copy the text exactly, without line numbers."
            )
        has_second_match = normalized_content.find(old_text, match_index + 1) >= 0
        if has_second_match and not replace_all:
            raise ToolError(f"old_text is in {path} more than once. Add the surrounding lines, or set replace_all.")
        return WritePlan(target, old_content, replace_text(old_content, old_text, new_text))

    def _plan_move(self, path: str, new_path: str) -> MovePlan:
        source = self.workspace.resolve_writable(path, follow_symlinks=False)
        self.workspace.require_entry(source)
        target = self.workspace.resolve_writable(new_path, follow_symlinks=False)
        if not self._is_alias(source, target):
            # The hint must not suggest a deletion, because `new_path` may be another name of `source`.
            if self.workspace.has_entry(target):
                raise ToolError(f"{new_path} exists. Set new_path to an unused path, including the file name.")
            if target.is_relative_to(source):
                raise ToolError(f"{path} cannot be moved into itself. Choose another new_path.")
        if not _is_directory(source):
            _require_file_name(new_path)
            return MovePlan(source, target, [])
        entries = list_entries(source)
        self._validate_entries(source, entries)
        return MovePlan(source, target, entries)

    def _plan_delete(self, path: str) -> Path:
        target = self.workspace.resolve_writable(path, follow_symlinks=False)
        self.workspace.require_entry(target)
        if _is_directory(target) and os.listdir(target):
            raise ToolError(f"The directory {path} is not empty. Delete its entries first.")
        return target

    def _is_alias(self, source: Path, target: Path) -> bool:
        """Whether the file system resolves two names that differ in letter case or Unicode form to one entry."""
        return (
            source.name != target.name
            and fold_name(source.name) == fold_name(target.name)
            and self.workspace.has_entry(target)
            and source.parent.samefile(target.parent)
            and sum(fold_name(name) == fold_name(source.name) for name in os.listdir(source.parent)) == 1
        )

    def _validate_entries(self, directory: Path, entries: Iterable[str]) -> None:
        directory_name = self.workspace.format_path(directory)
        for entry in entries:
            self.workspace.validate_name(f"{directory_name}/{entry}")

    def _load_content(self, path: Path) -> str:
        with self.workspace.open_file(path) as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ToolError(f"{path.name} exceeds {MAX_FILE_BYTES:,} bytes and is too large to modify. Tell the user.")
        if not path.stat().st_mode & stat.S_IWUSR or not os.access(path, os.W_OK):
            raise ToolError(f"{path.name} is read-only. Ask the user to make it writable.")
        return data.decode(errors="surrogateescape")  # Bytes that are not valid UTF-8 are written back unchanged.

    def _describe_entry(self, path: Path) -> str:
        name = self.workspace.format_path(path)
        if path.is_symlink():
            return f"the symbolic link {name} (not its target)"
        if path.is_dir():
            return f"the directory {name}"
        return f"the file {name} ({path.stat().st_size:,} bytes)"

    def _format_diff(self, plan: WritePlan) -> str:
        old_text = None if plan.old_content is None else normalize_endings(plan.old_content)
        new_text = normalize_endings(plan.new_content)
        return format_diff(
            self.workspace.format_path(plan.path), old_text, new_text, self.workspace.options.mask_secrets
        )


def _get_failure_suffix(plan_call: Callable[[], object]) -> str:
    """Mark the snapshot if `plan_call` fails, so that approving a failing call does not cover one that succeeds."""
    try:
        plan_call()
    except ToolError, OSError:
        return " (the call would fail)"
    return ""


def _require_file_name(path: str) -> None:
    if path.endswith("/"):
        raise ToolError(f"{path} names a directory. Append the file name; missing directories are created.")


def _is_directory(path: Path) -> bool:
    return stat.S_ISDIR(path.lstat().st_mode)


def _rename_to_alias(source: Path, target: Path) -> None:
    source.rename(target)
    if target.name in os.listdir(target.parent):
        return
    # Linux treats a rename between two names of one entry as a no-op.
    temp_path = source.rename(source.with_name(f"doorkeep-rename-{secrets.token_hex(8)}"))
    try:
        temp_path.rename(target)
    except OSError:
        temp_path.rename(source)
        raise


def _apply_write(plan: WritePlan) -> None:
    write_atomically(plan.path, plan.new_content.encode(errors="surrogateescape"))
