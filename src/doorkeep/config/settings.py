"""Finds the configuration files and merges them into the settings of one host."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from doorkeep.config import directories
from doorkeep.config.directories import resolve_path as resolve_path
from doorkeep.config.layer import Layer, build_layer, collect_secrets
from doorkeep.config.overlay import ProjectLayer, list_loosenings, overlay_config
from doorkeep.config.reading import Document, read_config
from doorkeep.config.schema import Config
from doorkeep.config.secrets import Secrets
from doorkeep.config.servers import Server

type ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None


@dataclass(frozen=True)
class Settings:
    config: Config
    cwd: Path
    config_path: Path | None  # The value of --config.
    layers: Sequence[Layer]
    variables: Mapping[str, str] = field(repr=False)  # Provider API keys and LLM_* variables.
    secrets: Secrets = field(repr=False)
    locks: Mapping[str, Path]  # The lock file path for each server name.

    @property
    def servers(self) -> dict[str, Server]:
        return {name: server for name, server in self.config.servers.items() if server.enabled}

    @property
    def notes(self) -> list[str]:
        """Messages for the user about ignored keys and lines in the configuration files."""
        notes: list[str] = []
        for layer in self.layers:
            notes += layer.notes
        for layer in self.layers:
            for name, server in layer.config.servers.items():
                if not server.pins and name in self.locks:
                    reason = f"{name} is checked against {self.locks[name]}"
                    notes.append(f"{server.origin}: `pins: off` has no effect, since {reason}.")
        return notes

    @property
    def protected_paths(self) -> tuple[Path, ...]:
        """The paths that no tool may write, because they determine which programs the host runs and trusts."""
        config_paths = [
            directories.get_user_config_path(),
            self.cwd / directories.CONFIG_FILE_NAME,
            *(layer.path for layer in self.layers),
        ]
        dotenv_paths = [path.parent / ".env" for path in config_paths]
        paths = [*config_paths, *dotenv_paths, *self.locks.values(), directories.get_state_directory()]
        return tuple(dict.fromkeys(paths))


def load_settings(source: ConfigSource = None, cwd: Path | None = None, *, allow_unset: bool = False) -> Settings:
    """Loading starts no program. The host requests consent for a project's file before it uses the result."""
    cwd = directories.get_working_directory(cwd)
    config_path = None
    if isinstance(source, Mapping):
        # A mapping implies no consent to the working directory's `.env`, so that file is not used for variables.
        layers = [build_layer(Document(cwd / "<config>", dict(source)), dotenv={}, allow_unset=allow_unset)]
    elif source is None:
        layers = _discover_layers(cwd, allow_unset)
    else:
        config_path = directories.require_utf8_path(resolve_path(cwd, os.fspath(source)))
        layers = [build_layer(read_config(config_path), allow_unset=allow_unset)]

    variables: dict[str, str] = {}
    for layer in layers:
        variables |= get_model_variables(layer)
    variables |= {name: value for name, value in os.environ.items() if _is_model_variable(name)}
    secrets = collect_secrets(layers, variables, cwd)
    config = Config() if layers else Config(servers={"files": Server(bundled="files")})
    locks: dict[str, Path] = {}
    for layer in layers:
        config = overlay_config(config, layer.config, cwd)
        if layer.config.lock:
            locks |= dict.fromkeys(layer.config.servers, resolve_path(cwd, layer.config.lock))
    locked_servers = {name: config.servers[name].model_copy(update={"pins": True}) for name in locks}
    config = config.model_copy(update={"servers": config.servers | locked_servers})
    return Settings(config, cwd, config_path, layers, variables, secrets, locks)


def get_model_variables(layer: Layer) -> dict[str, str]:
    """Return the `.env` variables that configure models implicitly. A project's `.env` supplies only API keys."""
    return {
        name: value
        for name, value in layer.dotenv.items()
        if _is_model_variable(name) and (name.endswith("_API_KEY") or not layer.is_project)
    }


def _is_model_variable(name: str) -> bool:
    return name.startswith("LLM_") or name.endswith("_API_KEY")


def _discover_layers(cwd: Path, allow_unset: bool) -> list[Layer]:
    layers = []
    user_path = directories.get_user_config_path()
    if directories.stat_if_present(user_path):
        layers.append(build_layer(read_config(user_path), allow_unset=allow_unset))
    project_path = cwd / directories.CONFIG_FILE_NAME
    if directories.is_regular_file(project_path) and not directories.is_user_config_path(project_path):
        layer = build_layer(read_config(project_path), is_project=True, allow_unset=allow_unset)
        user_config = layers[0].config if layers else Config()
        loosenings = list_loosenings(user_config, layer.config, cwd)
        layers.append(ProjectLayer(**vars(layer), loosenings=tuple(loosenings)))
    return layers
