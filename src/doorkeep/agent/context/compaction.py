"""Frees space in the context window. Old results are replaced by references first, then old steps by a summary."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from doorkeep.agent.active_model import ActiveModel
from doorkeep.agent.budget import Budget
from doorkeep.agent.context.summary import Summarizer, get_summary_size_limit
from doorkeep.agent.run_events import RunEvents
from doorkeep.journal.entries import CompactionEntry
from doorkeep.journal.history import History, clear_results, measure_message
from doorkeep.journal.session import Session
from doorkeep.messages import Message

_MAX_WINDOW_FRACTION = 0.75  # The rest is for the reply, and for text that is denser than estimated.
_MIN_RESULT_SIZE = 1000


@dataclass(frozen=True)
class Compactor:
    """All sizes are in characters."""

    session: Session
    active_model: ActiveModel
    budget: Budget
    summarizer: Summarizer
    events: RunEvents

    def get_size_budget(self, overhead: int) -> int | None:
        """The space for messages beside `overhead`, or None if the context window is not known."""
        context_window = self.active_model.context_window
        if not context_window:
            return None
        reply_tokens = self.active_model.get_model().settings.max_output_tokens or 0
        input_tokens = min(context_window * _MAX_WINDOW_FRACTION, context_window - reply_tokens)
        input_tokens = max(input_tokens, context_window / 4)
        return int(input_tokens * self.budget.get_characters_per_token()) - overhead

    async def fit_history(self, overhead: int) -> None:
        size_budget = self.get_size_budget(overhead)
        if size_budget is not None and self.session.history.size > size_budget:
            await self.compact_history(size_budget)

    async def compact_history(self, size_budget: int, *, force_summary: bool = False) -> bool:
        """Shrink the history well below `size_budget`, so that this is rare. Return whether it has shrunk."""
        history = self.session.history
        initial_size, previous_entry = history.size, history.compaction
        last_step_index = _find_last_step(history.messages)

        entry, size = _clear_old_results(history, last_step_index, target_size=size_budget / 2)
        if force_summary or size > size_budget * 2 / 3:
            retained_size = 0 if force_summary else size_budget // 4
            summary_entry = _plan_summary(history, entry, last_step_index, retained_size, size_budget)
            # A summary costs a request, so it must free more space than it takes.
            freed_size = size - _measure_history(history, summary_entry)
            if summary_entry.summarised_count > previous_entry.summarised_count and freed_size > get_summary_size_limit(
                size_budget
            ):
                summary = await self.summarizer.summarize_history(summary_entry.summarised_count, size_budget)
                entry = replace(summary_entry, summary=summary)
        entry = self._truncate_latest_results(entry, size_budget)

        if _measure_history(history, entry) >= initial_size:
            return False
        await self.session.append_entries(entry)
        action = (
            "Summarised earlier steps"
            if entry.summarised_count > previous_entry.summarised_count
            else "Shortened results"
        )
        fraction = history.size / initial_size
        self.events.emit_notice(
            f"{action} to free space: the history size is now {fraction:.0%}. The journal is unchanged."
        )
        return True

    def _truncate_latest_results(self, entry: CompactionEntry, size_budget: int) -> CompactionEntry:
        """The model has not seen these results yet, so they are shortened last and keep as much as fits."""
        history = self.session.history
        messages = history.messages
        if not messages or messages[-1].role != "tool" or _measure_history(history, entry) <= size_budget:
            return entry
        entry = replace(entry, cleared_count=len(messages), head_size=0)
        free_size = size_budget - _measure_history(history, entry)
        result_size = max(_MIN_RESULT_SIZE, free_size // len(messages[-1].blocks))
        self.active_model.measurements.max_result_size = result_size
        return replace(entry, head_size=result_size)


def _measure_history(history: History, entry: CompactionEntry) -> int:
    return sum(map(measure_message, history.build_compacted_messages(entry)))


def _find_last_step(messages: Sequence[Message]) -> int:
    """The index of the last message that is not a tool message."""
    return next((index for index in reversed(range(len(messages))) if messages[index].role != "tool"), 0)


def _clear_old_results(history: History, end_index: int, target_size: float) -> tuple[CompactionEntry, int]:
    """Clear results from the oldest on, until `target_size` is reached. Return the entry and the new size."""
    entry, size = history.compaction, history.size
    for index in range(max(entry.cleared_count, entry.summarised_count), end_index):
        if size <= target_size:
            break
        message = history.messages[index]
        size -= measure_message(message) - measure_message(clear_results(message))
        entry = replace(entry, cleared_count=index + 1, head_size=0)
    return entry, size


def _plan_summary(
    history: History, entry: CompactionEntry, last_step_index: int, retained_size: int, size_budget: int
) -> CompactionEntry:
    """The entry for a new summary, still with the previous summary's text."""
    messages = history.messages
    is_last_step_complete = bool(messages) and messages[-1].role == "tool"
    if is_last_step_complete and measure_message(messages[last_step_index]) > size_budget // 2:
        boundary = len(messages)
    else:
        boundary = _find_summary_boundary(messages, entry.summarised_count, last_step_index, retained_size)
    user_text_start = _find_user_text_start(history, size_budget // 4)
    return CompactionEntry(max(entry.cleared_count, boundary), boundary, entry.summary, user_text_start)


def _find_summary_boundary(messages: Sequence[Message], start_index: int, end_index: int, retained_size: int) -> int:
    """The index of the first retained message. It never separates a call from its result."""
    boundary, size = end_index, 0
    for index in reversed(range(start_index, end_index)):
        size += measure_message(clear_results(messages[index]))
        if size > retained_size:
            break
        if messages[index].role != "tool":
            boundary = index
    return boundary


def _find_user_text_start(history: History, size_budget: int) -> int:
    """The message index from which the user's texts stay verbatim: the current task, and earlier ones that fit."""
    task_indexes = (index for index, text in history.user_texts if text.source != "host")
    current_task_index = max(task_indexes, default=0)
    for index, text in reversed(history.user_texts):
        if index < current_task_index:
            size_budget -= len(text.text)
            if size_budget < 0:
                return index + 1
    return 0
