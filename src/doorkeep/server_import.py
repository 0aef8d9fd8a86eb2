"""Copies the server entries of another MCP host's configuration into a `ConfigEditor`."""

import shlex
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from doorkeep.config import directories
from doorkeep.config.dialects import (
    DIALECTS,
    PASTED_SERVERS_KEY,
    ImportedServers,
    detect_dialect,
    find_workspace,
    read_foreign_servers,
)
from doorkeep.config.editing import ConfigEditor
from doorkeep.config.entries import ServerEntry, bind_to_directory, extract_secrets
from doorkeep.config.layer import build_layer
from doorkeep.config.reading import Document, parse_document
from doorkeep.errors import UsageError

type ImportOutcome = Literal["added", "exists", "declined", "invalid"]
type ConfirmImport = Callable[[str, ServerEntry], bool]


@dataclass(frozen=True)
class ServerImport:
    name: str
    outcome: ImportOutcome
    entry: ServerEntry = field(default_factory=dict)  # The entry that was added.
    warnings: list[str] = field(default_factory=list)
    error_message: str | None = None  # Set if `outcome` is `invalid`.

    def describe_launch(self) -> str:
        """Return the URL or the command line of `entry`, with its secrets replaced by variables."""
        entry = deepcopy(self.entry)
        extract_secrets(self.name, entry)
        return entry.get("url") or shlex.join(map(str, [entry["command"], *entry.get("args", ())]))


@dataclass(frozen=True)
class ImportResult:
    servers: list[ServerImport]
    warnings: list[str]  # Those that belong to no item of `servers`.

    @property
    def added_names(self) -> list[str]:
        return [server.name for server in self.servers if server.outcome == "added"]


def parse_server_snippet(text: str, path: Path) -> Document:
    """Parse JSON from a server's README: a whole file, its members without braces, or only the server entries."""
    if text.lstrip().startswith('"'):
        text = f"{{{text}\n}}"
    document = parse_document(text, path, ".json")
    values = document.data.values() if isinstance(document.data, dict) else ()
    has_top_level_entries = any(isinstance(value, dict) and value.keys() & {"command", "url"} for value in values)
    return replace(document, data={PASTED_SERVERS_KEY: document.data}) if has_top_level_entries else document


def import_servers(editor: ConfigEditor, document: Document, *, confirm: ConfirmImport | None = None) -> ImportResult:
    """Add the servers of `document` to `editor` as untrusted. The caller saves `editor`.

    `confirm` receives the name and entry of each new, valid server, and returns whether to add it.
    """
    source = _read_servers(document)
    servers = []
    for name in source.servers:
        try:
            servers.append(_prepare_import(name, source, document, editor, confirm))
        except UsageError as error:
            servers.append(ServerImport(name, "invalid", error_message=str(error)))
    editor.add_servers({server.name: server.entry for server in servers if server.outcome == "added"})

    warnings: list[str] = []
    for name, notes in source.notes.items():
        if name not in source.servers:
            warnings += notes
    return ImportResult(servers, warnings)


def _read_servers(document: Document) -> ImportedServers:
    dialect = detect_dialect(document)
    if not dialect and isinstance(document.data, dict) and "servers" in document.data:
        dialect = next(candidate for candidate in DIALECTS if candidate.root == ("servers",))
    if dialect:
        source = read_foreign_servers(document, dialect, directories.get_working_directory())
        if source.servers or source.notes:
            return source
    root_keys = dict.fromkeys(".".join(map(str, candidate.root)) for candidate in DIALECTS)
    raise UsageError(f"{document.path} has no servers under any of the keys {', '.join(root_keys)}.")


def _prepare_import(
    name: str, source: ImportedServers, document: Document, editor: ConfigEditor, confirm: ConfirmImport | None
) -> ServerImport:
    """Raise `UsageError` if the entry of `name` is invalid."""
    if editor.has_server(name):
        return ServerImport(name, "exists")
    entry = source.servers[name]
    entry_document = replace(document, data={"servers": {name: entry}}, source_locations=source.locations)
    build_layer(entry_document, dotenv={}, allow_unset=True)  # Validates the entry.
    if confirm and not confirm(name, entry):
        return ServerImport(name, "declined")

    # Claude Code stores each directory's servers under the key `projects` of its user-level file.
    is_directory_scoped = source.locations["servers", name][0] == "projects"
    workspace = directories.get_working_directory() if is_directory_scoped else find_workspace(document.path)
    entry, warnings = _adapt_entry(name, deepcopy(entry), workspace, editor.path)
    return ServerImport(name, "added", entry, [*source.notes.get(name, ()), *warnings])


def _adapt_entry(
    name: str, entry: ServerEntry, workspace: Path | None, destination: Path
) -> tuple[ServerEntry, list[str]]:
    """Return `entry` as it must be written to `destination`, and a warning for each change."""
    warnings = []
    is_user_config = directories.is_user_config_path(destination)
    if not is_user_config:
        for variable, location in extract_secrets(name, entry).items():
            warnings.append(
                f"{name}: `{location}` may be a secret, and is not copied. Set {variable} to its full value."
            )
    if workspace and "command" in entry and (is_user_config or destination.parent != workspace):
        entry = bind_to_directory(entry, workspace)
        warnings.append(f"{name} belongs to a project, so it always starts in {entry['cwd']} (`cwd`).")

    layer = build_layer(Document(destination, {"servers": {name: entry}}), allow_unset=True)
    if layer.unset_variables and entry.get("enabled", True):
        entry["enabled"] = False  # An enabled server with an unset variable would make every command fail.
        variables = ", ".join(dict.fromkeys(layer.unset_variables))
        warnings.append(
            f"{name} needs {variables}, in the environment or in {destination.parent / '.env'}. "
            "Then remove its `enabled: false`."
        )
    return entry, warnings
