"""Path classification and resolution, shared by the `files` server and the sandbox."""

import os
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

lazy from platformdirs import user_data_path

from doorkeep_servers import Options

MAX_SYMLINKS = 40  # The limit in Linux. A longer chain is treated as a loop.

# Write access to these entries would allow code execution through git or doorkeep.
RESERVED_NAMES = (".git", ".env", "doorkeep.yaml", "doorkeep.lock")

_SECRET_NAME = re.compile(
    r"\.env(rc|\.(?!(example|sample|template|dist)$).+)?|.+\.(env|pem|key|p12|pfx|ppk|jks|keystore|kdbx)"
    r"|id_(rsa|dsa|ecdsa|ed25519)(?!.*\.pub$).*|\.(ssh|gnupg|aws|kube|netrc|npmrc|pypirc|pgpass|git-credentials)"
    r"|\.(credentials\.json|claude\.json|dev\.vars|dockercfg|htpasswd|my\.cnf|s3cfg|vault-token)|_netrc|kubeconfig"
    r"|((.+[._-])?credentials|client_secrets?(_.+)?|service[_-]?account([_-]?key)?)\.json|.+\.tfstate(\..+)?"
    r"|(\.?mcp|mcp_config|claude_desktop_config)\.json"
)
# Backup, swap and merge files: `NAME~`, `#NAME#`, `.NAME.swp`, `NAME.bak`, `NAME.1`, `NAME (1)` and `NAME copy`.
_BACKUP_SUFFIX = re.compile(
    r"(~|#|\.~\d+~|\.(sw[a-p]|un~|\d+)|[._-](bak|backup|old|orig|save|saved|tmp|copy)\d*|( -)? copy( \d+)?| \(\d+\))"
    r"(?=(\.json)?$)"
)


@lru_cache(maxsize=1024)
def fold_name(name: str) -> str:
    """Return the canonical form shared by all the names that macOS or Windows resolve to the same file."""
    return unicodedata.normalize("NFC", name).casefold().partition(":")[0].rstrip(". ")


def is_secret(name: str) -> bool:
    """Whether a file or directory with this `name` contains secrets by convention, or is a backup of such a file."""
    original = fold_name(name)
    is_backup = False
    while _BACKUP_SUFFIX.search(original):
        original = _BACKUP_SUFFIX.sub("", original, count=1)
        is_backup = True
    # Vim prefixes a dot and Emacs a number sign.
    candidates = {original, original.lstrip("#"), original.removeprefix(".")} if is_backup else {original}
    return any(map(_SECRET_NAME.fullmatch, candidates))


def is_inside(path: Path, directories: Iterable[Path]) -> bool:
    return any(map(path.is_relative_to, directories))


def is_inside_ignoring_case(path: Path, directory: Path) -> bool:
    """Like `Path.is_relative_to`, but the components are compared by `fold_name`."""
    path_prefix = path.parts[: len(directory.parts)]
    return list(map(fold_name, path_prefix)) == list(map(fold_name, directory.parts))


def path_exists(path: Path, *, follow_symlinks: bool = True) -> bool:
    """Unlike `Path.exists`, this raises OSError if a parent directory is inaccessible."""
    try:
        if follow_symlinks:
            path.stat()
        else:
            path.lstat()
    except FileNotFoundError, NotADirectoryError:
        return False
    return True


def resolve_links(path: Path) -> Path:
    """Unlike `Path.resolve`, this raises OSError on a symbolic link loop instead of resolving `path` partially."""
    return trace_links(path)[-1]


def trace_links(path: Path) -> list[Path]:
    """Return each symbolic link that is traversed to resolve `path`, then the real path, which need not exist."""
    symlinks: list[Path] = []
    resolved_path = ""  # A string, because every write traces each protected path, and `Path` is several times slower.
    remaining_parts = list(path.absolute().parts)
    while remaining_parts:
        part = remaining_parts.pop(0)
        next_path = os.path.dirname(resolved_path) if part == ".." else os.path.join(resolved_path, part)
        if not os.path.islink(next_path):
            resolved_path = next_path
        elif len(symlinks) < MAX_SYMLINKS:
            symlinks.append(Path(next_path))
            remaining_parts[:0] = symlinks[-1].readlink().parts
        else:
            raise OSError(f"{path} has a loop of symbolic links")
    if os.name == "nt":
        resolved_path = os.path.realpath(resolved_path)  # Resolves junctions and short names.
    return [*symlinks, Path(resolved_path)]


def get_state_directory() -> Path:
    """Return the host's state directory, whose content is protected from every tool."""
    home = os.environ.get("DOORKEEP_HOME") or user_data_path("doorkeep", appauthor=False)
    return Path(home).expanduser().absolute() / "state"


def create_state_directory() -> Path:
    state_directory = get_state_directory()
    state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return state_directory


def validate_root(options: Options) -> Path:
    root = Path(os.path.realpath(options.root))
    try:
        is_directory = path_exists(root) and root.is_dir()
    except OSError as error:
        raise ValueError(f"Cannot access the root {options.root}: {error.strerror}.") from None
    if not is_directory:
        raise ValueError(f"The root {options.root} is not a directory. Create it, or set `root` to one that exists.")
    for path in options.protected:
        if root.is_relative_to(os.path.realpath(path)):
            raise ValueError(f"The root {root} is inside {path}, which is protected. Set `root` to another directory.")
    return root
