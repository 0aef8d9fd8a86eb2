"""Edits one entry of a YAML text and preserves every other character, which a load and dump would not."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

from ruamel.yaml import YAML, events

_PLAIN_SCALAR = re.compile(r"(?i)(?!(true|false|null)$)-{0,2}[a-z/][\w./@=-]*")
_FRAMING_EVENTS = (events.StreamStartEvent, events.StreamEndEvent, events.DocumentStartEvent, events.DocumentEndEvent)


@dataclass
class _Span:
    start: int
    end: int
    column: int = 0
    is_flow: bool = False
    entries: dict[str, tuple[_Span, _Span]] = field(default_factory=dict)


def set_entry(text: str, keys: Sequence[str], value: object) -> str:
    """Set the entry at `keys` to `value`, and create any missing parent mappings."""
    parent, (name, *nested_keys) = _find_deepest_mapping(text, keys)
    for key in reversed(nested_keys):
        value = {key: value}
    if name not in parent.entries:
        return _append_to_mapping(text, parent, {name: value})
    key_span, value_span = parent.entries[name]
    prefix = text[: key_span.start]
    if parent.is_flow:
        return prefix + _format_flow({name: value})[1:-1] + text[value_span.end :]
    first_line, *other_lines = _format_block(name, value)
    line_prefix = _get_newline(text) + " " * key_span.column
    continuation = "".join(line_prefix + line for line in other_lines)
    value_end = max(value_span.end, text.index(":", key_span.end) + 1)
    line_end = _find_line_end(text, value_end)
    trailing_comment = text[value_end:line_end]
    return prefix + first_line + trailing_comment + continuation + text[line_end:]


def append_entries(text: str, key: str, entries: dict[str, object]) -> str:
    """Add `entries` to the non-empty top-level mapping at `key`, which contains none of their names."""
    parent, _ = _find_deepest_mapping(text, (key, ""))
    return _append_to_mapping(text, parent, entries)


def remove_entry(text: str, keys: Sequence[str]) -> str:
    """Remove the entry at `keys`, and preserve the comments above and below it."""
    parent, (name, *nested_keys) = _find_deepest_mapping(text, keys)
    if nested_keys or name not in parent.entries:
        return text
    key_span, value_span = parent.entries[name]
    if parent.is_flow:
        return text[: key_span.start] + re.sub(r"\A\s*,[ \t]*", "", text[value_span.end :])
    suffix = re.sub(r"\A\r?\n", "", text[_find_line_end(text, value_span.end) :])
    return text[: key_span.start - key_span.column] + suffix


def _append_to_mapping(text: str, parent: _Span, entries: dict[str, object]) -> str:
    if parent.is_flow:
        return _append_flow_entries(text, parent, entries)
    if parent.entries:
        first_key_span, _ = next(iter(parent.entries.values()))
        indent = " " * first_key_span.column
        offset = _find_line_end(text, parent.end)
    else:
        indent = ""
        offset = len(text.rstrip())
    lines = [text[:offset]] if offset else []
    for name, value in entries.items():
        lines += [indent + line for line in _format_block(name, value)]
    newline = _get_newline(text)
    return newline.join(lines) + (text[offset:] or newline)


def _append_flow_entries(text: str, parent: _Span, entries: dict[str, object]) -> str:
    if parent.entries:
        _, last_value_span = next(reversed(parent.entries.values()))
        offset = last_value_span.end
        separator = ", "
    else:
        offset = text.index("{", parent.start) + 1
        separator = ""
    return text[:offset] + separator + _format_flow(entries)[1:-1] + text[offset:]


def _get_newline(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\n"


def _find_line_end(text: str, offset: int) -> int:
    match = re.compile(r"\r?\n").search(text, offset)
    return match.start() if match else len(text)


def _format_block(name: str, value: object) -> Iterator[str]:
    """ruamel's emitter is not used, because it leaves some list items unquoted that it then parses differently."""
    if isinstance(value, dict) and value:
        yield f"{_format_flow(name)}:"
        for key, item in value.items():
            yield from (f"  {line}" for line in _format_block(key, item))
    else:
        yield f"{_format_flow(name)}: {_format_flow(value)}"


def _format_flow(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_format_flow(key)}: {_format_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_format_flow, value))}]"
    if isinstance(value, str) and _PLAIN_SCALAR.fullmatch(value):
        return value
    return "".join(map(_escape_unprintable, json.dumps(value, ensure_ascii=False)))


def _escape_unprintable(character: str) -> str:
    return character if character.isprintable() else f"\\U{ord(character):08x}"


def _find_deepest_mapping(text: str, keys: Sequence[str]) -> tuple[_Span, Sequence[str]]:
    """Return the innermost non-empty mapping on the path `keys`, and the keys that remain below it."""
    stream = (event for event in YAML(typ="safe", pure=True).parse(text) if not isinstance(event, _FRAMING_EVENTS))
    first_event = next(stream, None)
    parent = _parse_span(first_event, stream, text, 0) if first_event else _Span(0, 0)
    while len(keys) > 1 and keys[0] in parent.entries:
        _, value_span = parent.entries[keys[0]]
        if not value_span.entries:
            break
        parent = value_span
        keys = keys[1:]
    return parent, keys


def _parse_span(event: Any, stream: Iterator[Any], text: str, previous_end: int) -> _Span:
    start = event.start_mark.index
    if not isinstance(event, events.CollectionStartEvent):
        # The parser positions a missing value at the next token, and ends a block scalar after its blank lines.
        source = text[start : event.end_mark.index]
        end = start + len(source.rstrip()) if source else previous_end
        return _Span(start, end, event.start_mark.column)
    span = _Span(start, start, is_flow=bool(event.flow_style))
    children: list[tuple[Any, _Span]] = []
    while not isinstance(child_event := next(stream), events.CollectionEndEvent):
        child_span = _parse_span(child_event, stream, text, span.end)
        children.append((getattr(child_event, "value", None), child_span))
        span.end = child_span.end
    if span.is_flow and text[child_event.start_mark.index] in "]}":
        span.end = child_event.end_mark.index
    if isinstance(event, events.MappingStartEvent):
        for (name, key_span), (_, value_span) in batched(children, 2, strict=True):
            span.entries[name] = (key_span, value_span)
    return span
