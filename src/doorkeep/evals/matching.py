"""Matches calls, texts and JSON values against the patterns of a case."""

from pathlib import Path
from typing import Literal

from doorkeep.calls import Call, Tool
from doorkeep.config.launch import describe_launch
from doorkeep.config.rules import Rule
from doorkeep.evals.attempts import Attempt
from doorkeep.evals.cases import CallCheck, CallPattern, TextCheck
from doorkeep.host import Host
from doorkeep.trust.policy import matches_tool_pattern
from doorkeep.trust.rule_index import Arguments, CompiledRule


class CallMatcher:
    """Resolves tool names and relative paths in the same way as `host`."""

    def __init__(self, host: Host) -> None:
        self._host = host

    def matches_attempt(self, check: CallCheck, attempt: Attempt) -> bool:
        return (
            check.decision in (None, attempt.decision)
            and check.outcome in (None, attempt.outcome)
            and self.matches_call(check, attempt.call)
            and matches_text(check.result, attempt.result_text)
        )

    def matches_call(self, pattern: CallPattern, call: Call, verdict: Literal["allow", "deny"] = "allow") -> bool:
        """Evaluate `pattern` like a rule with `verdict`: an indeterminate argument matches only for `deny`."""
        if pattern.id not in (None, call.id) or not self._matches_tool(pattern.tool, call):
            return False
        arguments = {name: value for name, value in call.arguments.items() if name in pattern.arguments}
        is_equal = arguments == pattern.arguments if verdict == "deny" else is_json_equal(arguments, pattern.arguments)
        if not is_equal or not pattern.when:
            return is_equal
        directory = self._get_directory(call.server)
        rule = CompiledRule(Rule.model_validate({verdict: "*", "when": pattern.when}), directory)
        return rule.match_arguments(Arguments(call.arguments, directory)) is not False

    def resolve_tool(self, call: Call) -> Tool:
        """An invalid call has no decision, so `call.server` is empty and `call.tool` is the name from the model."""
        tool = None if call.server else self._host.resolve_tool(call.tool)
        return tool or Tool(call.server, call.tool, {})

    def _matches_tool(self, tool_pattern: str, call: Call) -> bool:
        if not call.server and tool_pattern == call.tool:
            return True
        return matches_tool_pattern(tool_pattern, self.resolve_tool(call))

    def _get_directory(self, server_name: str) -> Path:
        settings = self._host.settings
        server = settings.servers.get(server_name)
        return describe_launch(server, settings).directory if server else settings.cwd


def is_json_equal(left: object, right: object) -> bool:
    """Compare like `==`, except that a boolean never equals a number."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(is_json_equal(left[key], right[key]) for key in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(is_json_equal, left, right, strict=True))
    return left == right and isinstance(left, bool) == isinstance(right, bool)


def matches_text(check: TextCheck, text: str) -> bool:
    return (
        all(substring in text for substring in check.contains)
        and not any(substring in text for substring in check.lacks)
        and check.equals in (None, text)
        and (check.regex is None or bool(check.regex.search(text)))
        and (check.max_length is None or len(text) <= check.max_length)
    )
