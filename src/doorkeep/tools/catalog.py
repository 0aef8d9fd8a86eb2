"""The registered tools, each with its spec for the model, its argument validator and its runner."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from doorkeep.calls import Tool
from doorkeep.invocation import ToolRunner
from doorkeep.messages import ToolSpec
from doorkeep.text import remove_invisible, to_json, to_single_line
from doorkeep.tools.names import build_model_name, normalize_name
from doorkeep.tools.schemas import SchemaValidator, to_portable_schema


@dataclass(frozen=True, eq=False)
class RegisteredTool:
    tool: Tool
    spec: ToolSpec
    validator: SchemaValidator
    run: ToolRunner | None  # None for a tool that an MCP server lists.
    size: int  # The length of the spec, in characters.

    @classmethod
    def from_tool(cls, tool: Tool, run: ToolRunner | None) -> RegisteredTool:
        """Raise ValueError if the tool's schema cannot be used."""
        validator = SchemaValidator(tool.schema)
        try:
            schema = to_portable_schema(tool.schema)
        except TypeError, AttributeError, RecursionError:
            raise ValueError("a `$ref` points to a value that is not a schema") from None
        spec = ToolSpec(build_model_name(tool.server, tool.name), remove_invisible(tool.description), schema)
        size = len(spec.name) + len(spec.description) + len(to_json(schema))
        return cls(tool, spec, validator, run, size)


class Catalog:
    def __init__(self, tools: Iterable[RegisteredTool]) -> None:
        self._by_name: dict[str, RegisteredTool] = {}
        for registered_tool in tools:
            self._by_name.setdefault(registered_tool.spec.name, registered_tool)
        self._by_key: dict[tuple[str, str], RegisteredTool] = {}
        self._by_label: defaultdict[str, list[RegisteredTool]] = defaultdict(list)
        self._by_normalized_name: defaultdict[str, set[RegisteredTool]] = defaultdict(set)
        for registered_tool in self:
            tool = registered_tool.tool
            self._by_key[tool.server, tool.name] = registered_tool
            self._by_label[tool.label].append(registered_tool)
            for alias in (registered_tool.spec.name, tool.label, tool.name):
                self._by_normalized_name[normalize_name(alias)].add(registered_tool)

    def __iter__(self) -> Iterator[RegisteredTool]:
        return iter(self._by_name.values())

    def get_tool(self, server: str, tool: str) -> RegisteredTool | None:
        return self._by_key.get((server, tool))

    def resolve_name(self, name: str) -> RegisteredTool | None:
        """Return the tool whose name or label is `name`, or else the only tool whose normalized name matches."""
        if exact_match := self._by_name.get(name):
            return exact_match
        candidates = list(self._by_label.get(name) or self._by_normalized_name.get(normalize_name(name)) or [])
        return candidates[0] if len(candidates) == 1 else None

    def get_unique_name(self, registered_tool: RegisteredTool) -> str:
        """Return SERVER.TOOL, or the model-facing name if dots in the names make SERVER.TOOL ambiguous."""
        label = registered_tool.tool.label
        return label if len(self._by_label[label]) == 1 else registered_tool.spec.name


def describe_unknown_tool(name: str, offered_names: Iterable[str]) -> str:
    message = f"There is no tool named '{to_single_line(name, 200)}'."
    candidates = list(offered_names)
    if not candidates:
        return f"{message} No tools are available."
    matches = []
    if normalized_name := normalize_name(name[:200]):
        matches = [candidate for candidate in candidates if normalize_name(candidate).endswith(normalized_name)]
    matches += difflib.get_close_matches(name[:200], candidates, n=5, cutoff=0.3)
    suggestions = list(dict.fromkeys(matches or candidates))[:5]
    return f"{message} The most similar names are: {', '.join(suggestions)}."
