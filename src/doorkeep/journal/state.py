"""The state that a session derives from its entries: of one call, of the usage, and of the latest run."""

from dataclasses import dataclass, field

from doorkeep.calls import Answer, Call, CallParent, Outcome
from doorkeep.journal.entries import DecisionEntry, EndEntry, ReplyEntry, ResultEntry, UsageEntry
from doorkeep.messages import ToolUse, Usage


@dataclass
class CallState:
    use: ToolUse
    parent: CallParent
    decision_entry: DecisionEntry | None = None  # The latest decision.
    answer: Answer | None = None  # To the latest approval request.
    result_entry: ResultEntry | None = None
    run_failed: bool = False  # A run failed or was interrupted after the latest answer.

    @property
    def call(self) -> Call:
        if not self.decision_entry:
            return Call(self.use.id, "", self.use.name, self.use.arguments, "")
        return Call(
            self.use.id,
            self.decision_entry.server,
            self.decision_entry.tool,
            self.use.arguments,
            self.decision_entry.reason,
        )

    @property
    def approval_request(self) -> DecisionEntry | None:
        """The latest decision, unless the call was allowed or refused without an answer."""
        return (
            self.decision_entry
            if self.decision_entry and (self.decision_entry.verdict == "ask" or self.answer)
            else None
        )

    @property
    def is_pending(self) -> bool:
        return bool(self.approval_request and not self.answer and not self.result_entry)

    @property
    def is_approved(self) -> bool:
        return bool(self.answer and self.answer.approved)

    @property
    def is_denied(self) -> bool:
        return bool(self.answer and not self.answer.approved)

    @property
    def has_unconfirmed_effect(self) -> bool:
        """Whether the call has side effects, may have been sent, and has no result."""
        if not self.decision_entry or self.result_entry:
            return False
        return self.decision_entry.verdict == "allow" and self.decision_entry.has_side_effects

    @property
    def outcome(self) -> Outcome | None:
        return self.result_entry.outcome if self.result_entry else None

    def accepts_answer(self, answer: Answer) -> bool:
        """If a run ended before it acted on an answer, the call can be answered again. A denial is final."""
        if self.result_entry or not self.decision_entry or self.decision_entry.verdict != "ask":
            return False
        if self.answer is None:
            return True
        return self.run_failed and (self.answer.approved or not answer.approved)


@dataclass
class UsageTotals:
    usage: Usage = field(default_factory=Usage)
    cost: float = 0
    currency: str | None = None
    is_priced: bool = True  # False once a request had no known price, or one in another currency.

    def add_entry(self, entry: ReplyEntry | UsageEntry) -> None:
        self.usage += entry.usage
        if entry.cost is None or (entry.cost and self.currency not in (None, entry.currency)):
            self.is_priced = False
        elif entry.cost:
            self.cost += entry.cost
            self.currency = entry.currency


@dataclass
class RunState:
    """Everything since the latest task."""

    task: str = ""
    usage_totals: UsageTotals = field(default_factory=UsageTotals)
    step_count: int = 0
    seconds: float = 0
    reply: ReplyEntry | None = None  # The latest.
    is_reply_rejected: bool = False  # The run has already ended once on that reply, without an answer.
    reply_calls: dict[str, CallState] = field(default_factory=dict)  # Of that reply.
    refused_calls: list[Call] = field(default_factory=list)
    repeat_count: int = 0  # Consecutive steps with the same calls and the same results.
    end_entry: EndEntry | None = None
