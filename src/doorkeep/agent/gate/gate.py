"""The single entry point for tool calls: resolve, validate, decide, record, execute."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import anyio

from doorkeep.agent.gate.approvals import Approvals
from doorkeep.agent.gate.decided_call import DecidedCall, InvalidCall
from doorkeep.agent.gate.execution import Executor
from doorkeep.agent.server_watch import ServerWatch
from doorkeep.calls import Call, CallParent, Tool
from doorkeep.journal.entries import CallEntry
from doorkeep.journal.session import Session
from doorkeep.journal.state import CallState
from doorkeep.messages import ToolUse
from doorkeep.runtime.tool_registry import ToolRegistry
from doorkeep.tools.catalog import RegisteredTool, describe_unknown_tool
from doorkeep.trust.authorizer import CallDecision, authorize_call

type SubmissionStatus = Literal["finished", "paused", "stopped"]


@dataclass(frozen=True, slots=True)
class Submission:
    status: SubmissionStatus  # Unless it is `finished`, some calls have no outcome yet.
    calls: list[CallState]


@dataclass(frozen=True)
class Gate:
    session: Session
    registry: ToolRegistry
    get_builtin_tools: Callable[[], Sequence[RegisteredTool]]
    approvals: Approvals
    executor: Executor
    server_watch: ServerWatch

    async def submit_calls(self, calls: Sequence[ToolUse], parent: CallParent) -> Submission:
        """Process `calls` to an outcome. Submitting the same calls again continues them, also in another process.

        Reads run concurrently. A call with side effects waits for the calls before it, and runs alone.
        """
        new_calls = [use for use in calls if use.id not in self.session.calls]
        await self.session.append_entries(*(CallEntry(use, parent) for use in new_calls))
        states = [self.session.calls[use.id] for use in calls]
        status: SubmissionStatus = "finished"
        while status == "finished" and (open_states := [state for state in states if not state.result_entry]):
            await self.server_watch.review_changes()
            status = await self._process_next_calls(open_states)
        return Submission(status, states)

    async def mark_unknown_outcomes(self) -> None:
        """After an interruption or a crash. A side effect that may have been sent is never sent again."""
        for state in self.session.open_calls:
            if state.has_unconfirmed_effect:
                await self.executor.finish_interrupted_call(state.call)

    async def skip_open_calls(self, reason: str) -> None:
        await self.mark_unknown_outcomes()
        for state in self.session.open_calls:
            await self.executor.finish_call(state.call, "skipped", f"This call was dropped: {reason}.")

    async def _process_next_calls(self, open_states: Sequence[CallState]) -> SubmissionStatus:
        """A call is decided only when it is next, since an earlier call may move a link or change a tool."""
        concurrent_calls: list[DecidedCall | InvalidCall] = []
        for state in open_states:
            next_call = await self._decide_call(state)
            if isinstance(next_call, DecidedCall) and next_call.must_run_alone:
                break
            concurrent_calls.append(next_call)

        if len(concurrent_calls) > 1:
            async with anyio.create_task_group() as task_group:
                for concurrent_call in concurrent_calls:
                    task_group.start_soon(self.executor.apply_decision, concurrent_call)
        elif concurrent_calls:
            await self.executor.apply_decision(concurrent_calls[0])
        elif next_call.needs_approval:
            return await self._request_approvals(open_states)
        else:
            await self.executor.apply_decision(next_call)
        return "finished"

    async def _request_approvals(self, open_states: Sequence[CallState]) -> SubmissionStatus:
        """All the approvals of a submission are requested together, before any of those calls runs."""
        decided_calls = [await self._decide_call(state) for state in open_states]
        requests = [call for call in decided_calls if isinstance(call, DecidedCall) and call.needs_approval]
        await self.approvals.record_requests(requests)
        if not self.approvals.approver:
            return "paused"
        for index, request in enumerate(requests):
            state = self.session.calls[request.call.id]
            current_request = await self._decide_call(state)
            if not isinstance(current_request, DecidedCall) or not current_request.needs_approval:
                continue  # An earlier answer covers it.
            upcoming_calls = [later_request.call for later_request in requests[index + 1 :]]
            answer = await self.approvals.ask_approver(current_request, upcoming_calls)
            if answer.stop and not answer.approved:
                await self.executor.apply_decision(await self._decide_call(state))
                return "stopped"
        return "finished"

    async def _decide_call(self, state: CallState) -> DecidedCall | InvalidCall:
        use = state.use
        registered_tool = self._resolve_tool(state)
        if registered_tool:
            tool = registered_tool.tool
        elif state.is_denied:  # A denial is recorded even if the tool no longer exists.
            tool = Tool(state.call.server, state.call.tool, {})
        else:
            if state.approval_request:  # The request, or its approval, remains valid until the server is back.
                self.registry.check_server_failure(state.call.server)
            return InvalidCall(replace(state.call, reason=self._describe_unknown_tool(state)))

        resolved_call = self.registry.resolve_call(tool, use.arguments)
        permissions = await self.approvals.collect_permissions(state, tool.server)
        decision = authorize_call(resolved_call, self.approvals.get_policies(tool.server), permissions)

        if registered_tool and not _overrides_validation(decision):
            errors = use.fault or registered_tool.validator.find_errors(use.arguments)
            if errors:
                message = f"The arguments are not valid:\n{errors}\nCorrect them and call it again."
                return InvalidCall(Call(use.id, tool.server, tool.name, use.arguments, message))
        call = Call(use.id, tool.server, tool.name, use.arguments, decision.reason)
        return DecidedCall(call, decision, resolved_call, registered_tool)

    def _resolve_tool(self, state: CallState) -> RegisteredTool | None:
        name = state.use.name
        for builtin_tool in self.get_builtin_tools():
            if builtin_tool.spec.name == name.removeprefix("functions."):
                return builtin_tool
        # Once decided, a call keeps its server and tool, whatever its name would resolve to now.
        if state.decision_entry:
            return self.registry.catalog.get_tool(state.decision_entry.server, state.decision_entry.tool)
        return self.registry.catalog.resolve_name(name)

    def _describe_unknown_tool(self, state: CallState) -> str:
        if state.decision_entry:
            label = f"{state.decision_entry.server}.{state.decision_entry.tool}"
            return f"{label} is no longer available, so the call was not sent."
        offered_tools = [*self.registry.get_offered_tools(self.approvals.allow_patterns), *self.get_builtin_tools()]
        return describe_unknown_tool(state.use.name, (registered_tool.spec.name for registered_tool in offered_tools))


def _overrides_validation(decision: CallDecision) -> bool:
    """These refusals are reported in place of invalid arguments, whose errors could quote a withheld schema."""
    return decision.verdict == "deny" and decision.reason_code in ("user said no", "holds a secret", "has changed")
