"""Formats the errors of the YAML, JSON and TOML parsers with a line number and a hint."""

import json
import re
from pathlib import Path
lazy import tomllib

from ruamel.yaml.error import MarkedYAMLError

# The first pattern that matches the invalid line selects the hint.
_COMMON_HINTS = {
    "^```": "Remove the lines of backticks.",
    "[\u201c\u201d\u2018\u2019]": "Use straight quotes.",
    "\u00a0": "Replace the no-break spaces with ASCII spaces.",
    r"\\": "Inside double quotes, write each backslash twice.",
}
_YAML_HINTS = {
    r"(^|\s)//": "A comment starts with #, not //.",
    "\t": "Use spaces, not tabs.",
    r"^[{}]\s*$|^\{\s*.mcpServers": "Paste an `mcpServers` block without the braces around it.",
    **_COMMON_HINTS,
    r"\*|\$\{|@": "Quote values that contain *, @ or ${...}.",
}


def format_syntax_error(error: Exception, text: str, path: Path) -> str:
    """Describe the `error` that a parser raised for `text`, which is the content of `path`."""
    if isinstance(error, MarkedYAMLError):
        return _format_yaml_error(error, text, path)
    if isinstance(error, json.JSONDecodeError):
        return _format_json_error(error, text, path)
    hint = ""
    if isinstance(error, tomllib.TOMLDecodeError) and error.pos < len(error.doc):
        hint = _find_hint(text, error.lineno - 1, _COMMON_HINTS)
    return f"{path} cannot be parsed: {str(error).rstrip('.')}.{hint}"


def _format_yaml_error(error: MarkedYAMLError, text: str, path: Path) -> str:
    line_index = error.problem_mark.line
    reason = "the file contains a second document" if "another document" in error.problem else error.problem
    # The parser often reports the line after the invalid one.
    hint = _find_hint(text, line_index, _YAML_HINTS, preceding_line_count=1)
    return f"{path}:{line_index + 1}: not valid YAML: {reason}.{hint}"


def _format_json_error(error: json.JSONDecodeError, text: str, path: Path) -> str:
    # `error.doc` has no comments, so the invalid line may have a higher number in `text`.
    invalid_line = error.doc.split("\n")[error.lineno - 1].strip()
    candidate_lines = text.split("\n")[error.lineno - 1 :]
    line_offset = next((offset for offset, line in enumerate(candidate_lines) if invalid_line in line), 0)
    line_number = error.lineno + line_offset
    hint = _find_hint(text, line_number - 1, _COMMON_HINTS)
    return f"{path}:{line_number}: not valid JSON: {error.msg}.{hint}"


def _find_hint(text: str, line_index: int, hints: dict[str, str], preceding_line_count: int = 0) -> str:
    """Return the hint with a leading space, or an empty string if no pattern in `hints` matches."""
    start_index = max(0, line_index - preceding_line_count)
    excerpt = "\n".join(text.split("\n")[start_index : line_index + 1])
    for pattern, hint in hints.items():
        if re.search(pattern, excerpt, re.MULTILINE):
            return f" {hint}"
    return ""
