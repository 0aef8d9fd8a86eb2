"""Selects the server tools that the model is shown: all while they fit, else those that a search has loaded."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import groupby

from doorkeep.agent.active_model import ActiveModel
from doorkeep.journal.entries import LoadedToolsEntry
from doorkeep.journal.session import Session
from doorkeep.messages import CHARACTERS_PER_TOKEN
from doorkeep.runtime.run_config import RunConfig
from doorkeep.runtime.tool_registry import ToolRegistry
from doorkeep.tools.catalog import RegisteredTool

ASSUMED_CONTEXT_WINDOW = 128_000  # In tokens, for a model whose window is not known.
_BUILTIN_TOOL_COUNT = 3
_MAX_LOADED_PER_SEARCH = 5
_MAX_INDEX_SIZE = 16_000
_MAX_LOADED_SIZE_PER_SEARCH = 14_000


@dataclass(frozen=True)
class _Partition:
    always_loaded: list[RegisteredTool]
    searchable: set[RegisteredTool]
    search_index: str | None  # None if all the tools are shown.


class ToolSelection:
    def __init__(
        self, session: Session, registry: ToolRegistry, run_config: RunConfig, active_model: ActiveModel
    ) -> None:
        self._session = session
        self._registry = registry
        self._run_config = run_config
        self._active_model = active_model
        self._partition_inputs: tuple[object, ...] = ()
        self._partition = _Partition([], set(), None)

    @property
    def max_tools(self) -> int | None:
        model = self._active_model.model
        return model.max_tools if model else None

    def get_offered_tools(self) -> list[RegisteredTool]:
        return self._registry.get_offered_tools(self._run_config.setup.allow)

    def get_search_index(self) -> str | None:
        """The servers and their tools' names, or None if tool search is not in use."""
        return self._get_partition().search_index

    def get_selected_tools(self) -> list[RegisteredTool]:
        partition = self._get_partition()
        if partition.search_index is None:
            return self.get_offered_tools()
        return [*partition.always_loaded, *self._get_loaded_tools()]

    def resolve_tool(self, name: str) -> RegisteredTool | None:
        return self._registry.catalog.resolve_name(name)

    def search_tools(self, query: str, limit: int) -> list[RegisteredTool]:
        return self._registry.search_tools(query, self._run_config.setup.allow, limit)

    def find_best_tools(self, query: str) -> list[RegisteredTool]:
        """The best matches that fit the size budget of one search. The first is always included."""
        size_budget = min(self._window_size // 10, _MAX_LOADED_SIZE_PER_SEARCH)
        best_tools: list[RegisteredTool] = []
        for registered_tool in self.search_tools(query, _MAX_LOADED_PER_SEARCH):
            if not best_tools or registered_tool.size <= size_budget:
                best_tools.append(registered_tool)
                size_budget -= registered_tool.size
        return best_tools

    async def preload_tools(self) -> None:
        """Before a step, load the best matches for a new task, or the tools that were called without being loaded."""
        if self.get_search_index() is None:
            return
        state = self._session.run
        if not state.step_count:
            await self.load_tools(self.find_best_tools(state.task))
            return
        loaded_tools = self._get_loaded_tools()
        called_tools = [self.resolve_tool(call_state.use.name) for call_state in state.reply_calls.values()]
        await self.load_tools(tool for tool in called_tools if tool and tool not in loaded_tools)

    async def load_tools(self, requested_tools: Iterable[RegisteredTool]) -> None:
        """Loaded tools keep their order. Above `max_tools` or a quarter of the window, the oldest are unloaded."""
        partition, previous_tools = self._get_partition(), self._get_loaded_tools()
        new_tools = [tool for tool in dict.fromkeys(requested_tools) if tool in partition.searchable]
        newest_first = list(dict.fromkeys([*new_tools, *reversed(previous_tools)]))
        if self.max_tools:
            free_slots = self.max_tools - _BUILTIN_TOOL_COUNT - len(partition.always_loaded)
            newest_first = newest_first[: max(free_slots, 1)]
        retained_tools = set(_select_tools_within_budget(newest_first, self._window_size // 4))

        loaded_tools = [tool for tool in dict.fromkeys([*previous_tools, *new_tools]) if tool in retained_tools]
        if loaded_tools != previous_tools:
            keys = tuple((registered_tool.tool.server, registered_tool.tool.name) for registered_tool in loaded_tools)
            await self._session.append_entries(LoadedToolsEntry(keys))

    @property
    def _window_size(self) -> int:
        """In characters."""
        return (self._active_model.context_window or ASSUMED_CONTEXT_WINDOW) * CHARACTERS_PER_TOKEN

    def _get_loaded_tools(self) -> list[RegisteredTool]:
        searchable = self._get_partition().searchable
        tools = (self._registry.catalog.get_tool(server, name) for server, name in self._session.loaded_tools)
        return [tool for tool in tools if tool in searchable]

    def _get_partition(self) -> _Partition:
        offered_tools = self.get_offered_tools()
        inputs = (offered_tools, self._window_size, self.max_tools)
        if inputs != self._partition_inputs:
            self._partition_inputs = inputs
            always_loaded = [tool for tool in offered_tools if self._is_always_loaded(tool)]
            searchable = set(offered_tools) - set(always_loaded)
            uses_search = bool(searchable) and self._needs_search(offered_tools)
            search_index = self._build_search_index(offered_tools) if uses_search else None
            self._partition = _Partition(always_loaded, searchable, search_index)
        return self._partition

    def _needs_search(self, offered_tools: Sequence[RegisteredTool]) -> bool:
        mode = self._run_config.config.tool_search
        if mode != "auto":
            return mode == "on"
        # Without search, `find_tools` is not among the built-in tools.
        tool_count = len(offered_tools) + _BUILTIN_TOOL_COUNT - 1
        exceeds_count = self.max_tools is not None and tool_count > self.max_tools
        return exceeds_count or sum(tool.size for tool in offered_tools) > self._window_size / 10

    def _is_always_loaded(self, registered_tool: RegisteredTool) -> bool:
        tool = registered_tool.tool
        always_load = self._registry.policies[tool.server].server.always_load
        if isinstance(always_load, bool):
            return always_load
        return any(fnmatchcase(tool.name, glob) for glob in always_load)

    def _build_search_index(self, offered_tools: Sequence[RegisteredTool]) -> str:
        """One line of tool names for each server. If they do not fit, the longest lines are replaced by a count."""
        names_by_server = {
            server: [format_tool_name(tool) for tool in tools]
            for server, tools in groupby(offered_tools, key=lambda registered_tool: registered_tool.tool.server)
        }
        lines = {server: f"{server}: {' '.join(names)}" for server, names in names_by_server.items()}
        excess_size = sum(map(len, lines.values())) - min(self._window_size // 20, _MAX_INDEX_SIZE)
        for server in sorted(lines, key=lambda server: -len(lines[server])):
            if excess_size <= 0:
                break
            count_line = f"{server}: {len(names_by_server[server])} tools"
            excess_size -= len(lines[server]) - len(count_line)
            lines[server] = count_line
        return "\n".join(lines.values())


def format_tool_name(registered_tool: RegisteredTool) -> str:
    """The tool's name without its server, as one short word."""
    return re.sub(r"[^\w.-]", "_", registered_tool.tool.name[:64])


def _select_tools_within_budget(tools: Sequence[RegisteredTool], size_budget: int) -> Iterator[RegisteredTool]:
    for index, registered_tool in enumerate(tools):
        size_budget -= registered_tool.size
        if index > 0 and size_budget < 0:
            return
        yield registered_tool
