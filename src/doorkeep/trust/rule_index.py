"""Compiled rules, and an index that finds the rule which decides a call."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from doorkeep.config.rules import Rule
from doorkeep.messages import JSONObject
from doorkeep.trust.argument_values import ArgumentValue, flatten_argument
from doorkeep.trust.commands import is_command_argument
from doorkeep.trust.matchers import compile_matcher
from doorkeep.trust.predicates import IndexKeyFunction, MatchResult

_VERDICT_PRECEDENCE = ("deny", "ask", "allow")


class Arguments(dict[str, list[ArgumentValue]]):
    """A call's values by argument name, parsed on first use. `declared_names` are those in the tool's schema."""

    def __init__(self, raw: JSONObject, directory: Path, declared_names: Collection[str] = ()) -> None:
        self.raw = raw
        self._directory = directory
        self._declared_names = declared_names

    def __missing__(self, name: str) -> list[ArgumentValue]:
        if self._declared_names and name not in self._declared_names:
            # The server ignores an undeclared argument, so `path` must not decide a call that acts on `paths`.
            return flatten_argument(None, self._directory)
        # Go's JSON decoder accepts `Path` for `path`, so keys that differ only in case are matched together.
        aliased_values = [value for key, value in self.raw.items() if key != name and key.casefold() == name.casefold()]
        raw_values = [self.raw.get(name), *aliased_values]
        self[name] = flatten_argument(raw_values, self._directory, is_command=is_command_argument(name))
        return self[name]


class CompiledRule:
    def __init__(self, rule: Rule, directory: Path, index: int = 0) -> None:
        self.precedence = _VERDICT_PRECEDENCE.index(rule.verdict), index  # The matching rule with the lowest decides.
        self.verdict = rule.verdict
        self.origin = rule.origin
        self.only = rule.only
        self.conditions = [(name, compile_matcher(matcher, directory)) for name, matcher in rule.when.items()]

    def match_arguments(self, arguments: Arguments) -> MatchResult:
        if self.only is not None and arguments.raw.keys() - self.only:
            return False
        return self._match_all_values(arguments) if self.verdict == "allow" else self._match_any_value(arguments)

    def _match_all_values(self, arguments: Arguments) -> bool:
        """An `allow` rule requires every value of each argument to satisfy every predicate."""
        for name, predicates in self.conditions:
            for value in arguments[name]:
                for predicate in predicates:
                    if not predicate.match_value(value):
                        return False
        return True

    def _match_any_value(self, arguments: Arguments) -> MatchResult:
        """A `deny` or `ask` rule requires one value of each argument for which no predicate returns False."""
        rule_result: MatchResult = True
        for name, predicates in self.conditions:
            argument_result: MatchResult = False
            for value in arguments[name]:
                value_results = [predicate.match_value(value) for predicate in predicates]
                if False in value_results:
                    continue
                if None not in value_results:
                    argument_result = True
                    break
                argument_result = None
            if argument_result is False:
                return False
            if argument_result is None:
                rule_result = None
        return rule_result


class RuleIndex:
    """Indexes each rule by the prefixes of its first predicate, so that a call skips the rules it cannot match."""

    def __init__(self, rules: Iterable[CompiledRule]) -> None:
        self.rules = sorted(rules, key=lambda rule: rule.precedence)
        self._unconditional_indexes: list[int] = []
        # Each table maps a prefix to indexes in `rules`, for one argument name and one key function.
        self._prefix_tables: dict[tuple[str, IndexKeyFunction], dict[str, list[int]]] = defaultdict(dict)
        self._prefix_lengths: set[int] = set()
        for index, rule in enumerate(self.rules):
            if not rule.conditions:
                self._unconditional_indexes.append(index)
                continue
            name, predicates = rule.conditions[0]
            prefix_table = self._prefix_tables[name, predicates[0].list_index_keys]
            for prefix in predicates[0].index_prefixes:
                prefix_table.setdefault(prefix, []).append(index)
                self._prefix_lengths.add(len(prefix))

    def find_first_match(self, arguments: Arguments) -> tuple[CompiledRule, MatchResult] | None:
        for index in sorted(self._find_candidate_indexes(arguments)):
            rule = self.rules[index]
            result = rule.match_arguments(arguments)
            if result is not False:
                return rule, result
        return None

    def _find_candidate_indexes(self, arguments: Arguments) -> set[int]:
        indexes = set(self._unconditional_indexes)
        for (name, list_index_keys), prefix_table in self._prefix_tables.items():
            for value in arguments[name]:
                keys = list_index_keys(value)
                prefixes = {key[:length] for key in keys for length in self._prefix_lengths}
                for prefix in prefixes if keys else prefix_table:  # A value without keys may match any rule.
                    indexes.update(prefix_table.get(prefix, ()))
        return indexes
