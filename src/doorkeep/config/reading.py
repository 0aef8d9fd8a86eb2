"""Reads a YAML, JSON or TOML file into a `Document`: plain data with the source line of each key."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
lazy import tomllib

from ruamel.yaml.error import YAMLError
lazy import jsonc

from doorkeep.config.syntax_errors import format_syntax_error
from doorkeep.config.yaml_reader import Location as Location
from doorkeep.config.yaml_reader import YamlReader
from doorkeep.errors import UsageError

MAX_BYTES = 20_000_000
MAX_CONFIG_BYTES = 2_000_000  # This is enough for about 30,000 rules.
MAX_DEPTH = 100


@dataclass(frozen=True)
class Document:
    path: Path
    data: Any
    line_numbers: dict[Location, int] = field(default_factory=dict)
    text: str = field(default="", repr=False)  # Set for JSON and TOML, whose parsers report no line numbers.
    source_locations: dict[Location, Location] = field(default_factory=dict)  # Of each converted server.

    def __post_init__(self) -> None:
        location = _find_excess_nesting(self.data, MAX_DEPTH)
        if location is not None:
            raise UsageError(f"{self.format_location(location)}: values are nested more than {MAX_DEPTH} levels deep.")

    def get_source_location(self, location: Location) -> Location:
        return (*self.source_locations.get(location[:2], location[:2]), *location[2:])

    def format_location(self, location: Location) -> str:
        """Return `file:line` of the key at `location`, or of its nearest ancestor."""
        location = self.get_source_location(location)
        if self.text:
            return f"{self.path}:{_find_line_number(self.text, location)}"
        while location and location not in self.line_numbers:
            location = location[:-1]
        return f"{self.path}:{self.line_numbers[location]}" if location else str(self.path)


def _find_line_number(text: str, location: Location) -> int:
    """Search `text` for the keys of `location` in order, and return the line number of the last match."""
    offset = 0
    for key in location:
        if not isinstance(key, str):
            continue
        key_pattern = re.compile(rf"""(?<![\w-]){re.escape(key)}["']?\s*[:=.\]]""")
        if match := key_pattern.search(text, offset):
            offset = match.start() + 1
    return text.count("\n", 0, offset) + 1


def _find_excess_nesting(value: object, remaining_depth: int) -> Location | None:
    if not isinstance(value, Mapping | list | tuple):
        return None
    if not remaining_depth:
        return ()
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    for key, item in items:
        location = _find_excess_nesting(item, remaining_depth - 1)
        if location is not None:
            return key, *location
    return None


def read_text(path: Path, descriptor: int | None = None, *, max_bytes: int = MAX_BYTES) -> str:
    """If an open file `descriptor` is passed, it is read instead, and `path` is used only in error messages."""
    try:
        with open(path if descriptor is None else descriptor, "rb", closefd=descriptor is None) as file:
            content = file.read(max_bytes + 1)
        if len(content) > max_bytes:
            raise UsageError(
                f"{path} is over the limit of {max_bytes // 1_000_000} MB. Check that the path is correct."
            )
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}:{line_number}: the content is not UTF-8 text. Save the file as UTF-8.") from None


def read_document(path: Path) -> Document:
    return parse_document(read_text(path), path)


def read_config(path: Path) -> Document:
    return parse_document(read_text(path, max_bytes=MAX_CONFIG_BYTES), path)


def parse_document(text: str, path: Path, syntax: str | None = None) -> Document:
    syntax = syntax or path.suffix.lower()
    if not text.strip(" \r\n"):  # The parser decides whether other whitespace is valid.
        return Document(path, None)
    try:
        if syntax in (".json", ".jsonc"):
            return Document(path, jsonc.loads(text, object_pairs_hook=_build_unique_mapping), text=text)
        if syntax == ".toml":
            return Document(path, tomllib.loads(text), text=text)
        reader = YamlReader(path)
        data = reader.parse_text(remove_outer_braces(text))
        return Document(path, data, reader.line_numbers)
    except (YAMLError, ValueError) as error:
        raise UsageError(format_syntax_error(error, text, path)) from None
    except RecursionError:
        raise UsageError(f"{path} exceeds the nesting limit, or has a recursive alias.") from None


def remove_outer_braces(text: str) -> str:
    """Remove the braces around an `mcpServers` block that was pasted into YAML. Line numbers are preserved."""
    opening_brace = re.search(r'^\{(\s*?)[ \t]*(?="mcpServers")', text, re.MULTILINE)
    if opening_brace:
        with suppress(ValueError):  # The YAML parser reports the syntax error.
            block, end = json.JSONDecoder().raw_decode(text, opening_brace.start())
            if len(block) == 1:
                content = text[opening_brace.end() : end - 1].rstrip(" \t")
                return text[: opening_brace.start()] + opening_brace[1] + content + text[end:]
    return text


def _build_unique_mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key '{key}' appears twice. Remove the duplicate.")
        mapping[key] = value
    return mapping
