"""The operations on one claimed session. Every termination is recorded and emitted as an event."""

from dataclasses import dataclass, field, replace

import anyio

from doorkeep.agent.budget import LimitReached
from doorkeep.agent.context.usage import ContextUsage, measure_context_usage
from doorkeep.agent.loop import AgentLoop
from doorkeep.agent.output_schema import OutputSchema
from doorkeep.agent.run_events import RunEvents
from doorkeep.calls import USER_PARENT
from doorkeep.config.secrets import Secrets
from doorkeep.errors import DoorkeepError, ModelError, StoreError, UsageError, describe_error, get_error_kind
from doorkeep.events import Event, RunFinished, RunResult, RunStarted, Status, ToolFinished
from doorkeep.journal.entries import EndEntry, TaskEntry
from doorkeep.journal.session import Session
from doorkeep.messages import JSONObject, ToolUse
from doorkeep.owned_task import get_first_cause
from doorkeep.runtime.run_config import RunConfig
from doorkeep.tools.schemas import MAX_DEPTH, exceeds_depth


@dataclass(eq=False)
class Run:
    session: Session
    run_config: RunConfig
    loop: AgentLoop
    output_schema: OutputSchema | None
    events: RunEvents
    secrets: Secrets
    cancel_scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)  # Cancelling it interrupts the run.

    async def record_task(self, task: TaskEntry) -> None:
        await self.loop.gate.skip_open_calls("the user gave a new task first")
        await self.session.append_entries(self.run_config.build_setup_entry(), task)

    async def execute_steps(self, task: TaskEntry | None = None) -> RunResult:
        """Start with `task`, or continue the session's last run."""
        if task:
            await self.record_task(task)
        else:
            await self.loop.gate.mark_unknown_outcomes()
        self.run_config.deadline.restart_timer(self.session.run.seconds)
        self.events.emit_event(RunStarted(self.session.id))
        end_entry = EndEntry("interrupted", "The run was interrupted.")
        try:
            end_entry = await self._run_loop() or end_entry
        except Exception as exception:
            error = get_first_cause(exception)
            end_entry = self._describe_failure(error)
            if isinstance(error, UsageError) or not isinstance(error, DoorkeepError):
                raise error from error.__cause__
        finally:
            with anyio.CancelScope(shield=True):
                result = await self._record_end(end_entry)
        return result

    async def resume(self) -> RunResult:
        """Continue the session's last run, or return its result if it is done."""
        end_entry = self.session.run.end_entry
        if end_entry and self.session.is_done:
            if self.output_schema and self.output_schema.find_errors(end_entry.output):
                raise UsageError("The run has finished, and its answer violates the `output` schema. Pass a new task.")
            return self._build_result(end_entry)
        if not self.session.messages:
            raise UsageError(f"Session {self.session.id} contains only a direct call. Pass a task.")
        return await self.execute_steps()

    async def call_tool(self, name: str, arguments: JSONObject) -> ToolFinished:
        """Submit the user's own call to the gate, as the whole of this run."""
        if exceeds_depth(arguments):
            raise UsageError(f"The arguments are nested more than {MAX_DEPTH} levels deep.")
        events: list[Event] = []
        self.events.add_observer(events.append)
        use = ToolUse("direct", name, self.secrets.mask_json(arguments))
        await self.session.append_entries(self.run_config.setup)
        try:
            await self.loop.gate.submit_calls([use], USER_PARENT)
        finally:
            with anyio.CancelScope(shield=True):
                await self.loop.gate.mark_unknown_outcomes()
        [finished] = [event for event in events if isinstance(event, ToolFinished)]
        await self.session.append_entries(EndEntry("done" if finished.outcome == "ok" else "failed"))
        return finished

    async def measure_context(self) -> ContextUsage:
        await self.loop.model_caller.open_model()
        return measure_context_usage(self.loop.model_caller.request_builder)

    async def compact_history(self) -> bool:
        await self.loop.model_caller.open_model()
        compactor = self.loop.model_caller.compactor
        size_budget = compactor.get_size_budget(overhead=0) or self.session.history.size
        try:
            return await compactor.compact_history(size_budget, force_summary=True)
        except LimitReached as error:
            raise UsageError(str(error)) from None

    def _build_result(self, end_entry: EndEntry) -> RunResult:
        result = self.session.build_result(end_entry)
        if self.output_schema and end_entry.status == "done":
            return replace(result, output=self.output_schema.convert_value(end_entry.output))
        return result

    async def _run_loop(self) -> EndEntry | None:
        """None if the run was interrupted."""
        deadline = self.run_config.deadline
        with self.cancel_scope, deadline.cancel_scope:
            await self.loop.model_caller.open_model()
            await self.loop.server_watch.load_tools()
            return await self.loop.run_steps()
        if deadline.cancel_scope.cancelled_caught:
            raise LimitReached(self.run_config, "run_timeout", self.run_config.limits.run_timeout)
        return None

    def _describe_failure(self, error: BaseException) -> EndEntry:
        status: Status = "limit" if isinstance(error, LimitReached) else "failed"
        message = self.secrets.mask_text(describe_error(error))
        http_status = error.http_status if isinstance(error, ModelError) else None
        return EndEntry(status, message, cause=get_error_kind(error), http_status=http_status)

    async def _record_end(self, end_entry: EndEntry) -> RunResult:
        try:
            await self.loop.gate.mark_unknown_outcomes()
            setup_entry = self.run_config.build_setup_entry()
            new_setup = [setup_entry] if setup_entry != self.session.setup else []
            await self.session.append_entries(
                *new_setup, replace(end_entry, seconds=self.run_config.deadline.elapsed_seconds)
            )
        except StoreError as error:
            end_entry = EndEntry("failed", str(error), cause=error.kind)
        result = self._build_result(end_entry)
        self.events.emit_event(RunFinished(result, end_entry.cause))
        return result
