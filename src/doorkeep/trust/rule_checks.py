"""Finds the rules that cannot match as intended, given a server's tools and directory.

The checks that are specific to one matcher are in its class in `matchers.py`.
"""

import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from doorkeep.calls import Tool
from doorkeep.config.rules import Matcher, Rule
from doorkeep.config.servers import Server
from doorkeep.messages import JSONObject
from doorkeep.text import format_suggestion, to_json, to_single_line
from doorkeep.trust.argument_values import ArgumentValue
from doorkeep.trust.matchers import compile_matcher, list_operands
from doorkeep.trust.predicates import CheckContext

_OPTIONAL_HINT = " If that is intended, add `optional: true` to the rule."
_MISSPELLING_RATIO = 0.7
_MAX_SCHEMA_DEPTH = 4


@dataclass(frozen=True)
class Defect:
    message: str
    is_error: bool  # True if a call that the rule was meant to restrict could run.


def matches_name(glob: str, name: str) -> bool:
    return glob == name or fnmatchcase(name, glob)


def get_properties(tool: Tool) -> JSONObject:
    properties = tool.schema.get("properties")
    return properties if isinstance(properties, dict) else {}


class RuleChecker:
    def __init__(self, server_name: str, server: Server, directory: Path) -> None:
        self._server_name = server_name
        self._server = server
        self._directory = directory

    def expand_glob(self, rule: Rule, glob: str) -> set[str]:
        """Return `glob`, and for a restriction also the tool part of SERVER.TOOL, SERVER__TOOL or mcp__SERVER__TOOL."""
        if rule.allow:
            return {glob}
        server_pattern = re.escape(self._server_name)
        if self._is_inherited(rule):  # An inherited rule may have been written under another server name.
            server_pattern += r"|[\w-]+?"
        return {glob, re.sub(rf"^(mcp__)?({server_pattern})(\.|__)", "", glob)}

    def find_defects(self, tools: Sequence[Tool]) -> Iterator[Defect]:
        tool_names = [tool.name for tool in tools]

        @cache
        def find_tools(glob: str) -> list[Tool]:
            return [tool for tool in tools if matches_name(glob, tool.name)]

        for rule in self._server.rules:
            rule_tools: list[Tool] = []
            for glob in rule.tools:
                glob_tools: list[Tool] = []
                for expanded_glob in self.expand_glob(rule, glob):
                    glob_tools += find_tools(expanded_glob)
                rule_tools += glob_tools
                if not glob_tools and glob != "*" and not rule.optional:
                    yield self._report_unmatched_glob(rule, glob, tool_names)
            yield from self._check_matchers(rule, rule_tools)
            if not rule.optional:
                yield from _check_argument_names(rule, rule_tools)
        for glob in self._server.read_only_tools:
            if not find_tools(glob):
                message = self._describe_unmatched_glob(glob, tool_names)
                yield Defect(f"{self._server.origin}: {message}", is_error=False)

    def _is_inherited(self, rule: Rule) -> bool:
        """Whether `rule` comes from another file than the server's entry."""
        return re.sub(r":\d+$", "", rule.origin) != re.sub(r":\d+$", "", self._server.origin)

    def _report_unmatched_glob(self, rule: Rule, glob: str, tool_names: list[str]) -> Defect:
        # A project's server may have other tools than the user's server that it replaces.
        is_misspelled = bool(difflib.get_close_matches(glob, tool_names, n=1, cutoff=_MISSPELLING_RATIO))
        is_error = not rule.allow and (is_misspelled or not self._is_inherited(rule))
        return Defect(f"{rule.origin}: {self._describe_unmatched_glob(glob, tool_names)}{_OPTIONAL_HINT}", is_error)

    def _describe_unmatched_glob(self, glob: str, tool_names: list[str]) -> str:
        return f"'{to_single_line(glob)}' matches no tool of {self._server_name}.{format_suggestion(glob, tool_names)}"

    def _check_matchers(self, rule: Rule, tools: Sequence[Tool]) -> Iterator[Defect]:
        is_required_restriction = not rule.allow and not rule.optional
        for name, matcher in rule.when.items():
            context = CheckContext(name, self._directory, is_remote=bool(self._server.url))
            if message := self._find_contradiction(matcher, context):
                yield Defect(f"{rule.origin}: {message}", is_error=not rule.allow)
            elif is_required_restriction and (message := self._find_matcher_defect(matcher, context, tools)):
                yield Defect(f"{rule.origin}: {message}{_OPTIONAL_HINT}", is_error=True)

    def _find_contradiction(self, matcher: Matcher, context: CheckContext) -> str | None:
        """Find a defect that `optional: true` does not suppress."""
        for matcher_type, operand in list_operands(matcher):
            if message := matcher_type.find_contradiction(operand, context):
                return message
        keys = matcher.model_fields_set
        literals = _list_literals(matcher) if len(keys) > 1 else ()
        if literals and not self._may_match_any(matcher, literals):
            return f"no value satisfies {' and '.join(sorted(keys))} together. Split the rule."
        return None

    def _find_matcher_defect(self, matcher: Matcher, context: CheckContext, tools: Sequence[Tool]) -> str | None:
        for matcher_type, operand in list_operands(matcher):
            if message := matcher_type.find_defect(operand, context):
                return message
        return self._find_enum_mismatch(context.argument_name, matcher, tools)

    def _find_enum_mismatch(self, name: str, matcher: Matcher, tools: Sequence[Tool]) -> str | None:
        """Compare `matcher` with the values that the schemas of `tools` enumerate for the argument `name`."""
        accepted_values = []
        for tool in tools:
            properties = get_properties(tool)
            if name in properties:
                enum_values = _list_enum_values(properties[name], tool.schema)
                if enum_values is None:
                    return None
                accepted_values += enum_values
        if not accepted_values:
            return None
        literal_matchers = [Matcher.model_construct(equals=literal) for literal in _list_literals(matcher)]
        for alternative in literal_matchers or [matcher]:
            if not self._may_match_any(alternative, accepted_values):
                condition = to_json(alternative.model_dump(exclude_none=True))
                accepted_text = to_single_line(to_json(accepted_values), 200)
                return f"{condition} matches no value of '{name}', which takes {accepted_text}."
        return None

    def _may_match_any(self, matcher: Matcher, candidates: Sequence[object]) -> bool:
        predicates = compile_matcher(matcher, self._directory)
        for candidate in candidates:
            value = ArgumentValue(candidate, self._directory)
            if all(predicate.match_value(value) is not False for predicate in predicates):
                return True
        return False


def _check_argument_names(rule: Rule, tools: Sequence[Tool]) -> Iterator[Defect]:
    """These are warnings: an undeclared argument is indeterminate, so a restriction on it applies to every call."""
    for name in (*rule.when, *(rule.only or ())):
        if any(name in get_properties(tool) for tool in tools):
            continue
        declared_names = set[str]().union(*map(get_properties, tools))
        if declared_names:
            message = f"no tool of this rule has an argument '{name}'.{format_suggestion(name, declared_names)}"
            yield Defect(f"{rule.origin}: {message}", is_error=False)


def _list_literals(matcher: Matcher) -> Sequence[object]:
    """Return the values of the first key of `matcher` that enumerates them."""
    for matcher_type, operand in list_operands(matcher):
        if literals := matcher_type.list_literals(operand):
            return literals
    return ()


def _list_enum_values(schema: Any, root_schema: JSONObject, depth: int = 0) -> list[object] | None:
    """Return the non-null values that `schema` accepts, or None if it does not enumerate them."""
    if depth > _MAX_SCHEMA_DEPTH:
        return None
    match schema:
        case {"enum": list(values)}:
            return [value for value in values if value is not None]
        case {"const": value}:
            return [value]
        case {"type": "null"}:
            return []
        case {"items": items}:
            return _list_enum_values(items, root_schema, depth + 1)
        case {"$ref": str(reference)} if isinstance(definitions := root_schema.get("$defs"), dict):
            return _list_enum_values(definitions.get(reference.removeprefix("#/$defs/")), root_schema, depth + 1)
        case {"anyOf": list(branches)} | {"oneOf": list(branches)}:
            enum_values = []
            for branch in branches:
                branch_values = _list_enum_values(branch, root_schema, depth + 1)
                if branch_values is None:
                    return None
                enum_values += branch_values
            return enum_values
    return None
