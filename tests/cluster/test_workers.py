"""Real workers on real Temporal and PostgreSQL. Only the model is scripted."""

import json
import threading
from signal import SIGCONT, SIGINT, SIGSTOP

import anyio
import pytest

from doorkeep import Answer
from doorkeep.errors import UsageError
from doorkeep.journal.entries import EndEntry, ResultEntry, SetupEntry, TaskEntry
from doorkeep.messages import Text
from support.cluster import PASSWORD, find_free_port
from support.endpoint import call_reply, error_reply, multi_call_reply, stalled_reply
from support.project import wait_until

pytestmark = pytest.mark.real_cluster
short_takeover_timeout = pytest.mark.parametrize("takeover_after", [4])

APPROVAL = Answer(True, by="test")


async def start_run(front_end, task="Do it.", **options):
    host, dispatcher = front_end
    session = await host.submit(task, **options)
    await dispatcher.start(session)
    return session


async def wait_for_result(front_end, session):
    _, dispatcher = front_end
    with anyio.fail_after(120):
        return await dispatcher.result(session)


async def load_entries(front_end, session, entry_type):
    host, _ = front_end
    return [entry for entry in await host.transcript(session) if isinstance(entry, entry_type)]


def delay_reply_until(event, reply):
    def wait_and_reply(request):
        assert event.wait(120)
        return reply

    return wait_and_reply


async def test_paused_run_is_approved_after_worker_restart(project, front_end, start_worker):
    host, dispatcher = front_end
    project.add_replies(call_reply("probe__read"), "Read.", "Again.")
    first_worker = start_worker()
    session = await start_run(front_end)
    paused_result = await wait_for_result(front_end, session)
    assert paused_result.status == "paused"
    assert first_worker.stop() == 0
    assert (await dispatcher.get_workflow(session).describe()).close_time

    start_worker()
    await host.answer(session, [paused_result.pending[0].id], APPROVAL)
    for _ in range(3):
        await dispatcher.start(session)
    assert (await wait_for_result(front_end, session)).output == "Read."
    assert project.probe.calls == [("read", {})]
    assert (await wait_for_result(front_end, await start_run(front_end, "More.", session=session))).output == "Again."


async def test_approval_during_pause_transition_is_not_lost(project, front_end, start_worker):
    host, dispatcher = front_end
    project.endpoint.replies = lambda request: (
        "Read." if request["messages"][-1]["role"] == "tool" else call_reply("probe__read")
    )
    start_worker().wait_until_ready()
    for _ in range(10):
        session = await start_run(front_end)
        with anyio.fail_after(60):
            while not (pending := await host.pending(session)):
                pass
        await host.answer(session, [pending[0].id], APPROVAL)
        await dispatcher.start(session)
        assert (await wait_for_result(front_end, session)).output == "Read."
    assert len(project.probe.calls) == 10


async def test_second_concurrent_approval_is_rejected(project, front_end, start_worker):
    host, dispatcher = front_end
    project.add_replies(call_reply("probe__read"), "Read.")
    start_worker()
    paused_result = await wait_for_result(front_end, await start_run(front_end))
    errors = []

    async def approve_call():
        try:
            await host.answer(paused_result.session, [paused_result.pending[0].id], APPROVAL)
            await dispatcher.start(paused_result.session)
        except UsageError as error:
            errors.append(error)

    async with anyio.create_task_group() as task_group:
        task_group.start_soon(approve_call)
        task_group.start_soon(approve_call)
    assert (await wait_for_result(front_end, paused_result.session)).output == "Read."
    assert (len(errors), len(project.probe.calls)) == (1, 1)


@short_takeover_timeout
async def test_stalled_worker_appends_no_entry_and_sends_no_call(project, front_end, start_worker):
    host, _ = front_end
    slow_arguments = {"n": 1, "sleep": 1}
    project.add_replies(multi_call_reply(("probe__write", slow_arguments), ("probe__write", {"n": 2})), "Written.")
    stalled_worker = start_worker()
    session = await start_run(front_end)
    wait_until(lambda: project.probe.calls, 90)
    stalled_worker.send_signal(SIGSTOP)
    start_worker()
    assert (await wait_for_result(front_end, session)).output == "Written."
    entries_before_resume = await host.transcript(session)

    stalled_worker.send_signal(SIGCONT)
    wait_until(lambda: f"{session} released:" in stalled_worker.log_text)
    assert await host.transcript(session) == entries_before_resume
    assert [entry.outcome for entry in await load_entries(front_end, session, ResultEntry)] == ["unknown", "ok"]
    assert project.probe.calls == [("write", slow_arguments), ("write", {"n": 2})]


async def test_stopped_worker_finishes_call_and_releases_run(project, front_end, start_worker):
    project.add_replies(call_reply("probe__write", {"sleep": 2}), "Written.")
    first_worker = start_worker()
    session = await start_run(front_end)
    wait_until(lambda: project.probe.calls, 90)
    assert first_worker.stop() == 0
    assert await load_entries(front_end, session, EndEntry) == []
    start_worker()
    assert (await wait_for_result(front_end, session)).output == "Written."
    assert [entry.outcome for entry in await load_entries(front_end, session, ResultEntry)] == ["ok"]
    assert "Traceback" not in first_worker.log_text


async def test_run_continues_after_worker_shutdown_timeout(project, front_end, start_worker):
    project.add_replies(stalled_reply(), "Done.")
    first_worker = start_worker()
    session = await start_run(front_end)
    wait_until(lambda: project.endpoint.requests, 90)
    first_worker.send_signal(SIGINT)
    start_worker()
    assert first_worker.wait(90) == 0
    assert (await wait_for_result(front_end, session)).output == "Done."
    assert [entry.status for entry in await load_entries(front_end, session, EndEntry)] == ["done"]


async def test_run_continues_after_database_restart(project, front_end, start_worker, services):
    restarted = threading.Event()
    project.add_replies(delay_reply_until(restarted, call_reply("probe__write")), "Written.")
    start_worker()
    session = await start_run(front_end)
    wait_until(lambda: project.endpoint.requests, 90)
    services.control_postgres("restart")
    restarted.set()
    assert (await wait_for_result(front_end, session)).output == "Written."
    assert project.probe.calls == [("write", {})]


async def test_cancel_works_without_worker_and_interrupts_active_call(project, front_end, start_worker):
    _, dispatcher = front_end
    project.add_replies(multi_call_reply(("probe__write", {"sleep": 60}), ("probe__write", {"n": 2})), "Written.")
    session = await start_run(front_end)
    await dispatcher.cancel(session)
    assert (await wait_for_result(front_end, session)).status == "interrupted"

    worker = start_worker()
    await dispatcher.start(session)
    wait_until(lambda: project.probe.calls, 90)
    await dispatcher.cancel(session)
    cancelled_result = await wait_for_result(front_end, session)
    assert cancelled_result.status == "interrupted"
    assert "probe.write (call_1_1) is unknown" in cancelled_result.error
    wait_until(lambda: f"{session} released:" in worker.log_text)
    assert len(project.probe.calls) == 1

    await dispatcher.start(session)
    await wait_for_result(front_end, session)
    await dispatcher.cancel(session)
    assert (await wait_for_result(front_end, session)).output == "Written."
    assert len(project.probe.calls) == 2


async def test_worker_ignores_config_path_in_session(project, front_end, start_worker):
    host, dispatcher = front_end
    project.add_replies("Done.")
    other_config_path = project.directory / "other.yaml"
    other_config_path.write_text(
        json.dumps({"models": {"elsewhere": {"base_url": project.endpoint.url, "id": "other"}}})
    )
    start_worker()
    for session, model in (("known", "main"), ("unknown", "elsewhere")):
        setup = SetupEntry("/nowhere", str(other_config_path), {"model": model})
        await host.store.append_entries(session, 0, [setup, TaskEntry((Text("Do it.", "task"),))])
        await dispatcher.start(session)
    assert (await wait_for_result(front_end, "known")).output == "Done."
    assert "No model is named `elsewhere`" in (await wait_for_result(front_end, "unknown")).error
    assert [request["model"] for request in project.endpoint.requests] == ["test-model"]


async def test_approval_is_invalid_on_worker_with_other_cwd(project, front_end, start_worker):
    host, dispatcher = front_end
    project.add_replies(call_reply("probe__read"))
    first_worker = start_worker()
    session = await start_run(front_end)
    paused_result = await wait_for_result(front_end, session)
    first_worker.stop()
    project.cwd = project.directory
    start_worker()
    await host.answer(session, [paused_result.pending[0].id], APPROVAL)
    await dispatcher.start(session)
    assert "has changed since the approval request" in (await wait_for_result(front_end, session)).pending[0].reason
    assert project.probe.calls == []


async def test_temporal_stores_only_session_id(project, front_end, start_worker, services):
    host, dispatcher = front_end
    project.add_replies(call_reply("probe__write", {"reply": "marmalade"}), error_reply(400, "marmalade"))
    worker = start_worker()
    failed_result = await wait_for_result(front_end, await start_run(front_end, "marmalade"))
    assert "marmalade" in failed_result.error
    history = await dispatcher.get_workflow(failed_result.session).fetch_history()

    statement = "ALTER TABLE doorkeep_entries ADD CONSTRAINT marmalade CHECK (position < 2) NOT VALID"
    services.execute_sql(statement, host.settings.config.cluster.database)
    retried_workflow = dispatcher.get_workflow(await start_run(front_end, "marmalade"))

    async def has_retried():
        description = (await retried_workflow.describe()).raw_description
        return any(activity.attempt > 1 for activity in description.pending_activities)

    with anyio.fail_after(60):
        while not await has_retried():
            await anyio.sleep(0.05)
    assert "marmalade" in worker.log_text.partition("released:")[2]

    messages = [*history.events, (await retried_workflow.describe()).raw_description]
    temporal_data = b"".join(message.SerializeToString() for message in messages)
    assert failed_result.session.encode() in temporal_data
    assert b"marmalade" not in temporal_data
    assert PASSWORD.encode() not in temporal_data


@pytest.mark.parametrize(
    ("key", "cause"),
    [("password", "password authentication failed"), ("temporal", "Cannot use Temporal"), ("namespace", "wrong-one")],
)
def test_worker_error_names_unavailable_service(project, services, key, cause):
    invalid_value = f"127.0.0.1:{find_free_port()}" if key == "temporal" else "wrong-one"
    project.configure(cluster=services.create_cluster_config() | {key: invalid_value})
    process = project.run_command("worker", "--config", project.config_path)
    assert process.returncode == 1
    assert cause in process.stderr
    assert key != "password" or invalid_value not in process.stderr
