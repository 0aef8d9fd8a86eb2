"""An approval covers only the previewed change, denials persist, and a grant applies only to its approver."""

import json
import sqlite3
from contextlib import closing

import pytest

from doorkeep import Answer, Host, UsageError, tool
from doorkeep.events import Notice
from support.endpoint import call_reply, multi_call_reply
from support.screen import PseudoTerminal

LARGE_TEXT = "".join(f"line {number}\n" for number in range(8000))


@pytest.fixture
def notes_path(project):
    project.configure({"files": {"bundled": "files"}})
    return project.cwd / "notes.txt"


@pytest.mark.parametrize(
    ("initial_text", "tool_name", "arguments"),
    [
        ("old\n", "delete_file", {}),
        (LARGE_TEXT, "write_file", {"content": LARGE_TEXT.upper()}),
        (None, "write_file", {"content": "new\n"}),
        (None, "delete_file", {}),
    ],
    ids=["delete", "large overwrite", "new file", "delete of a missing file"],
)
@pytest.mark.parametrize("resumes_first", [False, True])
async def test_approval_is_requested_again_after_target_changes(
    project, notes_path, initial_text, tool_name, arguments, resumes_first
):
    if initial_text:
        notes_path.write_text(initial_text)
    project.add_replies(call_reply(f"files__{tool_name}", {"path": "notes.txt", **arguments}, id="change"), "Done.")
    async with project.create_host() as host:
        session = (await host.run("Go.")).session
        notes_path.write_text("added by the user\n" + (initial_text or "").partition("\n")[2])
        if resumes_first:
            assert (await host.resume(session)).status == "paused"

        result = await host.approve(session, "change")
        assert result.status == "paused"
        assert "notes.txt was " in result.pending[0].reason
        assert notes_path.read_text().startswith("added by the user\n")

        assert (await host.approve(session, "change")).status == "done"
    assert not notes_path.exists() or "added by the user" not in notes_path.read_text()


async def test_repeated_request_reports_change_made_during_approval(project, notes_path, create_approver):
    def edit_then_approve(request):
        notes_path.write_text("added by the user\n")
        return True

    notes_path.write_text("old\n")
    project.add_replies(call_reply("files__delete_file", {"path": "notes.txt"}), "Done.")
    approver = create_approver(edit_then_approve, False)
    await project.run(approver=approver)
    assert "notes.txt was " in approver.requests[1].reason
    assert notes_path.read_text() == "added by the user\n"


async def test_resume_rebinds_only_requests_that_it_shows(project, notes_path, create_approver):
    for path in (project.cwd / "first.txt", notes_path):
        path.write_text("old\n")
    deletions = [call_reply("files__delete_file", {"path": f"{name}.txt"}, id=name) for name in ("first", "notes")]
    project.add_replies(multi_call_reply(*deletions), "Done.")
    async with project.create_host() as host:
        session = (await host.run("Go.")).session
        notes_path.write_text("added by the user\n")
        await host.resume(session, approver=create_approver(Answer(False, stop=True)))
        result = await host.approve(session, "notes")
    assert "notes.txt was " in result.pending[0].reason
    assert notes_path.exists()


async def test_changed_target_shown_on_resume_needs_one_approval(project, notes_path, create_approver):
    notes_path.write_text("old\n")
    project.add_replies(call_reply("files__delete_file", {"path": "notes.txt"}), "Done.")
    approver = create_approver(True)
    async with project.create_host() as host:
        session = (await host.run("Go.")).session
        notes_path.write_text("added by the user\n")
        assert (await host.resume(session, approver=approver)).status == "done"
    assert ["notes.txt was " in request.reason for request in approver.requests] == [True]
    assert not notes_path.exists()


async def test_stored_request_without_snapshot_is_repeated(project, notes_path, home):
    notes_path.write_text("old\n")
    project.add_replies(call_reply("files__delete_file", {"path": "notes.txt"}, id="delete"), "Done.")
    session = (await project.run()).session
    with closing(sqlite3.connect(home / "state/sessions.db")) as database, database:
        database.execute("UPDATE entries SET entry = json_remove(entry, '$.targets')")
    async with project.create_host() as host:
        assert "did not record" in (await host.approve(session, "delete")).pending[0].reason
        assert notes_path.exists()
        assert (await host.approve(session, "delete")).status == "done"
    assert not notes_path.exists()


async def test_two_edits_of_one_file_need_one_approval_each(project, notes_path, create_approver):
    notes_path.write_text("one\ntwo\n")
    edits = [{"path": "notes.txt", "old_text": text, "new_text": text.upper()} for text in ("one", "two")]
    project.add_replies(multi_call_reply(*(("files__edit_file", edit) for edit in edits)), "Done.")
    approver = create_approver(True, True)
    await project.run(approver=approver)
    assert (notes_path.read_text(), len(approver.requests)) == ("ONE\nTWO\n", 2)


def test_paused_run_prints_preview(project, notes_path):
    notes_path.write_text("old\n")
    write = ("files__write_file", {"path": "notes.txt", "content": "new\n"})
    project.add_replies(multi_call_reply(write, ("files__delete_file", {"path": "notes.txt"})))
    process = project.run_command("run", "Go.", "--config", project.config_path)
    assert process.returncode == 3
    for expected_text in ("-old", "+new", "This cannot be undone"):
        assert expected_text in process.stderr


@pytest.mark.parametrize("failure", ["server", "model", "configuration"])
def test_denial_persists_when_run_cannot_continue(project, failure):
    project.add_replies(call_reply("probe__write", id="write"), "Done.")
    _, result = project.run_json("run", "Go.", "--config", project.config_path)
    if failure == "server":
        project.configure({"probe": {"command": "no-such-program", "required": True}})
    elif failure == "model":
        project.configure(model={"provider": "no-such-provider"})
    else:
        project.config_path.write_text("servers: [")
    assert project.run_command("deny", result["session"], "write").returncode in (1, 2)

    project.configure()
    assert project.run_command("approve", result["session"], "write").returncode == 2
    _, resumed = project.run_json("resume", result["session"])
    assert [call["id"] for call in resumed["refused"]] == ["write"]
    assert project.probe.calls == []


@pytest.mark.parametrize("second_answer", ["approve", "deny"])
async def test_approval_unused_by_failed_run_can_be_answered_again(project, second_answer):
    project.add_replies(call_reply("probe__write", id="write"), "Done.")
    session = (await project.run()).session
    project.configure({"probe": project.probe.build_entry(), "other": {"command": "no-such-program", "required": True}})
    async with project.create_host() as host:
        assert (await host.approve(session, "write")).status == "failed"
    project.configure()
    async with project.create_host() as host:
        assert (await getattr(host, second_answer)(session, "write")).status == "done"
    assert len(project.probe.calls) == (second_answer == "approve")


async def test_run_approver_grant_covers_only_that_approver(project, run_call, create_approver):
    host_approver = create_approver()
    first_approver = create_approver(Answer(True, "tool"))
    second_approver = create_approver()
    async with project.create_host(approver=host_approver) as host:
        for approver in (first_approver, first_approver, second_approver, None):
            await run_call(host, approver=approver)
        assert (await run_call(host, on_ask="pause")).status == "paused"
    assert [len(approver.requests) for approver in (first_approver, second_approver, host_approver)] == [1, 1, 1]
    assert len(project.probe.calls) == 2
    assert project.run_json("grants")[1] == []


async def test_run_approver_session_approval_covers_only_that_approver(project, run_call, create_approver):
    first_approver, second_approver = create_approver(Answer(True, "session")), create_approver()
    async with project.create_host() as host:
        session = (await run_call(host, approver=first_approver)).session
        assert not (await run_call(host, session=session, approver=first_approver)).refused
        assert (await run_call(host, session=session, approver=second_approver)).refused
        assert (await run_call(host, approver=first_approver)).refused
    assert len(project.probe.calls) == 2


async def test_approval_outlasts_failed_start_of_its_optional_server(project):
    project.add_replies(call_reply("probe__write", id="write"), "Done.")
    session = (await project.run()).session
    project.configure({"probe": {"command": "no-such-program"}})
    async with project.create_host() as host:
        result = await host.approve(session, "write")
        assert (result.status, "no-such-program" in result.error) == ("failed", True)
    project.configure()
    async with project.create_host() as host:
        assert (await host.resume(session)).status == "done"
    assert project.probe.calls == [("write", {})]


def test_unsaved_run_prompts_on_terminal(project):
    project.add_replies(call_reply("probe__write"), "Done.")
    with PseudoTerminal("run", "Go", "--no-save", "--config", project.config_path, cwd=project.cwd) as terminal:
        terminal.wait_for_output(r"\[q\]uit: ")
        terminal.send_keys("y\n")
        assert terminal.wait_for_exit() == 0
    assert project.probe.calls == [("write", {})]


async def test_approval_without_context_or_python_tool_records_nothing(project):
    refunded_users = []

    @tool
    def refund(context: str = "nobody") -> str:
        refunded_users.append(context)
        return "Refunded."

    project.configure({})
    project.add_replies(call_reply("refund", id="refund"), "Done.")
    async with project.create_host(tools=[refund]) as host:
        session = (await host.run("Go.", context="first user")).session
        with pytest.raises(UsageError, match="pass `context=` again"):
            await host.approve(session, "refund")
        async with project.create_host() as host_without_tools:
            with pytest.raises(UsageError, match="tools="):
                await host_without_tools.approve(session, "refund")
            with pytest.raises(UsageError, match="tools="):
                await host_without_tools.resume(session)
        assert len(await host.pending(session)) == 1
        assert (await host.approve(session, "refund", context="first user")).status == "done"
    assert refunded_users == ["first user"]


async def test_later_python_call_never_runs_without_context(project):
    @tool(read_only=True)
    def get_user(context: str = "nobody") -> str:
        return context

    project.add_replies(call_reply("probe__write", id="write"), call_reply("get_user"), "Done.")
    async with project.create_host(tools=[get_user]) as host:
        session = (await host.run("Go.", context="first user")).session
        with pytest.raises(UsageError, match="pass `context=` again"):
            await host.approve(session, "write")
        assert (await host.resume(session, context="first user")).status == "done"
    assert "first user" in project.get_tool_results()[-1]
    assert project.probe.calls == [("write", {})]


async def test_uncalled_server_is_not_reported_as_restarted(project):
    project.add_replies(call_reply("probe__write", id="write"), "Done.")
    session = (await project.run()).session
    async with project.create_host() as host:
        await host.approve(session, "write")
    assert "restarted" not in json.dumps(project.endpoint.requests[-1])


async def test_explain_treats_allow_string_as_one_pattern(project):
    async with project.create_host() as host:
        assert (await host.explain("probe.write", allow="git.*")).verdict == "ask"
        assert (await host.explain("probe.write", allow="probe.*")).verdict == "allow"


@pytest.mark.parametrize("reviewer_accepts", [None, False, True])
async def test_project_file_reload_needs_consent(project, create_reviewer, reviewer_accepts):
    project.configure({}, models={"other": {"base_url": project.endpoint.url, "id": "other-model"}})
    project_file = project.cwd / "doorkeep.yaml"
    project_file.write_text(project.config_path.read_text())
    assert project.run_command("trust", "--yes").returncode == 0
    project.endpoint.replies = lambda request: "Done."
    reviewer = None if reviewer_accepts is None else create_reviewer(reviewer_accepts)
    events = []
    async with Host.from_config(cwd=project.cwd, reviewer=reviewer) as host:
        project_file.write_text(project_file.read_text().replace('"model": "main"', '"model": "other"'))
        await host.run("One.", on_event=events.append)
        assert project.run_command("trust", "--yes").returncode == 0
        await host.run("Two.")
    first_model = "other-model" if reviewer_accepts else "test-model"
    assert [request["model"] for request in project.endpoint.requests] == [first_model, "other-model"]
    notices = " ".join(event.text for event in events if isinstance(event, Notice))
    assert ("doorkeep trust" in notices) == (not reviewer_accepts)


def test_changed_server_hint_includes_config_path(project):
    project.configure(lock=str(project.directory / "doorkeep.lock"))
    process = project.run_command("tools", "--config", project.config_path)
    assert process.returncode == 2
    assert f"doorkeep trust probe --config {project.config_path}" in process.stderr
