"""Edits a configuration file in memory, validates the result, and replaces the file atomically."""

import os
from copy import deepcopy
from pathlib import Path
from typing import Any

lazy from filelock import FileLock

from doorkeep.config import directories, yaml_edit
from doorkeep.config.dialects import PASTED_SERVERS_KEY, detect_dialect
from doorkeep.config.layer import Layer, build_layer
from doorkeep.config.reading import Document, parse_document, read_text, remove_outer_braces
from doorkeep.config.servers import to_argument_string
from doorkeep.errors import UsageError
from doorkeep_servers.atomic_write import write_atomically

_DEFAULT_TEXT = """\
servers:
  files: {bundled: files}  # reads the working directory, and writes there with your approval
"""
_SERVER_SECTIONS = ("servers", PASTED_SERVERS_KEY)


class ConfigEditor:
    def __init__(self, path: Path, *, keep_default: bool = False) -> None:
        """With `keep_default`, a new file starts with the `files` server, which is the default without a file."""
        self.path = path
        self._original_text = self._read_file()
        self.is_new = self._original_text is None
        self._has_default_server = self.is_new and keep_default
        self._is_edited = False
        self._text = _DEFAULT_TEXT if self._has_default_server else remove_outer_braces(self._original_text or "")
        self.data: dict[str, Any] = self._parse_editable_document().data or {}
        if not _has_valid_sections(self.data):
            self.build_layer()  # This raises the validation error.

    @property
    def server_sections(self) -> dict[str, str]:
        """Maps each server name to the top-level key that contains its entry."""
        sections: dict[str, str] = {}
        for section in _SERVER_SECTIONS:
            sections |= dict.fromkeys(self.data.get(section) or (), section)
        return sections

    @property
    def has_changed(self) -> bool:
        return self._is_edited and self._text != self._original_text

    def has_server(self, name: str) -> bool:
        """The default server is not counted, because a user's server with the same `name` replaces it."""
        if self._has_default_server and name == "files":
            return False
        return any(name in (self.data.get(section) or ()) for section in _SERVER_SECTIONS)

    def create_if_missing(self) -> None:
        """Mark a new file as changed, so that it is written even if no value is set."""
        self._is_edited = True

    def set_value(self, keys: tuple[str, ...], value: object) -> None:
        if self._has_default_server and keys == ("servers", "files"):
            self._has_default_server = False
            self.remove_server("files")
        expected_data = deepcopy(self.data)
        parent = expected_data
        for key in keys[:-1]:
            parent[key] = parent.get(key) or {}
            parent = parent[key]
        parent[keys[-1]] = value
        self._apply_edit(yaml_edit.set_entry(self._text, keys, value), expected_data)

    def add_servers(self, entries: dict[str, Any]) -> None:
        """Equivalent to `set_value` for each of `entries`, but with a constant number of passes over the text."""
        if not entries:
            return
        # Only `set_value` replaces the default server.
        first_name = "files" if "files" in entries else next(iter(entries))
        self.set_value(("servers", first_name), entries[first_name])
        other_entries = {name: entry for name, entry in entries.items() if name != first_name}
        if other_entries:
            expected_data = self.data | {"servers": self.data["servers"] | other_entries}
            self._apply_edit(yaml_edit.append_entries(self._text, "servers", other_entries), expected_data)

    def remove_server(self, name: str) -> None:
        section = self.server_sections[name]
        expected_data = deepcopy(self.data)
        del expected_data[section][name]
        self._apply_edit(yaml_edit.remove_entry(self._text, (section, name)), expected_data)

    def build_layer(self, *, is_project: bool = False) -> Layer:
        return build_layer(self._parse_text(), is_project=is_project, allow_unset=True)

    def save_file(self) -> None:
        self.build_layer()
        target_path = Path(os.path.realpath(self.path))
        is_private = directories.is_user_config_path(self.path)
        try:
            target_path.parent.mkdir(mode=0o700 if is_private else 0o777, parents=True, exist_ok=True)
            directories.get_state_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(directories.get_state_directory() / "editing.lock", mode=0o600):
                if self._read_file() != self._original_text:
                    raise UsageError(f"{self.path} has changed since it was read, and was not overwritten. Retry.")
                _write_file(target_path, self._text.encode(), is_private=is_private)
        except OSError as error:
            raise UsageError(f"Cannot write {self.path}: {error.strerror}. The file is unchanged.") from None

    def _read_file(self) -> str | None:
        return read_text(self.path) if directories.stat_if_present(self.path) else None

    def _parse_text(self) -> Document:
        return parse_document(self._text, self.path)

    def _parse_editable_document(self) -> Document:
        if self.path.suffix.lower() not in (".json", ".jsonc", ".toml"):
            document = self._parse_text()
            dialect = detect_dialect(document)
            if not dialect or dialect.root == (PASTED_SERVERS_KEY,):
                return document
        raise UsageError(f"doorkeep edits only its own YAML files. `doorkeep servers import` copies from {self.path}.")

    def _apply_edit(self, text: str, expected_data: dict[str, Any]) -> None:
        """Accept the edited `text` only if it parses to `expected_data`."""
        try:
            data = parse_document(text, self.path).data or {}
        except UsageError:
            data = None
        if not isinstance(data, dict) or _normalize_data(data) != _normalize_data(expected_data):
            raise UsageError(
                f"{self.path} is unchanged: the edit would modify other entries, for example through a YAML anchor. "
                "Edit the file manually."
            )
        self._text = text
        self.data = data
        self._is_edited = True


def _has_valid_sections(data: object) -> bool:
    if not isinstance(data, dict):
        return False
    return all(isinstance(data.get(section) or {}, dict) for section in (*_SERVER_SECTIONS, "models"))


def _write_file(path: Path, data: bytes, *, is_private: bool) -> None:
    """A private file is never readable by others while it contains `data`."""
    if is_private and directories.stat_if_present(path):
        path.chmod(0o600)
    previous_umask = os.umask(0o077 if is_private else 0o022)
    try:
        write_atomically(path, data)
    finally:
        os.umask(previous_umask)


def _normalize_data(data: dict[str, Any]) -> dict[str, Any]:
    return {key: _stringify_scalars(value) for key, value in data.items() if value}


def _stringify_scalars(value: Any) -> Any:
    """Convert numbers and booleans to strings, as the YAML reader does under `args` and `env`."""
    if isinstance(value, dict):
        return {key: _stringify_scalars(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_stringify_scalars(item) for item in value]
    return to_argument_string(value)
