"""Crashed workers, database outages, lost workflows and upgrades, on real Temporal and PostgreSQL."""

import asyncio
import json
import subprocess
import threading
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import anyio
import pytest

from doorkeep import Answer
from doorkeep.cluster import open_cluster
from doorkeep.config.settings import load_settings
from doorkeep.errors import UsageError
from doorkeep.host import Host
from support.cluster import manage_workers
from support.endpoint import call_reply, stalled_reply
from support.project import wait_until

pytestmark = pytest.mark.real_cluster

SAMPLE_PATH = Path(__file__).parents[1] / "formats" / "v1" / "postgres.sql"
ENTRY_TYPES = "setup tasked noted replied spent decided answered finished loaded compacted ended"


async def start_run(front_end, task="Do it."):
    host, dispatcher = front_end
    session = await host.submit(task)
    await dispatcher.start(session)
    return session


async def get_result(dispatcher, session):
    with anyio.fail_after(120):
        return await dispatcher.result(session)


@pytest.mark.parametrize("takeover_after", [3])
async def test_run_that_crashes_workers_fails_and_another_run_in_those_workers_finishes(
    project, front_end, start_worker
):
    host, dispatcher = front_end

    def build_reply(request):
        worker = workers[-1]
        if request["messages"][-1]["content"] == "Crash.":
            time.sleep(1)  # The other run's request arrives meanwhile, unless it is isolated.
            worker.kill()
        with suppress(subprocess.TimeoutExpired):
            worker.wait(2.5)
        return "Done."

    project.endpoint.replies = build_reply
    sessions = [await start_run(front_end, task) for task in ("Crash.", "Answer.")]
    workers = [start_worker()]
    results = asyncio.gather(*(dispatcher.result(session) for session in sessions))
    with anyio.fail_after(240):
        while not results.done():
            if workers[-1].poll() is not None:
                workers.append(start_worker())
            assert len(workers) <= 5
            await anyio.sleep(0.05)
    failed_result, done_result = results.result()
    assert (failed_result.status, done_result.output) == ("failed", "Done.")
    assert "crashed or stopped responding in 4 consecutive attempts" in failed_result.error
    end_entry = (await host.transcript(failed_result.session))[-1]
    assert (end_entry.error, end_entry.cause) == (failed_result.error, "worker_crash")

    project.endpoint.replies = lambda request: "Repaired."
    await dispatcher.start(failed_result.session)
    assert (await get_result(dispatcher, failed_result.session)).output == "Repaired."


async def test_attempts_that_the_database_rejects_are_not_crashes(project, front_end, start_worker, services):
    host, dispatcher = front_end
    address = host.settings.config.cluster.database
    project.endpoint.replies = lambda request: "Done."
    session = await start_run(front_end)
    # As in an outage that starts after the claim, a worker can neither append nor release.
    constraint = "CONSTRAINT outage CHECK (length <= 2 AND writer IS NOT NULL) NOT VALID"
    services.execute_sql(f"ALTER TABLE doorkeep_sessions ADD {constraint}", address)
    worker = start_worker()
    wait_until(lambda: worker.log_text.count("released:") >= 2, 90)
    assert services.execute_sql("SELECT is_executing, crash_count FROM doorkeep_sessions", address) == [(True, 0)], (
        worker.log_text
    )
    services.execute_sql("ALTER TABLE doorkeep_sessions DROP CONSTRAINT outage", address)
    assert (await get_result(dispatcher, session)).output == "Done."


def test_batch_survives_a_database_restart(project, services):
    restart_lock = threading.Lock()

    def build_reply(request):
        if restart_lock.acquire(blocking=False):
            services.control_postgres("restart")
        return "Done." if request["messages"][-1]["role"] == "tool" else call_reply("probe__write")

    project.endpoint.replies = build_reply
    project.configure(
        {"probe": project.probe.build_entry(rules=[{"allow": "write"}])}, cluster=services.create_cluster_config()
    )
    (project.cwd / "tasks").write_text("one\ntwo\nthree\n")
    with manage_workers(project) as start_worker:
        start_worker()
        process = project.run_command("batch", "tasks", "--config", project.config_path, "--json")
    assert process.returncode == 0, process.stderr
    assert [json.loads(line)["status"] for line in process.stdout.splitlines()] == ["done"] * 3
    assert len(project.probe.calls) == 3


@pytest.mark.parametrize("takeover_after", [3])
async def test_claim_expires_when_worker_and_workflow_are_both_lost(project, front_end, start_worker):
    host, dispatcher = front_end
    project.add_replies(stalled_reply(), "Done.")
    worker = start_worker()
    session = await start_run(front_end)
    wait_until(lambda: project.endpoint.requests, 90)
    with pytest.raises(UsageError, match="being run elsewhere"):  # The timeout exceeds the claim's lease.
        await host.submit(None, session=session)
    worker.kill()
    await dispatcher.get_workflow(session).terminate()
    start_worker()
    assert (await get_result(dispatcher, session)).status == "interrupted"
    await anyio.sleep(1)
    await host.submit(None, session=session)
    await dispatcher.start(session)
    assert (await get_result(dispatcher, session)).output == "Done."


async def test_same_session_id_runs_on_two_deployments(project, front_end, start_worker, services):
    host, dispatcher = front_end
    project.add_replies("Done.")
    other_settings = load_settings(
        json.loads(project.config_path.read_text()) | {"cluster": services.create_cluster_config()}
    )
    async with open_cluster(other_settings) as (store, other_dispatcher):
        async with Host(other_settings, store=store, start_servers=False) as other_host:
            await other_dispatcher.start(await other_host.submit("Wait.", name="shared"))
            await dispatcher.start(await host.submit("Do it.", name="shared"))
            await other_dispatcher.cancel("shared")
        start_worker()
        assert (await get_result(dispatcher, "shared")).output == "Done."


@pytest.mark.parametrize("takeover_after", [600])
async def test_takeover_after_above_120_is_the_heartbeat_timeout(project, front_end, start_worker):
    _, dispatcher = front_end
    project.add_replies("Done.")
    start_worker()
    session = await start_run(front_end)
    await get_result(dispatcher, session)
    history = await dispatcher.get_workflow(session).fetch_history()
    field_name = "activity_task_scheduled_event_attributes"
    [activity] = [getattr(event, field_name) for event in history.events if event.HasField(field_name)]
    assert activity.heartbeat_timeout.seconds == 600


async def test_version_1_database_and_workflow_open_and_continue(project, services):
    cluster = services.create_cluster_config(takeover_after=60)
    services.execute_sql(SAMPLE_PATH.read_text(), cluster["database"])
    project.configure(cluster=cluster)
    project.add_replies("Recovered.", call_reply("read_result", {"call": "first", "offset": 990}), "Done.")
    settings = load_settings(project.config_path, project.cwd)
    async with open_cluster(settings) as (store, dispatcher), Host(settings, store=store, start_servers=False) as host:
        summaries = [(summary.session, summary.status, summary.title) for summary in await host.sessions()]
        assert summaries == [("orphan", "unfinished", "Do it."), ("sample", "paused", "Read it.")]
        entries = await host.transcript("sample")
        assert (len(entries), {entry.type for entry in entries}) == (24, set(ENTRY_TYPES.split()))
        assert await store.load_text("sample", "first") == "plum " * 200
        assert [(request.id, request.tool) for request in await host.pending("sample")] == [("second", "write")]

        await host.submit(None, session="orphan")  # In the sample, a crashed worker holds this session's claim.
        version_1_workflow = await dispatcher.client.start_workflow(
            "doorkeep-session-1",
            id="orphan",
            task_queue=cluster["task_queue"],
            task_timeout=timedelta(seconds=60),
            start_signal="go-on",
        )
        with manage_workers(project) as start_worker, anyio.fail_after(120):
            start_worker()
            await version_1_workflow.result()
            assert (await dispatcher.result("orphan")).output == "Recovered."

            await host.submit(None, session="sample", model="main")
            await host.answer("sample", ["second"], Answer(False, by="test"))
            await dispatcher.start("sample")
            assert (await dispatcher.result("sample")).output == "Done."
    assert "A summary." in str(project.endpoint.requests[1])
    assert "plum plum \n[end]" in project.get_tool_results()[-1]
