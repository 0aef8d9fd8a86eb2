"""The agent loop. All its state is in the session, so another process can continue it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from doorkeep.agent.budget import Budget
from doorkeep.agent.gate.gate import Gate
from doorkeep.agent.model_call import ModelCaller
from doorkeep.agent.server_watch import ServerWatch
from doorkeep.agent.termination import Termination
from doorkeep.calls import REPLY_PARENT
from doorkeep.journal.entries import EndEntry, NoteEntry
from doorkeep.journal.session import Session


@dataclass(frozen=True)
class AgentLoop:
    session: Session
    gate: Gate
    model_caller: ModelCaller
    budget: Budget
    termination: Termination
    server_watch: ServerWatch
    reload_config: Callable[[], Awaitable[None]]

    async def run_steps(self) -> EndEntry:
        """Alternate between the latest reply's calls and the next reply, until the run ends or pauses."""
        while True:
            await self.server_watch.report_restarts()
            submission = await self.gate.submit_calls(self.session.get_reply_calls(), REPLY_PARENT)
            if submission.status == "paused":
                return EndEntry("paused")
            if submission.status == "stopped":
                return EndEntry("interrupted", "The user stopped the run.")
            await self.server_watch.report_restarts()

            if end_entry := self.termination.find_end():
                return end_entry
            await self.reload_config()
            self.budget.check_step_limits()
            if correction := self.termination.find_correction():
                await self.session.append_entries(NoteEntry(correction))

            await self.server_watch.refresh_tools()
            await self.model_caller.request_reply()
