"""The Temporal workflow of a session. It contains only the session id and the request to resume it.

Running workflows are replayed against this code, so a change to its sequence of commands needs a new workflow name.
"""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

ACTIVITY_NAME = "doorkeep-resume"
SIGNAL_NAME = "go-on"


@workflow.defn(name="doorkeep-session-1")
class SessionWorkflow:
    """Completes when the run ends or pauses, so a run that awaits approval uses no resources."""

    def __init__(self) -> None:
        self._is_resume_requested = False

    @workflow.signal(name=SIGNAL_NAME)
    def request_resume(self) -> None:
        self._is_resume_requested = True

    @workflow.run
    async def run(self, takeover_after: float | None = None) -> None:
        """A workflow whose history has no `takeover_after` argument stores that value as its task timeout."""
        timeout = timedelta(seconds=takeover_after) if takeover_after else workflow.info().task_timeout
        # A signal during the activity causes another iteration. A signal after completion starts a new workflow.
        while self._is_resume_requested:
            self._is_resume_requested = False
            await workflow.execute_activity(
                ACTIVITY_NAME,
                workflow.info().workflow_id,
                start_to_close_timeout=timedelta(days=365),  # The run enforces its own limits.
                heartbeat_timeout=timeout,
                retry_policy=RetryPolicy(backoff_coefficient=1.5, maximum_interval=timedelta(seconds=15)),
            )
