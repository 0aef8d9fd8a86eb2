"""Records a decision, sends an allowed call to its tool, and records the result."""

from dataclasses import dataclass, field

import anyio

from doorkeep.agent.context.large_results import ResultFormatter
from doorkeep.agent.gate.decided_call import DecidedCall, InvalidCall
from doorkeep.agent.gate.python_calls import check_python_call
from doorkeep.agent.run_events import RunEvents
from doorkeep.calls import Call, Outcome
from doorkeep.deadline import Deadline
from doorkeep.errors import ServerError
from doorkeep.events import ToolFinished, ToolProgress, ToolStarted
from doorkeep.framing import format_approval_note
from doorkeep.invocation import CallLostError, Invocation, ToolOutput
from doorkeep.journal.entries import ResultEntry
from doorkeep.journal.session import Session
from doorkeep.messages import ToolResult
from doorkeep.runtime.run_config import RunConfig
from doorkeep.runtime.server_manager import ServerManager
from doorkeep.runtime.tool_registry import ToolRegistry
from doorkeep.tools.mcp.connection import Connection

_UNKNOWN_OUTCOME = "It may or may not have taken effect: its outcome is unknown. Check before doing it again."


@dataclass(frozen=True)
class Executor:
    session: Session
    run_config: RunConfig
    servers: ServerManager
    registry: ToolRegistry
    result_formatter: ResultFormatter
    events: RunEvents
    tool_context: object  # The run's `context=`, for Python tools.
    _verified_call_ids: set[str] = field(default_factory=set)
    _retried_call_ids: set[str] = field(default_factory=set)

    async def apply_decision(self, decided_call: DecidedCall | InvalidCall) -> None:
        """Finish the call, or leave it open if it has to be decided again."""
        call = decided_call.call
        if isinstance(decided_call, InvalidCall):
            await self.finish_call(call, "invalid", call.reason)
            return
        if decided_call.decision.verdict != "allow":
            await self.session.append_entries(decided_call.build_entry(self.session))
            message = f"Refused: {call.reason}. The call did not run. Do not work around this."
            await self.finish_call(call, "refused", message)
            return

        if call.tool in self.registry.python_tools:
            lacks_context = self.run_config.setup.has_context and self.tool_context is None
            check_python_call(call, self.registry.python_tools, lacks_context=lacks_context)
        connection = self.servers.connections.get(call.server)
        if connection and not await self._connect_server(connection, decided_call):
            return
        instance_id = connection.instance_id if connection and connection.server.command else ""
        # The intent to run a side effect reaches the disk before the call is sent.
        intent = decided_call.build_entry(self.session, instance_id=instance_id)
        await self.session.append_entries(intent, durable=decided_call.has_side_effects)
        await self._send_call(decided_call, connection)

    async def finish_interrupted_call(self, call: Call) -> None:
        await self.finish_call(call, "unknown", f"The run was interrupted during this call. {_UNKNOWN_OUTCOME}")

    async def finish_call(self, call: Call, outcome: Outcome, content: ToolOutput | str, seconds: float = 0) -> None:
        """`content` is a tool's output, which is framed as data, or the host's own message."""
        if isinstance(content, str):
            formatted = self.result_formatter.format_message(content)
        else:
            formatted = await self.result_formatter.format_output(call, content)
        model_text = formatted.model_text
        answer = self.session.calls[call.id].answer
        if answer and answer.approved and answer.note:
            model_text += format_approval_note(answer.note)

        result = ToolResult(call.id, model_text, outcome != "ok", formatted.images)
        await self.session.append_entries(ResultEntry(result, outcome, seconds, formatted.is_stored))
        self.events.emit_event(ToolFinished(call, outcome, formatted.full_text, seconds))
        if outcome == "unknown":
            self.events.emit_notice(
                f"The outcome of {call.server}.{call.tool} ({call.id}) is unknown: it may have taken effect."
            )

    async def _connect_server(self, connection: Connection, decided_call: DecidedCall) -> bool:
        """Return whether the call can be sent: the server is up, and still lists the tool that was decided on."""
        call = decided_call.call
        needs_verification = decided_call.has_side_effects and call.id not in self._verified_call_ids
        self._verified_call_ids.add(call.id)
        try:
            await connection.ensure_connected(verify=needs_verification)
        except ServerError as error:
            await self.finish_call(call, "error", ToolOutput(f"The call was not sent. {error}", is_error=True))
            return False
        await self.registry.sync_listings()
        current_tool = self.registry.catalog.get_tool(call.server, call.tool)
        return current_tool is not None and current_tool.tool.digest == decided_call.resolved_call.tool.digest

    async def _send_call(self, decided_call: DecidedCall, connection: Connection | None) -> None:
        call = decided_call.call
        self.events.emit_event(ToolStarted(call))
        start_time = anyio.current_time()
        try:
            output = await self._invoke_tool(decided_call, connection)
            outcome: Outcome = "error" if output.is_error else "ok"
        except TimeoutError:
            timeout = self.run_config.limits.tool_timeout
            message = f"No result arrived within {timeout:g} s (tool_timeout), so the call was cancelled."
            outcome, output = _describe_lost_call(decided_call, message)
        except CallLostError as error:
            if error.is_retryable and not decided_call.has_side_effects and call.id not in self._retried_call_ids:
                self._retried_call_ids.add(call.id)
                return  # A lost read remains open, to be decided and sent once more on a new connection.
            message = f"The server sent no valid response: {error}"
            outcome, output = _describe_lost_call(
                decided_call, connection.append_stderr(message) if connection else message
            )
        except ServerError as error:
            outcome, output = "error", ToolOutput(f"The call failed: {error}", is_error=True)
        await self.finish_call(call, outcome, output, anyio.current_time() - start_time)

    async def _invoke_tool(self, decided_call: DecidedCall, connection: Connection | None) -> ToolOutput:
        """Raise `TimeoutError` after `tool_timeout`."""
        call, registered_tool = decided_call.call, decided_call.registered_tool
        assert registered_tool

        def report_progress(progress: float, total: float | None, message: str | None) -> None:
            masked_message = message and self.result_formatter.secrets.mask_text(message)
            self.events.emit_event(ToolProgress(call, progress, total, masked_message))

        deadline = Deadline(self.run_config.limits.tool_timeout, parent=self.run_config.deadline)
        invocation = Invocation(call.arguments, deadline, report_progress, self.tool_context, self.session.id)
        with deadline.cancel_scope:
            if registered_tool.run:
                return await registered_tool.run(invocation)
            assert connection
            return await connection.get_client_for_call().call_tool(call.tool, invocation)
        raise TimeoutError


def _describe_lost_call(decided_call: DecidedCall, message: str) -> tuple[Outcome, ToolOutput]:
    if decided_call.has_side_effects:
        return "unknown", ToolOutput(f"{_UNKNOWN_OUTCOME} {message}", is_error=True)
    return "error", ToolOutput(message, is_error=True)
