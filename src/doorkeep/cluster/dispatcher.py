"""The dispatcher that starts, awaits and cancels runs through Temporal."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

from temporalio.client import Client, WorkflowFailureError, WorkflowHandle
from temporalio.service import RPCError, RPCStatusCode

from doorkeep.cluster.postgres import PostgresStore
from doorkeep.cluster.workflow import SIGNAL_NAME, SessionWorkflow
from doorkeep.config.cluster import Cluster
from doorkeep.errors import StoreError
from doorkeep.events import RunResult, Status
from doorkeep.journal.entries import EndEntry
from doorkeep.journal.session import Session

_MISSING_END_ERROR = (
    "The workflow is closed, but the journal has no end entry: "
    "the workflow was terminated, or a worker uses another database."
)
_MAX_TASK_TIMEOUT = 120  # Temporal's limit for a workflow task, in seconds. It does not apply to heartbeats.


@dataclass
class TemporalDispatcher:
    cluster: Cluster
    store: PostgresStore
    client: Client

    @classmethod
    async def connect(cls, cluster: Cluster, store: PostgresStore) -> Self:
        with translate_temporal_errors(cluster):
            client = await Client.connect(
                cluster.temporal,
                namespace=cluster.namespace,
                api_key=cluster.api_key,
                tls=cluster.tls,
                connect_timeout=timedelta(seconds=10),
            )
        return cls(cluster, store, client)

    async def start(self, session: str) -> None:
        await self.store.mark_unfinished(session)
        await self.signal_workflow(session)

    async def signal_workflow(self, session: str) -> None:
        """Signal the session's workflow, starting one if none is running."""
        with translate_temporal_errors(self.cluster):
            await self.client.start_workflow(
                SessionWorkflow.run,
                self.cluster.takeover_after,
                id=self.get_workflow_id(session),
                task_queue=self.cluster.task_queue,
                task_timeout=timedelta(seconds=min(self.cluster.takeover_after, _MAX_TASK_TIMEOUT)),
                start_signal=SIGNAL_NAME,
            )

    def get_workflow_id(self, session: str) -> str:
        """Workflow ids are unique in a namespace, and two deployments can have the same session id."""
        return f"{self.cluster.task_queue}/{session}"

    def get_workflow(self, session: str) -> WorkflowHandle[Any, Any]:
        return self.client.get_workflow_handle(self.get_workflow_id(session))

    async def result(self, session: str) -> RunResult:
        if await self.store.is_unfinished(session):
            with translate_temporal_errors(self.cluster), _ignore_missing_workflow(), suppress(WorkflowFailureError):
                await self.get_workflow(session).result()
        stored_session = await Session.load_session(self.store, session)
        end_entry = stored_session.run.end_entry or EndEntry("interrupted", _MISSING_END_ERROR)
        return stored_session.build_result(end_entry)

    async def cancel(self, session: str) -> None:
        """Cancel without a worker: acquiring the claim rejects the run's writes, and therefore its calls."""
        if not await self.store.is_unfinished(session):
            return
        async with self.store.claim_session(session, force=True):
            if await self.store.is_unfinished(session):
                await end_run(self.store, session, "interrupted", "The run was cancelled.")
                with translate_temporal_errors(self.cluster), _ignore_missing_workflow():
                    await self.get_workflow(session).terminate()


async def end_run(store: PostgresStore, session_id: str, status: Status, error: str, cause: str | None = None) -> None:
    """Append an `EndEntry` to a run that no host is executing. Its error lists the calls with unknown outcomes."""
    session = await Session.load_session(store, session_id)
    unconfirmed_calls = [state.call for state in session.open_calls if state.has_unconfirmed_effect]
    for call in unconfirmed_calls:
        error += f" The outcome of {call.server}.{call.tool} ({call.id}) is unknown."
    await session.append_entries(EndEntry(status, error, seconds=session.run.seconds, cause=cause))


@contextmanager
def _ignore_missing_workflow() -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise


@contextmanager
def translate_temporal_errors(cluster: Cluster) -> Iterator[None]:
    try:
        yield
    except (RPCError, RuntimeError) as error:
        raise StoreError(
            f"Cannot use Temporal at {cluster.temporal}: {str(error).rstrip('.')}. "
            "Check the server, and `cluster` in the configuration."
        ) from None
