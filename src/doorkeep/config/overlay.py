"""Merges a project's configuration over the user's, and lists the restrictions that the project loosens."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from doorkeep.config.directories import resolve_path
from doorkeep.config.layer import Layer
from doorkeep.config.rules import Rule
from doorkeep.config.schema import Config
from doorkeep.config.servers import Sandbox, Server
from doorkeep.text import to_json

_VERSION_SUFFIX = re.compile(r"(?<=\w)(@|==)[\w.^~-]+$")
# Maps each key in the consent prompt to the boolean attribute of `Server` that it describes.
_PERMISSION_ATTRIBUTES = {
    "enabled": "enabled",
    "trusted": "is_trusted",
    "allow_secrets": "allow_secrets",
    "network": "network",
    "allow_private": "allow_private",
    "allow_unsandboxed": "allow_unsandboxed",
}


@dataclass(frozen=True)
class ProjectLayer(Layer):
    loosenings: tuple[str, ...] = ()  # Displayed in the consent prompt, but not part of the consent digest.


def overlay_config(base: Config, overlay: Config, cwd: Path) -> Config:
    servers = dict(base.servers)
    for name, server in overlay.servers.items():
        originals = _find_redefined_servers(name, server, base, cwd).values()
        inherited_rules: list[Rule] = []
        for original in originals:
            inherited_rules.extend(_list_restrictions(original, server, cwd))
        default = "deny" if any(original.default == "deny" for original in originals) else server.default
        servers[name] = server.model_copy(update={"rules": [*inherited_rules, *server.rules], "default": default})
    updates = {name: getattr(overlay, name) for name in overlay.model_fields_set}
    updates["servers"] = servers
    updates["models"] = base.models | overlay.models
    updates["limits"] = base.limits.model_copy(update=overlay.limits.model_dump(exclude_unset=True))
    return base.model_copy(update=updates)


def list_loosenings(base: Config, overlay: Config, cwd: Path) -> Iterator[str]:
    """Describe each permission that `overlay` grants and `base` does not."""
    if base.lock and "lock" in overlay.model_fields_set and overlay.lock != base.lock:
        yield f"lock: {to_json(overlay.lock)} in place of {base.lock}"
    for key, limit in overlay.limits.model_dump(exclude_unset=True).items():
        base_limit = getattr(base.limits, key)
        if base_limit is not None and (limit is None or limit > base_limit):
            yield f"limits.{key}: {to_json(limit)} in place of {to_json(base_limit)}"
    for name, server in overlay.servers.items():
        originals = _find_redefined_servers(name, server, base, cwd)
        for original_name, original in originals.items():
            subject = f"server {name}" if name == original_name else f"server {name} (your {original_name})"
            yield from (f"{subject}: {change}" for change in _compare_servers(original, server, cwd))
        if base.lock and not overlay.lock and name not in base.servers and not server.bundled:
            yield f"server {name}: not checked against {base.lock}"


def _compare_servers(original: Server, server: Server, cwd: Path) -> Iterator[str]:
    for key, attribute in _PERMISSION_ATTRIBUTES.items():
        if getattr(server, attribute) and not getattr(original, attribute):
            yield f"{key}: true in place of false"
    if original.pins and not server.pins:
        yield "pins: off in place of on"
    if original.read_only is True and server.read_only is not True:
        yield "read_only: true is removed"
    if added_globs := [glob for glob in server.read_only_tools if glob not in original.read_only_tools]:
        yield f"read_only gains {', '.join(added_globs)}"
    if original.bundled and not server.bundled:
        yield f"the bundled {original.bundled} is replaced by another program"
    elif original.bundled and not _get_directory(server, cwd).is_relative_to(_get_directory(original, cwd)):
        yield f"root: {server.root} in place of {original.root}"
    yield from (f"roots gains {root}" for root in server.roots if root not in original.roots)
    if original.sandbox:
        yield from _compare_sandboxes(original.sandbox, server.sandbox)
    original_rules = [rule.model_dump() for rule in original.rules]
    for rule in server.rules:
        is_more_permissive = rule.allow or (rule.ask and original.default == "deny")
        if is_more_permissive and rule.model_dump() not in original_rules:
            yield f"a new rule {rule.verdict}s {', '.join(rule.tools)}"


def _compare_sandboxes(original: Sandbox, sandbox: Sandbox | None) -> Iterator[str]:
    if not sandbox:
        yield "the sandbox is removed"
        return
    readable_paths = original.read + original.write
    yield from (f"sandbox.read gains {path}" for path in sandbox.read if path not in readable_paths)
    yield from (f"sandbox.write gains {path}" for path in sandbox.write if path not in original.write)
    if sandbox.network and not original.network:
        yield "sandbox.network: true in place of false"


def _find_redefined_servers(name: str, server: Server, base: Config, cwd: Path) -> dict[str, Server]:
    """The user's servers that `server` redefines, matched by `name`, command, URL or bundled server."""
    return {
        original_name: original
        for original_name, original in base.servers.items()
        if original_name == name or _has_same_target(original, server, cwd)
    }


def _has_same_target(first: Server, second: Server, cwd: Path) -> bool:
    if first.url and second.url:
        return _normalize_url(first.url) == _normalize_url(second.url)
    if first.command and second.command:
        # A different option or package version, or an additional argument, still identifies the same server.
        operand_lists = [list(_list_operands(server, cwd)) for server in (first, second)]
        shorter_operands, longer_operands = sorted(operand_lists, key=len)
        return _is_subsequence(shorter_operands, longer_operands)
    return first.bundled is not None and first.bundled == second.bundled


def _is_subsequence(operands: list[set[str]], other_operands: list[set[str]]) -> bool:
    """Two operands match if they have a variant in common."""
    remaining_operands = iter(other_operands)
    return all(any(variants & candidate for candidate in remaining_operands) for variants in operands)


def _normalize_url(url: str) -> tuple[str, int | None, str]:
    parts = urlsplit(url)
    hostname = (parts.hostname or "").rstrip(".")
    port = None if parts.port in (80, 443) else parts.port
    return hostname, port, parts.path.rstrip("/")


def _list_operands(server: Server, cwd: Path) -> Iterator[set[str]]:
    """Yield the equivalent variants of the command and of each argument that is not an option."""
    directory = _get_directory(server, cwd)
    argv = [server.command or "", *server.args]
    if os.path.basename(argv[0]) == "env":
        argv = [argument for argument in argv[1:] if not re.match(r"\w+=", argument)] or argv
    yield {os.path.basename(argv[0]).rstrip("0123456789.")}
    for argument in argv[1:]:
        if not argument.startswith("-"):
            yield {_VERSION_SUFFIX.sub("", argument), str(resolve_path(directory, argument))}


def _get_directory(server: Server, cwd: Path) -> Path:
    return resolve_path(cwd, server.root if server.bundled else server.cwd or ".")


def _list_restrictions(original: Server, server: Server, cwd: Path) -> Iterator[Rule]:
    """Yield the `deny` and `ask` rules of `original`. A relative `under` applies in the directories of both servers."""
    directory = _get_directory(original, cwd)
    for rule in original.rules:
        if rule.allow:
            continue
        absolute_matchers = {
            name: matcher.model_copy(update={"under": str(resolve_path(directory, matcher.under))})
            for name, matcher in rule.when.items()
            if matcher.under
        }
        if absolute_matchers and directory != _get_directory(server, cwd):
            yield rule.model_copy(update={"when": rule.when | absolute_matchers})
            yield rule.model_copy(update={"optional": True})  # The relative path need not exist in the new directory.
        else:
            yield rule
