"""The lock file that makes one process the only writer of a session."""

from contextlib import suppress
from pathlib import Path

lazy from filelock import FileLock


class SessionLock:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = FileLock(path, mode=0o600, thread_local=False)

    def try_acquire(self) -> bool:
        with suppress(TimeoutError):
            self._lock.acquire(blocking=False)
        return self._lock.is_locked

    def try_reacquire(self) -> bool:
        """Lock the file that is now at the path, after the original may have been deleted."""
        self._lock.release()
        return self.try_acquire()

    def release(self) -> None:
        if self._lock.is_locked:
            # Unlinked before the release: filelock does not accept a lock on an unlinked file.
            with suppress(OSError):
                self._path.unlink()
            self._lock.release()
