"""A worker process: one `Host` that resumes the sessions that Temporal assigns to it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial

import anyio
import anyio.lowlevel
from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from doorkeep.cluster.admission import Admission
from doorkeep.cluster.dispatcher import TemporalDispatcher, end_run, translate_temporal_errors
from doorkeep.cluster.postgres import Claim, PostgresStore
from doorkeep.cluster.workflow import ACTIVITY_NAME, SessionWorkflow
from doorkeep.errors import StoreError, describe_error, get_error_kind
from doorkeep.events import Event, Listener, Notice, StepStarted
from doorkeep.host import Host
from doorkeep.owned_task import get_first_cause

_SHUTDOWN_TIMEOUT_SECONDS = 20
_MAX_HEARTBEAT_SECONDS = 2  # A worker learns of a cancellation only from the response to a heartbeat.
# After this many crashes a run executes alone in its worker, so that no other run can cause the next one.
_ISOLATION_CRASH_COUNT = 2
_MAX_CRASH_COUNT = 4


async def run_worker(host: Host, dispatcher: TemporalDispatcher, report: Callable[[str, str], None]) -> None:
    """Execute runs until cancelled, then give in-flight calls a grace period and release the runs to other workers.

    `report` receives a session id and a log message.
    """
    cluster = dispatcher.cluster
    heartbeat_seconds = min(cluster.takeover_after / 4, _MAX_HEARTBEAT_SECONDS)
    admission = Admission()

    @activity.defn(name=ACTIVITY_NAME)
    async def resume_session(workflow_id: str) -> None:
        session = workflow_id.rpartition("/")[2]
        if workflow_id == dispatcher.get_workflow_id(session):
            attempt = _ActivityAttempt(host, dispatcher.store, admission, session, partial(report, session))
            await attempt.run_with_heartbeats(heartbeat_seconds)
        else:
            # Stored workflows can have a bare session id. Two workflows would repeatedly preempt each other's claim.
            await dispatcher.signal_workflow(session)

    worker = Worker(
        dispatcher.client,
        task_queue=cluster.task_queue,
        workflows=[SessionWorkflow],
        activities=[resume_session],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_cached_workflows=0,  # The next task of a cached workflow would wait for a worker that has crashed.
        max_concurrent_activities=cluster.runs_per_worker,
        max_heartbeat_throttle_interval=timedelta(seconds=heartbeat_seconds),
        graceful_shutdown_timeout=timedelta(seconds=_SHUTDOWN_TIMEOUT_SECONDS),
    )
    worker_task = asyncio.create_task(worker.run())
    try:
        await asyncio.wait([worker_task])
    finally:
        with anyio.CancelScope(shield=True), translate_temporal_errors(cluster):
            await asyncio.gather(worker_task, worker.shutdown())


@dataclass
class _ActivityAttempt:
    host: Host
    store: PostgresStore
    admission: Admission
    session: str
    log_message: Callable[[str], None]
    _claim: Claim | None = None
    _cancel_scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)

    async def run_with_heartbeats(self, heartbeat_seconds: float) -> None:
        """Return once the journal has an `EndEntry`. Otherwise raise, so that Temporal retries the activity."""
        # `turn` is Temporal's start time of this attempt, so a delayed attempt cannot preempt its successor.
        turn = activity.info().started_time.timestamp()
        # Heartbeat details carry the last turn that ended without a crash, since an outage can prevent its release.
        released_turn = next(iter(activity.info().heartbeat_details), None)
        # The run needs a separate task: Temporal uses asyncio cancellation, which AnyIO's shields do not block.
        run_task = asyncio.create_task(self._run_with_claim(turn, released_turn))
        while not run_task.done():
            try:
                await asyncio.wait([run_task], timeout=heartbeat_seconds)
                activity.heartbeat(released_turn)
            except asyncio.CancelledError:
                self._release_run()
        if release_reason := run_task.result():
            activity.heartbeat(turn if self._claim else released_turn)
            self.log_message(f"released: {release_reason}")
            # Temporal stores the error's message in the workflow history, so it contains only the session id.
            raise ApplicationError(self.session, category=ApplicationErrorCategory.BENIGN)

    async def _run_with_claim(self, turn: float, released_turn: float | None) -> str | None:
        """Return None if the run ended, or else the reason for releasing it."""
        try:
            with self._cancel_scope:
                async with (
                    self.store.claim_session(self.session, turn=turn, released_turn=released_turn) as self._claim,
                    anyio.create_task_group() as renewal_group,
                ):
                    renewal_group.start_soon(self._renew_claim, self._claim)
                    if await self.store.is_unfinished(self.session):
                        await self._execute_run(self._claim)
                    renewal_group.cancel_scope.cancel()
                return self._claim.loss_reason
        except Exception as error:
            return self._format_error(error)
        return _describe_cancellation()

    async def _renew_claim(self, claim: Claim) -> None:
        while True:
            await anyio.sleep(claim.lease.total_seconds() / 3)
            with suppress(StoreError):  # The run's next write reports an outage that persists.
                await self.store.renew_claim(claim)

    async def _execute_run(self, claim: Claim) -> None:
        if claim.crash_count >= _MAX_CRASH_COUNT:
            error_message = (
                f"The worker crashed or stopped responding in {claim.crash_count} consecutive attempts at this run, "
                f"the last {claim.crash_count - _ISOLATION_CRASH_COUNT} with no other run in that worker. "
                "Check the workers' logs and memory limits, then start the run again."
            )
            await end_run(self.store, self.session, "failed", error_message, "worker_crash")
            self.log_message(f"failed: {error_message}")
            return
        async with self.admission.admit_run(exclusive=claim.crash_count >= _ISOLATION_CRASH_COUNT) as end_isolation:

            def handle_event(event: Event) -> None:
                if not claim.crash_count:
                    end_isolation()
                if isinstance(event, Notice):
                    self.log_message(event.text)
                elif isinstance(event, StepStarted) and activity.is_worker_shutdown():
                    self._release_run()  # No call is in flight between steps.

            await self.store.mark_executing(self.session)
            await self._resume_session(claim, handle_event)

    async def _resume_session(self, claim: Claim, on_event: Listener) -> None:
        await anyio.lowlevel.checkpoint()  # The attempt may have been cancelled before it acquired `claim`.
        claim.is_reusable = True
        try:
            result = await self.host.resume(self.session, on_event=on_event)
            message = f"{result.status}: {result.error}" if result.error else result.status
        except StoreError:
            raise
        except Exception as error:  # A retry would fail again, for example if this worker lacks the session's model.
            error_message = self._format_error(error)
            message = f"failed: {error_message}"
            if await self.store.is_unfinished(self.session):
                await end_run(self.store, self.session, "failed", error_message, get_error_kind(get_first_cause(error)))
        if not claim.loss_reason:
            self.log_message(message)

    def _release_run(self) -> None:
        if self._claim:
            # Invalidate the claim before cancelling, or the run would record the status `interrupted`.
            self._claim.loss_reason = _describe_cancellation()
        self._cancel_scope.cancel()

    def _format_error(self, error: BaseException) -> str:
        return self.host.settings.secrets.mask_text(describe_error(get_first_cause(error)))


def _describe_cancellation() -> str:
    return "This worker is stopping." if activity.is_worker_shutdown() else "The run was cancelled or taken over."
