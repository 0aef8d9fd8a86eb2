"""All the tools of a host, with the policy and the launch of each one's server."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

from doorkeep.calls import Reviewer, Tool
from doorkeep.config.launch import Launch, describe_launch
from doorkeep.config.schema import BUILTIN_TOOL_NAMES, HOST_SERVER, PYTHON_SERVER
from doorkeep.config.servers import Server
from doorkeep.config.settings import Settings
from doorkeep.errors import ServerError, UsageError
from doorkeep.invocation import ToolSource
from doorkeep.messages import JSONObject
from doorkeep.runtime.pin_monitor import PinMonitor
from doorkeep.runtime.server_manager import Notify, ServerManager
from doorkeep.text import compute_digest, format_suggestion, remove_invisible, to_single_line
from doorkeep.tools.catalog import Catalog, RegisteredTool
from doorkeep.tools.mcp.connection import Connection
from doorkeep.tools.mcp.server_cache import ServerSnapshot
from doorkeep.tools.mcp.server_tools import list_server_tools
from doorkeep.tools.python import PythonTool
from doorkeep.tools.search import ToolIndex
from doorkeep.trust.authorizer import CallDecision, Permissions, ResolvedCall, authorize_call
from doorkeep.trust.policy import Policy
from doorkeep.trust.store import TrustStore

type AllowPatterns = tuple[str, ...]


class ToolRegistry:
    """`tool_sources` replace the configured servers of the same names, which then have no connection."""

    def __init__(
        self,
        settings: Settings,
        servers: ServerManager,
        trust_store: TrustStore,
        python_tools: Sequence[PythonTool[..., object]] = (),
        tool_sources: Mapping[str, ToolSource] | None = None,
    ) -> None:
        self._settings = settings
        self._servers = servers
        self._trust_store = trust_store
        self.python_tools = {python_tool.tool.name: python_tool for python_tool in python_tools}

        in_process_entry = Server.model_construct(trust="trusted")
        entries = {HOST_SERVER: in_process_entry, PYTHON_SERVER: in_process_entry} | settings.servers
        self.launches = {name: self._get_launch(name) for name in entries}
        self.policies = {
            name: Policy(name, entry, self.launches[name].directory, settings.protected_paths)
            for name, entry in entries.items()
        }
        self.pins = PinMonitor(settings, self.launches, trust_store)
        self.warnings: dict[str, list[str]] = {}

        self._rule_errors: dict[str, list[str]] = {}
        self._snapshots: dict[str, ServerSnapshot] = {}
        self._tools_by_server = {PYTHON_SERVER: _register_python_tools(python_tools, settings)}
        for name, source in (tool_sources or {}).items():
            self._tools_by_server[name] = _register_source_tools(name, source)
        self._rebuild_catalog()

    # Synchronization with the servers

    async def load_tools(self, notify: Notify, *, needed_servers: Collection[str] | None = None) -> None:
        """Wait for the servers, register their tools, and report their failures and warnings to `notify`."""
        await self._servers.wait_for_servers(notify, needed_servers=needed_servers)
        self._recheck_changed_servers()  # `doorkeep trust` may have accepted them in another process.
        await self.refresh_tools()
        self._servers.check_required_servers()
        for name, connection in self._servers.connections.items():
            messages = [connection.failure] if connection.failure else self.warnings.get(name, [])
            for message in messages:
                notify(message)

    async def refresh_tools(self, needed_servers: Collection[str] = ()) -> None:
        await self._servers.refresh_listings(needed_servers)
        await self.sync_listings()

    async def sync_listings(self) -> None:
        """Register the received tool lists, and store the pins of servers that connected for the first time."""
        try:
            self.register_listings()
        finally:
            await self._trust_store.save_pins()

    def register_listings(self) -> None:
        """Register the tool lists that the connections have received. It sends no request."""
        updated_connections = [
            connection
            for name, connection in self._servers.connections.items()
            if connection.snapshot is not self._snapshots.get(name)
        ]
        for connection in updated_connections:
            self._register_listing(connection)
        if updated_connections:
            self._rebuild_catalog()
        if rule_errors := [error for errors in self._rule_errors.values() for error in errors]:
            raise UsageError("\n".join(rule_errors))

    async def review_changes(self, reviewer: Reviewer, requested_server: str | None = None) -> None:
        if self.pins.changes:
            await self.pins.review_changes(reviewer, requested_server)
            self._recheck_changed_servers()
            await self.sync_listings()

    # Looking up tools

    def require_tool(self, name: str) -> RegisteredTool:
        """The tool that a user means by SERVER.TOOL."""
        if registered_tool := self.catalog.resolve_name(name):
            return registered_tool
        for server in self._servers.connections:
            if name.startswith(f"{server}."):
                self.check_server_failure(server)
        hint = format_suggestion(name, (registered_tool.tool.label for registered_tool in self.catalog))
        raise UsageError(f"There is no tool '{to_single_line(name)}'.{hint} `doorkeep tools` lists them.")

    def check_server_failure(self, server: str) -> None:
        """Raise `ServerError` if the last start of `server` failed."""
        connection = self._servers.connections.get(server)
        if connection and connection.failure:
            raise ServerError(connection.failure)

    def get_offered_tools(self, allow: AllowPatterns) -> list[RegisteredTool]:
        """The tools that a model may be shown, in the configuration's order."""
        if allow not in self._offered_tools:
            self._offered_tools[allow] = [
                registered_tool for registered_tool in self.catalog if self._is_offered(registered_tool.tool, allow)
            ]
        return self._offered_tools[allow]

    def search_tools(self, query: str, allow: AllowPatterns, limit: int) -> list[RegisteredTool]:
        """The offered tools that best match `query`, best first."""
        if allow not in self._search_indexes:
            tools = [registered_tool.tool for registered_tool in self.get_offered_tools(allow)]
            self._search_indexes[allow] = ToolIndex(tools)
        matches = self._search_indexes[allow].search_tools(query, limit)
        return [
            registered_tool for tool in matches if (registered_tool := self.catalog.get_tool(tool.server, tool.name))
        ]

    def get_instructions(self) -> Iterator[tuple[str, str]]:
        """The accepted instructions of each trusted server, with its name."""
        for name, connection in self._servers.connections.items():
            snapshot = self._snapshots.get(name)
            if not snapshot or not snapshot.listing.instructions:
                continue
            if connection.server.is_trusted and not self.pins.has_changed_instructions(name):
                yield name, remove_invisible(snapshot.listing.instructions)

    # Inputs of the authorizer

    def resolve_call(self, tool: Tool, arguments: JSONObject) -> ResolvedCall:
        launch = self.launches.get(tool.server) or self._get_launch(tool.server)
        binding = compute_digest([str(self._settings.cwd), tool.server, launch.identity, tool.digest])
        return ResolvedCall(tool, arguments, launch, binding, self.pins.is_withheld(tool))

    def explain_call(
        self, tool: Tool, arguments: JSONObject, *, allow: AllowPatterns = (), typed_texts: Sequence[str] = ()
    ) -> CallDecision:
        """The decision that a call would get in a new session."""
        call = self.resolve_call(tool, self._settings.secrets.mask_json(arguments))
        grants = self._trust_store.list_server_grants(self._settings.cwd, tool.server)
        return authorize_call(call, [self.policies[tool.server]], Permissions(grants, allow, typed_texts))

    def _get_launch(self, server: str) -> Launch:
        if connection := self._servers.connections.get(server):
            return connection.launch
        if entry := self._settings.servers.get(server):
            return describe_launch(entry, self._settings)
        return Launch(self._settings.cwd, "", server)

    def _is_offered(self, tool: Tool, allow: AllowPatterns) -> bool:
        return not self.pins.is_withheld(tool) and not self.policies[tool.server].denies_every_call(tool, allow)

    def _recheck_changed_servers(self) -> None:
        for server in self.pins.changes:
            self._snapshots.pop(server, None)

    def _register_listing(self, connection: Connection) -> None:
        server, snapshot = connection.name, connection.snapshot
        assert snapshot
        self.pins.check_listing(server, snapshot.listing, is_initial=connection.is_initial_listing)

        registered_tools = []
        exclusions = list(connection.client.excluded_tools if connection.client else ())
        for tool, run_tool in list_server_tools(connection, snapshot):
            try:
                registered_tools.append(RegisteredTool.from_tool(tool, run_tool))
            except ValueError as error:
                exclusions.append(to_single_line(f"{tool.name} is excluded: its schema is not valid: {error}", 400))
        self._snapshots[server] = snapshot
        self._tools_by_server[server] = registered_tools

        tools = [registered_tool.tool for registered_tool in registered_tools]
        self.warnings[server] = [f"The tool {server}.{exclusion}." for exclusion in exclusions]
        self.warnings[server] += self.policies[server].find_rule_warnings(tools)
        self._rule_errors[server] = self.policies[server].find_rule_errors(tools)

    def _rebuild_catalog(self) -> None:
        self.catalog = Catalog(
            registered_tool for server in self.policies for registered_tool in self._tools_by_server.get(server, ())
        )
        self._search_indexes: dict[AllowPatterns, ToolIndex] = {}
        self._offered_tools: dict[AllowPatterns, list[RegisteredTool]] = {}


def _register_python_tools(python_tools: Sequence[PythonTool[..., object]], settings: Settings) -> list[RegisteredTool]:
    if python_tools and PYTHON_SERVER in settings.servers:
        raise UsageError(f"Python tools use the server name '{PYTHON_SERVER}'. Rename the server of that name.")
    registered_tools = [RegisteredTool.from_tool(python_tool.tool, python_tool.run) for python_tool in python_tools]
    used_names = set(BUILTIN_TOOL_NAMES)
    for registered_tool in registered_tools:
        name = registered_tool.spec.name
        if name in used_names:
            raise UsageError(f"The tool name '{name}' is already in use. Set another with @tool(name=...).")
        used_names.add(name)
    return registered_tools


def _register_source_tools(server: str, source: ToolSource) -> list[RegisteredTool]:
    try:
        return [
            RegisteredTool.from_tool(Tool(server, name, definition), partial(source.call_tool, name))
            for name, definition in source.list_tools().items()
        ]
    except ValueError as error:
        raise UsageError(f"A tool of {server} has a schema that is not valid: {error}") from None
