"""The schema of a trust rule. `doorkeep.trust.matchers` implements each key of `Matcher`."""

import ipaddress
import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, field_validator, model_validator

from doorkeep.config.base import Section, check_path, check_path_escapes
from doorkeep.text import iterate_strings, remove_invisible

Verdict = Literal["allow", "ask", "deny"]
Scalar = bool | int | float | str


def to_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _split_names(entries: list[str]) -> list[str]:
    """Split each entry at the commas outside a glob's brackets, and remove the padding."""
    names = []
    for entry in entries:
        names += re.split(r",(?![^\[]*\])", remove_invisible(entry))
    return [name.strip() for name in names if name.strip()]


Names = Annotated[list[str], BeforeValidator(to_list)]
ToolGlobs = Annotated[Names, AfterValidator(_split_names)]
_PADDING = re.compile(r"^[\s\u200b-\u200f\u2060\ufeff]+|[\s\u200b-\u200f\u2060\ufeff]+$")
_HOST = re.compile(r"((\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*|\[[0-9a-f:]+\])(:\d{1,5})?")


class Matcher(Section):
    """A value matches if it satisfies every key that is set."""

    equals: Scalar | None = None
    one_of: list[Scalar] | None = Field(default=None, min_length=1)
    matches: str | None = None
    min: int | float | None = None
    max: int | float | None = None
    under: str | None = None
    host: str | None = None

    @field_validator("equals", "one_of", "matches")
    @classmethod
    def _check_escapes(cls, value: object) -> object:
        for text in iterate_strings(value):
            check_path_escapes(text)
        return value

    @field_validator("under")
    @classmethod
    def _normalize_directory(cls, directory: str | None) -> str | None:
        """Remove padding, and a final `/*` or `/**`: `under` covers the whole tree anyway."""
        if directory is None:
            return None
        directory = check_path(directory.removesuffix("\n"))
        return re.sub(r"(?<=/)(\*\*/)?\*\*?/?$", "", _PADDING.sub("", directory))

    @field_validator("host")
    @classmethod
    def _validate_host(cls, host: str | None) -> str | None:
        if host is None:
            return None
        host = host.lower()
        if not _HOST.fullmatch(host):
            raise ValueError("expected a host such as example.com, *.example.com or localhost:8080, with no scheme")
        parts = urlsplit(f"//{host}")
        _ = parts.port  # Raises ValueError if the port is out of range.
        if "[" in host:
            ipaddress.ip_address(parts.hostname or "")  # Raises ValueError if the IPv6 address is malformed.
        return host

    @model_validator(mode="after")
    def _validate_operands(self) -> Self:
        if not self.model_fields_set or any(getattr(self, name) in (None, "") for name in self.model_fields_set):
            raise ValueError(f"a matcher needs a value for one of {', '.join(type(self).model_fields)}")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(
                "`min` is greater than `max`, so no number matches; for values outside a range, write two rules"
            )
        return self


class Rule(Section):
    allow: ToolGlobs = []
    ask: ToolGlobs = []
    deny: ToolGlobs = []
    when: dict[str, Matcher] = {}
    only: Names | None = None
    optional: bool = False  # If true, the tools, arguments and directories in the rule need not exist.
    _origin: str = PrivateAttr("")

    @field_validator("when", mode="before")
    @classmethod
    def _require_matcher_mappings(cls, when: Any) -> Any:
        if not isinstance(when, dict):
            return when
        for name, matcher in when.items():
            if not isinstance(matcher, dict | Matcher):
                raise ValueError(
                    f"`when` has no matcher for '{name}': expected a matcher such as {name}: {{equals: ...}}"
                )
        return when

    @model_validator(mode="after")
    def _validate_verdict(self) -> Self:
        if sum(map(bool, (self.allow, self.ask, self.deny))) != 1:
            raise ValueError("a rule must list its tools under exactly one of `allow`, `ask` and `deny`")
        if self.only is None and "only" in self.model_fields_set:
            raise ValueError("`only` needs a list of arguments; write [] for none")
        if self.only is not None and not self.allow:
            raise ValueError("`only` narrows an allow rule; an extra argument would bypass an `ask` or `deny` rule")
        return self

    @property
    def verdict(self) -> Verdict:
        if self.deny:
            return "deny"
        return "ask" if self.ask else "allow"

    @property
    def tools(self) -> list[str]:
        return self.deny or self.ask or self.allow

    @property
    def origin(self) -> str:
        """The file and line that define this rule."""
        return self._origin
