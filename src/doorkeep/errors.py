"""Errors whose message is written for the user: the cause, then the remedy."""

from doorkeep.messages import Usage


class DoorkeepError(Exception):
    """The base of every error that doorkeep raises on purpose."""

    kind = "DoorkeepError"  # Appears in events, logs, spans and the journal, so it never quotes any content.


class UsageError(DoorkeepError):
    """Invalid configuration or an invalid request. Nothing was run."""

    kind = "UsageError"


class NotAccepted(UsageError):
    """A project file or a changed tool is waiting for the user's consent."""

    kind = "NotAccepted"


class StoreError(DoorkeepError):
    """State could not be read or written, or another process wrote it first."""

    kind = "StoreError"


class ServerError(DoorkeepError):
    """An MCP server could not be started or reached."""

    kind = "ServerError"


class ModelError(DoorkeepError):
    """A model request failed."""

    kind = "ModelError"

    def __init__(
        self,
        message: str,
        *,
        retryable: bool = False,
        retry_after: float | None = None,
        overflow: bool = False,
        usage: Usage | None = None,
        http_status: int | None = None,
    ) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.retry_after = retry_after  # In seconds, if the provider named a delay.
        self.overflow = overflow  # The request did not fit the context window.
        self.usage = usage  # What the provider reported before it failed.
        self.http_status = http_status
        if overflow:
            self.kind = "context_overflow"
        elif http_status:
            self.kind = f"{self.kind} HTTP {http_status}"


def get_error_kind(error: BaseException) -> str:
    """Name `error` without its message, since providers and servers quote what they were sent."""
    return error.kind if isinstance(error, DoorkeepError) else type(error).__name__


def describe_error(error: BaseException) -> str:
    """The message of an unexpected error is omitted, since it may contain content. The caller masks secrets."""
    return str(error) if isinstance(error, DoorkeepError) else f"Unexpected {type(error).__name__}."
