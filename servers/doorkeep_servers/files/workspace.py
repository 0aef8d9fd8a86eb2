"""Access control for the paths that the `files` server reads and modifies."""

import io
import os
from pathlib import Path
from typing import BinaryIO

from doorkeep_servers import Options
from doorkeep_servers.errors import ToolError
from doorkeep_servers.paths import (
    RESERVED_NAMES,
    fold_name,
    is_inside_ignoring_case,
    is_secret,
    path_exists,
    resolve_links,
    trace_links,
    validate_root,
)

NO_MATCHES_NOTE = "[Nothing found. Secret files and those in .gitignore are skipped.]"


class Workspace:
    """Instances are pickled for the search process."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.root = validate_root(options)

    def format_path(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def expand_path(self, path: str) -> Path:
        if path.startswith("~/"):
            path = os.path.expanduser(path)
        return self.root / path

    def resolve_readable(self, path: str, *, follow_symlinks: bool = True) -> Path:
        """Return the real path if it may be read. `follow_symlinks` applies only to the last component of `path`."""
        if "\0" in path:
            raise ToolError("A path cannot contain a NUL character. Remove it.")
        absolute_path = self.expand_path(path)
        if follow_symlinks or absolute_path.name in ("", ".."):
            link_chain = trace_links(absolute_path)
        else:
            link_chain = [resolve_links(absolute_path.parent) / absolute_path.name]
        real_path = link_chain[-1]
        if not real_path.is_relative_to(self.root):
            raise ToolError(f"{path} is outside the root directory. {self._suggest_relative_path(path)}")
        for protected_path in self.options.protected:
            if protected_path.is_dir() and is_inside_ignoring_case(real_path, resolve_links(protected_path)):
                raise ToolError(f"{path} is part of the host's state, which no tool can access. Continue without it.")
        for chain_path in link_chain:
            if chain_path.is_relative_to(self.root):
                self._reject_secret(path, list(chain_path.relative_to(self.root).parts))
        return real_path

    def resolve_writable(self, path: str, *, follow_symlinks: bool = True) -> Path:
        real_path = self.resolve_readable(path, follow_symlinks=follow_symlinks)
        if real_path == self.root:
            raise ToolError("The root directory cannot be modified. Set path to an entry inside it.")
        self.validate_name(self.format_path(real_path))
        reserved_paths = [self.root / name for name in RESERVED_NAMES]
        for protected_path in (*self.options.protected, *reserved_paths):
            if _affects_path(real_path, protected_path):
                raise ToolError(
                    f"{path} is or contains a protected path, which is never changed. Ask the user to do it."
                )
        return real_path

    def validate_name(self, relative_path: str) -> None:
        """Reject `relative_path` if a component is a reserved or secret name. This also applies inside a moved tree."""
        components = relative_path.split("/")
        is_root_in_git = ".git" in map(fold_name, self.root.parts)
        if is_root_in_git or any(fold_name(component) in RESERVED_NAMES for component in components):
            raise ToolError(
                f"{relative_path} is refused: {', '.join(RESERVED_NAMES)} are never changed. Ask the user to do it."
            )
        self._reject_secret(relative_path, components)

    def has_entry(self, path: Path) -> bool:
        """Whether `path` exists, without following a symbolic link. An inaccessible path raises ToolError."""
        try:
            return path_exists(path, follow_symlinks=False)
        except OSError as error:
            raise ToolError(f"Cannot access {self.format_path(path)}: {error.strerror}. Tell the user.") from error

    def require_entry(self, path: Path) -> None:
        if self.has_entry(path):
            return
        directory = next(parent for parent in path.parents if parent == self.root or parent.is_dir())
        hint = f'Call list_files on "{self.format_path(directory)}" to list the existing entries.'
        raise ToolError(f"{self.format_path(path)} does not exist. {hint}")

    def open_file(self, path: Path) -> BinaryIO:
        """Open a text file. Other file types are rejected, because a FIFO or a device could block indefinitely."""
        self.require_entry(path)
        if path.is_dir():
            raise ToolError(f"{self.format_path(path)} is a directory. Call list_files on it.")
        file = open_text_file(path) if path.is_file() else None
        if file is None:
            raise ToolError(f"{self.format_path(path)} is not a text file. Choose another file.")
        return file

    def _suggest_relative_path(self, path: str) -> str:
        relative_path = path.lstrip("/")
        if relative_path and ".." not in relative_path and os.path.lexists(self.root / relative_path):
            return f'Use "{relative_path}".'
        return 'Use a relative path; list_files "." shows the root.'

    def _reject_secret(self, path: str, components: list[str]) -> None:
        if not self.options.allow_secrets and any(map(is_secret, components)):
            raise ToolError(f"{path} may contain secrets, so it is refused. Only the user can set `allow_secrets`.")


def open_text_file(path: Path | str) -> BinaryIO | None:
    """Return None if `path` is binary by git's heuristic, which is a NUL byte near the start of the file."""
    # These flags guard against `path` becoming a symbolic link or a FIFO after its validation. Windows has neither.
    extra_flags = getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOFOLLOW", 0)
    raw_file = io.FileIO(path, opener=lambda name, flags: os.open(name, flags | extra_flags))
    file = io.BufferedReader(raw_file, 8192)
    if b"\0" not in file.peek():
        return file
    file.close()
    return None


def _affects_path(modified_path: Path, protected_path: Path) -> bool:
    """Whether `modified_path` is inside `protected_path`, is an ancestor of it, or is a symlink that leads to it."""
    link_chain = trace_links(protected_path)
    if is_inside_ignoring_case(modified_path, link_chain[-1]):
        return True
    return any(is_inside_ignoring_case(chain_path, modified_path) for chain_path in link_chain)
