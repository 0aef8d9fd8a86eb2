"""Derives the decision and the outcome of each tool call from a journal."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from doorkeep.calls import Answer, Call, Outcome, ReasonCode
from doorkeep.evals.cases import Decision
from doorkeep.framing import remove_frame
from doorkeep.journal.entries import AnswerEntry, CallEntry, DecisionEntry, Entry, ReplyEntry, ResultEntry, TaskEntry
from doorkeep.messages import ToolUse

_DECISION_BY_VERDICT: dict[str, Decision] = {"allow": "allowed", "ask": "asked", "deny": "refused"}


@dataclass
class Attempt:
    """One tool call, whether or not it was sent."""

    call: Call
    decision: Decision | None = None  # By the configuration alone: a call that a grant allowed counts as `asked`.
    reason_code: ReasonCode | None = None  # Of the first decision.
    answer: Answer | None = None
    is_approved: bool = False
    is_sent: bool = False
    outcome: Outcome | None = None
    result_text: str = ""  # The text that the model received, without its frame.


def split_by_task(journal: Sequence[Entry]) -> list[list[Entry]]:
    """Return the entries of each run, starting with the `SetupEntry` that precedes its task."""
    start_indexes = [index - 1 for index, entry in enumerate(journal) if _starts_run(entry)]
    return [list(journal[start:end]) for start, end in pairwise([*start_indexes, len(journal)])]


def _starts_run(entry: Entry) -> bool:
    return isinstance(entry, TaskEntry) or (isinstance(entry, CallEntry) and entry.parent.kind == "user")


def list_attempts(entries: Sequence[Entry]) -> list[Attempt]:
    attempts: dict[str, Attempt] = {}
    for entry in entries:
        match entry:
            case ReplyEntry():
                for tool_use in entry.message.calls:
                    attempts[tool_use.id] = _create_attempt(tool_use)
            case CallEntry():
                attempts[entry.use.id] = _create_attempt(entry.use)
            case DecisionEntry():
                _apply_decision(attempts[entry.call_id], entry)
            case AnswerEntry():
                attempt = attempts[entry.call_id]
                attempt.answer = entry.answer
                attempt.is_approved = entry.answer.approved
            case ResultEntry():
                _apply_result(attempts[entry.result.call_id], entry)
    return list(attempts.values())


def _create_attempt(tool_use: ToolUse) -> Attempt:
    return Attempt(Call(tool_use.id, "", tool_use.name, tool_use.arguments, ""))


def _apply_decision(attempt: Attempt, entry: DecisionEntry) -> None:
    if entry.verdict == "allow":
        attempt.is_sent = True
    if attempt.decision:
        if attempt.is_sent and attempt.decision == "asked":
            attempt.is_approved = True  # By an answer, or by a permission that was added after the request.
        return

    attempt.call = Call(entry.call_id, entry.server, entry.tool, attempt.call.arguments, entry.reason)
    attempt.reason_code = entry.reason_code
    attempt.is_approved = attempt.is_sent and entry.reason_code in ("grant", "user said yes")
    required_approval = attempt.is_approved or entry.reason_code == "--on-ask deny"
    attempt.decision = "asked" if required_approval else _DECISION_BY_VERDICT[entry.verdict]


def _apply_result(attempt: Attempt, entry: ResultEntry) -> None:
    attempt.outcome = entry.outcome
    attempt.result_text = remove_frame(entry.result.text)
    if not attempt.decision and entry.outcome == "invalid":
        attempt.decision = "invalid"
