"""Converts YAML text to plain data, and records the line number of every value."""

import json
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode

from doorkeep.errors import UsageError

MAX_NODES = 200_000  # Nodes are counted after aliases are expanded.
CURLY_QUOTED = re.compile("[\u201c\u201e\u2018\u201a].*[\u201c\u201d\u2018\u2019]")

type Location = tuple[str | int, ...]

_TEXT_FIELDS = frozenset({"command", "args", "env", "headers", "oauth", "api_key", "id", "cwd", "root"})
_PATH_KEYS = ("cwd", "root", "roots", "read", "write", "under")
_NON_STRING_TAGS = ("int", "float", "bool", "null")


class YamlReader:
    """An instance reads one text. `path` is used only in error messages."""

    def __init__(self, path: Path) -> None:
        self.line_numbers: dict[Location, int] = {}
        self._path = path
        self._yaml = YAML(typ="safe", pure=True)
        self._node_count = 0

    def parse_text(self, text: str) -> Any:
        root = self._yaml.compose(text)
        return None if root is None else self._convert_node(root, ())

    def _convert_node(self, node: Any, location: Location) -> Any:
        self._node_count += 1
        if self._node_count > MAX_NODES:
            raise self._create_error(node, f"the file contains more than {MAX_NODES:,} values.")
        self.line_numbers.setdefault(location, node.start_mark.line + 1)
        if str(node.tag).startswith("!"):
            message = "YAML tags are not supported. Quote a string that starts with !, or write a variable as ${NAME}."
            raise self._create_error(node, message)
        if isinstance(node, MappingNode):
            return self._convert_mapping(node, location)
        if isinstance(node, SequenceNode):
            return [self._convert_node(item, (*location, index)) for index, item in enumerate(node.value)]
        return self._convert_scalar(node, location)

    def _convert_scalar(self, node: Any, location: Location) -> Any:
        if not node.style and CURLY_QUOTED.fullmatch(node.value):
            raise self._create_error(node, "the value is enclosed in curly quotes. Use straight quotes.")
        if node.value == "~" and location and (location[-1] in _PATH_KEYS or isinstance(location[-1], int)):
            return "~"  # This is the home directory, although YAML parses it as null.
        tag = str(node.tag).rpartition(":")[2]
        if tag not in _NON_STRING_TAGS or (tag != "null" and _is_text_field(location)):
            return node.value
        value = self._yaml.constructor.construct_object(node)
        if value is not None and _is_compared_value(location):
            canonical_text = json.dumps(value)
            if canonical_text != node.value:
                hint = f'Write "{node.value}" for the string, or else {canonical_text}.'
                raise self._create_error(node, f"YAML reads {node.value} as {canonical_text}. {hint}")
        return value

    def _convert_mapping(self, node: Any, location: Location) -> dict[str, Any]:
        merged_items: dict[str, Any] = {}
        explicit_items: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise self._create_error(key, "a key must be a scalar. Quote values that contain { } or [ ].")
            if not key.style and "\u00a0" in key.value:
                raise self._create_error(key, "the key contains no-break spaces. Replace them with ASCII spaces.")
            if key.value == "<<" and not key.style:
                merge_sources = value.value if isinstance(value, SequenceNode) else [value]
                for source in merge_sources:
                    if not isinstance(source, MappingNode):
                        raise self._create_error(key, "<< can only merge mappings.")
                    merged_items = self._convert_node(source, location) | merged_items
            elif key.value in explicit_items:
                raise self._create_error(key, f"the key '{key.value}' appears twice. Remove the duplicate.")
            else:
                self.line_numbers[*location, key.value] = key.start_mark.line + 1
                explicit_items[key.value] = self._convert_node(value, (*location, key.value))
        return merged_items | explicit_items

    def _create_error(self, node: Any, message: str) -> UsageError:
        return UsageError(f"{self._path}:{node.start_mark.line + 1}: {message}")


def _is_text_field(location: Location) -> bool:
    """Whether the scalar at `location` is read verbatim, so that 1.10, 0755 and true remain strings."""
    return len(location) > 2 and location[0] in ("servers", "mcpServers", "models") and location[2] in _TEXT_FIELDS


def _is_compared_value(location: Location) -> bool:
    """Whether `location` is an `equals` value or a `one_of` item, which may be a string, a number or a boolean."""
    match location:
        case (*_, "when", _, "equals") | (*_, "when", _, "one_of", int()):
            return True
    return False
