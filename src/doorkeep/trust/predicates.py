"""The interface that each matcher in `matchers.py` implements.

An indeterminate result never satisfies `allow` and always satisfies `deny` and `ask`. A predicate therefore returns
False only if no likely interpretation of the value matches, and True only if every interpretation does.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from doorkeep.trust.argument_values import ArgumentValue

type MatchResult = bool | None
"""None means indeterminate."""

type IndexKeyFunction = Callable[[ArgumentValue], tuple[str, ...]]

KEY_TERMINATOR = "\0"
"""Terminates an index key, so that a prefix which ends with it matches only the whole key."""


def list_text_keys(value: ArgumentValue) -> tuple[str, ...]:
    if not value.glob_candidates:
        return ()
    return *value.glob_candidates, *(variant + KEY_TERMINATOR for variant in value.normalized_variants)


@dataclass(slots=True)
class Predicate:
    """A compiled matcher key.

    The index skips a rule if a value has index keys and none of them starts with one of `index_prefixes`, so
    `match_value` must return False for every such value. With the default prefixes the rule is never skipped.
    """

    match_value: Callable[[ArgumentValue], MatchResult]
    list_index_keys: IndexKeyFunction = list_text_keys
    index_prefixes: Collection[str] = ("",)
    # Where this returns True, a mismatch of the matcher's other predicates becomes indeterminate.
    may_contain_match: Callable[[ArgumentValue], bool] | None = None


@dataclass(frozen=True, slots=True)
class CheckContext:
    argument_name: str
    directory: Path
    is_remote: bool


class MatcherType[Operand](ABC):
    """The behaviour of one key of `config.rules.Matcher`. `Operand` is the type of the key's configured value."""

    @abstractmethod
    def compile_predicate(self, operand: Operand, directory: Path, /) -> Predicate:
        """Relative paths in `operand` are resolved against `directory`."""

    def list_literals(self, operand: Operand, /) -> Sequence[object]:
        """Return the values that `operand` accepts, if it enumerates them."""
        return ()

    def find_contradiction(self, operand: Operand, context: CheckContext, /) -> str | None:
        """Return an error message if `operand` can never match. `optional: true` does not suppress it."""
        return None

    def find_defect(self, operand: Operand, context: CheckContext, /) -> str | None:
        """Return an error message if `operand` is probably a mistake. Called for restrictions that are not optional."""
        return None
