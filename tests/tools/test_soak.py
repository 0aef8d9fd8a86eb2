"""Injects a random fault into every run of one host with five servers. Run `make soak`; SOAK_SEED sets the seed."""

import os
import random
from collections import Counter

import anyio
import pytest

from support.endpoint import multi_call_reply
from support.faulty_peer import CONNECTION_MODES, wait_until_async
from support.project import is_running

pytestmark = pytest.mark.soak

FAULTS = ["kill before", "kill during", "drop", "hang", "garbage", "malformed"]


async def test_random_faults_cause_no_process_leak_hang_or_duplicate_write(project, create_peer):
    rng = random.Random(int(os.environ.get("SOAK_SEED", 1)))
    peers = {
        connection_mode: create_peer(connection_mode, connection_mode, grandchild=True)
        for connection_mode in CONNECTION_MODES
    }
    outcome_counts = Counter()
    outcomes = {}

    def list_written_rounds(peer):
        return [arguments["round"] for name, arguments in peer.calls if name == "write"]

    async def kill_during_write(peer, round_index):
        await wait_until_async(lambda: round_index in list_written_rounds(peer))
        await anyio.to_thread.run_sync(peer.restart)

    async with project.create_host() as host:
        await host.tools()
        for round_index in range(int(os.environ.get("SOAK_ROUNDS", 200))):
            connection_mode = rng.choice(CONNECTION_MODES)
            fault = rng.choice(FAULTS)
            write_arguments = {"round": round_index, "fault": "hang" if fault == "kill during" else fault}
            project.add_replies(
                multi_call_reply(
                    (f"{connection_mode}__read", {}),
                    (f"{connection_mode}__write", write_arguments),
                    (f"{connection_mode}__read", {}),
                ),
                "Done.",
            )
            if fault == "kill before":
                await anyio.to_thread.run_sync(peers[connection_mode].restart)
            events = []
            limits = {"tool_timeout": 1 if fault == "hang" else 600}
            with anyio.fail_after(60):
                async with anyio.create_task_group() as tasks:
                    if fault == "kill during":
                        tasks.start_soon(kill_during_write, peers[connection_mode], round_index)
                    result = await host.run("Go.", allow=["*.write"], limits=limits, on_event=events.append)
            finished_events = [event for event in events if event.type == "tool_finished"]
            assert result.status == "done", (round_index, connection_mode, fault, result.error)
            outcome = finished_events[1].outcome
            outcomes[round_index] = outcome
            outcome_counts[fault, outcome] += 1
            if fault != "hang":  # Under load, a read can exceed that fault's short `tool_timeout`.
                assert (finished_events[0].outcome, finished_events[2].outcome) == ("ok", "ok"), (
                    round_index,
                    connection_mode,
                    fault,
                    finished_events,
                )

    write_counts = Counter(round_index for peer in peers.values() for round_index in list_written_rounds(peer))
    pids = [pid for peer in peers.values() for pid in peer.pids]
    print(
        f"{len(outcomes)} runs, {write_counts.total()} writes, {len(pids)} processes: {sorted(outcome_counts.items())}"
    )
    assert max(write_counts.values()) == 1
    assert all(write_counts[round_index] for round_index, outcome in outcomes.items() if outcome == "ok")
    assert all(outcomes[round_index] in ("ok", "unknown") for round_index in write_counts)
    await wait_until_async(lambda: not any(map(is_running, pids)))
