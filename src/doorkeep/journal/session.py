"""A session: an append-only list of entries, and the state that is derived from them."""

import secrets
import time
from dataclasses import replace
from typing import Self

import anyio

from doorkeep.calls import REPLY_PARENT, Answer, Call, CallParent
from doorkeep.events import RunResult
from doorkeep.journal.entries import (
    AnswerEntry,
    CallEntry,
    CompactionEntry,
    DecisionEntry,
    EndEntry,
    Entry,
    LoadedToolsEntry,
    NoteEntry,
    ReplyEntry,
    ResultEntry,
    SetupEntry,
    TaskEntry,
    UsageEntry,
)
from doorkeep.journal.history import History
from doorkeep.journal.state import CallState, RunState, UsageTotals
from doorkeep.journal.store import Store
from doorkeep.journal.validation import EntryValidator
from doorkeep.messages import JSONObject, Message, Text, ToolUse


class Session:
    def __init__(self, store: Store, session_id: str | None = None) -> None:
        self.id = session_id or secrets.token_hex(6)
        self.store = store
        self.setup: SetupEntry | None = None
        self.history = History()
        self.run = RunState()
        self.usage_totals = UsageTotals()
        self.calls: dict[str, CallState] = {}
        self.loaded_tools: tuple[
            tuple[str, str], ...
        ] = ()  # The tools that tool search has loaded, as server and tool.
        self.typed_texts: list[str] = []
        self.approved_bindings: set[str] = set()  # The bindings that are approved for the whole session.
        self.unknown_calls: set[str] = set()  # Fingerprints of the calls whose outcome is unknown.
        self.instance_ids: dict[str, str] = {}  # By server, the process instance that received the last call.
        self.definitions: dict[tuple[str, str], JSONObject] = {}  # Of the tools that were called, by server and tool.
        self.has_stored_results = False  # Whether any result is truncated or cleared, so that `read_result` is needed.
        self._entry_count = 0
        self._last_progress_entry: Entry | None = None
        self._open_calls: dict[str, CallState] = {}
        self._open_reply_call_count = 0
        self._queued_notes: list[str] = []
        self._previous_step: object = None
        self._append_lock = anyio.Lock(fast_acquire=True)

    @classmethod
    async def load_session(cls, store: Store, session_id: str) -> Self:
        session = cls(store, session_id)
        for entry in await store.load_entries(session_id):
            session._apply_entry(entry)
        return session

    async def append_entries(self, *entries: Entry, durable: bool = False) -> None:
        """Validate, store and apply `entries`. If one is rejected, none is stored."""
        if not entries:
            return
        with anyio.CancelScope(shield=True):
            async with self._append_lock:
                EntryValidator(self.calls, len(self.messages)).validate_entries(entries)
                now = time.time()
                entries = tuple(replace(entry, time=now) for entry in entries)
                await self.store.append_entries(self.id, self._entry_count, entries, durable=durable)
                for entry in entries:
                    self._apply_entry(entry)

    @property
    def messages(self) -> list[Message]:
        return self.history.messages

    @property
    def open_calls(self) -> list[CallState]:
        """The calls that have no outcome yet, whatever their parent."""
        return list(self._open_calls.values())

    @property
    def pending_calls(self) -> list[Call]:
        """The calls that wait for an answer."""
        return [state.call for state in self._open_calls.values() if state.is_pending]

    @property
    def is_done(self) -> bool:
        return bool(self.run.end_entry and self.run.end_entry.status == "done")

    @property
    def is_at_rest(self) -> bool:
        """Whether the last run has ended or paused, and nothing has been recorded since that would continue it."""
        last_entry = self._last_progress_entry
        return isinstance(last_entry, EndEntry) or (isinstance(last_entry, AnswerEntry) and bool(self.pending_calls))

    def get_reply_calls(self) -> list[ToolUse]:
        return [state.use for state in self.run.reply_calls.values()]

    def build_result(self, end_entry: EndEntry) -> RunResult:
        totals = self.run.usage_totals
        return RunResult(
            status=end_entry.status,
            output=end_entry.output,
            error=end_entry.error,
            session=self.id,
            steps=self.run.step_count,
            usage=totals.usage,
            cost=totals.cost if totals.is_priced else None,
            pending=self.pending_calls,
            refused=list(self.run.refused_calls),
            currency=totals.currency or "USD",
        )

    def _apply_entry(self, entry: Entry) -> None:
        self._entry_count += 1
        if not isinstance(entry, UsageEntry | CompactionEntry):  # A manual compaction adds these after the run's end.
            self._last_progress_entry = entry
        match entry:
            case ReplyEntry():
                self._apply_usage(entry)
                self._apply_reply(entry)
            case DecisionEntry():
                self._apply_decision(self.calls[entry.call_id], entry)
            case ResultEntry():
                self._apply_result(self.calls[entry.result.call_id], entry)
            case SetupEntry():
                self.setup = entry
            case TaskEntry():
                self._apply_task(entry)
            case CallEntry():
                self._add_call(entry.use, entry.parent)
            case NoteEntry():
                self.instance_ids |= entry.restarted_instances
                self._queued_notes.append(entry.text)
            case UsageEntry():
                self._apply_usage(entry)
            case AnswerEntry():
                self._apply_answer(self.calls[entry.call_id], entry.answer)
            case LoadedToolsEntry():
                self.loaded_tools = entry.tools
            case CompactionEntry():
                self.history.apply_compaction(entry)
                self.has_stored_results = True
            case EndEntry():
                self._apply_end(entry)
        # A note cannot come between a reply's calls and their results.
        if self._queued_notes and not self._open_reply_call_count:
            self.history.add_note(" ".join(self._queued_notes))
            self._queued_notes.clear()

    def _apply_task(self, entry: TaskEntry) -> None:
        task_texts = [block for block in entry.blocks if isinstance(block, Text) and block.source in ("typed", "task")]
        self.run = RunState(" ".join(block.text for block in task_texts))
        self._previous_step = None
        self._open_calls.clear()
        self.history.user_texts += [(len(self.messages), block) for block in task_texts]
        self.history.add_message(Message("user", entry.blocks))
        self.typed_texts += [block.text for block in task_texts if block.source == "typed"]

    def _apply_usage(self, entry: ReplyEntry | UsageEntry) -> None:
        self.usage_totals.add_entry(entry)
        self.run.usage_totals.add_entry(entry)

    def _apply_reply(self, entry: ReplyEntry) -> None:
        self.run.step_count += 1
        self.run.reply = entry
        self.run.is_reply_rejected = False
        self.run.reply_calls = {use.id: self._add_call(use, REPLY_PARENT) for use in entry.message.calls}
        self._open_reply_call_count = len(self.run.reply_calls)
        self.history.add_message(entry.message)
        if not self.run.reply_calls:
            self._count_repeats(entry.message.text)

    def _add_call(self, use: ToolUse, parent: CallParent) -> CallState:
        state = self.calls[use.id] = self._open_calls[use.id] = CallState(use, parent)
        return state

    def _apply_decision(self, state: CallState, entry: DecisionEntry) -> None:
        state.decision_entry = entry
        if entry.verdict == "ask":
            state.answer = None
        elif entry.verdict == "deny":
            self.run.refused_calls.append(state.call)
        elif entry.instance_id:
            self.instance_ids.setdefault(entry.server, entry.instance_id)
        if entry.definition:
            self.definitions[entry.server, entry.tool] = entry.definition

    def _apply_answer(self, state: CallState, answer: Answer) -> None:
        state.answer = answer
        state.run_failed = False
        if answer.note:
            note = Text(f"About a call of {state.use.name}, the user said: {answer.note}", "host")
            self.history.user_texts.append((len(self.messages), note))
        if answer.approved and answer.scope == "session" and state.decision_entry:
            self.approved_bindings.add(state.decision_entry.binding)

    def _apply_result(self, state: CallState, entry: ResultEntry) -> None:
        state.result_entry = entry
        self._open_calls.pop(state.use.id, None)
        if entry.outcome == "unknown":
            self.unknown_calls.add(state.call.fingerprint)
        if state.parent.kind != "reply":  # The result goes to the call's parent, and not into the history.
            return
        self.has_stored_results |= entry.is_stored
        self._open_reply_call_count -= 1
        if not self._open_reply_call_count:
            self._add_result_message()

    def _add_result_message(self) -> None:
        exchanges = [
            (state.use, state.result_entry.result) for state in self.run.reply_calls.values() if state.result_entry
        ]
        self.history.add_message(Message("tool", tuple(result for _, result in exchanges)))
        # A result may quote its call's id, which differs at each step.
        step = [(use.name, use.arguments, result.text.replace(use.id, ""), result.images) for use, result in exchanges]
        self._count_repeats(step)

    def _apply_end(self, entry: EndEntry) -> None:
        self.run.end_entry = entry
        self.run.seconds = entry.seconds
        self.run.is_reply_rejected |= entry.status in ("limit", "failed")
        for state in self._open_calls.values():
            state.run_failed = entry.status != "paused"

    def _count_repeats(self, step: object) -> None:
        self.run.repeat_count = self.run.repeat_count + 1 if step == self._previous_step else 1
        self._previous_step = step
