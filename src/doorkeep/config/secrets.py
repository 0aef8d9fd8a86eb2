"""Classifies secrets, and masks them in all text that is stored, displayed or sent to a model."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal
from urllib.parse import quote

from doorkeep_servers.credentials import MASK as MASK
from doorkeep_servers.credentials import (
    Span,
    is_placeholder,
    is_readable,
    mask_credentials,
    mask_spans,
    may_contain_credential,
)

MIN_LENGTH = 8

_SECRET_KEYWORD = r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|AUTHORIZATION|COOKIE|[_-]PAT|[_-]PASS)S?"
_SECRET_NAME = re.compile(rf"{_SECRET_KEYWORD}(?![A-Z])", re.IGNORECASE)
_CREDENTIAL_NAME = re.compile(rf"{_SECRET_KEYWORD}$", re.IGNORECASE)
_FALSE_POSITIVE_NAME = re.compile(
    r"(?<![A-Z])((MON|DON|TUR|HOC|JOC|WHIS|HOT)KEYS?|MAX[_-](\w+[_-])?TOKENS)(?![A-Z])", re.IGNORECASE
)

# A value under one of these names is a credential even if it is readable. Under SORT_KEY or TOKEN_URL it is not.
_PASSWORD_KEYWORD = (
    r"PASS(WORD|WD|PHRASE)?|PWD|SECRET|TOKEN|(API|ACCESS|SECRET|PRIVATE|SIGNING|ENCRYPTION|AUTH)[_-]?KEY"
)
_PASSWORD_NAME = re.compile(rf"(?i)({_PASSWORD_KEYWORD}|PAT|AUTHORIZATION|COOKIE)S?([_-]?(\d+|VALUE))?$")
_LOOKUP_KEY_NAME = re.compile(r"(?i)(SORT|PARTITION|PRIMARY|FOREIGN|INDEX|CACHE|PROJECT|ROUTING|OBJECT|S3)[_-]?KEYS?$")
# These name a property of a secret, regardless of the value.
_SETTING_NAME = re.compile(
    r"(?i)(TOKEN|AUTHORIZATION|RESET)[_-]?(URL|URI|ENDPOINT)$"
    r"|(KEY|TOKEN|SECRET|PASSWORD|COOKIE)[_-]?(ALGORITHM|HASHER|MODEL|TYPE|TTL|LIFETIME|EXPIRY|EXPIRES[_-]?IN|DOMAIN)$"
)
_PASSWORD_PREFIX = re.compile(rf"(?i)(://[^\s:/@]*:|({_PASSWORD_KEYWORD})[\"']? *[=:] *[\"']?|--password +|bearer +)\Z")
_PATH = re.compile(r"(~|\.{0,2}|[A-Za-z]:)[/\\].*")
_BRACKETED = re.compile(r"<.+>|\[\w+\]")  # A template, or a special token of a language model.
_KEY_FILE_SUFFIXES = (".pem", ".key", ".p8", ".p12", ".json", ".txt")
_COMMON_WORD = re.compile(r"[A-Z]?[a-z]{1,12}|[A-Z]{1,12}|[a-z]{1,12}_[a-z]{1,12}")
_CONTEXT_CHARS = 100  # The length of the text before a weak password that is searched for its name.
_MIN_WEAK_LENGTH = 4

# A strong secret is masked wherever it occurs. A weak one also occurs in ordinary text, so only where it is a password.
type Strength = Literal["strong", "weak", "public"]


def _normalize_name(name: str) -> str:
    """Split camelCase in `name`, and remove false positives such as MONKEY and MAX_TOKENS."""
    return _FALSE_POSITIVE_NAME.sub("_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(_normalize_name(name)))


def is_credential_name(name: str) -> bool:
    """Whether `name` denotes the secret itself. TOKEN_URL may contain a secret, but it also configures a server."""
    return bool(_CREDENTIAL_NAME.search(_normalize_name(name)))


def classify_value(name: str, value: str) -> Strength:
    """How `value` is masked, given that `name` contains a word such as KEY or TOKEN."""
    value = _strip_scheme(value)
    if is_placeholder(value) or _SETTING_NAME.search(name):
        return "public"
    if _BRACKETED.fullmatch(value) and is_readable(value):
        return "public"
    is_plain = value.isascii() and is_readable(value) and not re.search(r"[A-Za-z]\d\d|[^\w\s./\\:~,@-]", value)
    if is_plain and (_PATH.fullmatch(value) or value.endswith(_KEY_FILE_SUFFIXES)):
        return "public"
    if _LOOKUP_KEY_NAME.search(name) and value.isascii() and is_readable(value) and re.fullmatch(r"[\w,#:/-]+", value):
        return "public"
    if _PASSWORD_NAME.search(name):
        if len(value) < MIN_LENGTH:
            is_short_password = len(value) >= _MIN_WEAK_LENGTH and re.search(r"(?i)pass|pwd", name)
            return "weak" if is_short_password else "public"
        return "weak" if _COMMON_WORD.fullmatch(value) else "strong"
    if is_credential_name(name):
        is_passphrase = re.fullmatch(r"\w+(-\w+){2,}", value) and not _LOOKUP_KEY_NAME.search(name)
        is_setting = is_plain and not is_passphrase
    else:
        is_setting = is_plain or bool(value.isdigit() or _PATH.fullmatch(value))
    return "public" if is_setting or len(value) < MIN_LENGTH else "strong"


class Secrets:
    """Pickled for the search child process, so this module must stay cheap to import."""

    def __init__(self) -> None:
        self._all_values = _KnownValues()
        self._configured_values = _KnownValues()
        self._digest_excluded_values = _KnownValues()

    def add_value(self, value: str | None, strength: Strength = "strong") -> None:
        """A value from the configuration or a login. Even a public one is excluded from digests."""
        self._all_values.add_value(value or "", strength)
        self._configured_values.add_value(value or "", strength)
        self._digest_excluded_values.add_value(value or "", "strong")

    def add_discovered(self, value: str, strength: Strength) -> None:
        """A value from a file that the user may not have accepted. It affects no digest and no pin."""
        self._all_values.add_value(value, strength)

    def mask_text(self, text: str) -> str:
        """Masks known values and recognised credentials. Line numbers stay the same."""
        return mask_credentials(self._all_values.mask_text(text, keep_lines=True))

    def may_require_masking(self, text: str) -> bool:
        """A cheap check that is false only if `mask_text` leaves `text` unchanged, whatever text precedes it."""
        return may_contain_credential(text) or self._all_values.has_match(text)

    def mask_json(self, value: Any) -> Any:
        return _mask_nested(value, self.mask_text)

    def mask_configured(self, value: Any) -> Any:
        """For tool definitions, which must not vary with the working directory or the version of the rule set."""
        return _mask_nested(value, self._configured_values.mask_text)

    def mask_for_digest(self, value: Any) -> Any:
        """Masks every configured value that is named like a secret. Stored digests depend on this exact output."""
        return _mask_nested(value, self._digest_excluded_values.mask_text)

    def find_partial_value(self, text: str) -> int:
        """The index from which the end of `text` could be the start of a known value, or else `len(text)`."""
        start = len(text)
        for variant in self._all_values.variants:
            index = max(0, len(text) - len(variant) + 1)
            while (index := text.find(variant[0], index, start)) >= 0:
                if variant.startswith(text[index:]):
                    start = index
                    break
                index += 1
        return start


class StreamMasker:
    """Masks a reply that arrives in deltas. It withholds only what may be the start of a known value.

    A credential that is known only by its pattern is masked within one delta. The model cannot repeat one, since
    it is never sent any, and the complete reply is masked again before it is recorded.
    """

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._pending_text = ""

    def mask_delta(self, delta: str) -> str:
        text = self._pending_text + delta
        if self._secrets.may_require_masking(text):
            text = self._secrets.mask_text(text)
        end = self._secrets.find_partial_value(text)
        self._pending_text = text[end:]
        return text[:end]

    def flush(self) -> str:
        text = self._pending_text
        self._pending_text = ""
        return text


class _KnownValues:
    def __init__(self) -> None:
        self.variants: list[str] = []  # Longest first, so that a secret that contains another is masked whole.
        self._weak_passwords: list[str] = []

    def add_value(self, value: str, strength: Strength) -> None:
        value = _strip_scheme(value)
        if strength == "weak" and value and value not in self._weak_passwords:
            self._weak_passwords = [*self._weak_passwords, value]
        if strength != "strong":
            return
        if "\n" in value:
            # A private key is often displayed with line numbers, so each of its lines is also masked.
            for line in re.findall(r"(?m)^\S{20,}(?=\r?$)", value):
                self.add_value(line, strength)
        if len(value) >= MIN_LENGTH and value not in self.variants:
            variants = {*self.variants, value, json.dumps(value)[1:-1], quote(value, safe="", errors="replace")}
            self.variants = sorted(variants, key=lambda variant: (-len(variant), variant))

    def has_match(self, text: str) -> bool:
        return any(map(text.__contains__, self.variants + self._weak_passwords))

    def mask_text(self, text: str, *, keep_lines: bool = False) -> str:
        for variant in self.variants:
            if variant in text:
                line_count = 1 + variant.count("\n") if keep_lines else 1
                text = text.replace(variant, "\n".join([MASK] * line_count))
        for password in self._weak_passwords:
            if password in text:
                text = mask_spans(text, _find_password_spans(password, text))
        return text


def _strip_scheme(value: str) -> str:
    return re.sub(r"(?i)^(bearer|basic|token) +", "", value.strip())


def _find_password_spans(password: str, text: str) -> Iterator[Span]:
    """Yield each span where `password` is the whole password of a URL, or the whole value of a password key."""
    for match in re.finditer(rf"{re.escape(password)}(?![\w(\[/-]|\.\w)", text):
        start = match.start()
        if text[start - 1 : start] in ":= \"'" and _PASSWORD_PREFIX.search(text, max(0, start - _CONTEXT_CHARS), start):
            yield match.span()


def _mask_nested(value: Any, mask: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {mask(key): _mask_nested(item, mask) for key, item in value.items()}
    if isinstance(value, list):
        return [_mask_nested(item, mask) for item in value]
    if isinstance(value, int) and mask(str(value)) == MASK:
        return MASK
    return mask(value) if isinstance(value, str) else value
