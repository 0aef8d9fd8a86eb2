"""Checks an answer to a paused run's calls before it is recorded."""

from collections.abc import Sequence
from dataclasses import replace

from doorkeep.agent.gate.approvals import build_answer_entry
from doorkeep.calls import Answer
from doorkeep.config.secrets import Secrets
from doorkeep.errors import UsageError
from doorkeep.journal.entries import AnswerEntry
from doorkeep.journal.session import Session
from doorkeep.text import to_single_line


def build_answer_entries(
    session: Session, call_ids: Sequence[str], answer: Answer, secrets: Secrets
) -> list[AnswerEntry]:
    """Raise `UsageError` unless each of `call_ids` can take `answer`. The answer applies once, whatever its scope."""
    answerable_ids = [state.use.id for state in session.open_calls if state.accepts_answer(answer)]
    rejected_ids = [call_id for call_id in call_ids if call_id not in answerable_ids]
    if rejected_ids or not call_ids:
        cause = "No call was named"
        if rejected_ids:
            cause = f"'{to_single_line(str(rejected_ids[0]), 80)}' is not waiting for an answer"
        pending_ids = ", ".join(call.id for call in session.pending_calls) or "none"
        raise UsageError(f"{cause}, so nothing was run. Waiting in {session.id}: {pending_ids}.")
    answer = replace(answer, scope="once")
    return [build_answer_entry(call_id, answer, secrets) for call_id in dict.fromkeys(call_ids)]
