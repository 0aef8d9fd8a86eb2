import json

import pytest

from support.cluster import Services, manage_workers
from support.endpoint import call_reply

pytestmark = pytest.mark.real_cluster


def test_paused_batch_task_on_worker_is_approved_through_api(project, serve):
    def generate_reply(request):
        return call_reply("probe__write") if request["messages"][-1]["content"] == "write" else "Done."

    def run_batch():
        process = project.run_command(
            "batch", "tasks", "--config", project.config_path, "--json", "--max-tokens", "100000"
        )
        assert process.stdout, process.stderr
        return process.returncode, {result["id"]: result for result in map(json.loads, process.stdout.splitlines())}

    project.endpoint.replies = generate_reply
    (project.cwd / "tasks").write_text("write\nanswer\n")
    with Services() as services, manage_workers(project) as start_worker:
        project.configure(cluster=services.create_cluster_config(takeover_after=60))
        api = serve()
        cancelled_session_id = api.start_run("answer")
        assert api.post(f"/api/runs/{cancelled_session_id}/cancel").json()["status"] == "interrupted"
        start_worker().wait_until_ready()
        api.post(f"/api/runs/{cancelled_session_id}")
        assert api.wait_for_result(cancelled_session_id)["output"] == "Done."

        exit_code, results = run_batch()
        assert (exit_code, results[1]["status"], results[2]["status"]) == (3, "paused", "done")
        (request,) = [approval["request"] for approval in api.get("/api/approvals").json()]
        assert [api.answer_calls(request["session"], request["id"]).status_code for _ in range(2)] == [202, 409]
        assert api.wait_for_result(request["session"])["status"] == "done"
        exit_code, results = run_batch()
        assert exit_code == 0 and all(result["skipped"] for result in results.values())
        assert project.probe.calls == [("write", {})] and len(project.probe.read_log("starts")) == 1
