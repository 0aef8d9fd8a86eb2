"""Consent to a project's configuration file, bound to a digest of its resolved settings."""

import re
import shlex
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from doorkeep.calls import Review
from doorkeep.config.layer import Layer, VariableUse, collect_secrets
from doorkeep.config.overlay import ProjectLayer
from doorkeep.config.reading import Location
from doorkeep.config.secrets import MASK, is_credential_name, is_secret_name
from doorkeep.config.servers import Server
from doorkeep.config.settings import get_model_variables
from doorkeep.text import compute_digest, to_json, to_single_line
from doorkeep.trust.store import TrustStore


def has_consent(layer: Layer, store: TrustStore) -> bool:
    return not layer.is_project or store.get_consent(layer.path) == _compute_consent_digest(layer)


def record_consent(layer: Layer, store: TrustStore) -> None:
    store.set_consent(layer.path, _compute_consent_digest(layer))


def _is_credential_location(location: Location) -> bool:
    match location:
        case ("models", _, "api_key") | ("servers", _, "oauth", "client_secret") | ("cluster", "password" | "api_key"):
            return True
        case ("models" | "servers", _, "env" | "headers", str(name)):
            return is_credential_name(name)
    return False


def _redact_credentials(value: Any, location: Location = ()) -> Any:
    if isinstance(value, dict):
        return {key: _redact_credentials(item, (*location, key)) for key, item in value.items()}
    if _is_credential_location(location):
        variable_references = re.findall(r"\$\{\w+\}", str(value))
        return " ".join(variable_references) if variable_references else MASK
    return value


def _is_hidden_setting(use: VariableUse) -> bool:
    """Whether a `.env` variable is masked for its name but sets a non-credential, as in `url: ${MY_KEY}`.

    The digest includes its value, so that `.env` cannot change the endpoint without consent.
    """
    return use.from_dotenv and is_secret_name(use.name) and not _is_credential_location(use.location)


def _compute_consent_digest(layer: Layer) -> str:
    hidden_settings = {(use.name, use.value) for use in layer.variable_uses if _is_hidden_setting(use)}
    # The digest omits a credential's value, so it must include the name of the variable that provides it.
    credential_sources = {
        (str(use.location), use.name) for use in layer.variable_uses if _is_credential_location(use.location)
    }
    return compute_digest(
        [
            _redact_credentials(layer.public_data),
            sorted(hidden_settings),
            sorted(credential_sources),
            sorted(get_model_variables(layer)),
        ]
    )


def describe_project(layer: Layer) -> Review:
    details = "\n".join(map(to_single_line, _describe_layer(layer)))
    return Review(f"{layer.path} has not been accepted, or has changed since", details)


def _describe_layer(layer: Layer) -> Iterator[str]:
    secrets = collect_secrets([layer])

    def mask_section(section: dict[str, Any]) -> dict[str, Any]:
        return {key: secrets.mask_configured(value) for key, value in section.items()}

    public_data = _redact_credentials(layer.public_data)
    for name, server in layer.config.servers.items():
        yield from _describe_server(layer, name, server, mask_section(public_data["servers"][name]))
    for name, model in layer.config.models.items():
        target = _format_endpoint(model.base_url) if model.base_url else f"the provider {model.provider}"
        yield f"model {name} sends the conversation to {target}"
        yield from _describe_entry(layer, ("models", name), mask_section(public_data["models"][name]), target)
    if cluster := layer.config.cluster:
        database = secrets.mask_configured(cluster.database)
        yield f"the cluster keeps sessions in, and takes tasks and APPROVALS from, {database}"
    other_sections = {key: value for key, value in public_data.items() if key not in ("servers", "models")}
    for key, value in mask_section(other_sections).items():
        yield f"{key}: {to_json(value)}"
    for use in layer.variable_uses:
        if use.location[0] in other_sections:
            yield f"${use.name} is used in `{use.location[0]}`"
    for name in get_model_variables(layer):
        yield f".env provides {name}"
    for name in dict.fromkeys(use.name for use in layer.variable_uses if _is_hidden_setting(use)):
        yield f"${name} is NOT SHOWN, since its name denotes a secret, but it can affect what runs. Review it in .env."
    if isinstance(layer, ProjectLayer):
        for loosening in layer.loosenings:
            yield f"LOOSENS your settings: {secrets.mask_configured(loosening)}"


def _describe_server(layer: Layer, name: str, server: Server, entry: dict[str, Any]) -> Iterator[str]:
    """`entry` is the server's masked configuration. Its `command` and `args` are removed once they are described."""
    target = _format_endpoint(server.url) if server.url else "this program"
    if server.command:
        argv = [entry.pop("command"), *entry.pop("args", [])]
        action = f"runs {shlex.join(map(str, argv))}"
    elif server.url:
        action = f"connects to {target}"
    else:
        action = f"is the bundled {server.bundled}"
    trust = "TRUSTED" if server.is_trusted else "untrusted"
    yield f"server {name} ({trust}) {action}"
    yield from _describe_entry(layer, ("servers", name), entry, target)


def _describe_entry(layer: Layer, section: Location, entry: dict[str, Any], target: str) -> Iterator[str]:
    for key, value in entry.items():
        if key == "rules":
            yield from (f"    rule: {to_json(rule)}" for rule in value)
        elif key not in ("trust", "bundled"):
            yield f"    {key}: {to_json(value)}"
    for use in layer.variable_uses:
        if use.location[:2] == section:
            yield f"    ${use.name}, from {'.env' if use.from_dotenv else 'YOUR ENVIRONMENT'}, goes to {target}"


def _format_endpoint(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
