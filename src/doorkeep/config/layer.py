"""One configuration file, with its variables expanded and its secrets classified."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from doorkeep.config.dialects import PASTED_SERVERS_KEY, convert_to_native
from doorkeep.config.directories import is_regular_file
from doorkeep.config.discovery import add_directory_secrets, add_embedded_secrets, find_usernames
from doorkeep.config.dotenv_syntax import parse_dotenv
from doorkeep.config.reading import Document, Location, read_text
from doorkeep.config.schema import Config
from doorkeep.config.secrets import MIN_LENGTH, Secrets, Strength, classify_value, is_secret_name
from doorkeep.config.validation import validate_document
from doorkeep.errors import UsageError
from doorkeep.text import to_single_line

VARIABLE_REFERENCE = re.compile(r"\$(\$?)\{([^{}]{0,200}?)(?::-((?:[^{}]|\{[^{}]*\})*+))?\}")
_NULLABLE_KEYS_BY_DEPTH = {0: ("servers", "models", "limits", "effort"), 2: ("env", "args", "headers", "rules")}


@dataclass(frozen=True)
class VariableUse:
    location: Location
    name: str
    from_dotenv: bool
    value: str = field(repr=False)


@dataclass(frozen=True)
class Layer:
    path: Path
    config: Config
    variable_uses: list[VariableUse]
    public_data: Any = field(repr=False)  # A project's data, with only the non-secret variables expanded.
    dotenv: dict[str, str] = field(repr=False)
    is_project: bool = False  # A file that was discovered in the working directory requires the user's consent.
    notes: Sequence[str] = ()  # Messages about ignored keys and lines.
    unset_variables: Sequence[str] = ()  # Variables that are unset and were left unexpanded.

    def list_secret_values(self) -> Iterator[str]:
        """The configured values that are masked wherever they occur."""
        return (value for value, strength in self.classify_values() if strength == "strong")

    def classify_values(self) -> Iterator[tuple[str, Strength]]:
        """Every value that is named like a secret. Launch identities depend on exactly this set."""
        named_values = self.list_named_values()
        usernames = find_usernames(named_values)
        # Cluster credentials protect the journal and the approvals, so even a common word is masked everywhere.
        cluster = self.config.cluster
        cluster_credentials = (cluster.password, cluster.api_key) if cluster else ()
        for name, value in named_values:
            if is_secret_name(name):
                strength = "public" if value in usernames else classify_value(name, value)
                if strength == "weak" and value in cluster_credentials and len(value) >= MIN_LENGTH:
                    strength = "strong"
                yield value, strength

    def list_named_values(self) -> list[tuple[str, str]]:
        pairs: list[tuple[str, str | None]] = [(use.name, use.value) for use in self.variable_uses]
        pairs += self.dotenv.items()
        if cluster := self.config.cluster:
            pairs += [("password", cluster.password), ("api_key", cluster.api_key), ("database", cluster.database)]
        for model in self.config.models.values():
            pairs += [("api_key", model.api_key), *model.headers.items(), *list_url_values(model.base_url)]
        for server in self.config.servers.values():
            if server.oauth:
                pairs.append(("client_secret", server.oauth.client_secret))
            pairs += [*server.env.items(), *server.headers.items(), *list_argument_values(server.args)]
            for text in (server.url, *server.args, *server.env.values()):
                pairs += [("", text), *list_url_values(text)]
        return [(name, value) for name, value in pairs if value]


def collect_secrets(
    layers: Sequence[Layer], variables: Mapping[str, str] | None = None, cwd: Path | None = None
) -> Secrets:
    """The secrets of `layers`, the provider keys in `variables`, and the credentials in the files of `cwd`."""
    secrets = Secrets()
    for name, value in (variables or {}).items():
        if name.endswith("_API_KEY"):
            secrets.add_value(value, classify_value(name, value))
    for layer in layers:
        for value, strength in layer.classify_values():
            secrets.add_value(value, strength)
        add_embedded_secrets(secrets, layer.list_named_values())
    if cwd:
        add_directory_secrets(secrets, cwd)
    return secrets


def list_url_values(url: str | None) -> list[tuple[str, str]]:
    try:
        parts = urlsplit(url or "")
    except ValueError:
        return []
    password = parts.password or ""
    return [("password", password), ("password", unquote(password)), *parse_qsl(parts.query)]


def list_argument_values(args: list[str]) -> Iterator[tuple[str, str]]:
    for argument, next_argument in zip(args, [*args[1:], ""], strict=False):
        if match := re.fullmatch(r"([\w-]+)(?:=|: ?)(.+)", argument):
            yield match[1], match[2]
        elif argument.startswith("--") and not next_argument.startswith("-"):
            yield argument, next_argument


def read_dotenv(path: Path, notes: list[str]) -> dict[str, str]:
    """Other programs share the file, so an invalid line is reported in `notes` and is not an error."""
    if not is_regular_file(path):  # A virtual environment is often named `.env`.
        return {}
    values, errors = parse_dotenv(read_text(path))
    notes += [f"{path}:{line_number}: this line is skipped. {hint}" for line_number, hint in errors]
    return values


def build_layer(
    document: Document, *, is_project: bool = False, dotenv: dict[str, str] | None = None, allow_unset: bool = False
) -> Layer:
    """`allow_unset` is for validating an edit, since the variables need not be set in the shell that makes the edit."""
    document, notes = convert_to_native(document)
    if dotenv is None:
        dotenv = read_dotenv(document.path.parent / ".env", notes)
    expander = _VariableExpander(document, dotenv, allow_unset)
    data = {} if document.data is None else document.data
    expanded_document = replace(document, data=expander.expand_value(data, ()))
    config = validate_document(Config, expanded_document, extra_keys=[PASTED_SERVERS_KEY])
    for name, server in config.servers.items():
        server._origin = document.format_location(("servers", name))
        for index, rule in enumerate(server.rules):
            rule._origin = document.format_location(("servers", name, "rules", index))
    public_data = None
    if is_project:
        public_data = _VariableExpander(document, dotenv, allow_unset, skip_secrets=True).expand_value(data, ())
    return Layer(
        document.path, config, expander.variable_uses, public_data, dotenv, is_project, notes, expander.unset_variables
    )


@dataclass
class _VariableExpander:
    document: Document
    dotenv: dict[str, str]
    allow_unset: bool
    skip_secrets: bool = False  # If true, a variable with a secret's name is left unexpanded.
    variable_uses: list[VariableUse] = field(default_factory=list)
    unset_variables: list[str] = field(default_factory=list)
    disabled_locations: set[Location] = field(default_factory=set)

    def expand_value(self, value: Any, location: Location) -> Any:
        if isinstance(value, Mapping):
            return self._expand_mapping(value, location)
        if isinstance(value, list | tuple):
            return [self.expand_value(item, (*location, index)) for index, item in enumerate(value)]
        if isinstance(value, str):
            previous_unset_count = len(self.unset_variables)
            text = VARIABLE_REFERENCE.sub(lambda reference: self._resolve_reference(reference, location), value)
            has_unset_variable = len(self.unset_variables) > previous_unset_count
            if has_unset_variable and location[2:] in (("url",), ("base_url",)):
                return "http://unset.invalid"
            return text
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    def _expand_mapping(self, mapping: Mapping[str, Any], location: Location) -> dict[str, Any]:
        if len(location) == 2 and str(mapping.get("enabled")).lower() in ("false", "no", "off"):
            self.disabled_locations.add(location)
        # Null is dropped only at fixed depths. A null server, or a matcher for an argument named `env`, is an error.
        nullable_keys = _NULLABLE_KEYS_BY_DEPTH.get(len(location), ())
        return {
            key: self.expand_value(item, (*location, key))
            for key, item in mapping.items()
            if item is not None or key not in nullable_keys
        }

    def _resolve_reference(self, reference: re.Match[str], location: Location) -> str:
        escape_prefix, name, default = reference.groups()
        if escape_prefix:
            return reference[0][1:]
        if name == "config_dir":
            return str(self.document.path.parent)
        value = os.environ.get(name, self.dotenv.get(name))
        if not value and default is not None:
            return str(self.expand_value(default, location))
        if value is None and (self.allow_unset or location[:2] in self.disabled_locations):
            self.unset_variables.append(name)
            return reference[0]
        if value is None:
            message = self._format_unset_error(to_single_line(name, 80))
            raise UsageError(f"{self.document.format_location(location)}: {message}")
        if self.skip_secrets and is_secret_name(name):
            return f"${{{name}}}"
        self.variable_uses.append(VariableUse(location, name, name not in os.environ, value))
        return value

    def _format_unset_error(self, name: str) -> str:
        if not name.isidentifier():
            return (
                f"${{{name}}} is not a valid variable reference. "
                "Write ${NAME} or ${NAME:-default}, or $${...} for literal text."
            )
        return (
            f"the variable {name} is not set. Export it, define it in {self.document.path.parent / '.env'}, "
            f"or specify a default: ${{{name}:-value}}."
        )
