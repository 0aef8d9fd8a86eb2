"""Schedules the tasks of a batch, and divides the budget among the concurrent runs."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import anyio

from doorkeep.batch.circuit_breaker import CircuitBreaker
from doorkeep.batch.tasks import Task
from doorkeep.config.overrides import apply_overrides
from doorkeep.dispatch import Dispatcher
from doorkeep.errors import UsageError
from doorkeep.events import RunResult
from doorkeep.host import Host, RunOptions
from doorkeep.journal.entries import EndEntry
from doorkeep.journal.session import Session
from doorkeep.messages import Usage
from doorkeep.owned_task import get_first_cause

type ResultCallback = Callable[[Task, RunResult, bool], None]
type _Amounts = dict[str, float]  # By limit name: `max_tokens` or `max_cost`.


class Batch:
    """`budget` sets `max_tokens` or `max_cost` for all tasks together, including their earlier runs.

    Each run is limited to a share of the budget that is neither spent nor reserved, so the shares never exceed the
    budget, regardless of which process executes the runs.
    """

    def __init__(self, host: Host, dispatcher: Dispatcher, options: RunOptions, budget: Mapping[str, float]) -> None:
        apply_overrides(host.settings.config, budget)  # Rejects NaN, which would disable every comparison.
        self._host = host
        self._dispatcher = dispatcher
        self._options = options
        self._available_budget = dict(budget)
        self._usage_by_session: dict[str, _Amounts] = {}  # Has a key for each session that exists.
        self._active_sessions = set[str]()  # Those with a reserved share.
        self._submitted_sessions = set[str]()  # Only these are cancelled: another process may own the others.
        self._queue = deque[Task]()
        self._over_budget_results: dict[str, RunResult] = {}
        self._worker_count = 0
        self._circuit_breaker = CircuitBreaker()
        self.stop_reason: str | None = None

    def stop_scheduling(self, reason: str) -> None:
        """Start no further task. Running tasks are not interrupted."""
        self.stop_reason = self.stop_reason or reason

    async def run_tasks(self, tasks: Sequence[Task], concurrency: int, on_result: ResultCallback) -> None:
        """Call `on_result` once per task. Its last argument is true if the task was already done or paused."""
        await self._enqueue_tasks(tasks, on_result)
        self._worker_count = min(concurrency, len(self._queue))
        try:
            async with anyio.create_task_group() as task_group:
                for _ in range(self._worker_count):
                    task_group.start_soon(self._process_queue, on_result)
        except Exception as error_group:
            raise get_first_cause(error_group) from None
        finally:
            with anyio.CancelScope(shield=True):
                for session_id in self._submitted_sessions:
                    await self._dispatcher.cancel(session_id)
        for task in self._queue:
            on_result(task, self._build_unfinished_result(task), False)

    async def _enqueue_tasks(self, tasks: Sequence[Task], on_result: ResultCallback) -> None:
        update_times = {summary.session: summary.updated for summary in await self._host.sessions()}
        failed_tasks = []
        for task in tasks:
            result = await self._load_previous_result(task) if task.session in update_times else None
            if result and result.status in ("done", "paused"):
                on_result(task, result, True)
            elif result and result.status == "failed":
                failed_tasks.append(task)
            else:
                self._queue.append(task)
        # Failed tasks run last, least recently tried first, so that they cannot stop every rerun before the others.
        self._queue.extend(sorted(failed_tasks, key=lambda task: update_times[task.session]))

    async def _load_previous_result(self, task: Task) -> RunResult | None:
        if not await self._host.owns(task.session):
            raise UsageError(
                f"This batch ran before in another directory or with another configuration (session {task.session}). "
                "Run it there to continue it, or pass a new --name to run every task again."
            )
        self._record_usage(await self._host.load_session(task.session))
        return await self._host.result(task.session)

    def _build_unfinished_result(self, task: Task) -> RunResult:
        session_id = task.session if task.session in self._usage_by_session else ""
        empty_result = RunResult("limit", None, None, session_id, 0, Usage(), 0)
        result = self._over_budget_results.get(task.session, empty_result)
        if self.stop_reason:
            return replace(result, status="failed", error=f"Not run, because the batch stopped: {self.stop_reason}")
        error_message = "The batch's budget is exhausted. Run it again with a higher --max-tokens or --max-cost."
        return replace(result, error=error_message)

    def _record_usage(self, session: Session) -> None:
        totals = session.run.usage_totals
        usage = {"max_tokens": totals.usage.total, "max_cost": totals.cost}
        previous_usage = self._usage_by_session.get(session.id, {})
        for limit_name in self._available_budget:
            self._available_budget[limit_name] -= usage[limit_name] - previous_usage.get(limit_name, 0)
        self._usage_by_session[session.id] = usage

    async def _process_queue(self, on_result: ResultCallback) -> None:
        while self._queue and not self.stop_reason:
            task = self._queue.popleft()
            had_entire_budget = self._worker_count == 1
            if result := await self._run_task(task):
                on_result(task, result, False)
                continue
            # The share was too small. Removing a worker enlarges the next share; the last worker gets the remainder.
            self._queue.appendleft(task)
            if had_entire_budget or self._worker_count > 1:
                break
        self._worker_count -= 1

    async def _run_task(self, task: Task) -> RunResult | None:
        """Return None if `task` needs more than its share of the budget."""
        shares = self._reserve_shares(task.session)
        if shares is None:
            return None
        budget_limits = self._compute_budget_limits(task.session, shares)
        await self._submit_task(task, budget_limits)
        await self._dispatcher.start(task.session)
        result = await self._dispatcher.result(task.session)
        session = await self._host.load_session(task.session)
        self._record_usage(session)
        self._release_shares(task.session, shares)

        end_entry = session.run.end_entry or EndEntry(result.status, result.error)
        if stop_reason := self._circuit_breaker.record_result(end_entry):
            self.stop_scheduling(stop_reason)
        if result.status == "limit" and end_entry.cause in budget_limits:
            self._over_budget_results[task.session] = result
            return None
        return result

    def _reserve_shares(self, session_id: str) -> _Amounts | None:
        """Reserve one idle worker's share of the available budget. Return None if that share is empty."""
        idle_worker_count = self._worker_count - len(self._active_sessions)
        shares = {limit_name: amount / idle_worker_count for limit_name, amount in self._available_budget.items()}
        if shares.get("max_tokens", 1) < 1 or shares.get("max_cost", 1) <= 0:
            return None
        for limit_name, share in shares.items():
            self._available_budget[limit_name] -= share
        self._active_sessions.add(session_id)
        return shares

    def _release_shares(self, session_id: str, shares: _Amounts) -> None:
        self._active_sessions.remove(session_id)
        self._submitted_sessions.remove(session_id)
        for limit_name, share in shares.items():
            self._available_budget[limit_name] += share

    def _compute_budget_limits(self, session_id: str, shares: _Amounts) -> _Amounts:
        """Return the run limits that enforce `shares`, where they are lower than the configured limits."""
        previous_usage = self._usage_by_session.get(session_id, {})
        configured_limits = self._get_configured_limits()
        budget_limits = {}
        for limit_name, share in shares.items():
            limit = share + previous_usage.get(limit_name, 0)
            if limit < (configured_limits[limit_name] or math.inf):
                budget_limits[limit_name] = int(limit) if limit_name == "max_tokens" else limit
        return budget_limits

    def _get_configured_limits(self) -> dict[str, float | None]:
        return self._host.settings.config.limits.model_dump(include={"max_tokens", "max_cost"})

    async def _submit_task(self, task: Task, budget_limits: _Amounts) -> None:
        session_exists = task.session in self._usage_by_session
        # A session stores its limits, so resuming it must overwrite the limits from its previous share.
        default_limits = self._get_configured_limits() if session_exists else {}
        requested_limits = self._options.get("limits") or {}
        limits = {**requested_limits, **default_limits, **budget_limits}
        options = self._options | RunOptions(limits=limits, typed=task.typed)
        if session_exists:
            await self._host.submit(None, session=task.session, **options)
        else:
            await self._host.submit(task.text, name=task.session, **options)
        self._submitted_sessions.add(task.session)
