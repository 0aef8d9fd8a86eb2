"""The .gitignore rules that apply to a directory."""

import io
import os
import re
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from doorkeep_servers.files.workspace import open_text_file

MAX_GITIGNORE_BYTES = 1 << 20

# One item per .gitignore file, innermost first: the length of its directory prefix, and its patterns.
type IgnoreRules = tuple[tuple[int, GitIgnoreSpec], ...]


def normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def get_prefix_length(directory: Path) -> int:
    """Return the length of `directory` including the trailing separator."""
    return len(os.path.join(directory, ""))


def load_inherited_rules(root: Path, directory: Path) -> IgnoreRules:
    rules: IgnoreRules = ()
    for ancestor in reversed(directory.relative_to(root).parents):
        rules = add_directory_rules(root / ancestor, rules)
    if is_ignored(f"{directory}/", rules):
        return ()  # An ignored directory is searched if the caller names it explicitly.
    return rules


def add_directory_rules(directory: Path, rules: IgnoreRules) -> IgnoreRules:
    patterns: list[Any] = []
    with suppress(OSError), open_text_file(directory / ".gitignore") or io.BytesIO() as file:
        for line in file.read(MAX_GITIGNORE_BYTES).decode("utf-8-sig", "replace").splitlines():
            with suppress(ValueError, re.error):  # git also skips an invalid pattern.
                patterns += GitIgnoreSpec.from_lines([normalize_name(line)]).patterns
    if not patterns:
        return rules
    return ((get_prefix_length(directory), GitIgnoreSpec(patterns)), *rules)


def is_ignored(path: str, rules: IgnoreRules) -> bool:
    for prefix_length, spec in rules:
        verdict = spec.check_file(normalize_name(path[prefix_length:])).include
        if verdict is not None:
            return verdict
    return False
