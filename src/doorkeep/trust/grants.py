"""Persistent approvals: the grants that are offered for a call, and the calls that a grant covers."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from doorkeep.calls import Answer, Offer, Scope, Tool
from doorkeep.config.launch import Launch
from doorkeep.config.rules import Matcher, Rule
from doorkeep.errors import StoreError, UsageError
from doorkeep.messages import JSONObject
from doorkeep.text import compute_digest, to_json, to_single_line
from doorkeep.trust.argument_values import ArgumentValue
from doorkeep.trust.origins import is_path_argument
from doorkeep.trust.rule_index import Arguments, CompiledRule

_MAX_VALUE_OFFERS = 4
_MAX_OFFERED_VALUE_LENGTH = 120

type _ValuesByName = dict[str, list[ArgumentValue]]


@dataclass(frozen=True)
class Grant:
    """An approval that applies to one project, one launch identity of a server and one definition of a tool."""

    project: str
    server: str
    identity: str
    scope: Scope
    label: str
    tool: str = ""  # Empty for the scope `server`.
    definition: str = ""
    when: JSONObject | None = None
    only: list[str] | None = None
    arguments: str | None = None  # The digest of the arguments, if the grant covers exactly one call.
    launch: str = ""  # The launch description, displayed if `identity` no longer matches.

    @property
    def id(self) -> str:
        return compute_digest(encode_grant(self))[:8]

    def covers_call(self, tool: Tool, arguments: Arguments) -> bool:
        if self.definition != tool.digest:
            return False
        if self.arguments and self.arguments != compute_digest(arguments.raw):
            return False
        if not self.when:
            return True
        # Not validated: the values come from a call and are literal, so `dir/*` must not be normalized to `dir`.
        when = {name: Matcher.model_construct(**matcher) for name, matcher in self.when.items()}
        rule = Rule.model_construct(allow=["*"], when=when, only=self.only)
        for matcher in when.values():
            if matcher.under and os.path.realpath(matcher.under) != matcher.under:
                return False  # The granted directory has been replaced by a symlink.
        return bool(CompiledRule(rule, Path()).match_arguments(arguments))


def encode_grant(grant: Grant) -> JSONObject:
    """The stored form. `Grant.id` is its digest, so adding or renaming a key changes the id of every stored grant."""
    return {
        "project": grant.project,
        "server": grant.server,
        "identity": grant.identity,
        "scope": grant.scope,
        "label": grant.label,
        "tool": grant.tool,
        "definition": grant.definition,
        "when": grant.when,
        "only": grant.only,
        "arguments": grant.arguments,
        "launch": grant.launch,
    }


def decode_grant(data: JSONObject) -> Grant:
    grant = Grant(
        project=data["project"],
        server=data["server"],
        identity=data["identity"],
        scope=data["scope"],
        label=data["label"],
        tool=data.get("tool", ""),
        definition=data.get("definition", ""),
        when=data.get("when"),
        only=data.get("only"),
        arguments=data.get("arguments"),
        launch=data.get("launch", ""),
    )
    if data.keys() - encode_grant(grant).keys():  # Ignoring an unknown condition would widen the grant.
        raise StoreError("A grant in trust.db was written by a newer doorkeep. Upgrade to use it.")
    return grant


def list_offers(
    tool: Tool, arguments: JSONObject, directory: Path, *, is_remote: bool, is_trusted: bool
) -> tuple[Offer, ...]:
    """Return the grants that can be offered for a call, narrowest first. A label is an input of `Grant.id`."""
    offers = [
        Offer(f"{tool.label}, only with the arguments {to_single_line(to_json(arguments), 80)}", "value"),
        *_build_conditional_offers(tool, arguments, directory, is_remote=is_remote),
        Offer(f"{tool.label}, with any arguments", "tool"),
    ]
    if not is_trusted:
        offers.append(Offer(f"trust {tool.server}: tools that it marks read-only run without approval", "server"))
    return tuple(offers)


def create_grant(
    answer: Answer, tool: Tool, arguments: JSONObject, project: Path, launch: Launch, *, is_remote: bool
) -> Grant:
    for offer in list_offers(tool, arguments, launch.directory, is_remote=is_remote, is_trusted=False):
        if offer.scope == answer.scope and offer.argument == answer.argument:
            break
    else:
        raise UsageError(
            f"The scope '{answer.scope}' is not valid for this call. Select one of the request's `offers`."
        )
    grant = Grant(str(project), tool.server, launch.identity, offer.scope, offer.label, launch=launch.description)
    if offer.scope == "server":
        return grant
    grant = replace(grant, tool=tool.name, definition=tool.digest)
    if when := _build_conditional_offers(tool, arguments, launch.directory, is_remote=is_remote).get(offer):
        # `only` excludes arguments that the approver did not review, such as a second path.
        return replace(grant, when=when, only=list(arguments))
    if offer.scope == "value":
        return replace(grant, arguments=compute_digest(arguments))
    return grant


def _build_conditional_offers(
    tool: Tool, arguments: JSONObject, directory: Path, *, is_remote: bool
) -> dict[Offer, JSONObject]:
    """Map each offer to its `when`. A label lists the constrained arguments, since the others may have any value."""

    def format_label(names: Iterable[str], condition: str) -> str:
        return f"{tool.label}, whenever {' and '.join(map(to_single_line, names))} is {condition}"

    parsed_arguments = Arguments(arguments, directory)
    urls: _ValuesByName = {}
    paths: _ValuesByName = {}
    for name in arguments:
        values = parsed_arguments[name]
        if values[0].address:
            urls[name] = values
        elif is_path_argument(name):
            paths[name] = values

    offers: dict[Offer, JSONObject] = {}
    if host := _find_common_host(urls):
        offer = Offer(format_label(urls, f"on {host}"), "host")
        offers[offer] = {name: {"host": host} for name in urls}
    if not is_remote and (common_directory := _find_common_directory(paths)):
        offer = Offer(format_label(paths, f"inside {common_directory}"), "folder")
        offers[offer] = {name: {"under": common_directory} for name in paths}
    if len(arguments) > 1:
        scalar_names = [name for name, value in arguments.items() if _is_short_scalar(value)]
        for name in scalar_names[:_MAX_VALUE_OFFERS]:
            offer = Offer(format_label([name], to_json(arguments[name])), "value", name)
            offers[offer] = {name: {"equals": arguments[name]}}
    return offers


def _find_common_host(urls: _ValuesByName) -> str | None:
    """Return the operand for a `host` matcher, if all of `urls` have the same address."""
    addresses = {value.address for value in chain.from_iterable(urls.values())}
    address = addresses.pop() if len(addresses) == 1 else None
    if address is None:
        return None
    host = f"[{address.host}]" if ":" in address.host else address.host
    return host if address.has_default_port else f"{host}:{address.port}"


def _find_common_directory(paths: _ValuesByName) -> str | None:
    directories = []
    has_definite_path = False
    for name, values in paths.items():
        for value in values:
            if not value.resolved_paths:
                return None
            if _is_definite_path(name, value):
                has_definite_path = True
            for path in map(Path, value.resolved_paths):
                directories.append(path if os.path.isdir(path) else path.parent)
    # `to: ops@example.com` also resolves inside the directory, so a grant for it would cover every recipient.
    return os.path.commonpath(directories) if has_definite_path else None


def _is_definite_path(name: str, value: ArgumentValue) -> bool:
    if "path" in name.lower() or os.path.isabs(value.text or ""):
        return True
    return os.path.exists(value.resolved_paths[0].rstrip(os.sep))


def _is_short_scalar(value: object) -> bool:
    return isinstance(value, str | int) and 0 < len(str(value).strip()) <= _MAX_OFFERED_VALUE_LENGTH
