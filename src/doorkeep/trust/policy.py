"""One server's trust settings and rules, compiled. `authorizer.authorize_call` decides with them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from doorkeep.calls import Tool
from doorkeep.config.servers import Server
from doorkeep.messages import JSONObject
from doorkeep.trust.protected import ProtectedPaths
from doorkeep.trust.rule_checks import RuleChecker, get_properties, matches_name
from doorkeep.trust.rule_index import Arguments, CompiledRule, RuleIndex
lazy from doorkeep_servers import sandbox


@dataclass(frozen=True, slots=True)
class RuleMatch:
    rule: CompiledRule
    is_indeterminate: bool  # The rule may match. That is enough for `deny` and `ask`.


class Policy:
    """Relative paths in rules and arguments start at `directory`. No call may change `protected_paths`."""

    def __init__(self, name: str, server: Server, directory: Path, protected_paths: Sequence[Path] = ()) -> None:
        self.name = name
        self.server = server
        self.directory = directory
        self._protected_paths = ProtectedPaths(protected_paths, directory, is_remote=bool(server.url))
        self._rule_checker = RuleChecker(name, server, directory)
        self._indexes_by_tool: dict[str, list[RuleIndex]] = {}
        self._verified_names: set[tuple[str, str | None]] | None = None

    @property
    def lacks_required_sandbox(self) -> bool:
        requires_sandbox = self.server.bundled == "shell" and not self.server.allow_unsandboxed
        return requires_sandbox and bool(sandbox.get_unavailable_reason())

    def match_rule(self, tool: Tool, arguments: JSONObject) -> RuleMatch | None:
        """The matching rule with the highest precedence."""
        parsed_arguments = Arguments(arguments, self.directory, get_properties(tool))
        candidates = (index.find_first_match(parsed_arguments) for index in self._get_indexes(tool))
        matches = [RuleMatch(rule, not is_certain) for rule, is_certain in filter(None, candidates)]
        return min(matches, key=lambda match: match.rule.precedence, default=None)

    def find_protected_path(self, tool: Tool, arguments: JSONObject) -> str | None:
        return self._protected_paths.find_in_arguments(arguments, tool.name)

    def is_marked_read_only(self, tool: Tool) -> bool:
        """By the server's annotation, or by `read_only` in its entry. The mark applies only to a trusted server."""
        if tool.has_hint("readOnlyHint"):
            return True
        return any(matches_name(glob, tool.name) for glob in self.server.read_only_tools)

    def denies_every_call(self, tool: Tool, allow_patterns: Sequence[str] = ()) -> bool:
        rules = self._get_rules(tool)
        if any(rule.verdict == "deny" and not rule.conditions for rule in rules):
            return True
        if self.server.default != "deny" or self._is_trusted_read(tool):
            return False
        has_permitting_rule = any(rule.verdict != "deny" for rule in rules)
        return not has_permitting_rule and not find_allow_pattern(allow_patterns, tool)

    def depends_on_arguments(self, tool: Tool) -> bool:
        if any(rule.conditions or rule.only is not None for rule in self._get_rules(tool)):
            return True
        return tool.has_hint("openWorldHint") and self._is_trusted_read(tool)

    def find_rule_errors(self, tools: Sequence[Tool]) -> list[str]:
        """Restrictions that cannot apply to `tools` as written. The host refuses to run with any of them.

        A later tool list that only drops tools or arguments has no errors: no restricted tool can have been renamed.
        """
        names = {(tool.name, argument) for tool in tools for argument in (None, *get_properties(tool))}
        if self._verified_names is not None and names <= self._verified_names:
            return []
        errors = [defect.message for defect in self._rule_checker.find_defects(tools) if defect.is_error]
        if not errors:
            self._verified_names = names
        return errors

    def find_rule_warnings(self, tools: Sequence[Tool]) -> Iterator[str]:
        """The rule defects that cannot cause a restricted call to run."""
        return (defect.message for defect in self._rule_checker.find_defects(tools) if not defect.is_error)

    def _is_trusted_read(self, tool: Tool) -> bool:
        return self.server.is_trusted and self.is_marked_read_only(tool)

    @cached_property
    def _indexes_by_glob(self) -> dict[str, RuleIndex]:
        """Each rule is compiled once and indexed once per glob, however many tools the glob matches."""
        rules_by_glob = defaultdict(list)
        for index, rule in enumerate(self.server.rules):
            compiled_rule = CompiledRule(rule, self.directory, index)
            for glob in rule.tools:
                for expanded_glob in self._rule_checker.expand_glob(rule, glob):
                    rules_by_glob[expanded_glob].append(compiled_rule)
        return {glob: RuleIndex(rules) for glob, rules in rules_by_glob.items()}

    def _get_indexes(self, tool: Tool) -> list[RuleIndex]:
        if tool.name not in self._indexes_by_tool:
            indexes = [index for glob, index in self._indexes_by_glob.items() if matches_name(glob, tool.name)]
            self._indexes_by_tool[tool.name] = indexes
        return self._indexes_by_tool[tool.name]

    def _get_rules(self, tool: Tool) -> list[CompiledRule]:
        return [rule for index in self._get_indexes(tool) for rule in index.rules]


def find_allow_pattern(patterns: Sequence[str], tool: Tool) -> str | None:
    return next((pattern for pattern in patterns if matches_tool_pattern(pattern, tool)), None)


def matches_tool_pattern(pattern: str, tool: Tool) -> bool:
    """Match a SERVER.TOOL glob. The two parts are matched separately, so `git.*` excludes a server `git.evil`."""
    if pattern == "*":
        return True
    dot_indexes = (index for index, character in enumerate(pattern) if character == ".")
    return any(
        matches_name(pattern[:index], tool.server) and matches_name(pattern[index + 1 :], tool.name)
        for index in dot_indexes
    )
