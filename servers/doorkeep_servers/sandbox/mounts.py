"""Computes the mount table of a sandbox."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from doorkeep_servers.paths import is_inside, is_secret, path_exists, resolve_links, trace_links

type Mounts = dict[Path, tuple[str, ...]]  # Maps a mount point to the bubblewrap option that creates it.

EMPTY = ("--tmpfs",)  # Remounted read-only after all the mounts below it.
SCRATCH = ("--perms", "0700", "--tmpfs")  # Writable. `persist_scratch_mounts` replaces it with a host directory.
DEVICES = ("--dev",)  # Remounted read-only, like EMPTY.
UNREADABLE = ("--ro-bind", os.devnull)  # A bind mount allows no device access, so open() fails.

# /etc and / are not mounted whole: they contain credentials, and a read-only mount does not block access to a socket.
_SYSTEM_PATHS = """/usr /bin /sbin /lib /lib32 /lib64 /nix/store /etc/alternatives /etc/ld.so.cache /etc/passwd
    /etc/group /etc/nsswitch.conf /etc/hosts /etc/resolv.conf /etc/localtime /etc/mime.types /etc/os-release
    /etc/ssl/certs /etc/ssl/cert.pem /etc/ssl/openssl.cnf /etc/ca-certificates /etc/pki/ca-trust /etc/pki/tls/certs"""
_CA_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def plan_mounts(
    cwd: Path,
    env: Mapping[str, str],
    program_files: Iterable[Path],
    read: Sequence[Path],
    write: Sequence[Path],
    protected: Sequence[Path],
    hidden: Sequence[Path] = (),
) -> Mounts:
    visible_paths = _list_visible_paths(env, program_files, [*read, *write])
    mounts = _plan_base_mounts(cwd, env, visible_paths)

    writable_paths = [resolve_links(path) for path in write]
    protected_paths = [path for path in map(resolve_links, protected) if _is_exposed(path, visible_paths)]
    read_only_paths = protected_paths + [path for path in map(resolve_links, read) if path not in writable_paths]
    mounts |= {path: ("--bind", str(path)) for path in writable_paths}
    mounts |= {path: ("--ro-bind", str(path)) for path in read_only_paths}
    mounts |= {path: EMPTY for path in protected_paths if path.is_dir()}
    mounts |= {path: UNREADABLE for path in protected_paths if path.is_file() and is_secret(path.name)}
    _bind_writable_ancestors(mounts, read_only_paths)
    mounts |= {path: EMPTY if path.is_dir() else UNREADABLE for path in hidden}

    masked_paths = {*protected_paths, *hidden}
    mounts = {path: option for path, option in mounts.items() if masked_paths.isdisjoint(path.parents)}
    mounts[Path("/proc")] = ("--proc",)
    mounts[Path("/dev")] = DEVICES
    mounts.setdefault(Path("/dev/shm"), SCRATCH)
    if path_exists(Path("/proc/keys")):
        mounts[Path("/proc/keys")] = UNREADABLE
    return mounts


def persist_scratch_mounts(mounts: Mounts, scratch_directory: Path) -> tuple[Mounts, list[str]]:
    """Back each SCRATCH mount with a host directory. Also returns the MOUNT_POINT arguments of `supervisor`."""
    names = {Path("/tmp"): "tmp", Path("/dev/shm"): "shm"}
    sources = {path: scratch_directory / names.get(path, "home") for path in mounts if mounts[path] == SCRATCH}
    file_types = dict.fromkeys(sources.values(), "d")
    directories = dict(sources)
    for path, option in mounts.items():
        parent_mount = next((parent for parent in path.parents if parent in mounts), None)
        if parent_mount not in sources:
            continue
        source = sources[parent_mount]
        relative_path = path.relative_to(parent_mount)
        file_types[source / relative_path] = _get_mount_point_type(option)
        # Each directory above a mount point is a mount point too, so that no command can replace it with a symlink.
        for parent in relative_path.parents[:-1]:
            directories[parent_mount / parent] = source / parent
            file_types[source / parent] = "d"
    binds: Mounts = {path: ("--bind", str(source)) for path, source in directories.items()}
    return mounts | binds, [f"{file_types[path]}{path}" for path in sorted(file_types)]


def _get_mount_point_type(option: tuple[str, ...]) -> str:
    if option[0] == "--symlink":
        return "l"
    if option[0].endswith("bind") and not os.path.isdir(option[1]):
        return "-"
    return "d"


def _list_visible_paths(env: Mapping[str, str], program_files: Iterable[Path], listed_paths: list[Path]) -> list[Path]:
    """Return the existing paths to mount, except those that are inside another one."""
    certificate_paths = filter(None, map(env.get, _CA_VARIABLES))
    system_paths = map(Path, [*_SYSTEM_PATHS.split(), *certificate_paths])
    candidates = set(program_files)
    for path in (*system_paths, *listed_paths):
        candidates.update(trace_links(path))
    visible_paths: list[Path] = []
    for path in sorted(filter(os.path.lexists, candidates)):
        if not is_inside(path, visible_paths[-1:]):
            visible_paths.append(path)
    return visible_paths


def _plan_base_mounts(cwd: Path, env: Mapping[str, str], visible_paths: list[Path]) -> Mounts:
    home = resolve_links(Path(env.get("HOME", "/tmp")))
    default_mounts: Mounts = {cwd: EMPTY, home: SCRATCH, Path("/tmp"): SCRATCH, Path("/"): EMPTY}
    mounts = {path: option for path, option in default_mounts.items() if not is_inside(path, visible_paths)}
    for path in visible_paths:
        mounts[path] = ("--symlink", os.readlink(path)) if path.is_symlink() else ("--ro-bind", str(path))
    return mounts


def _is_exposed(path: Path, visible_paths: list[Path]) -> bool:
    """Whether `path` exists, and is inside or contains one of `visible_paths`."""
    overlaps = is_inside(path, visible_paths) or any(other.is_relative_to(path) for other in visible_paths)
    return overlaps and path_exists(path)


def _bind_writable_ancestors(mounts: Mounts, read_only_paths: list[Path]) -> None:
    """A mount point cannot be renamed. Any other ancestor could be, and the read-only path below it then recreated."""
    ancestors: set[Path] = set()
    for path in read_only_paths:
        ancestors.update(path.parents)
    for directory in sorted(ancestors - mounts.keys()):
        enclosing_option = next(mounts[parent] for parent in directory.parents if parent in mounts)
        if enclosing_option[0] == "--bind":
            mounts[directory] = ("--bind", str(directory))
