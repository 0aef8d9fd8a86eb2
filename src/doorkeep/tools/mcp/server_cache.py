"""The last snapshot of each server: its protocol mode, to skip the probe, and its tools, for a lazy start."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from doorkeep.calls import Listing
from doorkeep.database import Database
from doorkeep.serializers import decode_listing, encode_listing

type ProtocolMode = Literal["auto", "legacy", "sse"]

_SCHEMA_VERSION_1 = "CREATE TABLE servers (identity TEXT PRIMARY KEY, seen TEXT NOT NULL)"


@dataclass(frozen=True)
class ServerSnapshot:
    protocol_mode: ProtocolMode
    listing: Listing
    has_resources: bool


class ServerCache:
    def __init__(self, directory: Path) -> None:
        self._database = Database(directory / "servers.db", [_SCHEMA_VERSION_1])

    def load_snapshot(self, identity: str) -> ServerSnapshot | None:
        rows = self._database.run_query("SELECT seen FROM servers WHERE identity = ?", identity)
        if not rows:
            return None
        record = json.loads(rows[0][0])
        return ServerSnapshot(
            protocol_mode=record["way"],
            listing=decode_listing(record["listing"]),
            has_resources=record["has_resources"],
        )

    async def store_snapshot(self, identity: str, snapshot: ServerSnapshot) -> None:
        record = {
            "way": snapshot.protocol_mode,
            "listing": encode_listing(snapshot.listing),
            "has_resources": snapshot.has_resources,
        }
        row = (identity, json.dumps(record))
        statement = "INSERT OR REPLACE INTO servers VALUES (?, ?)"
        await self._database.run_write(lambda connection: connection.execute(statement, row).close())

    def close(self) -> None:
        self._database.close()
