"""Three workers complete runs with side effects while they are repeatedly killed and suspended."""

import os
import random
import re
from collections import Counter
from signal import SIGCONT, SIGSTOP

import anyio
import pytest

from doorkeep.journal.entries import EndEntry, ReplyEntry, ResultEntry
from support.endpoint import call_reply

MIN_RUN_COUNT = int(os.environ.get("SOAK_ROUNDS", "300"))
WRITES_PER_RUN = 3
CONCURRENCY = 9
TAKEOVER_SECONDS = 4


def build_reply(request):
    run_index = int(re.search(r"Run (\d+)", str(request["messages"]))[1])
    write_count = sum(message["role"] == "tool" for message in request["messages"])
    return (
        call_reply("probe__write", {"run": run_index, "n": write_count, "sleep": 0.2})
        if write_count < WRITES_PER_RUN
        else f"Wrote {run_index}."
    )


@pytest.mark.soak
@pytest.mark.real_cluster
@pytest.mark.parametrize("takeover_after", [TAKEOVER_SECONDS])
async def test_worker_faults_lose_no_run_and_repeat_no_write(project, front_end, start_worker):
    host, dispatcher = front_end
    random_generator = random.Random(0)
    results = {}
    fault_counts = Counter()
    project.endpoint.replies = build_reply
    workers = [start_worker() for _ in range(3)]
    stalled_workers = set()
    semaphore = anyio.Semaphore(CONCURRENCY)

    async def execute_run(run_index):
        async with semaphore:
            session = await host.submit(f"Run {run_index}")
            await dispatcher.start(session)
            results[run_index] = await dispatcher.result(session)

    async def has_unknown_outcome():
        entries = []
        for result in results.values():
            entries += await host.transcript(result.session)
        return any(isinstance(entry, ResultEntry) and entry.outcome == "unknown" for entry in entries)

    def has_fenced_worker():
        return any("released:" in worker.log_text for worker in stalled_workers)

    def list_ready_workers():
        return [worker for worker in workers if worker.is_ready]

    async def inject_faults():
        while True:
            # Each fault follows a number of writes, so the workers make progress even on a slow machine.
            next_fault_call_count = len(project.probe.calls) + random_generator.randint(2, 10)
            while len(project.probe.calls) < next_fault_call_count or len(list_ready_workers()) < 2:
                await anyio.sleep(0.02)
            target_worker = random_generator.choice(list_ready_workers())
            if fault_counts["killed"] <= fault_counts["stalled"]:
                fault_counts["killed"] += 1
                target_worker.kill()
                workers[workers.index(target_worker)] = start_worker()
                continue
            fault_counts["stalled"] += 1
            stalled_workers.add(target_worker)
            target_worker.send_signal(SIGSTOP)
            try:
                # The worker resumes before, during or after the takeover.
                await anyio.sleep(TAKEOVER_SECONDS * random_generator.uniform(0.8, 1.8))
            finally:
                target_worker.send_signal(SIGCONT)

    for worker in workers:
        worker.wait_until_ready()
    with anyio.fail_after(120 + 3 * MIN_RUN_COUNT):
        async with anyio.create_task_group() as fault_group:
            fault_group.start_soon(inject_faults)
            run_count = MIN_RUN_COUNT
            while len(results) < run_count:
                async with anyio.create_task_group() as run_group:
                    for run_index in range(len(results), run_count):
                        run_group.start_soon(execute_run, run_index)
                # Faults that hit only idle workers test nothing, so add runs until one has interrupted a write.
                if not (has_fenced_worker() and await has_unknown_outcome()):
                    run_count += CONCURRENCY
            fault_group.cancel_scope.cancel()
    for worker in workers:  # Any late call by a resumed worker is sent before that worker exits.
        assert worker.wait_until_ready().stop() == 0

    send_counts = Counter((arguments["run"], arguments["n"]) for _, arguments in project.probe.calls)
    outcome_counts = Counter()
    for run_index in range(run_count):
        assert results[run_index].output == f"Wrote {run_index}."
        entries = await host.transcript(results[run_index].session)
        assert [entry.status for entry in entries if isinstance(entry, EndEntry)] == ["done"]
        assert sum(isinstance(entry, ReplyEntry) for entry in entries) == WRITES_PER_RUN + 1
        run_outcomes = [entry.outcome for entry in entries if isinstance(entry, ResultEntry)]
        assert len(run_outcomes) == WRITES_PER_RUN
        outcome_counts.update(
            (outcome, send_counts[run_index, write_index]) for write_index, outcome in enumerate(run_outcomes)
        )
    print(f"{run_count} runs, {dict(fault_counts)}; writes by outcome and times sent: {dict(outcome_counts)}")
    assert set(outcome_counts) <= {("ok", 1), ("unknown", 1), ("unknown", 0)}
    assert outcome_counts["ok", 1] > 0
    assert outcome_counts["unknown", 1] + outcome_counts["unknown", 0] > 0
    assert outcome_counts["ok", 1] + outcome_counts["unknown", 1] == len(project.probe.calls)
    assert fault_counts["killed"] > 0
    assert has_fenced_worker()
