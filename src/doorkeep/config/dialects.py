"""The configuration formats of other hosts: detecting the format of a file, and reading its servers."""

import stat
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import platformdirs

from doorkeep.config.foreign_entry import EntryConverter, ensure_list
from doorkeep.config.foreign_entry import split_command as split_command
from doorkeep.config.foreign_variables import VariableConverter, VariableSyntax
from doorkeep.config.reading import Document, Location
from doorkeep.config.schema import Config
from doorkeep.errors import UsageError
from doorkeep.filesystem import stat_or_none
from doorkeep.text import to_single_line

PASTED_SERVERS_KEY = "mcpServers"


@dataclass(frozen=True)
class Dialect:
    host: str
    root: Location
    # The prefix selects the base directory: the home directory (~), the application settings (@) or the project (.).
    files: tuple[str, ...]
    variable_syntax: VariableSyntax = "braces"
    marker_keys: tuple[str, ...] = ()  # Entry keys that identify the dialect, regardless of the file's path.

    def resolve_paths(self, project_directory: Path) -> Iterator[Path]:
        base_directories = {"~": Path.home(), "@": platformdirs.user_config_path(roaming=True), ".": project_directory}
        return (base_directories[file[0]] / file[2:] for file in self.files)

    def matches_document(self, document: Document) -> bool:
        for entry in _get_mapping(document.data, self.root).values():
            if isinstance(entry, dict) and any(key in entry for key in self.marker_keys):
                return True
        return any(document.path.match(file[2:]) for file in self.files)


_CLINE_FILE = "@/Code/User/globalStorage/saoudrizwan.claude-dev/settings/cline_mcp_settings.json"
_OPENCODE_FILES = ("~/.config/opencode/opencode.json", "~/.config/opencode/opencode.jsonc", "./opencode.json")

DIALECTS = (
    Dialect("Claude Desktop", (PASTED_SERVERS_KEY,), ("@/Claude/claude_desktop_config.json",)),
    Dialect("Claude Code", (PASTED_SERVERS_KEY,), ("~/.claude.json", "./.mcp.json")),
    Dialect("Cursor", (PASTED_SERVERS_KEY,), ("~/.cursor/mcp.json", "./.cursor/mcp.json")),
    Dialect("Cline", (PASTED_SERVERS_KEY,), (_CLINE_FILE,)),
    Dialect("Windsurf", (PASTED_SERVERS_KEY,), ("~/.codeium/windsurf/mcp_config.json",)),
    Dialect(
        "Gemini CLI",
        (PASTED_SERVERS_KEY,),
        ("~/.gemini/settings.json", "./.gemini/settings.json"),
        "bare",
        ("httpUrl", "includeTools", "excludeTools"),
    ),
    Dialect("Codex", ("mcp_servers",), ("~/.codex/config.toml", "./.codex/config.toml"), "none"),
    Dialect(
        "VS Code",
        ("servers",),
        ("@/Code/User/mcp.json", "./.vscode/mcp.json"),
        marker_keys=("type", "envFile", "sandboxEnabled"),
    ),
    Dialect("Zed", ("context_servers",), ("~/.config/zed/settings.json",)),
    Dialect("opencode", ("mcp", "servers"), (), "opencode"),
    Dialect("opencode", ("mcp",), _OPENCODE_FILES, "opencode"),
    Dialect("goose", ("extensions",), ("~/.config/goose/config.yaml",), "none"),
)

_RESTRICTION_KEYS = ("permissions", "permission", "tools", "excludeTools", "agent")  # At the top level of a file.
_PROJECT_CONFIG_DIRECTORIES = (".vscode", ".cursor", ".gemini", ".codex")


@dataclass
class ImportedServers:
    """The servers of one file. No entry is trusted or has an `allow` rule."""

    servers: dict[str, dict[str, Any]] = field(default_factory=dict)
    locations: dict[Location, Location] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)  # The key is a server name, or "" for the whole file.

    def add_note(self, document: Document, location: Location, server_name: str, message: str) -> None:
        note = f"{document.format_location(location)}: {to_single_line(message)}"
        self.notes.setdefault(server_name, []).append(note)


def convert_to_native(document: Document) -> tuple[Document, list[str]]:
    """Convert another host's file, or a pasted `mcpServers` block. Also return a note for each dropped key."""
    dialect = detect_dialect(document)
    if not dialect:
        return document, []
    imported = read_foreign_servers(document, dialect)
    native_data = {}
    if _is_native_document(document, dialect):
        native_data = {key: value for key, value in document.data.items() if key != PASTED_SERVERS_KEY}
    servers = native_data.get("servers") or {}
    if isinstance(servers, dict):
        if duplicate_names := servers.keys() & imported.servers.keys():
            name = duplicate_names.pop()
            origin = document.format_location((PASTED_SERVERS_KEY, name))
            raise UsageError(f"{origin}: the server '{name}' is also defined under `servers`. Remove one definition.")
        servers = servers | imported.servers
    notes: list[str] = []
    for server_notes in imported.notes.values():
        notes += server_notes
    return replace(document, data=native_data | {"servers": servers}, source_locations=imported.locations), notes


def detect_dialect(document: Document) -> Dialect | None:
    """Return None if `document` uses only doorkeep's format."""
    data = document.data
    if not isinstance(data, dict):
        return None
    if PASTED_SERVERS_KEY in data:
        for dialect in DIALECTS:
            if dialect.root == (PASTED_SERVERS_KEY,) and dialect.matches_document(document):
                return dialect
        return DIALECTS[0]
    for dialect in DIALECTS:
        if dialect.host == "Claude Code" and "projects" in data and dialect.matches_document(document):
            return dialect
        if dialect.root == ("servers",):  # doorkeep uses the same key.
            if document.text and "models" not in data and ("inputs" in data or dialect.matches_document(document)):
                return dialect
        elif _get_mapping(data, dialect.root) and (document.text or dialect.host == "goose"):
            return dialect
    return None


def read_foreign_servers(document: Document, dialect: Dialect, project: Path | None = None) -> ImportedServers:
    """The servers that Claude Code's file defines for the directory `project` are included."""
    data = document.data
    if not isinstance(data.get(PASTED_SERVERS_KEY) or {}, dict):
        origin = document.format_location((PASTED_SERVERS_KEY,))
        raise UsageError(f"{origin}: {PASTED_SERVERS_KEY} should be a mapping from server names to entries.")
    imported = ImportedServers()
    project_location = ("projects", str(project))
    inputs = ensure_list(data.get("inputs"))
    variable_converter = VariableConverter(dialect.variable_syntax, inputs, partial(find_workspace, document.path))
    for root in (dialect.root, (*project_location, PASTED_SERVERS_KEY)):
        for name, source_entry in _get_mapping(data, root).items():
            location = (*root, name)
            converter = EntryConverter(variable_converter)
            entry = converter.convert_entry(source_entry) if isinstance(source_entry, dict) else {}
            if not entry.keys() & {"command", "url"}:
                imported.add_note(document, location, name, f"{name} is skipped: it has no command and no url.")
                continue
            if _is_server_disabled(name, data, dialect, project_location):
                entry["enabled"] = False
            imported.servers[name] = entry
            imported.locations["servers", name] = location
            for key, message in converter.notes:
                imported.add_note(document, (*location, key), name, f"{name}: {message}")
    if not _is_native_document(document, dialect):
        _report_ignored_keys(imported, document, dialect, project)
    return imported


def _is_server_disabled(name: str, data: Any, dialect: Dialect, project_location: Location) -> bool:
    """Whether a list outside the entry of the server `name` disables it."""
    server_filters = _get_mapping(data, ("mcp",)) if dialect.root == (PASTED_SERVERS_KEY,) else {}
    project_settings = _get_mapping(data, project_location)
    return (
        name in ensure_list(server_filters.get("excluded"))
        or name in ensure_list(project_settings.get("disabledMcpServers"))
        or name not in ensure_list(server_filters.get("allowed", name))
    )


def _report_ignored_keys(imported: ImportedServers, document: Document, dialect: Dialect, project: Path | None) -> None:
    for key in _RESTRICTION_KEYS:
        if document.data.get(key):
            imported.add_note(document, (key,), "", f"`{key}` is not read. If it restricts tools, write `deny` rules.")
    ignored_keys = [key for key in Config.model_fields if key in document.data and key != dialect.root[0]]
    if ignored_keys and not project:
        message = f"only the servers are read from this file, not {', '.join(ignored_keys)}."
        imported.add_note(document, dialect.root, "", message)


def _is_native_document(document: Document, dialect: Dialect) -> bool:
    """Whether `document` is a doorkeep file that contains a pasted `mcpServers` block."""
    if dialect.root != (PASTED_SERVERS_KEY,):
        return False
    if not document.text:  # The file is YAML.
        return True
    other_keys = document.data.keys() - {PASTED_SERVERS_KEY}
    return other_keys <= Config.model_fields.keys() and dialect.variable_syntax != "bare"


def _get_mapping(data: Any, location: Location) -> dict[str, Any]:
    """Return the mapping at `location` in `data`, or an empty one if there is none."""
    for key in location:
        data = data.get(key) if isinstance(data, dict) else None
    return data if isinstance(data, dict) else {}


def find_foreign_configs(project: Path) -> dict[Path, str]:
    """Map the path of each configuration file of another host to that host's name.

    An inaccessible path is included, so that the attempt to read it reports the cause.
    """
    host_names = {}
    for dialect in DIALECTS:
        for path in dialect.resolve_paths(project):
            try:
                status = stat_or_none(path)
                is_candidate = status is not None and stat.S_ISREG(status.st_mode)
            except OSError:
                is_candidate = True
            if is_candidate:
                host_names[path] = dialect.host
    return host_names


def find_workspace(path: Path) -> Path | None:
    """Return the project directory of another host's file at `path`, or None if it is not a project-level file."""
    directory = path.parent
    if directory.name in _PROJECT_CONFIG_DIRECTORIES:
        directory = directory.parent
    is_project_file = _is_known_config_path(path, ".", directory)
    is_user_file = _is_known_config_path(path, "~", Path.home())
    return directory if is_project_file and not is_user_file else None


def _is_known_config_path(path: Path, prefix: str, base_directory: Path) -> bool:
    for dialect in DIALECTS:
        if any(file[0] == prefix and path == base_directory / file[2:] for file in dialect.files):
            return True
    return False
