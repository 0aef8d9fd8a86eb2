"""Isolates an eval from the user's grants, and a replay from the servers."""

from dataclasses import replace
from pathlib import Path

from doorkeep.calls import Tool
from doorkeep.config.schema import PYTHON_SERVER
from doorkeep.config.servers import Server
from doorkeep.config.settings import Settings
from doorkeep.evals.cases import RecordedTool
from doorkeep.invocation import CallLostError, Invocation, ToolOutput, ToolSource
from doorkeep.messages import JSONObject
from doorkeep.trust.grants import Grant
from doorkeep.trust.store import TrustStore


class IsolatedTrustStore(TrustStore):
    """Reads the user's consents and pins, but ignores their grants. New pins are stored in memory only."""

    async def save_pins(self) -> None:
        pass

    def list_grants(self) -> list[Grant]:
        return []

    def list_server_grants(self, project: Path, server: str) -> list[Grant]:
        return []


def build_replay_settings(settings: Settings) -> Settings:
    """Represent Python tools as a trusted server, and disable pins, because a replay starts no server."""
    servers = {PYTHON_SERVER: Server(command=PYTHON_SERVER, trust="trusted")} | settings.servers
    servers = {name: server.model_copy(update={"pins": False}) for name, server in servers.items()}
    return replace(settings, config=settings.config.model_copy(update={"servers": servers}))


class RecordedServer(ToolSource):
    """Replaces a server with its recorded tool definitions and results."""

    def __init__(self, server: Server, tools: dict[str, RecordedTool]) -> None:
        self._definitions = {
            name: tool.definition
            for name, tool in tools.items()
            if server.read_only is not True or Tool("", name, tool.definition).has_hint("readOnlyHint")
        }
        self._results = {name: list(tool.results) for name, tool in tools.items()}

    def list_tools(self) -> dict[str, JSONObject]:
        return self._definitions

    async def call_tool(self, name: str, invocation: Invocation) -> ToolOutput:
        unused_results = self._results[name]
        result = next((candidate for candidate in unused_results if candidate.arguments == invocation.arguments), None)
        if result is None:
            return ToolOutput("The recording contains no result for this call.", is_error=True)
        unused_results.remove(result)
        if result.outcome == "unknown":
            raise CallLostError("the outcome was unknown when this call was recorded")
        return ToolOutput(result.text, is_error=result.outcome == "error")


def build_recorded_servers(settings: Settings, recording: dict[str, dict[str, RecordedTool]]) -> dict[str, ToolSource]:
    """Return a replacement for every configured server, including those that `recording` does not contain."""
    return {name: RecordedServer(server, recording.get(name, {})) for name, server in settings.servers.items()}
