import os

import pytest
from hypothesis import settings

from support.endpoint import Endpoint
from support.project import Project

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """No test sees the developer's own configuration, state or keys."""
    directory = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("DOORKEEP_HOME", str(directory))
    for name in list(os.environ):
        if name.startswith("LLM_") or name.endswith("_API_KEY"):
            monkeypatch.delenv(name)
    return directory


@pytest.fixture
def project(tmp_path):
    with Endpoint() as endpoint:
        yield Project(tmp_path, endpoint)
