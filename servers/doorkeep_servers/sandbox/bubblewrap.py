"""Builds the argv that starts bubblewrap under `supervisor`."""

import inspect
import os
import shutil
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from doorkeep_servers.sandbox import seccomp
from doorkeep_servers.sandbox.mounts import DEVICES, EMPTY, Mounts, persist_scratch_mounts
lazy from doorkeep_servers.sandbox import supervisor

_ISOLATION_OPTIONS = ("--unshare-all", "--cap-drop", "ALL", "--die-with-parent", "--new-session")


def find_executable() -> str | None:
    # The system's binary takes precedence, because PATH may start with a venv that a confined command can write to.
    return shutil.which("bwrap", path=os.defpath) or shutil.which("bwrap")


def build_argv(
    command: Sequence[str], cwd: Path, mounts: Mounts, *, network: bool, scratch_directory: Path | None = None
) -> list[str]:
    """Without `scratch_directory` the scratch mounts are tmpfs, which is safe only if no user file is writable."""
    mount_points: list[str] = []
    if scratch_directory:
        mounts, mount_points = persist_scratch_mounts(mounts, scratch_directory)
    # The host's network namespace includes its abstract Unix sockets. Without Landlock scoping, deny all Unix sockets.
    scope_sockets = network and supervisor.get_landlock_abi() >= supervisor.LANDLOCK_SCOPE_ABI
    architecture = seccomp.ARCHITECTURES[os.uname().machine]
    seccomp_filter = seccomp.build_filter(architecture, deny_unix_sockets=network and not scope_sockets)

    argv = [*_get_supervisor_command(), seccomp_filter.hex()]
    argv.append("1" if scope_sockets else "")
    argv.append(str(scratch_directory or ""))
    argv += [*mount_points, "--", str(find_executable()), *_ISOLATION_OPTIONS]
    if network:
        argv.append("--share-net")
    for path in sorted(mounts):  # A directory must be mounted before the paths below it.
        argv += [*mounts[path], str(path)]
    for path, option in mounts.items():
        if option in (EMPTY, DEVICES):
            argv += ["--remount-ro", str(path)]
    return [*argv, "--chdir", str(cwd), "--", *command]


@cache
def _get_supervisor_command() -> tuple[str, ...]:
    """Use the base interpreter and inline source, because a confined command may have write access to our venv."""
    interpreter = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    return interpreter, "-I", "-S", "-c", inspect.getsource(supervisor)
