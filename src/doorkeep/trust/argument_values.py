"""A call's argument values, with the normalized forms in which a server may interpret them."""

import ipaddress
import math
import os
import posixpath
import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote, urlsplit

from doorkeep.text import remove_invisible
from doorkeep.trust.commands import is_compound_command, list_command_variants

# Servers interpret these differently: home directories, variables, URIs, globs, quotes and padding.
_AMBIGUOUS_PATH = re.compile(
    r"""^[~\s"'-]|[\s"']$|^[A-Za-z][\w+.-]+:|^:|[*?]|\$([{(]|[A-Z_][A-Z\d_]*\b)|%[A-Z_a-z]\w\w+%"""
)
_UNAMBIGUOUS_URL = re.compile(
    r"(?i)https?://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:\d{1,5})?([/?#][^\s\\]*( [^\s\\:]+)*)?", re.ASCII
)
_PARENT_SEGMENT = re.compile(r"(?:^|/)\.\.(?:[/?#;]|$)")
# A path such as /proc/self/cwd resolves differently in the server's process.
_PROCESS_RELATIVE_PATH = re.compile(r"/+(proc|dev(?!/shm))/")


def fold_text(text: str) -> str:
    """Remove invisible characters, then apply NFKC normalization and case folding."""
    return unicodedata.normalize("NFKC", remove_invisible(text)).casefold()


def decode_text(text: str) -> str:
    """Percent-decode and fold `text`, remove the whitespace that URL parsers drop, and unify its slashes."""
    folded_text = fold_text(unquote(unquote(text)))
    single_line = re.sub(r"[\t\n]", "", folded_text)
    return re.sub(r"[/\\]+", "/", single_line.strip().strip("\"'"))


def normalize_text(text: str) -> str:
    """Return one canonical form for all the strings that a lenient server may treat as equal to `text`."""
    return posixpath.normpath(decode_text(text))


def make_relative(normalized_path: str, directory: Path) -> str:
    return normalized_path.removeprefix(normalize_text(str(directory)) + "/")


@dataclass(frozen=True, slots=True)
class Address:
    host: str
    port: int
    has_default_port: bool


class ArgumentValue:
    """One scalar argument. Each normalized form is computed once, however many rules use it."""

    def __init__(self, raw: object, directory: Path, *, is_command: bool = False) -> None:
        self.raw = raw
        self.text = raw if isinstance(raw, str) and raw.strip() else None
        is_number = type(raw) is int or (type(raw) is float and math.isfinite(raw))
        self.number: float | None = raw if is_number else None  # type: ignore[assignment]
        self.is_compound = is_command and is_compound_command(self.text or "")
        self._directory = directory
        self._is_command = is_command

    @cached_property
    def normalized_text(self) -> str:
        return normalize_text(self.text or "")

    @cached_property
    def command_variants(self) -> list[str]:
        if not self._is_command:
            return []
        return [decode_text(command) for command in list_command_variants(self.text or "")]

    @cached_property
    def normalized_variants(self) -> tuple[str, ...]:
        """The normalized text, the commands that it runs, and the relative form of an absolute path."""
        variants = [self.normalized_text, *map(posixpath.normpath, self.command_variants)]
        if self.normalized_text.startswith("/"):
            variants.append(make_relative(self.normalized_text, self._directory))
        return tuple(dict.fromkeys(variants))

    @cached_property
    def glob_candidates(self) -> tuple[str, ...]:
        """The strings to match a glob against. Empty for a non-string, a compound command or a `..` segment."""
        if self.text is None or self.is_compound or _PARENT_SEGMENT.search(decode_text(self.text)):
            return ()
        return self.text, *self.normalized_variants, *(variant + "/" for variant in self.normalized_variants)

    @cached_property
    def resolved_paths(self) -> list[str]:
        """Every real path that the value may denote, with a trailing separator. Empty if the path is ambiguous.

        The value is resolved with and without percent-decoding, and with `..` applied before and after symlinks.
        """
        if not self.text or self.is_compound:
            return []
        decoded_text = unquote(self.text)
        paths: list[str] = []
        for text in dict.fromkeys([self.text, decoded_text, unquote(decoded_text)]):
            joined_path = os.path.join(self._directory, text)
            normalized_path = os.path.normpath(joined_path)
            if _is_ambiguous_path(text) or _PROCESS_RELATIVE_PATH.match(normalized_path):
                return []
            paths += [joined_path, normalized_path]
        return [os.path.join(os.path.realpath(path), "") for path in dict.fromkeys(paths)]

    @cached_property
    def folded_paths(self) -> tuple[str, ...]:
        """`resolved_paths` and the path with its symlinks unresolved, all case-folded."""
        if not self.resolved_paths:
            return ()
        lexical_path = os.path.normpath(os.path.join(self._directory, self.text or ""))
        return tuple(map(fold_text, {*self.resolved_paths, os.path.join(lexical_path, "")}))

    @cached_property
    def address(self) -> Address | None:
        """The host and port, if the value is a URL that every parser interprets identically."""
        if not self.text or self.is_compound:
            return None
        if not self.text.isprintable() or not _UNAMBIGUOUS_URL.fullmatch(self.text):
            return None
        try:
            return _parse_address(self.text)
        except ValueError:
            return None


def flatten_argument(argument: object, directory: Path, *, is_command: bool = False) -> list[ArgumentValue]:
    """Return the items of a list, or else `argument` itself. An empty list is one value, so that it is matched too."""
    if not isinstance(argument, list) or not argument:
        return [ArgumentValue(argument, directory, is_command=is_command)]
    values = []
    for item in argument:
        values += flatten_argument(item, directory, is_command=is_command)
    return values


def _is_ambiguous_path(text: str) -> bool:
    if _AMBIGUOUS_PATH.search(text) or (os.sep == "/" and "\\" in text):
        return True
    # These Unicode spaces are not printable, but occur in file names such as those of macOS screenshots.
    return not re.sub("[\xa0\u202f\u3000]", " ", text).isprintable()


def _parse_address(url: str) -> Address | None:
    parts = urlsplit(url)
    host = (parts.hostname or "").removesuffix(".")
    if ":" in host or re.fullmatch(r"\d+|0x[0-9a-f]*", host.rpartition(".")[2]):
        ip_address = ipaddress.ip_address(host)  # Raises ValueError for 2130706433, 127.1 and 0177.0.0.1.
        if ip_address.is_unspecified or getattr(ip_address, "ipv4_mapped", None):
            return None
        host = str(ip_address)
    if "" in host.split("."):
        return None
    default_port = 443 if parts.scheme == "https" else 80
    port = default_port if parts.port is None else parts.port
    return Address(host, port, port == default_port)
