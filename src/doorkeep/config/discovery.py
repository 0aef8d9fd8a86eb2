"""Finds secrets that no setting names: inside connection strings, and in the working directory's files."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from doorkeep.config.dotenv_syntax import parse_dotenv
from doorkeep.config.secrets import Secrets, classify_value, is_secret_name
from doorkeep_servers.credentials import is_readable

type NamedValues = Sequence[tuple[str, str]]

_MAX_FILE_BYTES = 1 << 18
# `urlsplit` fails on an unescaped `#`, `/` or `@` in a password. Digits followed by a slash are a port and a path.
_USERINFO = re.compile(r"://([^\s:/@]{0,200})(?::(?!\d+/)([^\s,]{1,200}))?@")
_PARAMETER = re.compile(r"(?<![\w-])([\w-]++)=([^\s;&]++)")
_USERNAME_NAME = re.compile(r"(?i)(USER(_?NAME)?|DB(_?NAME)?|DATABASE(_?NAME)?)$")
_GIT_SETTING = re.compile(r"(?m)^[ \t]*+(\w++)[ \t]*=[ \t]*(\S.*)")


def find_usernames(named_values: NamedValues) -> set[str]:
    """A password that equals the name of its user or database, as in `postgres:postgres`, is not a secret."""
    usernames = {value for name, value in named_values if _USERNAME_NAME.search(name)}
    for _, value in named_values:
        for match in _USERINFO.finditer(value):
            # Without a password, the username of an HTTP URL may be a token.
            if match[2] or "http" not in value:
                usernames.add(match[1])
    return {username for username in usernames if re.fullmatch(r"[A-Za-z_-]+", username) and is_readable(username)}


def add_embedded_secrets(secrets: Secrets, named_values: NamedValues) -> None:
    embedded_values: list[tuple[str, str]] = []
    for _, value in named_values:
        embedded_values.extend(_find_embedded_values(value))
    _add_secrets(secrets, embedded_values, find_usernames(named_values))


def add_directory_secrets(secrets: Secrets, directory: Path) -> None:
    """The files in `directory` have no consent, so their values are only masked, and read errors are ignored."""
    dotenv, _ = parse_dotenv(_read_text_or_empty(directory / ".env"))
    git_settings = _GIT_SETTING.findall(_read_text_or_empty(directory / ".git" / "config"))
    named_values = [*dotenv.items(), *git_settings]
    _add_secrets(secrets, named_values, find_usernames(named_values))
    add_embedded_secrets(secrets, named_values)


def _add_secrets(secrets: Secrets, named_values: NamedValues, usernames: set[str]) -> None:
    for name, value in named_values:
        has_secret_name = is_secret_name(name) or re.search(r"(?i)_PWD$|^pwd$", name)
        if not has_secret_name or value in usernames:
            continue
        strength = classify_value(name, value)
        # Otherwise a repository could mask a sentence or a tool name in the user's task.
        if strength == "strong" and _is_prose(value):
            strength = "weak"
        secrets.add_discovered(value, strength)


def _is_prose(value: str) -> bool:
    is_sentence = len(value.split()) > 2 and "-----BEGIN" not in value
    return is_sentence or (is_readable(value) and re.search(r"[\s_]", value) is not None)


def _find_embedded_values(value: str) -> Iterator[tuple[str, str]]:
    for username, password in _USERINFO.findall(value):
        if len(username) >= 20 and not is_readable(username):
            yield "token", username
        if "${" not in password:
            yield "password", password
            yield "password", unquote(password)
    yield from _PARAMETER.findall(value)


def _read_text_or_empty(path: Path) -> str:
    if os.path.isfile(path):  # This is False for an inaccessible path, which no tool can read either.
        with suppress(OSError), path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES)
            return content.decode(json.detect_encoding(content), "replace")
    return ""
