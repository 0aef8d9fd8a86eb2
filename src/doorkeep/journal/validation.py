"""Checks that entries can be applied before they are stored. One that cannot would make its session unloadable."""

from collections.abc import Iterable, Mapping

from doorkeep.errors import StoreError
from doorkeep.journal.entries import (
    AnswerEntry,
    CallEntry,
    CompactionEntry,
    DecisionEntry,
    Entry,
    NoteEntry,
    ReplyEntry,
    ResultEntry,
    TaskEntry,
)
from doorkeep.journal.state import CallState


class EntryValidator:
    """Validates one batch. An entry may refer to a call or a message that an earlier entry of the batch adds."""

    def __init__(self, calls: Mapping[str, CallState], message_count: int) -> None:
        self._calls = calls
        self._message_count = message_count
        self._is_open_by_id: dict[str, bool] = {}  # The calls that the batch has added or finished.

    def validate_entries(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if error_message := self._find_error(entry):
                raise StoreError(f"A journal entry of type '{entry.type}' was rejected: {error_message}.")

    def _find_error(self, entry: Entry) -> str | None:
        match entry:
            case TaskEntry():
                self._message_count += 1
                return None if entry.blocks else "it has no blocks"
            case ReplyEntry():
                self._message_count += 1
                return self._add_calls(use.id for use in entry.message.calls)
            case CallEntry():
                parent_id = entry.parent.call_id
                if entry.parent.kind == "reply":
                    return "the calls of a reply are recorded with that reply"
                if entry.parent.kind == "call" and not self._is_open(parent_id or ""):
                    return f"its parent {parent_id!r} is not an open call"
                return self._add_calls([entry.use.id])
            case DecisionEntry() | AnswerEntry():
                return None if self._is_open(entry.call_id) else f"{entry.call_id!r} is not an open call"
            case ResultEntry():
                return self._finish_call(entry.result.call_id)
            case NoteEntry() if not self._message_count:
                return "the session has no message to attach it to"
            case CompactionEntry() if max(entry.cleared_count, entry.summarised_count) > self._message_count:
                return f"it refers to more than the session's {self._message_count} messages"
        return None

    def _add_calls(self, call_ids: Iterable[str]) -> str | None:
        for call_id in call_ids:
            if call_id in self._calls or call_id in self._is_open_by_id:
                return f"the call id {call_id!r} is already in use"
            self._is_open_by_id[call_id] = True
        return None

    def _finish_call(self, call_id: str) -> str | None:
        if not self._is_open(call_id):
            return f"{call_id!r} is not an open call"
        self._is_open_by_id[call_id] = False
        return None

    def _is_open(self, call_id: str) -> bool:
        if call_id in self._is_open_by_id:
            return self._is_open_by_id[call_id]
        return call_id in self._calls and not self._calls[call_id].result_entry
