"""An MCP agent host that runs no tool call with a side effect without approval."""

# The imports are lazy, so that the command starts without loading what it does not use.
lazy from doorkeep.calls import Answer, ApprovalRequest, Elicitation, Review
lazy from doorkeep.errors import DoorkeepError, ModelError, NotAccepted, UsageError
lazy from doorkeep.events import RunResult
lazy from doorkeep.host import Host
lazy from doorkeep.tools.python import tool

__version__ = "0.1.0"

__all__ = [
    "Answer",
    "ApprovalRequest",
    "DoorkeepError",
    "Elicitation",
    "Host",
    "ModelError",
    "NotAccepted",
    "Review",
    "RunResult",
    "UsageError",
    "tool",
]
