"""The `memory` server: notes that persist across sessions."""

import re
import sqlite3
import unicodedata
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import Field

from doorkeep_servers import Options
from doorkeep_servers.errors import ToolError
from doorkeep_servers.paths import get_state_directory
from doorkeep_servers.toolkit import Tool

APPLICATION_ID = int.from_bytes(b"dkme")
FORMAT_VERSION = 1
MAX_NOTES = 10
MAX_TERMS = 50

# AUTOINCREMENT never reuses an id, so a delayed `forget` cannot delete another note.
_SCHEMA = (
    "CREATE TABLE notes (id INTEGER PRIMARY KEY AUTOINCREMENT, saved TEXT DEFAULT CURRENT_DATE, text TEXT NOT NULL)",
    "CREATE VIRTUAL TABLE words USING fts5(text, tokenize = 'porter unicode61')",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)

# Thai, Lao, Tibetan, Myanmar, Khmer, kana, Han and Hangul. FTS5 indexes a run of these, and any Latin word in it, as
# one token, so notes that contain them are also searched by substring.
_UNSEGMENTED_RUN = re.compile(
    r"([\u0e00-\u109f\u1780-\u17ff\u3005\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff]+)"
)
_SEARCH_QUERY = """
    WITH matches AS MATERIALIZED (SELECT rowid AS id, rank FROM words WHERE words MATCH :match)
    SELECT id, saved, text FROM notes LEFT JOIN matches USING (id)
    WHERE rank IS NOT NULL OR count_substrings(text)
    ORDER BY rank NULLS LAST, count_substrings(text) DESC, id DESC LIMIT :limit
"""
_NEWEST_QUERY = "SELECT id, saved, text FROM notes ORDER BY id DESC LIMIT :limit"

NoteId = Annotated[int, Field(ge=1, le=2**31 - 1)]  # A `type` alias would add `$defs` to the input schema.


def build_tools(options: Options) -> list[Tool]:
    memory = Memory((options.database or get_state_directory() / "memory.db").absolute())
    return [
        Tool(memory.remember, destructive=False),
        Tool(memory.recall, read_only=True),
        Tool(memory.forget, preview_function=memory.preview_forget, snapshot_function=memory.snapshot_forget),
    ]


class Memory:
    def __init__(self, database_path: Path) -> None:
        self.database_path = database_path
        try:
            with self._open_transaction():
                pass
        except ToolError as error:
            raise ValueError(str(error)) from error

    def remember(self, text: Annotated[str, Field(min_length=1, max_length=1500)]) -> str:
        """Save a note for later sessions."""
        with self._open_transaction(write=True) as connection:
            note_id = connection.execute("INSERT INTO notes (text) VALUES (?)", [text]).lastrowid
            connection.execute("INSERT INTO words (rowid, text) VALUES (?, ?)", [note_id, text])
        return f"Saved as note {note_id}."

    def recall(self, query: str = "") -> str:
        """Search saved notes by words. No query gives the newest."""
        # Each token is quoted, so that no part of `query` is parsed as FTS5 syntax.
        match_expression = " OR ".join(f'"{token}"*' for token in re.findall(r"\w+", query)[:MAX_TERMS])
        statement = _SEARCH_QUERY if match_expression else _NEWEST_QUERY
        with self._open_transaction() as connection:
            connection.create_function("count_substrings", 1, partial(_count_substrings, _split_query(query)))
            rows = connection.execute(statement, {"match": match_expression, "limit": MAX_NOTES + 1}).fetchall()
        lines = [f"Note {note_id} ({saved_date}): {text}" for note_id, saved_date, text in rows[:MAX_NOTES]]
        if len(rows) > MAX_NOTES:
            lines.append("[More notes match. Use a different query to see them.]")
        return "\n".join(lines) or "[No notes found.]"

    def forget(self, id: NoteId) -> str:
        """Delete a note."""
        with self._open_transaction(write=True) as connection:
            _get_note_text(connection, id)
            connection.execute("DELETE FROM notes WHERE id = ?", [id])
            connection.execute("DELETE FROM words WHERE rowid = ?", [id])
            # DELETE leaves the note's tokens in the FTS5 index.
            connection.execute("INSERT INTO words (words) VALUES ('rebuild')")
            connection.commit()
            _erase_free_space(connection, id)
        return f"Deleted note {id}."

    def preview_forget(self, id: int) -> str:
        with self._open_transaction() as connection:
            return f"Deletes note {id}: {_get_note_text(connection, id)}"

    def snapshot_forget(self, id: int) -> dict[str, str]:
        """A note never changes and its id is never reused, so only its existence matters."""
        with self._open_transaction() as connection:
            row = connection.execute("SELECT 1 FROM notes WHERE id = ?", [id]).fetchone()
        return {f"note {id}": "present" if row else "absent"}

    @contextmanager
    def _open_transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        """Open a connection for one transaction. The database file is created by the first write."""
        try:
            has_content = _get_file_size(self.database_path) > 0
            if write and not has_content:
                self.database_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self.database_path.touch(mode=0o600)
            location = self.database_path if write or has_content else ":memory:"
            with closing(sqlite3.connect(location, timeout=10)) as connection, connection:
                connection.execute("PRAGMA secure_delete = ON")
                connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                self._check_format(connection)
                yield connection
        except (sqlite3.Error, OSError) as error:
            hint = "Check its permissions, or set `database` to another file."
            raise ToolError(f"{self.database_path} cannot be used: {error}. {hint}") from error

    def _check_format(self, connection: sqlite3.Connection) -> None:
        header_query = "SELECT * FROM pragma_application_id, pragma_user_version"
        application_id, version = connection.execute(header_query).fetchone()
        if not (application_id or version or connection.execute("SELECT 1 FROM sqlite_master").fetchone()):
            for statement in _SCHEMA:
                connection.execute(statement)
        elif application_id != APPLICATION_ID:
            raise ToolError(f"{self.database_path} belongs to another program. Set `database` to another file.")
        elif version > FORMAT_VERSION:
            raise ToolError(
                f"{self.database_path} has format version {version}, but this release supports only {FORMAT_VERSION}. "
                "Upgrade doorkeep."
            )


def _get_note_text(connection: sqlite3.Connection, note_id: int) -> str:
    if row := connection.execute("SELECT text FROM notes WHERE id = ?", [note_id]).fetchone():
        return str(row[0])
    raise ToolError(f"There is no note {note_id}. Call recall to find its id.")


def _get_file_size(path: Path) -> int:
    """Return 0 if `path` is absent. Raises OSError if it is inaccessible, where `Path.exists` would return False."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _erase_free_space(connection: sqlite3.Connection, note_id: int) -> None:
    """Remove stale copies of deleted text from free pages and, if the database is in WAL mode, from the WAL."""
    try:
        connection.execute("VACUUM")
        if connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
            raise sqlite3.OperationalError("another process is reading the database")
    except sqlite3.Error as error:
        raise ToolError(
            f"Deleted note {note_id}, but its text may stay on disk until the next forget: {error}."
        ) from error


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _split_query(query: str) -> list[str]:
    """Split `query` into words, and into character bigrams for each run that has no word boundaries."""
    terms: list[str] = []
    for part in _UNSEGMENTED_RUN.split(_normalize_text(query)):
        if _UNSEGMENTED_RUN.match(part):
            terms += [part[index : index + 2] for index in range(max(1, len(part) - 1))]
        else:
            terms += re.findall(r"\w+", part)
    return terms[:MAX_TERMS]


def _count_substrings(terms: list[str], text: str) -> int:
    text = _normalize_text(text)
    if not _UNSEGMENTED_RUN.search(text):
        return 0
    return sum(term in text for term in terms)
