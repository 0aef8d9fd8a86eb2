import pytest

from doorkeep.cluster import open_cluster
from doorkeep.config.settings import load_settings
from doorkeep.host import Host
from support.cluster import Services, manage_workers


@pytest.fixture(scope="session")
def services():
    with Services() as services:
        yield services


@pytest.fixture
def takeover_after():
    """Long enough that machine load causes no takeover. Takeover tests override this fixture."""
    return 60


@pytest.fixture
async def front_end(project, services, takeover_after):
    """A front end's host and dispatcher. The probe's `write` is allowed, and its `read` requires approval."""
    servers = {"probe": project.probe.build_entry(rules=[{"allow": "write"}])}
    project.configure(servers, cluster=services.create_cluster_config(takeover_after=takeover_after))
    settings = load_settings(project.config_path, project.cwd)
    async with open_cluster(settings) as (store, dispatcher), Host(settings, store=store, start_servers=False) as host:
        yield host, dispatcher


@pytest.fixture
def start_worker(project, front_end):
    with manage_workers(project) as start_process:
        yield start_process
