"""One class per key of `config.rules.Matcher`, with its matching, its indexing and its checks.

To add a matcher, add its field to `Matcher`, and a class here with an entry in `MATCHER_TYPES`.
"""

import fnmatch
import ipaddress
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from doorkeep.config.rules import Matcher, Scalar
from doorkeep.filesystem import stat_or_none
from doorkeep.text import to_json, to_single_line
from doorkeep.trust.argument_values import ArgumentValue, decode_text, fold_text, make_relative, normalize_text
from doorkeep.trust.origins import is_path_argument
from doorkeep.trust.predicates import (
    KEY_TERMINATOR,
    CheckContext,
    MatcherType,
    MatchResult,
    Predicate,
    list_text_keys,
)

# Regular expressions, brace patterns and lists, all of which a glob matches literally.
_NON_GLOB_SYNTAX = re.compile(r"^\^|\$$|\\\.|\\[dsw][*+]|\.\+|\w\*?\|\*?\.?\w|\{[^{}]*,[^{}]*\}|\*,|, ?\*|^!")
_COMMA_LIST = re.compile(r"[^\s,]+(, [^\s,]+)+")


class OneOfMatcher(MatcherType[Scalar | list[Scalar]]):
    """`one_of`, and `equals` as a list of one value."""

    def list_literals(self, operand: Scalar | list[Scalar]) -> Sequence[Scalar]:
        return operand if isinstance(operand, list) else [operand]

    def compile_predicate(self, operand: Scalar | list[Scalar], directory: Path) -> Predicate:
        literals = self.list_literals(operand)
        strings = {literal for literal in literals if isinstance(literal, str)}
        booleans = {literal for literal in literals if isinstance(literal, bool)}
        numbers = {literal for literal in literals if not isinstance(literal, str | bool)}
        normalized_strings = set(map(normalize_text, strings))

        def match_value(value: ArgumentValue) -> MatchResult:
            # A server may coerce "5" to 5 and 1 to true, so a literal of another type makes a mismatch indeterminate.
            if value.text is not None:
                if value.text in strings:
                    return True
                if booleans or numbers or value.is_compound:
                    return None
                return False if normalized_strings.isdisjoint(value.normalized_variants) else None
            if value.number is not None:
                if value.number in numbers:
                    return True
                return None if strings or booleans else False
            if isinstance(value.raw, bool):
                if value.raw in booleans:
                    return True
                return None if strings or numbers else False
            return None

        if booleans or numbers:
            return Predicate(match_value)
        return Predicate(match_value, list_text_keys, normalized_strings)

    def find_defect(self, operand: Scalar | list[Scalar], context: CheckContext) -> str | None:
        strings = [literal for literal in self.list_literals(operand) if isinstance(literal, str)]
        for string in strings:
            if "*" in string and string != "*" and " " not in string:
                return f"the * in {to_json(string)} is compared literally. Use `matches` for a glob."
        return _find_comma_list(strings)


class GlobMatcher(MatcherType[str]):
    def compile_predicate(self, glob: str, directory: Path) -> Predicate:
        # Only `./` is removed, since full normalization would reduce `*/../*` to `*`.
        decoded_glob = re.sub(r"(?<![^/])\./", "", decode_text(glob))
        glob_variants = {decoded_glob, decoded_glob.replace("**/", "")}  # `**/` also matches zero directories.
        if glob.startswith(("/", "~/")):
            absolute_glob = decode_text(os.path.expanduser(glob))
            glob_variants |= {absolute_glob, make_relative(absolute_glob, directory)}
        match_exactly = re.compile(fnmatch.translate(glob)).match
        match_variant = re.compile("|".join(map(fnmatch.translate, glob_variants))).match
        matches_any_directory = bool(match_variant("\0/"))
        ancestors = self._list_ancestors(glob_variants, directory)

        def match_value(value: ArgumentValue) -> MatchResult:
            if value.text is None or value.is_compound:
                return None
            candidates = value.glob_candidates
            if not candidates:
                return match_parent_traversal(value, value.text)
            if match_exactly(value.text):
                return True
            if matches_any_directory:  # With a trailing slash, every value would match `*/*`.
                candidates = (value.text, *value.normalized_variants)
            if any(map(match_variant, candidates)) or not ancestors.isdisjoint(value.normalized_variants):
                return None
            return False

        def match_parent_traversal(value: ArgumentValue, text: str) -> MatchResult:
            """A `..` segment is indeterminate, unless neither side is a path, as with `ls ../../a` and `rm *`."""
            if " " not in text.strip() or "/" in decoded_glob:
                return None
            segments = value.normalized_text.split("/")
            candidates = decode_text(text), *value.normalized_variants, *segments, *value.command_variants
            return None if match_exactly(text) or any(map(match_variant, candidates)) else False

        prefixes = set(map(self._get_literal_prefix, (glob, *glob_variants)))
        prefixes.update(ancestor + KEY_TERMINATOR for ancestor in ancestors)
        return Predicate(match_value, list_text_keys, prefixes)

    def find_defect(self, glob: str, context: CheckContext) -> str | None:
        if _NON_GLOB_SYNTAX.search(glob):
            return f"`matches` takes one glob, in which only *, ? and [] are special, but has {to_json(glob)}."
        if message := _find_comma_list([glob]):
            return message
        if context.is_remote or not is_path_argument(context.argument_name):
            return None
        prefix = self._get_literal_prefix(glob)
        if prefix == glob and os.path.isdir(_expand_path(glob, context.directory)):
            return f"`matches: {glob}` covers that directory but none of its contents. Use `under`."
        parent_directory = os.path.dirname(prefix)
        if _exists_as_relative(parent_directory, context.directory) and _is_absent(parent_directory):
            return _describe_absolute_path("matches", glob, context.directory)
        return None

    def _get_literal_prefix(self, glob: str) -> str:
        return re.split(r"[*?[]", glob)[0]

    def _list_ancestors(self, globs: Iterable[str], directory: Path) -> set[str]:
        """Return the directories that contain every match of a glob such as `private/*`, relative and absolute."""
        ancestors: set[str] = set()
        for prefix in map(self._get_literal_prefix, globs):
            if "/" in prefix and ":/" not in prefix:
                for path in (prefix, posixpath.join(normalize_text(str(directory)), prefix)):
                    ancestors.update(map(str, PurePosixPath(path + "*").parents))
        return ancestors


class MinimumMatcher(MatcherType[float]):
    def compile_predicate(self, minimum: float, directory: Path) -> Predicate:
        return Predicate(lambda value: None if value.number is None else value.number >= minimum)


class MaximumMatcher(MatcherType[float]):
    def compile_predicate(self, maximum: float, directory: Path) -> Predicate:
        return Predicate(lambda value: None if value.number is None else value.number <= maximum)


class DirectoryMatcher(MatcherType[str]):
    """An ancestor of the directory is indeterminate, since searching or moving it affects the directory's contents."""

    def compile_predicate(self, under: str, directory: Path) -> Predicate:
        root = _expand_path(under, directory)
        real_root = os.path.join(os.path.realpath(root), "")
        lexical_root = os.path.join(os.path.normpath(root), "")
        folded_roots = fold_text(real_root), fold_text(lexical_root)

        def is_ancestor(value: ArgumentValue) -> bool:
            return any(folded_root.startswith(value.folded_paths) for folded_root in folded_roots)

        def match_value(value: ArgumentValue) -> MatchResult:
            if not value.resolved_paths:
                return None
            if any(path.startswith(folded_roots) for path in value.folded_paths):
                return True if all(path.startswith(real_root) for path in value.resolved_paths) else None
            return None if is_ancestor(value) else False

        prefixes = set(folded_roots)
        for folded_root in folded_roots:
            separator_indexes = (index for index, character in enumerate(folded_root) if character == os.sep)
            prefixes.update(folded_root[: index + 1] + KEY_TERMINATOR for index in separator_indexes)
        return Predicate(match_value, self._list_index_keys, prefixes, may_contain_match=is_ancestor)

    def find_contradiction(self, under: str, context: CheckContext) -> str | None:
        if re.search(r"[*?]|, |\{.*,", under) and _is_absent(_expand_path(under, context.directory)):
            return f"`under` takes one directory, not the pattern or list '{under}'. Write one rule per directory."
        return None

    def find_defect(self, under: str, context: CheckContext) -> str | None:
        if _exists_as_relative(under, context.directory):
            return _describe_absolute_path("under", under, context.directory)
        path = _expand_path(under, context.directory)
        return f"`under` names {to_single_line(path)}, which does not exist." if _is_absent(path) else None

    @staticmethod
    def _list_index_keys(value: ArgumentValue) -> tuple[str, ...]:
        return tuple(path + KEY_TERMINATOR for path in value.folded_paths)


class HostMatcher(MatcherType[str]):
    def compile_predicate(self, pattern: str, directory: Path) -> Predicate:
        parts = urlsplit(f"//{pattern}")
        expected_host = parts.hostname or ""
        expected_port = parts.port
        if ":" in expected_host:
            expected_host = str(ipaddress.ip_address(expected_host))
        is_wildcard = expected_host.startswith("*.")
        suffix = expected_host.removeprefix("*")

        def match_value(value: ArgumentValue) -> MatchResult:
            address = value.address
            if address is None:
                return None
            is_host_match = address.host.endswith(suffix) if is_wildcard else address.host == expected_host
            if not is_host_match:
                return False
            if expected_port is None:
                return True if address.has_default_port else None
            return address.port == expected_port

        return Predicate(match_value, self._list_index_keys, [suffix[::-1]])

    @staticmethod
    def _list_index_keys(value: ArgumentValue) -> tuple[str, ...]:
        """The host is reversed, so that a domain suffix becomes an index prefix."""
        return (value.address.host[::-1],) if value.address else ()


# A rule is indexed by the first of these keys that its first matcher sets.
MATCHER_TYPES: dict[str, MatcherType[Any]] = {
    "under": DirectoryMatcher(),
    "equals": OneOfMatcher(),
    "one_of": OneOfMatcher(),
    "matches": GlobMatcher(),
    "min": MinimumMatcher(),
    "max": MaximumMatcher(),
    "host": HostMatcher(),
}


def list_operands(matcher: Matcher) -> list[tuple[MatcherType[Any], Any]]:
    """Return the type and the configured value of each key that `matcher` sets."""
    operands = []
    for key, matcher_type in MATCHER_TYPES.items():
        if (operand := getattr(matcher, key)) is not None:
            operands.append((matcher_type, operand))
    return operands


def compile_matcher(matcher: Matcher, directory: Path) -> list[Predicate]:
    predicates = [
        matcher_type.compile_predicate(operand, directory) for matcher_type, operand in list_operands(matcher)
    ]
    for index, predicate in enumerate(predicates):
        if may_contain_match := predicate.may_contain_match:
            for other_index, other_predicate in enumerate(predicates):
                if other_index != index:
                    predicates[other_index] = _relax_predicate(other_predicate, may_contain_match)
    return predicates


def _relax_predicate(predicate: Predicate, may_contain_match: Callable[[ArgumentValue], bool]) -> Predicate:
    def match_value(value: ArgumentValue) -> MatchResult:
        result = predicate.match_value(value)
        return None if result is False and may_contain_match(value) else result

    return Predicate(match_value)


def _find_comma_list(strings: Iterable[str]) -> str | None:
    for string in strings:
        if _COMMA_LIST.fullmatch(string):
            return f"{to_json(string)} is compared as one value. Write a list as `one_of: [{to_single_line(string)}]`."
    return None


def _expand_path(path: str, directory: Path) -> str:
    return os.path.join(directory, os.path.expanduser(path))


def _is_absent(path: str) -> bool:
    """Return False for a path that is inaccessible, which `os.path.exists` would report as absent."""
    try:
        return stat_or_none(path, follow_symlinks=False) is None
    except OSError as error:
        return not isinstance(error, PermissionError)


def _exists_as_relative(path: str, directory: Path) -> bool:
    """Whether `path` is absolute, and names another existing path in `directory` without its leading slash."""
    relative_path = path.lstrip("/")
    if relative_path in ("", path):
        return False
    candidate = directory / relative_path
    return os.path.lexists(candidate) and os.path.realpath(candidate) != os.path.realpath(path)


def _describe_absolute_path(key: str, path: str, directory: Path) -> str:
    return f"`{key}: {path}` is an absolute path. Write '{path.lstrip('/')}' for the path relative to {directory}."
