"""An entry under `servers`."""

import json
import re
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    PrivateAttr,
    field_validator,
    model_validator,
)

from doorkeep.config.base import HeaderText, HttpUrl, PathText, Section, check_path, check_path_escapes
from doorkeep.config.oauth import OAuth
from doorkeep.config.rules import Names, Rule, to_list

_KEYS_BY_KIND = {
    "command": {"args", "env", "cwd", "sandbox"},
    "url": {"headers", "transport", "oauth"},
    "bundled": {"root", "allow_secrets", "network", "allow_private", "database"},
}
_PATH_VARIABLE = re.compile(r"(?i)PATH$|(^|_)(DIR|DIRECTORY|FILE|HOME|ROOT)$")


def to_argument_string(value: object) -> object:
    """Convert a number or a boolean to a string, since JSON files often have an unquoted port or flag."""
    if isinstance(value, str) and "\0" in value:
        raise ValueError("a NUL character cannot be passed to a program")
    return json.dumps(value) if isinstance(value, int | float) else value


ArgumentText = Annotated[str, BeforeValidator(to_argument_string), AfterValidator(check_path_escapes)]
Paths = Annotated[list[PathText], BeforeValidator(to_list)]


class Sandbox(Section):
    read: Paths = []
    write: Paths = []
    network: bool = False


class Server(Section):
    command: Annotated[PathText, BeforeValidator(to_argument_string)] | None = None
    args: list[ArgumentText] = Field(default=[], repr=False)
    env: dict[str, ArgumentText] = Field(default={}, repr=False)
    cwd: PathText | None = None
    sandbox: Sandbox | None = None

    url: HttpUrl | None = Field(default=None, repr=False)
    headers: dict[str, Annotated[HeaderText, BeforeValidator(to_argument_string)]] = Field(default={}, repr=False)
    transport: Literal["auto", "http", "sse"] = "auto"
    oauth: OAuth | None = None

    bundled: Literal["files", "shell", "web", "memory"] | None = None
    root: PathText = "."
    allow_secrets: bool = False
    network: bool = False
    allow_private: bool = False
    allow_unsandboxed: bool = False
    database: PathText | None = None

    trust: Literal["trusted", "untrusted"] | None = None
    default: Literal["ask", "deny"] = "ask"
    rules: list[Rule] = []
    read_only: bool | Names = False
    pins: bool = True

    enabled: bool = True
    required: bool = False
    start: Literal["eager", "lazy"] = "eager"
    start_timeout: PositiveFloat = 60
    protocol: Literal["auto", "legacy", "modern"] = "auto"
    roots: Paths = []
    always_load: bool | Names = False

    _origin: str = PrivateAttr("")

    @field_validator("sandbox", mode="before")
    @classmethod
    def _require_sandbox_mapping(cls, sandbox: object) -> object:
        if not isinstance(sandbox, dict | Sandbox):
            raise ValueError("write {} to confine the server with no paths, or {write: [.]}, or remove the key")
        return sandbox

    @field_validator("env", "headers")
    @classmethod
    def _validate_key_names(cls, values: dict[str, str]) -> dict[str, str]:
        if not all(re.fullmatch(r"[^\s=\0]+", name) and name.isascii() for name in values):
            raise ValueError("a name cannot contain whitespace, `=` or non-ASCII characters; write NAME: value")
        return values

    @field_validator("env")
    @classmethod
    def _check_path_variables(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            if _PATH_VARIABLE.search(name):
                check_path(value)
        return env

    @model_validator(mode="after")
    def _validate_key_combination(self) -> Self:
        kinds = [kind for kind in _KEYS_BY_KIND if getattr(self, kind)]
        if len(kinds) != 1:
            raise ValueError("a server needs exactly one of command, url and bundled")
        for kind, keys in _KEYS_BY_KIND.items():
            for key in sorted(keys & self.model_fields_set):
                if kind not in kinds and getattr(self, key) != Server.model_fields[key].default:
                    raise ValueError(f"`{key}` applies only to a server with `{kind}`")
        if self.allow_unsandboxed and self.bundled != "shell":
            raise ValueError("`allow_unsandboxed` applies only to a server with `bundled: shell`")
        if self.read_only is True and self.bundled not in ("files", "memory"):
            raise ValueError("list the read-only tools, as in read_only: ['get_*']")
        if self.read_only_tools and not self.is_trusted:
            raise ValueError(
                "`read_only` labels the tools of a trusted server; set trust: trusted, or write allow rules"
            )
        if self.url and any(matcher.under for rule in self.rules for matcher in rule.when.values()):
            raise ValueError("`under` cannot check a remote server's paths; use `matches`")
        return self

    @property
    def is_trusted(self) -> bool:
        return self.trust == "trusted" or (self.trust is None and self.bundled is not None)

    @property
    def read_only_tools(self) -> list[str]:
        return self.read_only if isinstance(self.read_only, list) else []

    @property
    def origin(self) -> str:
        """The file and line that define this entry."""
        return self._origin
