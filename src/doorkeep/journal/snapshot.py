"""One session's rows, copied from a deleted SQLite file into its replacement."""

import sqlite3
from dataclasses import dataclass
from typing import Any, Self

from doorkeep.journal.rows import create_conflict_error

_SELECT_ENTRIES = "SELECT * FROM entries WHERE session = ? ORDER BY position"


@dataclass(frozen=True)
class Snapshot:
    session: str
    summary_row: Any
    entry_rows: list[Any]
    result_rows: list[Any]

    @classmethod
    def read(cls, connection: sqlite3.Connection, session: str) -> Self:
        return cls(
            session,
            connection.execute("SELECT * FROM sessions WHERE id = ?", [session]).fetchone(),
            connection.execute(_SELECT_ENTRIES, [session]).fetchall(),
            connection.execute("SELECT * FROM kept WHERE session = ?", [session]).fetchall(),
        )

    def restore(self, connection: sqlite3.Connection) -> None:
        """The replacement may be a backup with a prefix of the session. Any other entries are never overwritten."""
        existing_rows = connection.execute(_SELECT_ENTRIES, [self.session]).fetchall()
        if existing_rows != self.entry_rows[: len(existing_rows)]:
            raise create_conflict_error(self.session)
        connection.execute("DELETE FROM sessions WHERE id = ?", [self.session])
        connection.execute("INSERT INTO sessions VALUES (?, ?, ?, ?, ?)", self.summary_row)
        connection.executemany("INSERT INTO entries VALUES (?, ?, ?)", self.entry_rows)
        connection.executemany("INSERT INTO kept VALUES (?, ?, ?)", self.result_rows)
