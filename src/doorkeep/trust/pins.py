"""Compares a server's definitions with the accepted ones, which are in the trust store or in a lock file."""

import difflib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from doorkeep.calls import Listing, Review
from doorkeep.config import directories
from doorkeep.config.base import Section
from doorkeep.config.reading import parse_document, read_text
from doorkeep.config.validation import validate_document
from doorkeep.errors import UsageError
from doorkeep.serializers import decode_listing, encode_listing
from doorkeep.text import compute_digest, to_single_line
from doorkeep.trust.store import TrustStore
from doorkeep_servers.atomic_write import write_atomically

_LOCK_VERSION = 1


class _LockedServer(Section):
    instructions: str = ""
    tools: dict[str, dict[str, Any]]


class _LockFile(Section):
    version: Literal[1]
    servers: dict[str, _LockedServer]


@dataclass(frozen=True)
class PinChanges:
    server: str
    pinned: Listing
    current: Listing
    changed_tools: list[str]  # Includes new tools.
    removed_tools: list[str]  # Empty without a lock file, which a listing must match exactly.
    has_changed_instructions: bool

    @property
    def summary(self) -> str:
        descriptions = []
        for name in self.changed_tools:
            status = "changed" if name in self.pinned.tools else "new"
            descriptions.append(f"{to_single_line(name, 80)} ({status})")
        descriptions += [f"{to_single_line(name, 80)} (removed)" for name in self.removed_tools]
        if self.has_changed_instructions:
            descriptions.append("its instructions")
        return ", ".join(descriptions)

    @property
    def review(self) -> Review:
        lines: list[str] = []
        for name in (*self.changed_tools, *self.removed_tools):
            lines += _format_diff(name, self.pinned.tools.get(name), self.current.tools.get(name))
        if self.has_changed_instructions:
            lines += _format_diff("instructions", self.pinned.instructions, self.current.instructions)
        return Review(f"The server {self.server} differs from what was accepted: {self.summary}", "\n".join(lines))


def _format_diff(name: str, pinned: object, current: object) -> Iterator[str]:
    label = to_single_line(name)
    return difflib.unified_diff(
        _format_json_lines(pinned), _format_json_lines(current), f"{label} (accepted)", f"{label} (now)", lineterm=""
    )


def _format_json_lines(value: object) -> list[str]:
    return json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False).split("\n") if value else []


class Pins:
    """One server's pins. The first listing is trusted on first use, unless `lock` is the path of a lock file."""

    def __init__(
        self,
        server: str,
        identity: str,
        store: TrustStore,
        lock_path: Path | None,
        *,
        mask_for_digest: Callable[[Any], Any],
    ) -> None:
        """Definitions are also compared after `mask_for_digest`, since stored ones may have been masked more widely."""
        self._mask_for_digest = mask_for_digest
        self._server = server
        self._identity = identity
        self._store = store
        self._lock_path = lock_path
        self._is_first_connection = False

    def check_listing(self, current: Listing, *, is_initial: bool) -> PinChanges | None:
        """`is_initial` is true directly after connecting, when some servers add client-dependent tools."""
        pinned = self._read_pin()
        self._is_first_connection = pinned is None or (self._is_first_connection and is_initial)
        if pinned is None or self._is_first_connection:
            baseline = pinned or current
            pinned = Listing({**current.tools, **baseline.tools}, baseline.instructions)
            self._write_pin(pinned)

        changed_tools = []
        stored_names = set()
        for name, definition in current.tools.items():
            stored_name = name if name in pinned.tools else self._mask_for_digest(name)
            stored_names.add(stored_name)
            if self._has_changed(pinned.tools.get(stored_name), definition):
                changed_tools.append(name)
        removed_tools = sorted(pinned.tools.keys() - stored_names) if self._lock_path else []
        checks_instructions = bool(current.instructions or self._lock_path)
        has_changed_instructions = checks_instructions and self._has_changed(pinned.instructions, current.instructions)
        if not (changed_tools or removed_tools or has_changed_instructions):
            return None
        return PinChanges(self._server, pinned, current, changed_tools, removed_tools, has_changed_instructions)

    def accept_changes(self, changes: PinChanges) -> None:
        tools = changes.current.tools if self._lock_path else {**changes.pinned.tools, **changes.current.tools}
        self._write_pin(Listing(tools, changes.current.instructions))

    def _has_changed(self, pinned: object, current: object) -> bool:
        pinned_digest = compute_digest(pinned)
        if pinned_digest == compute_digest(current):
            return False
        return pinned_digest != compute_digest(self._mask_for_digest(current))

    def _read_pin(self) -> Listing | None:
        if not self._lock_path:
            return self._store.get_pin(self._identity)
        encoded_listing = _read_lock_file(self._lock_path).get(self._server)
        return decode_listing(encoded_listing) if encoded_listing else Listing()

    def _write_pin(self, listing: Listing) -> None:
        if not self._lock_path:
            self._store.set_pin(self._identity, listing)
            return
        servers = _read_lock_file(self._lock_path)
        servers[self._server] = encode_listing(listing)
        _write_lock_file(self._lock_path, servers)


def _write_lock_file(path: Path, servers: dict[str, dict[str, Any]]) -> None:
    text = json.dumps({"version": _LOCK_VERSION, "servers": servers}, indent=2, sort_keys=True) + "\n"
    try:
        if path.is_symlink():  # A cloned repository could point the symlink at any file.
            raise UsageError(f"Cannot write {path}: it is a symbolic link. Set `lock` to its target.")
        write_atomically(path, text.encode())
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None


def _read_lock_file(path: Path) -> dict[str, dict[str, Any]]:
    if not directories.stat_if_present(path):
        return {}
    document = parse_document(read_text(path), path, syntax=".json")
    version = document.data.get("version") if isinstance(document.data, dict) else None
    if isinstance(version, int) and version > _LOCK_VERSION:
        raise UsageError(f"{path} was written by a newer doorkeep and was not modified. Upgrade doorkeep to use it.")
    servers = validate_document(_LockFile, document).servers
    return {name: {"tools": server.tools, "instructions": server.instructions} for name, server in servers.items()}
