"""The directory of each session on this machine, for binary results and the shell's temporary files."""

from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
lazy import shutil
lazy import tempfile

from doorkeep.errors import StoreError
from doorkeep.journal.rows import validate_session_id


class SessionFiles:
    """With `state_directory=None`, the directories are temporary, and are deleted when the store is closed."""

    def __init__(self, state_directory: Path | None) -> None:
        self._state_directory = state_directory
        self._temporary_directory: tempfile.TemporaryDirectory[str] | None = None

    def get_directory(self, session: str) -> Path:
        if self._state_directory:
            self._state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self._state_directory / "sessions").mkdir(mode=0o700, exist_ok=True)
            return self._state_directory / "sessions" / validate_session_id(session)
        self._temporary_directory = self._temporary_directory or tempfile.TemporaryDirectory(prefix="doorkeep-")
        return Path(self._temporary_directory.name, validate_session_id(session))

    def save_file(self, session: str, name: str, content: bytes) -> Path:
        with self.translate_errors():
            path = self.get_directory(session) / name
            path.parent.mkdir(mode=0o700, exist_ok=True)
            path.touch(mode=0o600)
            path.write_bytes(content)
        return path

    def delete_files(self, session: str) -> None:
        with self.translate_errors(), suppress(FileNotFoundError):
            _remove_tree(self.get_directory(session))

    def prune_shell_directories(self, cutoff: float, saved_sessions: Container[str]) -> None:
        """Delete the shell's directories of unsaved sessions, if nothing in them has changed since `cutoff`."""
        if not self._state_directory:
            return
        with self.translate_errors():
            for directory in {path.parent for path in self._state_directory.glob("sessions/*/shell-*")}:
                with suppress(FileNotFoundError):
                    if directory.name not in saved_sessions and _is_stale_shell_directory(directory, cutoff):
                        _remove_tree(directory)

    def close(self) -> None:
        if self._temporary_directory:
            self._temporary_directory.cleanup()
            self._temporary_directory = None

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"Cannot write {error.filename or self._state_directory}: {error.strerror}.") from None


def _is_stale_shell_directory(directory: Path, cutoff: float) -> bool:
    if not all(path.name.startswith("shell-") for path in directory.iterdir()):
        return False
    return all(path.lstat().st_ctime < cutoff for path in directory.rglob("*"))


def _remove_tree(root: Path) -> None:
    """Also removes read-only directories, which a shell command may have created. Follows no symlink."""
    for parent, directory_names, _ in root.walk():
        for name in directory_names:
            (parent / name).chmod(0o700)
    shutil.rmtree(root)
