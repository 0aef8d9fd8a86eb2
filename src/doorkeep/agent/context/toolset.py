"""The tools that one request offers: the selected server tools, and the built-in tools that apply."""

from functools import cached_property

from doorkeep.agent.builtin.find_tools import create_find_tools
from doorkeep.agent.builtin.read_result import create_read_result
from doorkeep.agent.builtin.submit_result import create_submit_result
from doorkeep.agent.context.large_results import ResultFormatter
from doorkeep.agent.context.tool_selection import ToolSelection
from doorkeep.agent.output_schema import OutputSchema
from doorkeep.errors import UsageError
from doorkeep.journal.session import Session
from doorkeep.tools.catalog import RegisteredTool


class Toolset:
    """`submitted_schema` is the output schema, if the answer is submitted through `submit_result`."""

    def __init__(
        self,
        session: Session,
        selection: ToolSelection,
        result_formatter: ResultFormatter,
        submitted_schema: OutputSchema | None,
    ) -> None:
        self.selection = selection
        self._session = session
        self._result_formatter = result_formatter
        self._submit_result = create_submit_result(submitted_schema) if submitted_schema else None
        self._find_tools_by_index: dict[str, RegisteredTool] = {}

    def get_builtin_tools(self) -> list[RegisteredTool]:
        """In the order that keeps the prefix of consecutive requests the same for longest."""
        tools = []
        if search_index := self.selection.get_search_index():
            if search_index not in self._find_tools_by_index:
                self._find_tools_by_index[search_index] = create_find_tools(self.selection, search_index)
            tools.append(self._find_tools_by_index[search_index])
        if self._submit_result:
            tools.append(self._submit_result)
        if self._session.has_stored_results:
            tools.append(self._read_result)
        return tools

    def get_visible_tools(self) -> list[RegisteredTool]:
        builtin_tools, server_tools = self.get_builtin_tools(), self.selection.get_selected_tools()
        # Searching appends to the server tools, so they come last.
        is_searching = self.selection.get_search_index() is not None
        tools = [*builtin_tools, *server_tools] if is_searching else [*server_tools, *builtin_tools]
        max_tools = self.selection.max_tools
        if max_tools and len(tools) > max_tools:
            raise UsageError(
                f"{len(tools)} tools must be offered, but the model's `max_tools` is {max_tools}. "
                "Set `tool_search: auto`, or name fewer under `always_load`."
            )
        return tools

    @cached_property
    def _read_result(self) -> RegisteredTool:
        return create_read_result(self._session, self._result_formatter)
