"""Confines a command with bubblewrap. Only the listed paths and the files that it needs to start are mounted."""

import os
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from doorkeep_servers.paths import create_state_directory, is_inside, path_exists, resolve_links, trace_links
from doorkeep_servers.processes import get_safe_environment
from doorkeep_servers.sandbox import bubblewrap, packages, seccomp
from doorkeep_servers.sandbox.mounts import Mounts, plan_mounts
from doorkeep_servers.sandbox.programs import find_program_files
from doorkeep_servers.sandbox.scratch import get_scratch_directory

_DOWNLOAD_ERROR_MESSAGE = (
    "The package download for this sandboxed server failed. It needs network access once, and reads no .npmrc or "
    "uv.toml: set the registry in the server's `env` (npm_config_registry, UV_DEFAULT_INDEX). "
    "Or install the server manually and set `command` to its executable."
)


class SandboxUnavailable(Exception):
    """A command cannot be confined as requested. The message states the cause and the remedy."""


def confine_command(
    command: Sequence[str],
    *,
    cwd: Path,
    env: Mapping[str, str],
    read: Sequence[Path],
    write: Sequence[Path],
    network: bool,
    protected: Sequence[Path] = (),
    hidden: Sequence[Path] = (),
    replacements: Mapping[Path, Path] | None = None,
    scratch_directory: Path | None = None,
) -> tuple[list[str], dict[str, str]]:
    """Return the argv and the environment that run `command` with `env` inside the sandbox.

    Paths are relative to `cwd`. Pass them unresolved: a symlink that a confined command could replace is rejected.
    `hidden` real paths cannot be read. `replacements` maps a real path to the file that is mounted read-only over it.
    `scratch_directory` backs /tmp, /dev/shm and the home directory; by default each distinct launch has its own.
    """
    if reason := get_unavailable_reason():
        raise SandboxUnavailable(reason)
    env = {**env, "TMPDIR": "/tmp"}
    try:
        cwd = resolve_links(cwd)
        read = [cwd / path for path in read]
        write = [cwd / path for path in write]
        protected = [cwd / path for path in protected]
        writable_paths = [resolve_links(path) for path in write]
        _validate_paths([*read, *write], protected, writable_paths)
        search_path = env.get("PATH", os.defpath)
        program_files = find_program_files(command[0], cwd=cwd, search_path=search_path, writable_paths=writable_paths)

        launch_identity = (*command, cwd, read, write, network)
        if scratch_directory is None:
            server_variables = env.items() - get_safe_environment().items() - {("TMPDIR", "/tmp")}
            scratch_directory = get_scratch_directory((*launch_identity, sorted(server_variables)))
        state_directory = create_state_directory()  # A mount can hide only an existing directory.
        read_only_paths = [*read, *_find_writable_interpreter(writable_paths)]
        mounts = plan_mounts(cwd, env, program_files, read_only_paths, write, [*protected, state_directory], hidden)
        for path, source in (replacements or {}).items():
            mounts[path] = ("--ro-bind", str(source))
        if not packages.is_launcher(command):
            return bubblewrap.build_argv(
                command, cwd, mounts, network=network, scratch_directory=scratch_directory
            ), env

        cache_directory = packages.create_cache_directory(launch_identity)
        cache_mount: Mounts = {packages.CACHE_MOUNT_POINT: ("--bind", str(cache_directory))}
        mounts |= cache_mount
        env |= packages.CACHE_VARIABLES
        argv = bubblewrap.build_argv(command, cwd, mounts, network=network, scratch_directory=scratch_directory)
        if network:
            return argv, env
        env |= packages.OFFLINE_VARIABLES
        download_mounts = plan_mounts(Path("/"), env, program_files, [], [], protected) | cache_mount
    except OSError as error:
        raise SandboxUnavailable(f"The sandbox cannot be set up: {error}. Fix that path, or remove it.") from error
    script = _build_download_script(command, env, download_mounts, cache_directory)
    return ["/bin/sh", "-c", script, "sh", *argv], env


@cache
def get_unavailable_reason() -> str | None:
    """Return None if bubblewrap works. It is run once, because some systems forbid the namespaces that it needs."""
    if sys.platform != "linux":
        return "The sandbox needs bubblewrap, which exists only on Linux. Run doorkeep on a Linux machine."
    if bubblewrap.find_executable() is None:
        return "The sandbox needs bubblewrap, which is not installed. Install it (apt install bubblewrap)."
    machine = os.uname().machine
    if machine not in seccomp.ARCHITECTURES:
        return f"The sandbox has no system call filter for {machine}. Use one of: {', '.join(seccomp.ARCHITECTURES)}."
    if error_message := _probe_bubblewrap():
        return f"bubblewrap does not work here ({error_message}). Enable unprivileged user namespaces for it."
    return None


def _probe_bubblewrap() -> str | None:
    """Run a no-op command in a sandbox. Return the error message if that fails."""
    mounts = plan_mounts(Path("/"), {}, [], [], [], [])
    argv = bubblewrap.build_argv(["/bin/sh", "-c", ":"], Path("/"), mounts, network=False)
    try:
        result = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=10)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    if result.returncode == 0:
        return None
    return result.stderr.strip() or f"exit status {result.returncode}"


def _validate_paths(listed_paths: Sequence[Path], protected: Sequence[Path], writable_paths: Sequence[Path]) -> None:
    for path in listed_paths:
        if not path_exists(path):
            raise SandboxUnavailable(
                f"The sandbox lists {path}, which does not exist. Create it, or remove it from `read` or `write`."
            )
    for path in (*listed_paths, *protected):
        for symlink in trace_links(path)[:-1]:
            if is_inside(symlink, writable_paths):
                raise SandboxUnavailable(
                    f"{symlink} is a symbolic link in a writable directory, so a confined command could redirect it. "
                    "Use the real path, or remove that directory from `write`."
                )


def _find_writable_interpreter(writable_paths: Sequence[Path]) -> list[Path]:
    """Return Python's prefix if it is writable. It must be read-only, because `supervisor` runs it unconfined."""
    prefix = resolve_links(Path(sys.base_prefix))
    return [prefix] if is_inside(prefix, writable_paths) else []


def _build_download_script(
    command: Sequence[str], env: Mapping[str, str], mounts: Mounts, cache_directory: Path
) -> str:
    """Build a script that downloads the package of `command` once, and then executes its own arguments.

    The download is part of the server's command, so that the caller's start timeout, stderr and cleanup apply to it.
    """
    # The server cannot delete the marker, so a cache that was exposed to the user's files never gets network access.
    marker_path = shlex.quote(str(cache_directory.with_name("downloaded")))
    download_argv = packages.build_environment_prefix(env)
    download_argv += bubblewrap.build_argv(packages.build_download_command(command), Path("/"), mounts, network=True)
    return (
        f"[ -e {marker_path} ] || {shlex.join(download_argv)} </dev/null >&2 || "
        f'{{ echo {shlex.quote(_DOWNLOAD_ERROR_MESSAGE)} >&2; exit 1; }}; : >{marker_path} && exec "$@"'
    )
