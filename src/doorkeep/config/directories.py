"""The paths of the user's configuration, the host's state and the cache."""

import os
import stat
from pathlib import Path

import platformdirs

from doorkeep.errors import UsageError
from doorkeep.filesystem import stat_or_none

CONFIG_FILE_NAME = "doorkeep.yaml"


def _get_home_override() -> Path | None:
    home = os.environ.get("DOORKEEP_HOME")
    return Path(os.path.abspath(os.path.expanduser(home))) if home else None


def get_user_config_path() -> Path:
    directory = _get_home_override() or platformdirs.user_config_path("doorkeep", appauthor=False)
    return directory / CONFIG_FILE_NAME


def is_user_config_path(path: Path) -> bool:
    return os.path.realpath(path) == os.path.realpath(get_user_config_path())


def get_working_directory(directory: Path | None = None) -> Path:
    try:
        return require_utf8_path((directory or Path.cwd()).resolve())
    except FileNotFoundError:
        raise UsageError("The working directory has been deleted. Change to an existing directory.") from None


def require_utf8_path(path: Path) -> Path:
    """Validate a `path` for the journal, the trust store or a JSON message, all of which accept only UTF-8."""
    try:
        str(path).encode()
    except UnicodeEncodeError:
        escaped_path = os.fsencode(path).decode(errors="backslashreplace")
        raise UsageError(f"The path {escaped_path} is not valid UTF-8. Rename it, or use another path.") from None
    return path


def resolve_path(base: Path, path: str) -> Path:
    return Path(os.path.abspath(base / os.path.expanduser(path)))


def stat_if_present(path: Path, *, follow_symlinks: bool = False) -> os.stat_result | None:
    """Call `stat_or_none`, and report an inaccessible `path` as a `UsageError`."""
    try:
        return stat_or_none(path, follow_symlinks=follow_symlinks)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def is_regular_file(path: Path) -> bool:
    """Raises `UsageError` where `Path.is_file` would return False for an unreadable path."""
    status = stat_if_present(path, follow_symlinks=True)
    return status is not None and stat.S_ISREG(status.st_mode)


def get_state_directory() -> Path:
    directory = _get_home_override() or platformdirs.user_data_path("doorkeep", appauthor=False)
    return directory / "state"


def get_cache_directory() -> Path:
    """The cache is outside DOORKEEP_HOME, so that all home directories share one copy of the embedded model."""
    return platformdirs.user_cache_path("doorkeep", appauthor=False)
