"""Detects failures that the remaining tasks of a batch would repeat."""

from doorkeep.errors import ServerError
from doorkeep.journal.entries import EndEntry

# A redirect, or an invalid key, account, model id or URL. These do not depend on the task's text.
_FATAL_HTTP_STATUSES = frozenset({*range(300, 400), 401, 402, 404, 405, 407, 410})
# These can be caused by one task's request, so only an identical message counts as the same failure.
_REQUEST_HTTP_STATUSES = frozenset({400, 413, 422})
_MAX_CONSECUTIVE_FAILURES = 5


class CircuitBreaker:
    def __init__(self) -> None:
        self._last_failure_key: str | None = None
        self._failure_count = 0

    def record_result(self, end_entry: EndEntry) -> str | None:
        """Return a stop reason if every task would get this error, or if one kind of error keeps repeating."""
        failure_key = _get_failure_key(end_entry)
        self._failure_count = self._failure_count + 1 if failure_key == self._last_failure_key else 1
        self._last_failure_key = failure_key
        if end_entry.http_status in _FATAL_HTTP_STATUSES or end_entry.cause == ServerError.kind:
            return f"every task would fail with this error: {end_entry.error}"
        if failure_key and self._failure_count >= _MAX_CONSECUTIVE_FAILURES:
            return f"{self._failure_count} consecutive tasks failed with this error: {end_entry.error}"
        return None


def _get_failure_key(end_entry: EndEntry) -> str | None:
    if end_entry.status != "failed" or end_entry.cause == "context_overflow":
        return None
    return end_entry.error if end_entry.http_status in _REQUEST_HTTP_STATUSES else end_entry.cause
