"""Makes text from a model, a server or a file safe to display, store and compare."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
lazy import difflib

_NON_PLAIN_CHARACTER = re.compile(r"[^\n\t\x20-\x7e]")
_INVISIBLE_CATEGORIES = ("Cc", "Cf", "Cs", "Co", "Zl", "Zp")
# These are letters or marks by category, but have no glyph: fillers, variation selectors and the blank Braille cell.
_BLANK_GLYPH = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_invisible(text: str) -> str:
    """Escape every character without a glyph, for a user who must review each one."""
    return _NON_PLAIN_CHARACTER.sub(_escape_if_invisible, text)


def escape_controls(text: str) -> str:
    """Escape only terminal and bidirectional controls, so that emoji and joined scripts in prose stay intact."""
    return _CONTROL_CHARACTER.sub(_escape_match, text.replace("\r\n", "\n"))


def remove_invisible(text: str) -> str:
    return _NON_PLAIN_CHARACTER.sub(lambda match: "" if _is_invisible(match[0]) else match[0], text)


def to_single_line(text: str, width: int | None = None) -> str:
    if width and len(text) > width:
        text = text[:width] + "…"
    return escape_invisible(text).replace("\n", "\\n").replace("\t", "\\t")


def replace_surrogates(text: str) -> str:
    """File names and command lines can contain lone surrogates, which UTF-8 cannot encode."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """A sentence with a leading space, or an empty string if no known name is similar."""
    matches = difflib.get_close_matches(name, list(known_names), n=1, cutoff=0.5)
    return f" Did you mean '{matches[0]}'?" if matches else ""


def to_json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent, default=str)


def compute_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def iterate_strings(value: object, *, keys: bool = False) -> Iterator[str]:
    """Yield every string in a JSON value, at any depth. With `keys`, the keys of objects are included."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        children = [*value, *value.values()] if keys else list(value.values())
        yield from iterate_strings(children, keys=keys)
    elif isinstance(value, list):
        for item in value:
            yield from iterate_strings(item, keys=keys)


def _is_invisible(character: str) -> bool:
    return unicodedata.category(character) in _INVISIBLE_CATEGORIES or bool(_BLANK_GLYPH.match(character))


def _escape_match(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def _escape_if_invisible(match: re.Match[str]) -> str:
    character = match[0]
    return _escape_match(match) if _is_invisible(character) or character.isspace() else character
