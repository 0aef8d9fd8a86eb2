"""A run is subject to the stricter of its front end's and its worker's rules."""

import anyio
import pytest

from doorkeep.cluster import open_cluster
from doorkeep.config.settings import load_settings
from doorkeep.host import Host
from support.cluster import manage_workers
from support.endpoint import call_reply

pytestmark = pytest.mark.real_cluster

ALLOW_WRITE = {"rules": [{"allow": "write"}]}


async def test_stricter_rule_of_front_end_and_worker_applies(project, services):
    cluster = services.create_cluster_config(takeover_after=60)

    async def run_task(task, server_settings):
        config = {
            "model": "main",
            "models": {"main": {"base_url": project.endpoint.url, "id": "test-model"}},
            "servers": {"probe": project.probe.build_entry(**server_settings)},
            "cluster": cluster,
        }
        settings = load_settings(config, project.cwd)
        async with (
            open_cluster(settings) as (store, dispatcher),
            Host(settings, store=store, start_servers=False) as host,
        ):
            session = await host.submit(task)
            await dispatcher.start(session)
            result = await dispatcher.result(session)
        return result.status, [call.tool for call in result.refused]

    def build_reply(request):
        message = request["messages"][-1]
        return "Done." if message["role"] == "tool" else call_reply(f"probe__{message['content']}")

    project.endpoint.replies = build_reply
    project.configure({"probe": project.probe.build_entry(**ALLOW_WRITE)}, cluster=cluster)
    with manage_workers(project) as start_worker, anyio.fail_after(120):
        start_worker()
        assert await run_task("write", {"rules": [{"ask": "write"}]}) == ("paused", [])
        for server_settings in ({"rules": [{"deny": "write"}]}, {"default": "deny"}):
            assert await run_task("write", server_settings) == ("done", ["write"])
        assert await run_task("read", {"rules": [{"allow": "read"}]}) == ("paused", [])
        assert project.probe.calls == []
        assert await run_task("write", ALLOW_WRITE) == ("done", [])
    assert project.probe.calls == [("write", {})]
