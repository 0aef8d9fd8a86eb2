"""A call between the gate's decision and its execution."""

from dataclasses import dataclass
from typing import ClassVar

from doorkeep.calls import Call
from doorkeep.journal.entries import DecisionEntry
from doorkeep.journal.session import Session
from doorkeep.tools.catalog import RegisteredTool
from doorkeep.trust.authorizer import CallDecision, ResolvedCall


@dataclass(frozen=True, slots=True)
class InvalidCall:
    """Its tool is unknown, or its arguments violate the schema. `call.reason` has the error."""

    call: Call
    needs_approval: ClassVar[bool] = False


@dataclass(frozen=True, slots=True)
class DecidedCall:
    call: Call
    decision: CallDecision
    resolved_call: ResolvedCall
    registered_tool: RegisteredTool | None  # None only for a denied call whose tool no longer exists.

    @property
    def needs_approval(self) -> bool:
        return self.decision.verdict == "ask"

    @property
    def has_side_effects(self) -> bool:
        return not self.decision.read_only

    @property
    def must_run_alone(self) -> bool:
        return self.needs_approval or (self.decision.verdict == "allow" and self.has_side_effects)

    def build_entry(
        self, session: Session, *, instance_id: str = "", targets: dict[str, str] | None = None
    ) -> DecisionEntry:
        call = self.call
        definition = self.registered_tool.tool.definition if self.registered_tool else None
        is_recorded = definition == session.definitions.get((call.server, call.tool))
        return DecisionEntry(
            call_id=call.id,
            server=call.server,
            tool=call.tool,
            verdict=self.decision.verdict,
            reason_code=self.decision.reason_code,
            reason=call.reason,
            has_side_effects=self.has_side_effects,
            binding=self.resolved_call.binding,
            launch=self.resolved_call.launch.description if self.needs_approval else "",
            instance_id=instance_id,
            definition=None if is_recorded else definition,
            targets=targets,
        )
