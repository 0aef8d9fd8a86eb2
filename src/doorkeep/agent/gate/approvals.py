"""Requests approval for calls, records the answers, and collects what a run's user has permitted."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import get_args

from doorkeep.agent.gate.approval_request import build_approval_request, describe_target_changes
from doorkeep.agent.gate.decided_call import DecidedCall
from doorkeep.agent.run_events import RunEvents
from doorkeep.calls import Answer, Approver, Call, Offer, Scope
from doorkeep.config.secrets import Secrets
from doorkeep.config.settings import Settings
from doorkeep.errors import UsageError
from doorkeep.events import ApprovalRequested
from doorkeep.journal.entries import AnswerEntry
from doorkeep.journal.session import Session
from doorkeep.journal.state import CallState
from doorkeep.runtime.previews import snapshot_targets
from doorkeep.runtime.run_config import RunConfig
from doorkeep.runtime.tool_registry import ToolRegistry
from doorkeep.text import replace_surrogates
from doorkeep.trust.authorizer import Permissions, PriorRequest
from doorkeep.trust.grants import create_grant, list_offers
from doorkeep.trust.policy import Policy
from doorkeep.trust.run_grants import RunGrants
from doorkeep.trust.submitted import apply_policy


@dataclass(frozen=True)
class Approvals:
    session: Session
    settings: Settings
    run_config: RunConfig
    registry: ToolRegistry
    approver: Approver | None
    grants: RunGrants
    events: RunEvents
    _policies_by_server: dict[str, list[Policy]] = field(default_factory=dict)

    @property
    def allow_patterns(self) -> tuple[str, ...]:
        return self.run_config.setup.allow

    def get_policies(self, server: str) -> list[Policy]:
        """The host's policy for `server` and, on a cluster, that of the front end that submitted the task."""
        if server not in self._policies_by_server:
            policies = [self.registry.policies[server]] if server in self.registry.policies else []
            if policies and (exported_policy := self.run_config.setup.policies.get(server)):
                entry = apply_policy(policies[0].server, exported_policy)
                policies.append(Policy(server, entry, policies[0].directory, self.settings.protected_paths))
            self._policies_by_server[server] = policies
        return self._policies_by_server[server]

    async def collect_permissions(self, state: CallState, server: str) -> Permissions:
        return Permissions(
            grants=self.grants.get_grants(server),
            allow_patterns=self.allow_patterns,
            typed_texts=self.session.typed_texts,
            session_bindings=self.session.approved_bindings | self.grants.get_session_bindings(self.session.id),
            unknown_calls=self.session.unknown_calls,
            prior_request=await self._get_prior_request(state),
            denies_requests=self.approver is None and self.run_config.setup.on_ask == "deny",
        )

    async def record_requests(self, requests: Sequence[DecidedCall]) -> None:
        entries = []
        for request in requests:
            call, state = request.call, self.session.calls[request.call.id]
            if state.is_pending:
                continue  # The request remains bound to its snapshot until `ask_approver` shows it again.
            if state.answer:
                self.events.emit_notice(f"{call.server}.{call.tool} needs a new approval: {call.reason}.")
            targets = await snapshot_targets(call, self.settings)
            entries.append(request.build_entry(self.session, targets=targets))
        await self.session.append_entries(*entries)
        for request in requests:
            self.events.emit_event(ApprovalRequested(request.call))

    async def ask_approver(self, request: DecidedCall, upcoming_calls: Sequence[Call]) -> Answer:
        assert self.approver
        await self._bind_to_current_state(request)
        approval_request = await build_approval_request(request.call, self.session, self.settings)
        approval_request = replace(
            approval_request, offers=self._list_offers(request), upcoming=deepcopy(tuple(upcoming_calls))
        )
        with self.run_config.deadline.pause_timer():
            response = await self.approver(approval_request)
        answer = response if isinstance(response, Answer) else Answer(response)
        entry = build_answer_entry(request.call.id, answer, self.settings.secrets)
        if answer.approved and answer.scope not in ("once", "session"):
            await self._add_grant(request, answer)
        elif answer.approved and answer.scope == "session" and self.grants.run_approver:
            # In the journal, that scope would apply to every approver's runs in the session.
            self.grants.add_session_binding(self.session.id, request.resolved_call.binding)
            entry = replace(entry, answer=replace(entry.answer, scope="once"))
        await self.session.append_entries(entry)
        return answer

    async def _bind_to_current_state(self, request: DecidedCall) -> None:
        """Record the request again if its tool or its target files differ from the recorded ones."""
        recorded_entry = self.session.calls[request.call.id].approval_request
        entry = request.build_entry(self.session, targets=await snapshot_targets(request.call, self.settings))
        if not recorded_entry or (recorded_entry.binding, recorded_entry.targets) != (entry.binding, entry.targets):
            await self.session.append_entries(entry)

    async def _get_prior_request(self, state: CallState) -> PriorRequest | None:
        entry = state.approval_request
        if entry is None:
            return None
        target_changes = ""
        if entry.verdict == "ask" and not state.is_denied:
            target_changes = await describe_target_changes(state.call, entry, self.settings)
        return PriorRequest(entry.binding, entry.launch, entry.reason_code, entry.reason, target_changes, state.answer)

    def _list_offers(self, request: DecidedCall) -> tuple[Offer, ...]:
        if not request.decision.grantable:
            return ()
        tool, policy = request.resolved_call.tool, self.registry.policies[request.call.server]
        server = policy.server
        session_offer = Offer(f"{tool.label}, with any arguments, in this session", "session")
        grant_offers = list_offers(
            tool, request.call.arguments, policy.directory, is_remote=bool(server.url), is_trusted=server.is_trusted
        )
        return session_offer, *grant_offers

    async def _add_grant(self, request: DecidedCall, answer: Answer) -> None:
        call = request.resolved_call
        is_remote = bool(self.registry.policies[call.tool.server].server.url)
        grant = create_grant(answer, call.tool, call.arguments, self.settings.cwd, call.launch, is_remote=is_remote)
        await self.grants.add_grant(grant)


def build_answer_entry(call_id: str, answer: Answer, secrets: Secrets) -> AnswerEntry:
    """Raise `UsageError` for an answer that could be misread, or that could not be loaded again."""
    if not isinstance(answer.approved, bool):  # The string "no" is truthy.
        returned_type = type(answer.approved).__name__
        raise UsageError(f"The approver must return a bool or an Answer with a bool, not {returned_type}.")
    if answer.scope not in get_args(Scope):
        raise UsageError(f"The scope {answer.scope!r} is not valid for this call. Use one of the request's `offers`.")
    note, approver_name = (secrets.mask_text(replace_surrogates(text)) for text in (answer.note, answer.by))
    return AnswerEntry(call_id, replace(answer, note=note, by=approver_name))
