"""Detects arguments that refer to doorkeep's own configuration or state."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from doorkeep.messages import JSONObject
from doorkeep.text import replace_surrogates
from doorkeep.trust.origins import is_path_argument, iterate_leaves

_PATH_MAX = 4096
_FILE_ARGUMENT_NAMES = ("name", "out", "output", "uri")
_TEXT_ARGUMENT = re.compile(r"(?i)(content|text|body|message)s?$")
_REMOVAL_TOOL_PATTERN = re.compile(
    r"(?i)(?:^|[_.-])(?:move|mv|rename|delete|remove|rm|trash)(?:[_-]?(?:file|dir|directory|folder|path|tree)s?)?$"
)
_BASE_DIRECTORY_ARGUMENT = re.compile(r"(?i)repo|project|work|base|root|cwd")
_DESTINATION_ARGUMENT = re.compile(r"(?i)^(?:dest|dst|new|to)")


class ProtectedPaths:
    def __init__(self, paths: Sequence[Path], directory: Path, *, is_remote: bool) -> None:
        self._paths = set(map(_canonicalize_path, paths))
        # A directory named .env is a virtualenv, so its contents are not protected.
        self._tree_prefixes = tuple(_canonicalize_path(path) for path in paths if path.name != ".env")
        self._directory = directory
        self._is_remote = is_remote

    def find_in_arguments(self, arguments: JSONObject, tool_name: str = "") -> str | None:
        """The argument that names a protected path, or its ancestor if `tool_name` denotes a move or a deletion."""
        is_removal = _REMOVAL_TOOL_PATTERN.search(tool_name)
        for name, text in iterate_leaves("", arguments):
            if isinstance(text, str) and _may_be_path(name, text):
                for path in self._iterate_candidate_paths(text):
                    canonical_path = _canonicalize_path(path)
                    if canonical_path in self._paths or canonical_path.startswith(self._tree_prefixes):
                        return text
                    if is_removal and self._replaces_ancestor(name, path):
                        return text
        return None

    def _replaces_ancestor(self, argument_name: str, path: str) -> bool:
        if _BASE_DIRECTORY_ARGUMENT.search(argument_name):
            return False
        if not any(protected_path.startswith(_canonicalize_path(path)) for protected_path in self._paths):
            return False
        # A move into an existing directory does not replace it.
        return not (_DESTINATION_ARGUMENT.match(argument_name) and os.path.isdir(path))

    def _iterate_candidate_paths(self, text: str) -> Iterator[str]:
        decoded_text = re.sub(r"(?i)^file:(//[^/]*)?", "", unquote(text).strip(" \"'"))
        expanded_text = os.path.expanduser(os.path.expandvars(_sanitize_path(decoded_text)))
        for path in {_sanitize_path(text), expanded_text}:
            if self._is_remote and not os.path.isabs(path):
                continue  # Only an absolute path can denote the same file for a remote server.
            joined_path = os.path.join(self._directory, path)
            normalized_path = os.path.normpath(joined_path)
            if len(normalized_path) < _PATH_MAX:
                yield from {joined_path, normalized_path}


def _may_be_path(argument_name: str, text: str) -> bool:
    if is_path_argument(argument_name) or argument_name.lower() in _FILE_ARGUMENT_NAMES:
        return True
    return os.sep in text and not _TEXT_ARGUMENT.search(argument_name)


def _sanitize_path(path: str) -> str:
    """Replace the surrogates and null characters that system calls reject."""
    return replace_surrogates(path).replace("\0", "_")


def _canonicalize_path(path: str | Path) -> str:
    return os.path.join(os.path.realpath(path), "").casefold()
