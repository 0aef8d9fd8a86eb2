"""Distributed execution: Temporal assigns sessions to workers, and PostgreSQL stores the journal."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from importlib.util import find_spec

from doorkeep.config import directories
from doorkeep.config.settings import Settings
from doorkeep.errors import NotAccepted, UsageError
from doorkeep.trust.consent import describe_project, has_consent
from doorkeep.trust.store import TrustStore
lazy from doorkeep.cluster.dispatcher import TemporalDispatcher
lazy from doorkeep.cluster.postgres import PostgresStore

_REQUIRED_PACKAGES = ("temporalio", "psycopg", "psycopg_pool")


@asynccontextmanager
async def open_cluster(settings: Settings) -> AsyncIterator[tuple[PostgresStore, TemporalDispatcher]]:
    """Yield the store for a `Host`, and the dispatcher that submits its sessions to the workers."""
    cluster = settings.config.cluster
    if not cluster:
        raise UsageError("No cluster is configured. Add `cluster:`, with `database` and `temporal`, to the file.")
    # No host has checked consent yet, and connecting sends the password to the configured address.
    with closing(TrustStore(directories.get_state_directory())) as trust_store:
        for layer in settings.layers:
            if not has_consent(layer, trust_store):
                raise NotAccepted(f"{describe_project(layer).subject}. Review and accept it with `doorkeep trust`.")
    if not all(map(find_spec, _REQUIRED_PACKAGES)):
        raise UsageError('A cluster needs the `cluster` extra. In a clone, run: pip install ".[cluster]"')

    store = PostgresStore(cluster, directories.get_state_directory())
    try:
        await store.open()
        yield store, await TemporalDispatcher.connect(cluster, store)
    finally:
        await store.close()
