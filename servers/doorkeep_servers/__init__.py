"""The bundled MCP servers. Importing this package is cheap: a server's code is loaded when it is built."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy from mcp.server.lowlevel import Server

lazy from doorkeep_servers.files import build_tools as build_file_tools
lazy from doorkeep_servers.memory import build_tools as build_memory_tools
lazy from doorkeep_servers.shell import build_tools as build_shell_tools
lazy from doorkeep_servers.toolkit import Tool, create_mcp_server
lazy from doorkeep_servers.web import build_tools as build_web_tools

SERVER_NAMES = ("files", "shell", "web", "memory")
SESSION_META_KEY = "doorkeep/session"  # The key of the calling session's id in a request's `_meta`.
SELF_TIMED_TOOLS = ("run_command",)  # These enforce their `timeout` argument, so `tool_timeout` does not apply.


@dataclass(frozen=True)
class Options:
    root: Path
    protected: tuple[Path, ...] = ()  # These paths are never modified, and the directories among them are not read.
    read_only: bool = False  # Offer only the read-only tools.
    allow_secrets: bool = False  # files, shell: allow access to .env and key files.
    network: bool = False  # shell: allow network access.
    allow_private: bool = False  # web: allow loopback and private addresses.
    database: Path | None = None  # memory: the path of the SQLite database.
    mask_secrets: Callable[[str], str] = str  # Applied before output is truncated. It must preserve the line count.


def build_server(name: str, options: Options) -> Server[Any]:
    """Build the server `name` for `mcp.Client(server)` or a transport. Raises ValueError if it is unavailable."""
    return create_mcp_server(name, _build_tools(name, options))


def list_definitions(name: str, options: Options) -> dict[str, dict[str, Any]]:
    """Return the tool definitions of the server `name`, keyed by tool name, without importing the MCP SDK."""
    return {tool.name: tool.build_definition() for tool in _build_tools(name, options).values()}


def preview_call(name: str, options: Options, tool: str, arguments: dict[str, Any]) -> str | None:
    """Describe the effect of calling `tool`, for the approver. This has no side effects, but may block on disk I/O."""
    try:
        return _build_tools(name, options)[tool].preview_call(arguments)
    except Exception:  # The approval must be requested regardless. The call itself reports the error.
        return None


def snapshot_targets(name: str, options: Options, tool: str, arguments: dict[str, Any]) -> dict[str, str]:
    """Return the state of each file that the call would affect, by path. An approval is bound to this snapshot."""
    try:
        return _build_tools(name, options)[tool].snapshot_targets(arguments)
    except KeyError, ValueError:  # The tool or the server is unavailable, so the call affects nothing.
        return {}


def _build_tools(name: str, options: Options) -> dict[str, Tool]:

    match name:
        case "files":
            tools = build_file_tools(options)
        case "shell":
            tools = build_shell_tools(options)
        case "web":
            tools = build_web_tools(options)
        case "memory":
            tools = build_memory_tools(options)
        case _:
            raise ValueError(f"There is no bundled server named {name!r}. Choose one of: {', '.join(SERVER_NAMES)}.")
    return {tool.name: tool for tool in tools if tool.read_only or not options.read_only}
