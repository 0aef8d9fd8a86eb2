"""Prepares a server entry for writing to a configuration file: absolute paths, and variables for secrets."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from doorkeep.config.foreign_variables import build_variable_name
from doorkeep.config.launch import PROJECT_RUNNER
from doorkeep.config.layer import VARIABLE_REFERENCE, list_argument_values, list_url_values
from doorkeep.config.program_lookup import find_python_search
from doorkeep.config.secrets import is_secret_name

type ServerEntry = dict[str, Any]

_TOKEN_LIKE = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{16}")
_CREDENTIAL_NAME = re.compile(r"(?i)(?<![a-z])(auth|pwd|dsn|credentials?)(?![a-z])")
_PATH_OR_DIGEST = re.compile(r"[/.~]|[A-Za-z]:\\|git\+|.*@sha256:")


@dataclass(frozen=True)
class _EntryField:
    container: Any
    key: str | int
    location: str  # A dotted path, such as `env.TOKEN` or `args.2`.
    value_name: str  # The variable, header or option that names the value, or "".


def make_paths_absolute(entry: ServerEntry, directory: Path) -> ServerEntry:
    """Resolve script paths against `directory`, so that `entry` never runs a same-named file in another directory."""
    if "command" not in entry:
        return entry
    if cwd := entry.get("cwd"):
        if cwd.startswith(("~", "$")):
            return entry
        return entry | {"cwd": os.path.abspath(directory / cwd)}
    entry = entry | {"command": _resolve_script_path(entry["command"], directory, path_characters="/")}
    if entry.get("args"):
        entry["args"] = [_resolve_script_path(argument, directory, path_characters="./") for argument in entry["args"]]
    return entry


def _resolve_script_path(argument: Any, directory: Path, path_characters: str) -> Any:
    """Make `argument` absolute if it contains one of `path_characters` and names a file in `directory`."""
    is_path = isinstance(argument, str) and any(character in argument for character in path_characters)
    if is_path and os.path.isfile(directory / argument):
        return os.path.abspath(directory / argument)
    return argument


def bind_to_directory(entry: ServerEntry, directory: Path) -> ServerEntry:
    """Apply `make_paths_absolute`, and set `cwd` so that the server starts in `directory` wherever doorkeep runs."""
    if "command" not in entry:
        return entry
    entry = make_paths_absolute(entry, directory)
    return entry | {"cwd": entry.get("cwd") or str(directory).replace("${", "$${")}


def needs_directory(entry: ServerEntry, directory: Path) -> bool:
    """Whether the command of `entry` runs a Python module in `directory`, or a task of the project there."""
    argv = [entry.get("command", ""), *entry.get("args", ())]
    for option, module_name in pairwise(argv):
        if option == "-m" and find_python_search(argv):
            package_name = module_name.partition(".")[0]
            if os.path.exists(directory / package_name) or os.path.exists(directory / f"{package_name}.py"):
                return True
    return bool(PROJECT_RUNNER.match(" ".join([*argv, ""])))


def extract_secrets(name: str, entry: ServerEntry) -> dict[str, str]:
    """Replace each possible secret in `entry` with a variable. Return a mapping from variable to location."""
    locations = {}
    for field in _iterate_fields(entry):
        if _may_contain_secret(field.value_name, str(field.container[field.key])):
            variable = _build_secret_variable_name(name, field.location)
            field.container[field.key] = f"${{{variable}}}"
            locations[variable] = field.location
    return locations


def _may_contain_secret(value_name: str, value: str) -> bool:
    literal = VARIABLE_REFERENCE.sub(lambda reference: reference[3] or "", value)
    named_values = [(value_name, literal), *list_url_values(literal), *list_argument_values([literal])]
    if any(_is_credential(*named_value) for named_value in named_values):
        return True
    return bool(_TOKEN_LIKE.search(literal)) and not _PATH_OR_DIGEST.match(literal)


def _build_secret_variable_name(server_name: str, location: str) -> str:
    variable = build_variable_name(server_name, location.removeprefix("env.").removeprefix("headers."))
    if variable[0].isdigit():
        variable = f"_{variable}"
    if not is_secret_name(variable):
        variable += "_SECRET"
    return variable


def _is_credential(name: str, value: str) -> bool:
    if value.strip().lower() in ("", "bearer", "basic", "token", "true", "false"):
        return False
    return bool(is_secret_name(name) or _CREDENTIAL_NAME.search(name))


def _iterate_fields(entry: ServerEntry) -> Iterator[_EntryField]:
    for section in ("env", "headers"):
        for key in entry.get(section, ()):
            yield _EntryField(entry[section], key, f"{section}.{key}", key)
    args = list(map(str, entry.get("args", ())))
    for index, (previous_argument, argument) in enumerate(pairwise(["", *args])):
        is_option_value = re.fullmatch(r"--[\w-]+", previous_argument) and not argument.startswith("-")
        option = previous_argument if is_option_value else ""
        yield _EntryField(entry["args"], index, f"args.{index + 1}", option)
    if "url" in entry:
        yield _EntryField(entry, "url", "url", "")
    if "client_secret" in entry.get("oauth", ()):
        yield _EntryField(entry["oauth"], "client_secret", "oauth.client_secret", "secret")
