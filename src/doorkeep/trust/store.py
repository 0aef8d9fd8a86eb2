"""The database of project consents, server pins and grants. It is stored outside every workspace."""

import json
import sqlite3
from pathlib import Path

from doorkeep.calls import Listing
from doorkeep.database import Database
from doorkeep.serializers import decode_listing, encode_listing
from doorkeep.trust.grants import Grant, decode_grant, encode_grant

_SCHEMA_VERSION_1 = """
CREATE TABLE consents (path TEXT PRIMARY KEY, digest TEXT NOT NULL);
CREATE TABLE pins (identity TEXT PRIMARY KEY, listing TEXT NOT NULL);
CREATE TABLE grants (id TEXT PRIMARY KEY, project TEXT NOT NULL, identity TEXT NOT NULL, granted TEXT NOT NULL);
CREATE INDEX grants_by_launch ON grants (project, identity)
"""


class TrustStore:
    def __init__(self, directory: Path) -> None:
        self._database = Database(directory / "trust.db", [_SCHEMA_VERSION_1])
        self._unsaved_pins: dict[str, Listing] = {}

    def get_consent(self, path: Path) -> str | None:
        rows = self._database.run_query("SELECT digest FROM consents WHERE path = ?", str(path))
        return rows[0][0] if rows else None

    def set_consent(self, path: Path, digest: str) -> None:
        self._database.run_query("INSERT OR REPLACE INTO consents VALUES (?, ?)", str(path), digest)

    def get_pin(self, identity: str) -> Listing | None:
        if identity in self._unsaved_pins:
            return self._unsaved_pins[identity]
        rows = self._database.run_query("SELECT listing FROM pins WHERE identity = ?", identity)
        return decode_listing(json.loads(rows[0][0])) if rows else None

    def set_pin(self, identity: str, listing: Listing) -> None:
        """The pin applies at once. `save_pins` stores it, since a write may have to wait for another process."""
        self._unsaved_pins[identity] = listing

    async def save_pins(self) -> None:
        if self._unsaved_pins:
            await self._database.run_write(self._insert_unsaved_pins)
            self._unsaved_pins.clear()

    def list_grants(self) -> list[Grant]:
        rows = self._database.run_query("SELECT granted FROM grants ORDER BY rowid")
        return [decode_grant(json.loads(grant_json)) for (grant_json,) in rows]

    def list_server_grants(self, project: Path, server: str) -> list[Grant]:
        """Return the grants for `server`, oldest first, including those for another launch of the server."""
        statement = (
            "SELECT granted FROM grants WHERE project = ? AND json_extract(granted, '$.server') = ? ORDER BY rowid"
        )
        rows = self._database.run_query(statement, str(project), server)
        return [decode_grant(json.loads(grant_json)) for (grant_json,) in rows]

    async def add_grant(self, grant: Grant) -> None:
        row = grant.id, grant.project, grant.identity, json.dumps(encode_grant(grant))
        statement = "INSERT OR REPLACE INTO grants VALUES (?, ?, ?, ?)"
        await self._database.run_write(lambda connection: connection.execute(statement, row))

    def revoke_grant(self, grant_id: str) -> bool:
        return bool(self._database.run_query("DELETE FROM grants WHERE id = ? RETURNING id", grant_id))

    def close(self) -> None:
        self._database.close()

    def _insert_unsaved_pins(self, connection: sqlite3.Connection) -> None:
        rows = [(identity, json.dumps(encode_listing(listing))) for identity, listing in self._unsaved_pins.items()]
        connection.executemany("INSERT OR REPLACE INTO pins VALUES (?, ?)", rows)
