"""Runs `npx` and `uvx` in the sandbox, isolated from the user's package caches and settings."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from doorkeep_servers.paths import create_state_directory
from doorkeep_servers.processes import get_safe_environment

CACHE_MOUNT_POINT = Path("/tmp/doorkeep-packages")  # The path of a launch's package cache inside the sandbox.
CACHE_VARIABLES = {
    "npm_config_cache": f"{CACHE_MOUNT_POINT}/npm",
    "npm_config_update_notifier": "false",
    "UV_CACHE_DIR": f"{CACHE_MOUNT_POINT}/uv",
    "UV_PYTHON_INSTALL_DIR": f"{CACHE_MOUNT_POINT}/python",
}
OFFLINE_VARIABLES = {"npm_config_offline": "true", "UV_OFFLINE": "1"}
_NO_SCRIPT_VARIABLES = {"npm_config_ignore_scripts": "true", "UV_NO_BUILD": "1"}

# For each launcher, the options that name the package, and the other options that take a value.
_PACKAGE_OPTIONS = {"npx": ("-p", "--package"), "uvx": ("--from",)}
_VALUE_OPTIONS = {
    "npx": ("--registry", "--loglevel"),
    "uvx": ("-w", "--with", "-p", "--python", "--index", "--default-index", "-i", "--index-url", "--extra-index-url"),
}


def is_launcher(command: Sequence[str]) -> bool:
    return Path(command[0]).name in _PACKAGE_OPTIONS


def create_cache_directory(launch_identity: object) -> Path:
    """Each `launch_identity` has a separate cache, since a shared one would leak code and data between sandboxes."""
    digest = hashlib.sha256(repr(launch_identity).encode()).hexdigest()[:20]
    cache_directory = create_state_directory() / "sandbox" / digest / "packages"
    cache_directory.mkdir(parents=True, exist_ok=True)
    return cache_directory


def build_environment_prefix(env: Mapping[str, str]) -> list[str]:
    """Build an `env` argv that retains the package manager's variables and unsets the server's, such as API keys."""
    safe_names = get_safe_environment().keys() | {"HOME", "PATH", "TMPDIR"}
    argv = ["/usr/bin/env"]
    for name in env:
        is_required = name in safe_names or name.upper().startswith(("NPM_CONFIG_", "UV_"))
        if not is_required or name in OFFLINE_VARIABLES:
            argv += ["-u", name]
    return argv + [f"{name}={env.get(name, default)}" for name, default in _NO_SCRIPT_VARIABLES.items()]


def build_download_command(command: Sequence[str]) -> list[str]:
    """Rewrite `command` so that the launcher installs the package and runs `true` instead of the server."""
    launcher = Path(command[0]).name
    package_options = _PACKAGE_OPTIONS[launcher]
    value_options = package_options + _VALUE_OPTIONS[launcher]
    operand_index = 1
    while operand_index < len(command) and command[operand_index].startswith("-"):
        operand_index += 2 if command[operand_index] in value_options else 1
    argv = [argument for argument in command[:operand_index] if argument != "--"]
    if not any(argument.partition("=")[0] in package_options for argument in argv):
        argv += [package_options[-1], *command[operand_index : operand_index + 1]]
    if launcher == "npx":
        return [*argv, "--yes", "--call", "true"]
    return [*argv, "--quiet", "true"]
