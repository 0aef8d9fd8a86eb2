"""Converts one server entry of another host to a doorkeep entry that is untrusted and has no `allow` rule."""

import os
import re
import shlex
from contextlib import suppress
from typing import Any

from doorkeep.config.foreign_variables import VariableConverter

_NATIVE_KEYS = {
    **{key: key for key in ("command", "args", "env", "cwd", "url", "headers", "enabled", "required")},
    "cmd": "command",
    "environment": "env",
    "envs": "env",
    "http_headers": "headers",
    "httpUrl": "url",
    "serverUrl": "url",
    "uri": "url",
    "startup_timeout_sec": "start_timeout",
}
_NATIVE_OAUTH_KEYS = {"clientId": "client_id", "clientSecret": "client_secret", "scope": "scopes"}
_COMMAND_ONLY_KEYS = ("args", "env", "cwd", "sandbox")
_URL_ONLY_KEYS = ("headers", "oauth", "transport")
_DENYLIST_KEYS = ("excludeTools", "disabledTools", "disabled_tools")
_ALLOWLIST_KEYS = ("includeTools", "enabled_tools", "available_tools")
_METADATA_KEYS = ("name", "description", "display_name", "source", "bundled", "gallery", "version")
_APPROVAL_KEYS = ("trust", "autoApprove", "alwaysAllow", "default_tools_approval_mode", "tools", "rules", "read_only")
_DROPPED_KEY_HINTS = {
    **dict.fromkeys(
        _APPROVAL_KEYS, "The server is untrusted; `trust` and `rules` are read only under doorkeep's `servers`."
    ),
    **dict.fromkeys(("timeout", "tool_timeout_sec"), "`limits.tool_timeout` applies to all servers."),
    "envFile": "List the variables under `env`, as NAME: ${NAME}.",
    "headersHelper": "Set `headers`, or use `doorkeep servers login`.",
}


def split_command(command: str) -> list[str]:
    """Split a command line such as `npx -y notes` into argv. A path that contains spaces is not split."""
    with suppress(ValueError):
        if re.match(r"[\w.-]+ |\w+=.* ", command):
            return shlex.split(command, posix=os.name != "nt")
    return [command]


def ensure_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


class EntryConverter:
    """An instance converts one entry."""

    def __init__(self, variable_converter: VariableConverter) -> None:
        self._variable_converter = variable_converter
        self._entry: dict[str, Any] = {}
        self.notes: list[tuple[str, str]] = []  # Pairs of a source key ("" for the whole entry) and a message.

    def convert_entry(self, source_entry: dict[str, Any]) -> dict[str, Any]:
        command = source_entry.get("command")
        if isinstance(command, dict):
            source_entry = source_entry | command | {"command": command.get("path"), "path": None}
        # The keys in `_NATIVE_KEYS` are converted first, because the other keys extend their values.
        for key, value in sorted(source_entry.items(), key=lambda item: item[0] not in _NATIVE_KEYS):
            if key in _NATIVE_KEYS and value not in (None, "", [], {}):
                self._entry[_NATIVE_KEYS[key]] = self._convert_variables(value)
            elif value is not None:
                is_converted = self._convert_option(key, value)
                if value and not is_converted:
                    self._report_dropped_key(key, _DROPPED_KEY_HINTS.get(key, ""))
        self._normalize_command()
        self._drop_inapplicable_keys()
        return self._entry

    def _normalize_command(self) -> None:
        command = self._entry.get("command")
        if isinstance(command, str) and "args" not in self._entry:
            command = split_command(command)
        if not isinstance(command, list):
            return
        self._entry["command"] = command[0]
        args = [*command[1:], *ensure_list(self._entry.get("args"))]
        if args:
            self._entry["args"] = args

    def _drop_inapplicable_keys(self) -> None:
        inapplicable_keys = _COMMAND_ONLY_KEYS if "url" in self._entry else _URL_ONLY_KEYS
        for key in inapplicable_keys:
            if self._entry.pop(key, None):
                self._report_dropped_key(key, "It does not apply to this type of server.")

    def _convert_option(self, key: str, value: Any) -> bool:
        """Apply `key` to the entry. Return False if `value`, or a part of it, has no equivalent."""
        entry = self._entry
        match key, value:
            case ("type" | "transportType" | "transport", _):
                if value == "sse":
                    entry["transport"] = "sse"
            case ("disabled", _):
                if value:
                    entry["enabled"] = False
            case ("startup_timeout_ms", int()):
                entry["start_timeout"] = value / 1000
            case ("env_vars" | "env_keys", list()) if all(isinstance(name, str) for name in value):
                self._merge_defaults("env", {name: f"${{{name}:-}}" for name in value})
            case ("env_http_headers", dict()):
                self._merge_defaults("headers", {header: f"${{{name}}}" for header, name in value.items()})
            case ("bearer_token_env_var", str()):
                self._merge_defaults("headers", {"Authorization": f"Bearer ${{{value}}}"})
            case ("scopes", _):
                self._convert_scopes(value)
            case ("oauth", dict()):
                self._convert_oauth(value)
            case ("sandboxEnabled" | "sandbox", _) if value or value == {}:
                if "sandbox" not in entry:
                    message = "it gets a sandbox with no paths and no network. List the required ones under `sandbox`."
                    self.notes.append((key, message))
                entry["sandbox"] = {}
            case ("default", "deny"):
                entry["default"] = "deny"
            case ("rules", list()):
                restrictions = [rule for rule in value if not (isinstance(rule, dict) and "allow" in rule)]
                self._add_rules(restrictions)
                return restrictions == value
            case ("available_tools", []) | ("tools", ["*"]):
                pass  # Both values select every tool.
            case _ if key in _DENYLIST_KEYS and value:
                self._add_rules([{"deny": value}])
            case _ if key in _ALLOWLIST_KEYS or (key == "tools" and isinstance(value, list)):
                entry["default"] = "deny"
                self._add_rules([{"ask": value, "optional": True}] if value else [])
            case _:
                return key in _METADATA_KEYS
        return True

    def _convert_oauth(self, options: dict[str, Any]) -> None:
        for key, value in options.items():
            native_key = _NATIVE_OAUTH_KEYS.get(key, key)
            if native_key in ("client_id", "client_secret"):
                self._merge_defaults("oauth", {native_key: self._convert_variables(value)})
            elif native_key == "scopes":
                self._convert_scopes(value)
            elif key != "enabled":
                self.notes.append(("oauth", f"`oauth.{key}` is dropped."))

    def _convert_scopes(self, scopes: Any) -> None:
        if isinstance(scopes, str):
            scopes = scopes.split()
        self._merge_defaults("oauth", {"scopes": scopes})

    def _convert_variables(self, value: Any) -> Any:
        return self._variable_converter.convert_value(value, lambda message: self.notes.append(("", message)))

    def _add_rules(self, rules: list[Any]) -> None:
        self._entry.setdefault("rules", []).extend(rules)

    def _merge_defaults(self, key: str, defaults: dict[str, Any]) -> None:
        """Add `defaults` to the mapping at `key`. Existing values take precedence."""
        existing_values = self._entry.get(key, {})
        if defaults and isinstance(existing_values, dict):
            self._entry[key] = defaults | existing_values

    def _report_dropped_key(self, key: str, hint: str) -> None:
        self.notes.append((key, f"`{key}` is dropped. {hint}".rstrip()))
