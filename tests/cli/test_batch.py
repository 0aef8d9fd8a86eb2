import json
import signal
import subprocess
import threading
from contextlib import aclosing

import anyio
import pytest

from doorkeep.batch import Batch, read_tasks
from doorkeep.dispatch import InProcessDispatcher
from doorkeep.errors import UsageError
from support.endpoint import call_reply, error_reply, stalled_reply, text_reply
from support.project import COMMAND, define_tool, wait_until


def run_batch(project, lines, *options):
    """Return the exit code and the results by task id."""
    (project.cwd / "tasks").write_text("\n".join(lines))
    process = project.run_command("batch", "tasks", "--config", project.config_path, "--json", *options)
    results = [json.loads(line) for line in process.stdout.splitlines()]
    assert len(results) == len(lines), process.stderr
    return process.returncode, {result["id"]: result for result in results}


def get_task_text(request):
    return next(message["content"] for message in request["messages"] if message["role"] == "user")


def count_steps(request):
    return sum(message["role"] == "assistant" for message in request["messages"])


def test_rerun_skips_done_and_paused_tasks_and_resumes_others(project):
    failing_tasks = {"fail"}

    def build_reply(request):
        task = get_task_text(request)
        if task in failing_tasks:
            return error_reply(400, "Not now")
        return call_reply("probe__write") if task == "write" and not count_steps(request) else f"Did {task}."

    project.endpoint.replies = build_reply
    exit_code, first_results = run_batch(project, ["write", "fail", "same", "same"], "-j", "1")
    assert (exit_code, [result["status"] for result in first_results.values()]) == (
        1,
        ["paused", "failed", "done", "done"],
    )
    assert len(project.probe.read_log("starts")) == 1

    failing_tasks.clear()
    project.endpoint.requests.clear()
    exit_code, second_results = run_batch(project, ["new", "same", "write", "same", "fail"])
    assert sorted(map(get_task_text, project.endpoint.requests)) == ["fail", "new"]
    assert exit_code == 3
    assert {key for key, result in second_results.items() if result["skipped"]} == {2, 3, 4}
    assert second_results[3]["pending"] == first_results[1]["pending"]
    assert second_results[5]["session"] == first_results[2]["session"]

    assert (
        project.run_command("approve", first_results[1]["session"], first_results[1]["pending"][0]["id"]).returncode
        == 0
    )
    process = project.run_command("batch", "tasks", "--config", project.config_path)
    assert process.returncode == 0
    assert f"3\tdone\t{first_results[1]['session']}\tDid write.\n" in process.stdout
    assert project.probe.calls == [("write", {})]

    other_directory_process = project.run_command(
        "batch", project.cwd / "tasks", "--config", project.config_path, cwd=project.directory
    )
    assert other_directory_process.returncode == 2
    assert "--name" in other_directory_process.stderr


def test_concurrency_is_bounded_and_only_marked_tasks_are_typed(project):
    project.probe.write_config([define_tool("read", read_only=True, properties={"url": {"type": "string"}})])
    project.configure_trusted()
    barrier = threading.Barrier(3, timeout=30)
    semaphore = threading.Semaphore(3)

    def build_reply(request):
        if count_steps(request):
            return "Read."
        assert semaphore.acquire(blocking=False)
        barrier.wait()
        semaphore.release()
        return call_reply("probe__read", {"url": "https://wiki.example/a"})

    project.endpoint.replies = build_reply
    lines = [
        json.dumps({"id": f"t{index}", "task": "Read https://wiki.example/a", "typed": index < 2}) for index in range(6)
    ]
    _, results = run_batch(project, lines, "-j", "3")
    assert [results[f"t{index}"]["status"] for index in range(6)] == ["done"] * 2 + ["paused"] * 4
    assert len(project.endpoint.requests) == 8


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_write_is_not_repeated(project, stop_signal):
    project.add_replies(*[call_reply("probe__write", {"sleep": 600})] * 2)
    (project.cwd / "tasks").write_text("write")
    with subprocess.Popen(
        [*COMMAND, "batch", "tasks", "--config", project.config_path, "--allow", "*"], cwd=project.cwd
    ) as process:
        wait_until(lambda: project.probe.calls)
        process.send_signal(stop_signal)
    assert process.returncode == (130 if stop_signal == signal.SIGINT else -stop_signal)
    exit_code, results = run_batch(project, ["write"], "--allow", "*")
    assert exit_code == 3
    assert "outcome is unknown" in results[1]["pending"][0]["reason"]
    assert len(project.probe.calls) == 1


async def test_duplicate_batch_does_not_cancel_active_run(project):
    project.configure({})
    project.add_replies(stalled_reply())
    path = project.cwd / "tasks"
    path.write_text("a")
    [task] = read_tasks(path, "name")
    async with (
        project.create_host() as host,
        aclosing(InProcessDispatcher(host, lambda *_: None)) as shared_dispatcher,
    ):
        # Both batches use one dispatcher, as on a cluster.
        await shared_dispatcher.start(await host.submit(task.text, name=task.session))
        await anyio.to_thread.run_sync(wait_until, lambda: project.endpoint.requests)
        shared_dispatcher.cancel = lambda session: pytest.fail("The active run was cancelled.")
        with pytest.raises(UsageError, match=task.session):
            await Batch(host, shared_dispatcher, {}, {}).run_tasks([task], 1, print)


@pytest.mark.parametrize(("option", "unit"), [("--max-tokens", 1), ("--max-cost", 0.001)])
def test_budget_is_enforced_across_concurrent_runs_and_reruns(project, option, unit):
    project.configure_trusted(model={"price": {"input": 1000, "output": 1000}})
    billed_tokens = []

    def build_reply(request):
        """Generate as many tokens as the request allows, up to 300."""
        output_tokens = min(300, request.get("max_tokens") or request.get("max_completion_tokens") or 300)
        billed_tokens.append(100 + output_tokens)
        if output_tokens < 300:
            return text_reply("Cut", finish="length", usage=(100, output_tokens))
        return (
            text_reply("Done.", usage=(100, 300))
            if count_steps(request)
            else call_reply("probe__read", usage=(100, 300))
        )

    project.endpoint.replies = build_reply
    lines = [f"task {index}" for index in range(12)]
    exit_code, results = run_batch(project, lines, option, 5000 * unit)
    assert exit_code == 4
    assert 4500 < sum(billed_tokens) <= 5000
    assert sum(result["status"] == "done" for result in results.values()) >= 4
    assert "budget is exhausted" in results[12]["error"]
    assert not results[12]["session"]
    if option == "--max-cost":
        return  # Reruns use the same code for both options.

    exit_code, _ = run_batch(project, lines, option, 7000 * unit)
    assert exit_code == 4
    assert 6500 < sum(billed_tokens) <= 7000
    assert run_batch(project, lines)[0] == 0


@pytest.mark.parametrize(
    ("line", "expected_error"),
    [
        ('{"task": "b"', "EOF while parsing"),
        ("plain words", "one JSON object"),
        ('["b"]', "not an object"),
        ('{"task": "b", "typd": true}', "Did you mean 'typed'"),
        ('{"task": "b", "typed": "false"}', "typed"),
        ('{"task": " "}', "empty"),
        ('{"task": "b", "id": "1"}', "duplicate id '1'"),
    ],
)
def test_invalid_line_error_includes_line_number(tmp_path, line, expected_error):
    path = tmp_path / "tasks.txt"
    path.write_text(f'{{"task": "a"}}\n\n{line}\n')
    with pytest.raises(UsageError, match=f"tasks.txt:3: .*{expected_error}"):
        read_tasks(path, "name")


def test_invalid_line_prevents_all_runs(project):
    (project.cwd / "tasks.jsonl").write_text('{"task": "a"}\n{"task": 2}\n')
    process = project.run_command("batch", "tasks.jsonl", "--config", project.config_path)
    assert process.returncode == 2
    assert "tasks.jsonl:2" in process.stderr
    assert project.probe.read_log("starts") == [] == project.endpoint.requests


def test_nan_budget_is_rejected(project):
    (project.cwd / "tasks").write_text("a")
    process = project.run_command("batch", "tasks", "--config", project.config_path, "--max-cost", "nan")
    assert process.returncode == 2
    assert "max_cost" in process.stderr
    assert project.endpoint.requests == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_yield_identical_tasks(tmp_path, encoding):
    (tmp_path / "a").write_text("[bug] Grüße\n#2 a\u2028b\n", "utf-8")
    (tmp_path / "b").write_text("[bug] Grüße \n#2 a\u2028b\n\n", encoding, newline="\r\n")
    tasks = read_tasks(tmp_path / "b", "name")
    assert tasks == read_tasks(tmp_path / "a", "name")
    (tmp_path / "c").write_text("[bug]\u00a0Gru\u0308ße\n", "utf-8")
    assert read_tasks(tmp_path / "c", "name")[0].session == tasks[0].session
    assert [task.text for task in tasks] == ["[bug] Grüße", "#2 a\u2028b"]


@pytest.mark.parametrize(
    ("name", "content", "expected_error"),
    [
        ("tasks.CSV", "Sum up a.txt,high\n", "does not read .CSV files"),
        ("tasks", "id,task\n1,Sum up a.txt\n", ":1: 'id,task' looks like a table's header"),
        ("tasks", "Nightly jobs\nTicket no;Prompt\n1;Sum up a.txt\n", ":2: .* header"),
        ("tasks", "nr\taufgabe\n1\tSum up a.txt\n", ":1: .* header"),
        ("tasks", '1,"Sum up a.txt,\nthen b.txt"\n', ":1: a quote is not closed"),
        ("tasks", "Sum up a.txt\n\0\0\0\0\n", ":2: found the control character U.0000"),
    ],
)
def test_table_or_binary_file_is_rejected(tmp_path, name, content, expected_error):
    path = tmp_path / name
    path.write_text(content)
    with pytest.raises(UsageError, match=expected_error):
        read_tasks(path, "name")


def test_commas_quotes_and_tabs_in_tasks_are_plain_text(tmp_path):
    lines = ["Read a, b, c", '"Hamlet" is by whom?', 'Convert 5" to cm', "List the open tasks,\tby id"]
    path = tmp_path / "tasks.txt"
    path.write_text("\n\u200b\n\ufeff".join(lines), "utf-8")
    assert [task.text for task in read_tasks(path, "name")] == lines


def test_http_401_stops_batch_and_rerun_completes_it(project):
    project.configure({})
    project.endpoint.replies = lambda request: error_reply(401, "Bad key")
    lines = [f"task {index}" for index in range(8)]
    exit_code, results = run_batch(project, lines, "-j", "2")
    assert (exit_code, len(project.endpoint.requests)) == (1, 2)
    assert "the batch stopped" in results[8]["error"]
    assert "HTTP 401" in results[8]["error"]
    assert not results[8]["session"]
    project.endpoint.replies = lambda request: "Done."
    assert run_batch(project, lines)[0] == 0


def test_repeated_error_stops_batch_and_rerun_starts_with_untried_tasks(project):
    project.configure({})
    project.endpoint.replies = lambda request: (
        error_reply(403, "Flagged") if "bad" in get_task_text(request) else "Done."
    )
    lines = [*(f"bad {index}" for index in range(5)), "good"]
    _, results = run_batch(project, lines, "-j", "1")
    assert "5 consecutive tasks failed" in results[6]["error"]
    assert run_batch(project, lines, "-j", "1")[1][6]["status"] == "done"


def test_required_server_failure_stops_batch(project):
    project.configure({"broken": {"command": "no-such-program", "required": True}})
    exit_code, results = run_batch(project, ["first", "second"], "-j", "1")
    assert exit_code == 1
    assert "every task would fail" in results[2]["error"]
