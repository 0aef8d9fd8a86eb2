"""Recognises credentials by their format, in time that is linear in the length of the text."""

import re
from collections.abc import Iterable, Iterator
from functools import cache

lazy from kingfisher_sdk import Scanner

type Span = tuple[int, int]

MASK = "[" + "secret withheld]"  # Concatenated so that this file can be read and edited through the host.

_MIN_CREDENTIAL_CHARS = 16  # The last line of a private key. A password in a URL may be shorter.
_MIN_TOKEN_CHARS = 20
_AWS_SECRET_CHARS = 40
_WINDOW_CHARS = 1 << 16  # Bounds the input of each rule, regardless of its complexity.
_OVERLAP_CHARS = 1 << 12  # The longest token that is recognised across a window boundary.
_TOKEN_CHARS = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz_-+/"
_CHARACTER_CLASSES = bytes(ord("t" if byte in _TOKEN_CHARS else " ") for byte in range(256))
_LONG_RUN = re.compile(b"t" * _MIN_TOKEN_CHARS + b"+")
_PUNCTUATION_TO_SPACE = bytes.maketrans(b",()[]<>{}&", b" " * 10)  # Many rules require whitespace after a token.

_READABLE_TEXT = re.compile(
    r"(?:[A-Z]{0,6}[a-z]{2,15}+(?![a-z])|(?:[A-Z]{1,15}+|[A-Z]?[a-z])(?![A-Za-z])|\d{1,5}+(?![A-Za-z\d])|[\W_])*+",
    re.ASCII,
)
_HEX = re.compile(r"[\da-fA-F-]+")  # Commit ids, checksums and UUIDs.
# Each segment is short (`utf8`, `19T10`), or consists of words and then a number (`IsEnabled`, `20250929`).
_IDENTIFIER = re.compile(
    r"(?:(?>[A-Za-z\d]{0,5}+(?![A-Za-z\d])"
    r"|(?:[A-Z]?[a-z]{2,}+|A[st]|By|I[dfns]|My|No|O[fnr]|To|Up|[A-Z]{3,}(?![a-z])|AI|DB|ID|IO)*+\d*+)(?:[_+/-]|\Z))++",
    re.ASCII,
)
# Checksums in lock files, and data URLs.
_LABELLED_BASE64 = re.compile(r"(?:sha(?:1|256|384|512)[-=]|h1:|;base64,)[\w+/=-]++", re.ASCII)
_PLACEHOLDER = re.compile(
    r"(?i:(my|the|test)?[_-]?(pass(word|wd)?|secret|token|api[_-]?key)|true|false|none|null|change[_-]?(me|this)"
    r"|not[_-]needed|(\w{1,20}[_-])?your[_-][a-z_-]+|[\w-]{0,12}(x{6}x*+|\*{3}\**+|\.\.\.))"
    r"|eyJ[\w-]+\.eyJzdWIiOiIxMjM0NTY3ODkw.+"  # The sample JWT, whose subject is 1234567890.
)

# The character classes exclude templates such as ${PASSWORD}, {password} and <password>, and shell operators.
_URL_USERINFO = re.compile(r"://([\w.%+~-]{0,200}+)(?::([\w.%+~!*=^-]{1,400}+))?@([\w.-]{1,253}+)", re.ASCII)
_SAMPLE_HOST = re.compile(r"[^.]+|127\.[\d.]+|(.+\.)?(example(\.\w+)?|test|invalid|localhost)")
_AUTHORIZATION = re.compile(r"(?i)authorization\W{1,6}(?:bearer|basic|token) +([\w.+/=~-]{20,}+)", re.ASCII)
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----((?:[\w\s+/=:,\\\"'>\[\]]|-(?!----)){0,16384}+)", re.ASCII
)
_BASE64_LINE = re.compile(r"(?<!\\)[A-Za-z\d+/]{16,}+=*")


def is_readable(value: str) -> bool:
    """Whether `value` consists of words, short numbers and punctuation, as identifiers and paths do."""
    return _READABLE_TEXT.fullmatch(value) is not None


def is_placeholder(value: str) -> bool:
    return _PLACEHOLDER.fullmatch(value) is not None


def may_contain_credential(text: str) -> bool:
    return len(text) >= _MIN_CREDENTIAL_CHARS or "@" in text


def mask_credentials(text: str) -> str:
    """Replace each credential in `text` with MASK. The line count is preserved."""
    return mask_spans(text, _find_credentials(text))


def mask_spans(text: str, spans: Iterable[Span]) -> str:
    parts = []
    index = 0
    for start, end in sorted(spans):
        if start >= index:
            parts += [text[index:start], MASK]
        index = max(index, end)
    return "".join([*parts, text[index:]])


def _find_credentials(text: str) -> Iterator[Span]:
    """The spans may overlap, and none contains a line break."""
    if "@" in text:
        yield from _find_url_credentials(text)
    for start in range(0, len(text), _WINDOW_CHARS):
        window = text[start : start + _WINDOW_CHARS + _OVERLAP_CHARS]
        if _has_random_run(window):
            yield from ((start + token_start, start + token_end) for token_start, token_end in _find_tokens(window))


def _has_random_run(text: str) -> bool:
    """A cheap prefilter, so that the rule set is not loaded for ordinary text."""
    if not any(map(_is_random_run, _find_long_runs(text))):
        return False
    return any(map(_is_random_run, _find_long_runs(_LABELLED_BASE64.sub(" ", text))))


def _find_long_runs(text: str) -> Iterator[str]:
    character_classes = text.encode("ascii", "replace").translate(_CHARACTER_CLASSES)
    return (text[match.start() : match.end()] for match in _LONG_RUN.finditer(character_classes))


def _is_random_run(run: str) -> bool:
    """A slash separates the parts of a path, except in a run that may be an AWS secret key."""
    parts = [run] if len(run) == _AWS_SECRET_CHARS else run.split("/")
    return any(
        len(part) >= _MIN_TOKEN_CHARS and not (_IDENTIFIER.fullmatch(part) or _HEX.fullmatch(part)) for part in parts
    )


def _find_url_credentials(text: str) -> Iterator[Span]:
    for match in _URL_USERINFO.finditer(text):
        username, password, host = match.groups("")
        is_http = text.endswith(("http", "https"), 0, match.start())  # There the username may be a token.
        if is_http and len(username) >= 20 and not is_readable(username) and not is_placeholder(username):
            yield match.span(1)
        if not password or password == username or is_placeholder(password) or re.fullmatch(r"%s|[A-Z_]+", password):
            continue
        if not _SAMPLE_HOST.fullmatch(host) or (len(password) >= 12 and not is_readable(password)):
            yield match.span(2)


def _find_tokens(window: str) -> Iterator[Span]:
    for match in _AUTHORIZATION.finditer(window):
        if not is_readable(match[1]) and not is_placeholder(match[1]):
            yield match.span(1)
    # The rule set's own rule for private keys misses a truncated key, and its span includes line numbers.
    for match in _PRIVATE_KEY.finditer(window):
        lines = _BASE64_LINE.finditer(window, *match.span(1))
        yield from (line.span() for line in lines if not is_readable(line[0]))
    # One byte per character, so that the offsets of a finding are indexes into `window`.
    data = window.encode("ascii", "replace").translate(_PUNCTUATION_TO_SPACE).replace(b"-----BEGIN", b" " * 10)
    for finding in _load_scanner().scan(data + b"\n"):
        start = finding.location["start_offset"]
        end = finding.location["end_offset"]
        token = window[start:end]
        # Generic rules match any assignment to a name such as `key`. Invisible findings are mostly public ids.
        is_specific = "generic" not in finding.rule_id and (finding.visible or "secret" in finding.rule_id)
        is_random = not (is_readable(token) or _HEX.fullmatch(token)) or _has_random_run(token)
        is_token = len(token) >= _MIN_TOKEN_CHARS and len(token.split()) == 1
        if is_specific and is_random and is_token and not is_placeholder(token):
            yield start, start + len(token.rstrip())


@cache
def _load_scanner() -> Scanner:
    return Scanner(base64=False)
