"""Finds the secret files of a project, for the sandbox to hide."""

import os
import re
import stat
import time
from pathlib import Path
from typing import NamedTuple

from doorkeep_servers.paths import is_secret

_TIMESTAMP_RESOLUTION_NS = 2_000_000_000  # The resolution of the coarsest file system.
_MAX_PUBLIC_FILE_BYTES = 2_000_000
_PUBLIC_PEM_BLOCK = re.compile(rb"-----BEGIN (CERTIFICATE|PUBLIC KEY)-----[A-Za-z0-9+/=\s]+-----END \1-----")
_GIT_REF = re.compile(rb"([0-9a-f]{40}|[0-9a-f]{64})\n")


class DirectoryListing(NamedTuple):
    version: tuple[int, int]  # The directory's inode and ctime.
    subdirectories: list[str]
    secret_candidates: list[str]


class SecretScanner:
    """Lists a directory again only if it has changed, so an unchanged dependency tree costs one stat per directory."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._cache: dict[str, DirectoryListing] = {}

    def find_secrets(self) -> list[Path]:
        """Return the real paths to hide, including unreadable directories, which a command could make readable."""
        secret_paths: set[Path] = set()
        cache: dict[str, DirectoryListing] = {}
        cache_cutoff = time.time_ns() - _TIMESTAMP_RESOLUTION_NS
        pending_directories = [str(self._root)]
        while pending_directories:
            directory = pending_directories.pop()
            try:
                listing = self._list_directory(directory)
            except FileNotFoundError, NotADirectoryError:
                continue
            except OSError:
                secret_paths.add(Path(directory))
                continue
            if listing.version[1] < cache_cutoff:  # Otherwise a later change could get the same ctime.
                cache[directory] = listing
            pending_directories += listing.subdirectories
            for candidate in listing.secret_candidates:
                path = Path(os.path.realpath(candidate))
                if os.path.isfile(path / "pyvenv.cfg") and not os.path.islink(candidate):  # A venv named `.env`.
                    pending_directories.append(candidate)
                elif self._root in path.parents and _may_contain_secret(path):
                    secret_paths.add(path)
        self._cache = cache
        return sorted(secret_paths)

    def _list_directory(self, directory: str) -> DirectoryListing:
        status = os.stat(f"{directory}/.")  # The trailing dot requires search permission.
        version = (status.st_ino, status.st_ctime_ns)
        listing = self._cache.get(directory)
        if listing and listing.version == version:
            return listing
        listing = DirectoryListing(version, [], [])
        with os.scandir(directory) as entries:
            for entry in entries:
                if is_secret(entry.name):
                    listing.secret_candidates.append(entry.path)
                elif entry.is_dir(follow_symlinks=False):
                    listing.subdirectories.append(entry.path)
        return listing


def _may_contain_secret(path: Path) -> bool:
    """False for an empty file, a certificate bundle (certifi's cacert.pem) and a git ref (a branch `fix.env`)."""
    try:
        status = path.lstat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_PUBLIC_FILE_BYTES:
            return not stat.S_ISLNK(status.st_mode)  # A resolved path is a symbolic link only in a loop.
        content = path.read_bytes()
    except FileNotFoundError, NotADirectoryError:
        return False
    except OSError:
        return True
    if not content or (".git" in path.parts and _GIT_REF.fullmatch(content)):
        return False
    remainder, block_count = _PUBLIC_PEM_BLOCK.subn(b"", content)
    if path.suffix.lower() == ".pem":  # Bundles describe each certificate in free text.
        return not block_count or b"-----BEGIN" in remainder
    return not block_count or bool(remainder.strip())
