"""Finds where an address, path or id in a call's arguments first appeared. This informs the approver only."""

import re
from collections.abc import Iterator, Sequence

from doorkeep.messages import JSONObject

_PATH_NAME = re.compile(
    r"(?i:(?:path|file|filename|dir|directory|folder)s?$|^(?:source|src|destination|dest|dst|target|cwd|root|from|to)$)"
)
_ID_NAME = re.compile(
    r"(?i:(?:^|[_-])(?:id|key|uuid|iban|account|recipient|channel|user|repo)s?$)|[a-z](?:Id|ID|Key)s?$"
)
_ADDRESS = re.compile(r"(?i)(?:https?://|www\.)[^\s\"'<>]+|(?<![\w.+-])[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+")
_ID_VALUE = re.compile(r"(?=\S*(?:[\d/]|\w\.\w))\S{4,200}")
_MAX_HINTS_PER_TEXT = 20
_MAX_REFERENCE_LENGTH = 500


def is_path_argument(name: str) -> bool:
    return bool(_PATH_NAME.search(name))


def iterate_leaves(name: str, value: object) -> Iterator[tuple[str, object]]:
    """Yield every scalar in the JSON `value` with its nearest enclosing key, which defaults to `name`."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from iterate_leaves(key, item)
    elif isinstance(value, list):
        for item in value:
            yield from iterate_leaves(name, item)
    else:
        yield name, value


def _iterate_references(arguments: JSONObject) -> Iterator[str]:
    for name, value in iterate_leaves("", arguments):
        if type(value) not in (str, int):
            continue
        text = str(value)
        if not text.strip("./ "):
            continue
        if len(text) <= _MAX_REFERENCE_LENGTH and _is_reference(name, text):
            yield text
        else:
            for address in _ADDRESS.findall(text)[:_MAX_HINTS_PER_TEXT]:
                yield address.rstrip(".,;:!?)")


def _is_reference(argument_name: str, text: str) -> bool:
    return is_path_argument(argument_name) or bool(_ID_NAME.search(argument_name) or _ID_VALUE.fullmatch(text))


def find_origins(arguments: JSONObject, texts: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Map each reference in `arguments` to its source. `texts` holds the session's (source, text) pairs in order."""
    origins = {}
    for reference in dict.fromkeys(_iterate_references(arguments)):
        search_text = re.sub(r"^https?://(?=.)", "", reference)  # A model often adds the scheme.
        # The boundaries keep ops@example.co from matching inside ops@example.com.
        token_pattern = re.compile(rf"(?<![\w@-])(?<!\w\.){re.escape(search_text)}(?![\w@-]|\.\w)")
        sources = (source for source, text in texts if search_text in text and token_pattern.search(text))
        origins[reference] = next(sources, "in this call: the model wrote it")
    return origins
