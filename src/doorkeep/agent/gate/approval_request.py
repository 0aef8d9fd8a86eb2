"""Builds an `ApprovalRequest`, and detects changes to its target files."""

from collections.abc import Iterator
from copy import deepcopy

from doorkeep.calls import ApprovalRequest, Call
from doorkeep.config.settings import Settings
from doorkeep.journal.entries import DecisionEntry
from doorkeep.journal.session import Session
from doorkeep.messages import Text, ToolResult
from doorkeep.runtime.previews import build_preview, snapshot_targets
from doorkeep.text import compute_digest
from doorkeep.trust.origins import find_origins

_ORIGINS_BY_SOURCE = {"typed": "in what you typed", "task": "in the task", "attachment": "in an attachment"}
_TARGET_CHANGED = "the file has changed since the approval request"


async def build_approval_request(call: Call, session: Session, settings: Settings | None) -> ApprovalRequest:
    """Without `settings` there is no preview."""
    return ApprovalRequest(
        call.id,
        call.server,
        call.tool,
        deepcopy(call.arguments),  # Mutation by the approver must not affect the executed call.
        call.reason,
        session=session.id,
        origins=find_origins(call.arguments, list(_iterate_source_texts(session))),
        preview=await build_preview(call, settings) if settings else None,
    )


async def describe_target_changes(call: Call, request: DecisionEntry, settings: Settings) -> str:
    """How the files that `call` affects differ from when `request` was recorded. Empty if they do not."""
    if request.targets is None:
        return await _describe_changes_without_snapshot(call, request, settings)
    before, after = request.targets, await snapshot_targets(call, settings)
    changes = [
        f"{path} was {before.get(path, 'not affected')}, and is now {after.get(path, 'not affected')}"
        for path in before | after
        if before.get(path) != after.get(path)
    ]
    return f"{_TARGET_CHANGED}: {'; '.join(changes)}" if changes else ""


async def _describe_changes_without_snapshot(call: Call, request: DecisionEntry, settings: Settings) -> str:
    """A stored request without `targets` has at most a digest of the lines that its preview removed."""
    if not request.removed_lines_digest:
        has_targets = await snapshot_targets(call, settings)
        return "the approval request did not record the file's state, which may have changed" if has_targets else ""
    preview_lines = (await build_preview(call, settings) or "").splitlines()
    removed_lines = [line for line in preview_lines[1:] if line.startswith("-")]
    return "" if compute_digest(removed_lines) == request.removed_lines_digest else _TARGET_CHANGED


def _iterate_source_texts(session: Session) -> Iterator[tuple[str, str]]:
    """Each text that the model did not write, after a description of its origin."""
    for message in session.messages:
        for block in message.blocks:
            if isinstance(block, Text) and block.source in _ORIGINS_BY_SOURCE:
                yield _ORIGINS_BY_SOURCE[block.source], block.text
            elif isinstance(block, ToolResult):
                state = session.calls[block.call_id]
                if state.outcome in ("ok", "error"):  # A refusal only repeats the model's own text.
                    yield f"in the result of {state.call.server}.{state.call.tool}", block.text
