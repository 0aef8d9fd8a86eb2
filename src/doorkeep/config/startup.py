"""Plans a server's start so that it runs no code from the working directory without the user's consent."""

import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from doorkeep.config import directories
from doorkeep.config.launch import describe_launch
from doorkeep.config.layer import Layer
from doorkeep.config.program_lookup import (
    SHELL,
    find_directory_dependency,
    find_npx,
    find_project_files,
    find_python_search,
    get_program_name,
    list_commands,
)
from doorkeep.config.servers import Server
from doorkeep.config.settings import Settings
from doorkeep.errors import ServerError, UsageError
from doorkeep.text import compute_digest, to_single_line
from doorkeep_servers.atomic_write import write_atomically
from doorkeep_servers.processes import get_safe_environment

_NPM_PROJECT_FILES = ("package.json", "node_modules", ".npmrc")
# npx puts node_modules/.bin of its current directory on PATH regardless of its options, so it starts in `/`.
# It then runs the resolved program through this shell, which changes to the server's directory.
_NPX_SHELL = b"""#!/bin/sh
if [ "$npm_lifecycle_event" = npx ] && [ -n "$DOORKEEP_SERVER_CWD" ]; then
  cd "$DOORKEEP_SERVER_CWD" || exit
  export INIT_CWD="$PWD"
  unset DOORKEEP_SERVER_CWD npm_config_script_shell
fi
exec /bin/sh "$@"
"""


@dataclass(frozen=True)
class Startup:
    argv: list[str]
    env: dict[str, str]
    directory: Path


def plan_startup(name: str, server: Server, directory: Path, settings: Settings) -> Startup:
    """Raises `ServerError` if the program would come from a `directory` that the user has not accepted."""
    startup = _build_startup(server, directory)
    layer = _find_external_layer(name, server, settings)
    if not layer or _is_accepted(server, settings):
        return startup
    dependency = _find_dependency(name, server, startup, layer)
    if dependency and directories.is_user_config_path(layer.path):
        trust_argv = ["doorkeep", "trust", name]
        if settings.config_path:
            trust_argv += ["--config", str(layer.path)]
        command = shlex.join(trust_argv)
        masked_dependency = to_single_line(settings.secrets.mask_text(dependency), 200)
        raise ServerError(
            f"`{masked_dependency}` can run code from {directory}, which you have not accepted. "
            f"Accept this directory with `{command}`, or give the server an absolute `cwd` ({server.origin})"
        )
    return _disable_directory_search(startup, can_redirect_npx=not dependency)


def find_unaccepted_dependency(name: str, settings: Settings) -> str | None:
    """Return the argument or variable that blocks the server `name` until `accept_directory` is called, or None."""
    server = settings.servers[name]
    layer = _find_external_layer(name, server, settings)
    if not layer or not directories.is_user_config_path(layer.path) or _is_accepted(server, settings):
        return None
    startup = _build_startup(server, describe_launch(server, settings).directory)
    return _find_dependency(name, server, startup, layer)


def accept_directory(server: Server, settings: Settings) -> None:
    path = _get_acceptance_path(server, settings)
    _write_state_file(path, os.fsencode(describe_launch(server, settings).directory) + b"\n", 0o600)


def _is_accepted(server: Server, settings: Settings) -> bool:
    return directories.stat_if_present(_get_acceptance_path(server, settings)) is not None


def _get_acceptance_path(server: Server, settings: Settings) -> Path:
    launch = describe_launch(server, settings)
    digest = compute_digest([str(launch.directory), launch.identity])
    return directories.get_state_directory() / "accepted-directories" / digest


def _build_startup(server: Server, directory: Path) -> Startup:
    return Startup([server.command or "", *server.args], get_safe_environment() | server.env, directory)


def _find_external_layer(name: str, server: Server, settings: Settings) -> Layer | None:
    """Return the layer that defines `server`, or None if its path or `server.cwd` implies consent to the directory."""
    layer = next((layer for layer in reversed(settings.layers) if name in layer.config.servers), None)
    if not layer or not server.command:
        return None
    if directories.is_user_config_path(layer.path):
        has_fixed_directory = os.path.isabs(os.path.expanduser(server.cwd or "")) and not _find_pwd(name, layer)
        return None if has_fixed_directory else layer
    return None if server.cwd or layer.path.is_relative_to(settings.cwd) else layer


def _find_pwd(name: str, layer: Layer) -> str | None:
    """Return the value of `${PWD}` if the server `name` uses it. Such a path depends on the working directory."""
    for use in layer.variable_uses:
        if use.name == "PWD" and use.location[:2] == ("servers", name):
            return use.value
    return None


def _find_dependency(name: str, server: Server, startup: Startup, layer: Layer) -> str | None:
    argv = startup.argv
    env = startup.env
    if pwd := _find_pwd(name, layer):
        argv = [argument.replace(pwd, ".") for argument in argv]
        env = env | {variable: value.replace(pwd, ".") for variable, value in server.env.items()}
    env = _remove_relative_path_entries(env)
    if dependency := find_directory_dependency(argv, env, startup.directory):
        return dependency
    for command in list_commands(argv, env)[1:]:
        # `python -E` and `env -i` discard PYTHONSAFEPATH.
        if find_python_search(command) and {"-E", "-i"} & set(command):
            return shlex.join(command)
    if not find_project_files(startup.directory, _NPM_PROJECT_FILES):
        return None
    executable = Path(shutil.which(argv[0], path=env.get("PATH")) or "")
    if ".volta" in executable.parts and find_npx(argv) is None:
        return argv[0]  # Volta's shim prefers the project's node_modules.
    if _uses_npx(startup) and (server.sandbox or sys.platform == "win32" or not _is_plain_npx(argv)):
        return "npx"
    return None


def _uses_npx(startup: Startup) -> bool:
    commands = list_commands(startup.argv, startup.env)
    return any(find_npx(command) is not None for command in commands)


def _is_plain_npx(argv: list[str]) -> bool:
    """Whether nothing that runs before npx reads the current directory or clears the environment."""
    for index, argument in enumerate(argv):
        name = get_program_name(argument)
        if SHELL.fullmatch(name) and argv[index + 1 : -1] in (["-c"], ["-lc"]):
            return not re.search(r"[$`;&|<>()*?\[\n]", argv[-1]) and _is_plain_npx(argv[-1].split())
        if name not in ("env", "exec", "nohup", "nice") and not re.match(r"\w+=", argument):
            return name == "npx"
    return False


def _remove_relative_path_entries(env: dict[str, str]) -> dict[str, str]:
    entries = filter(os.path.isabs, env.get("PATH", "").split(os.pathsep))
    return env | {"PATH": os.pathsep.join(entries) or os.defpath}


def _disable_directory_search(startup: Startup, *, can_redirect_npx: bool) -> Startup:
    argv = list(startup.argv)
    env = _remove_relative_path_entries(startup.env)
    if sys.platform == "win32":
        env["NoDefaultCurrentDirectoryInExePath"] = "1"
    # -P is not inherited, so it does not affect the server's child processes. It cannot be added to a shell script.
    for index in reversed(find_python_search(argv)):
        argv.insert(index + 1, "-P")
    shell_commands = list_commands(argv, env)[1:]
    if any(find_python_search(command) or "-m" in command for command in shell_commands):
        env["PYTHONSAFEPATH"] = "1"
    startup = Startup(argv, env, startup.directory)
    if can_redirect_npx and find_project_files(startup.directory, _NPM_PROJECT_FILES) and _uses_npx(startup):
        shell_path = directories.get_state_directory() / "npx-shell"
        _write_state_file(shell_path, _NPX_SHELL, 0o700)
        redirection_env = {"npm_config_script_shell": str(shell_path), "DOORKEEP_SERVER_CWD": str(startup.directory)}
        return replace(startup, env=env | redirection_env, directory=Path("/"))
    return startup


def _write_state_file(path: Path, data: bytes, mode: int) -> None:
    try:
        directories.get_state_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, data)
        path.chmod(mode)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
