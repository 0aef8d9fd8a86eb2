"""The logic that all stores share: entries as rows, summaries, search patterns, claims and errors."""

import re
from collections.abc import Awaitable, Callable, Iterable, Sequence

from pydantic_core import from_json, to_json
lazy import anyio

from doorkeep.errors import StoreError, UsageError
from doorkeep.journal.entries import CallEntry, EndEntry, Entry, SetupEntry, TaskEntry
from doorkeep.messages import Text
from doorkeep.text import to_single_line
lazy from doorkeep.journal.codec import decode_entry, encode_entry

UNFINISHED = "unfinished"


def encode_row(entry: Entry) -> str:
    return to_json(encode_entry(entry), inf_nan_mode="null").decode()


def decode_rows(session: str, start: int, rows: Sequence[tuple[str]]) -> list[Entry]:
    if not rows and not start:
        raise create_not_found_error(session)
    try:
        return [decode_entry(from_json(entry)) for (entry,) in rows]
    except TypeError, ValueError:
        raise StoreError(f"Session {session} is corrupt, or was written by a newer doorkeep.") from None


def summarize_entries(entries: Iterable[Entry]) -> dict[str, str | None]:
    """The session's summary columns according to `entries`: the first `cwd` and `title`, and the last `status`."""
    cwd = title = status = None
    for entry in entries:
        if isinstance(entry, SetupEntry):
            cwd = cwd or entry.cwd
        elif isinstance(entry, TaskEntry):
            title = title or _build_title(entry)
            status = UNFINISHED
        elif isinstance(entry, CallEntry) and entry.parent.kind == "user":
            title = title or f"Call {entry.use.name}"
        elif isinstance(entry, EndEntry):
            status = entry.status
    return {"cwd": cwd, "title": title, "status": status}


def _build_title(entry: TaskEntry) -> str | None:
    first_text = next((block.text for block in entry.blocks if isinstance(block, Text)), "")
    return " ".join(first_text[:200].replace("\0", " ").split()) or None


def build_like_patterns(search: str) -> list[str]:
    """One LIKE pattern for each term, with `!` as the escape character. Terms are JSON-encoded, as rows are."""
    encoded_terms = (to_json(term).decode()[1:-1] for term in search.split())
    return ["%" + re.sub(r"[%_!]", r"!\g<0>", term) + "%" for term in encoded_terms]


async def acquire_claim(session: str, try_acquire: Callable[[], Awaitable[object]], timeout: float) -> None:
    """Retry for `timeout` seconds, since the holder may be a run that is pausing, or another user's answer."""
    deadline = anyio.current_time() + timeout
    while not await try_acquire():
        if anyio.current_time() > deadline:
            raise create_busy_error(session)
        await anyio.sleep(0.05)


def validate_session_id(session: str) -> str:
    if not re.fullmatch(r"[\w-]{1,64}", session, re.ASCII):
        raise create_not_found_error(session)
    return session


def create_not_found_error(session: str) -> UsageError:
    return UsageError(f"There is no session '{to_single_line(session, 80)}'. `doorkeep sessions` lists them.")


def create_busy_error(session: str) -> UsageError:
    return UsageError(f"Session {session} is being run elsewhere. Wait for that run, or stop it.")


def create_conflict_error(session: str) -> StoreError:
    return StoreError(f"Another process has changed session {session}. See `doorkeep show {session}`.")
