"""The base class and the validated string types of all configuration sections."""

import re
from contextlib import suppress
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict

# The characters that \t, \n, \b, \P and the other escape sequences produce inside double quotes.
_CONTROL_CHARACTER = r"[\x00-\x1f\x85\u2028\u2029]"
_ESCAPE_IN_PATH = re.compile(
    rf"""
    ^(-[\w-]+=)? ([A-Za-z]: | %\w+% | \\) .* {_CONTROL_CHARACTER}  # starts with a drive, a variable or a UNC prefix
    | ^(-[\w-]+=)? (\.\.?|~|[./~][^ \n]*[\w.]) {_CONTROL_CHARACTER} \w  # starts like a POSIX path
    | [\s;=] [A-Z]: (\\[^ \n]{{0,260}})? {_CONTROL_CHARACTER} [a-z]  # a drive later in a command line
    | [\a\b\f\v\x85\u2028\u2029] \w  # escape sequences that do not occur in ordinary text
    """,
    re.VERBOSE,
)
_ESCAPE_ERROR = (
    "this path contains a control character, because a backslash in double quotes starts an escape sequence such as "
    "\\t or \\n. Use forward slashes, write each backslash twice, or use single quotes in YAML and TOML"
)


class Section(BaseModel):
    # Inputs may be secrets, so validation errors never quote them.
    model_config = ConfigDict(
        extra="forbid", frozen=True, hide_input_in_errors=True, allow_inf_nan=False, defer_build=True
    )


def _validate_http_url(url: str) -> str:
    url = url.strip()
    with suppress(ValueError):  # The exception's message may contain a password.
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable():
            return url
    raise ValueError("expected a URL that starts with http:// or https://")


def _validate_header_text(value: str) -> str:
    value = value.strip()
    if not (value.isascii() and value.isprintable()):
        raise ValueError("an HTTP header can contain only printable ASCII; check for a line break or a curly quote")
    return value


def check_path(path: str) -> str:
    if re.search(_CONTROL_CHARACTER, path):
        raise ValueError(_ESCAPE_ERROR)
    return path


def check_path_escapes(text: str) -> str:
    """Validate `text`, which may be a path or multi-line text. A final line feed, as in a block scalar, marks text."""
    if not text.endswith("\n") and _ESCAPE_IN_PATH.search(text):
        raise ValueError(f"{_ESCAPE_ERROR}. If the value is multi-line text, end it with a line feed")
    return text


PathText = Annotated[str, AfterValidator(check_path)]
HttpUrl = Annotated[str, AfterValidator(_validate_http_url)]
HeaderText = Annotated[str, AfterValidator(_validate_header_text)]
