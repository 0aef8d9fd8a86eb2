import re
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing

import jsonschema_rs

from support.endpoint import call_reply, multi_call_reply, stalled_reply
from support.project import define_tool, wait_until


def test_invalid_requests_are_rejected_without_side_effects(project, serve):
    api = serve("--allow-host", "door.example", token="")
    document = api.get("/openapi.json").json()
    for path, methods in document["paths"].items():
        for method in methods:
            for authorization in ("", "Bearer", f"Bearer {api.token}x", f"Basic {api.token}"):
                assert api.request(method, path, headers={"Authorization": authorization}).status_code == 401
    assert api.get("/api/runs", params={"token": api.token}, headers={"Authorization": ""}).status_code == 401

    foreign_origins = [{"Origin": origin} for origin in ("https://other.example", "null", "http://127.0.0.1:1")]
    for headers in [*foreign_origins, {"Host": "other.example"}, {"Host": "localhost.other.example:80"}]:
        assert api.post("/api/runs", json={"task": "Do it."}, headers=headers).status_code == 403
        assert api.get("/", headers=headers).status_code == 403
    for host in ("localhost:9000", "[::1]:9000", "door.example"):
        assert api.get("/api/runs", headers={"Host": host, "Origin": f"https://{host}"}).status_code == 200

    for body, expected_message in [
        ({}, "The task is empty"),
        ([], "JSON object"),
        ({"tsak": "x"}, "Did you mean 'task'"),
        ({"task": "x", "typed": "no"}, "typed"),
        ({"task": "x", "allow": ["*"]}, "unknown key 'allow'"),
        ({"task": "x", "model": "script:replies.yaml"}, "under `models`: main"),
        ({"task": "x", "output": {"type": 1}}, "not a valid JSON Schema"),
    ]:
        response = api.post("/api/runs", json=body)
        assert response.status_code == 400 and expected_message in response.json()["error"]
    # The client disconnects before the body is complete. The fixture asserts that no traceback is logged.
    with socket.create_connection(("127.0.0.1", api.base_url.port)) as connection:
        request_head = f"POST /api/runs HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {api.token}\r\n"
        connection.sendall(f"{request_head}Content-Length: 50\r\n\r\n{{".encode())
    assert "not JSON" in api.post("/api/runs", content=b"{\xff").json()["error"]
    assert api.post("/api/runs", content=iter([b" " * 1_000_001])).status_code == 413
    assert [api.get(f"/api/runs/{path}").status_code for path in ("none", "a.b/events")] == [404, 404]
    assert api.get("/api/runs").json() == [] and project.endpoint.requests == []

    page_response = api.get("/", headers={"Authorization": ""})
    assert page_response.status_code == 200 and "default-src 'none'" in page_response.headers["Content-Security-Policy"]
    second_server = project.run_command("serve", "--config", project.config_path, "--port", api.base_url.port)
    assert second_server.returncode == 2 and "another --port" in second_server.stderr


def test_run_streams_events_accepts_answers_and_continues(project, serve):
    project.add_replies(
        multi_call_reply(("probe__write", {"n": 1}), ("probe__write", {"n": 2})), "One is written.", '{"count": 1}'
    )
    api = serve()
    session_id = api.start_run(f"Write twice. {api.token}")
    first_id, second_id = [call["id"] for call in api.wait_for_result(session_id)["pending"]]
    assert [approval["request"]["id"] for approval in api.get("/api/approvals").json()] == [first_id, second_id]

    assert [call["id"] for call in api.answer_calls(session_id, first_id, by=api.token).json()["pending"]] == [
        second_id
    ]
    assert api.answer_calls(session_id, first_id, approve=False).status_code == 409
    assert project.probe.calls == []
    last_position = len(api.read_events(session_id)) - 1
    api.answer_calls(session_id, second_id, approve=False, note="Once is enough.")
    later_events = [
        event
        for event in api.read_events(session_id, headers={"Last-Event-ID": str(last_position)})
        if event["position"]
    ]
    assert (later_events[0]["position"], later_events[0]["type"], later_events[-1]["output"]) == (
        last_position + 1,
        "answered",
        "One is written.",
    )
    assert (
        later_events
        == api.read_events(session_id)[last_position + 1 :]
        == api.read_events(session_id, params={"after": last_position})
    )
    assert api.read_events(session_id, params={"after": 1000}) == []
    assert project.probe.calls == [("write", {"n": 1})] and "Once is enough." in project.get_tool_results()[1]
    assert api.get("/api/approvals").json() == []

    assert api.post(f"/api/runs/{session_id}", json={"task": "How many?", "output": {"type": "object"}}).is_success
    assert api.wait_for_result(session_id)["output"] == {"count": 1}
    assert api.token not in str(api.read_events(session_id))
    assert not any(api.token.encode() in body for body in project.endpoint.bodies)

    document = api.get("/openapi.json").json()
    response_content = document["paths"]["/api/runs/{session}"]["get"]["responses"]["200"]["content"][
        "application/json"
    ]
    jsonschema_rs.validate(
        response_content["schema"] | {"components": document["components"]}, api.wait_for_result(session_id)
    )
    assert set(re.findall(r"#/components/schemas/(\w+)", str(document))) == set(document["components"]["schemas"])


def test_concurrent_approvals_on_two_servers_execute_call_once(project, serve):
    project.add_replies(call_reply("probe__write"), "Written.")
    servers = [serve(), serve()]
    session_id = servers[0].start_run()
    (pending_call,) = servers[1].wait_for_result(session_id)["pending"]
    with ThreadPoolExecutor(6) as pool:
        status_codes = list(
            pool.map(lambda api: api.answer_calls(session_id, pending_call["id"]).status_code, servers * 3)
        )
    assert sorted(status_codes) == [202] + [409] * 5
    assert servers[1].wait_for_result(session_id)["status"] == "done"
    assert project.probe.calls == [("write", {})]


def test_streaming_run_limit_cancellation_and_shutdown(project, serve):
    project.add_replies(stalled_reply("Half a"), "Whole.", call_reply("probe__write", {"sleep": 600}))
    api = serve("--max-runs", "1")
    session_id = api.start_run()
    with api.stream_events(session_id) as events:
        assert next(event for event in events if event["type"] == "text_delta")["first"]
    assert [summary["status"] for summary in api.get("/api/runs").json()] == ["running"]
    assert api.post("/api/runs", json={"task": "Another."}).status_code == 429
    with api.stream_events(session_id, params={"after": 1000}) as events:
        next(events)
        api.post(f"/api/runs/{session_id}/cancel")
        assert list(events)[-1]["type"] == "ended"
    assert api.wait_for_result(session_id)["status"] == "interrupted"
    api.post(f"/api/runs/{session_id}")
    assert api.wait_for_result(session_id)["output"] == "Whole."

    session_id = api.start_run()
    api.answer_calls(session_id, api.wait_for_result(session_id)["pending"][0]["id"])
    with api.stream_events(session_id, params={"follow": "true"}) as events:
        wait_until(lambda: project.probe.calls)
        api.process.terminate()
        list(events)
    api.process.wait(60)
    transcript = project.run_command("show", session_id).stdout
    assert "unknown" in transcript and "interrupted" in transcript


def test_url_is_read_without_approval_only_for_typed_task(project, serve):
    project.probe.write_config([define_tool("read", read_only=True, properties={"url": {"type": "string"}})])
    project.configure_trusted()
    fetch_reply = call_reply("probe__read", {"url": "https://wiki.example/a"})
    project.add_replies(fetch_reply, fetch_reply, "Read.")
    api = serve()
    assert api.wait_for_result(api.start_run("Read https://wiki.example/a"))["status"] == "paused"
    assert api.wait_for_result(api.start_run("Read https://wiki.example/a", typed=True))["status"] == "done"


def test_approvals_include_runs_paused_from_cli(project, serve):
    project.configure({"files": {"bundled": "files"}})
    project.add_replies(*[call_reply("files__write_file", {"path": "a.txt", "content": "new\n"})] * 2, "Written.")
    other_directory = project.directory / "other"
    other_directory.mkdir()
    (other_directory / "a.txt").write_text("old\n")
    _, local_result = project.run_json("run", "Write a.txt", "--config", project.config_path)
    _, foreign_result = project.run_json("run", "Write a.txt", "--config", project.config_path, cwd=other_directory)
    api = serve()

    foreign_approval, local_approval = api.get("/api/approvals").json()
    assert "    │ -old" in foreign_approval["lines"] and "    │ -old" not in local_approval["lines"]
    assert local_approval["lines"][-1].startswith("  Asking because") and local_approval["command"] is None
    assert (
        foreign_approval["command"]
        == f"doorkeep approve {foreign_result['session']} {foreign_result['pending'][0]['id']}"
    )
    assert api.answer_calls(foreign_result["session"], foreign_result["pending"][0]["id"]).status_code == 409
    assert api.post(f"/api/runs/{foreign_result['session']}", json={"task": "More."}).status_code == 409

    api.answer_calls(local_result["session"], local_result["pending"][0]["id"])
    assert api.wait_for_result(local_result["session"])["status"] == "done"
    assert [(directory / "a.txt").read_text() for directory in (project.cwd, other_directory)] == ["new\n", "old\n"]

    other_directory.rename(project.directory / "moved")
    (foreign_approval,) = api.get("/api/approvals").json()
    assert (
        foreign_approval["request"]["preview"] is None and foreign_approval["request"]["arguments"]["path"] == "a.txt"
    )


def test_requests_are_served_while_another_process_holds_database_lock(project, serve, home):
    project.endpoint.replies = lambda request: "Done."
    api = serve("--max-runs", "1")
    session_id = api.start_run()
    assert api.wait_for_result(session_id)["status"] == "done"
    api.post(f"/api/runs/{session_id}/cancel")  # Returns when the run's slot is free.
    with ThreadPoolExecutor() as pool, closing(sqlite3.connect(home / "state" / "sessions.db")) as connection:
        connection.execute("BEGIN IMMEDIATE")
        requests = [pool.submit(api.post, "/api/runs", json={"task": "Wait."}) for _ in range(2)]
        responses = as_completed(requests)
        assert next(responses).result().status_code == 429  # The other request has the slot and waits for the lock.
        assert api.get(f"/api/runs/{session_id}").json()["status"] == "done"
        connection.rollback()
        assert api.wait_for_result(next(responses).result().json()["session"])["status"] == "done"
