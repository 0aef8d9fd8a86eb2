"""Measures runs per second, in one process on SQLite and on a cluster with one and two workers.

    python benchmarks/bench_cluster.py [RUNS]

A run has two steps of a scripted model without latency, and one write call to a stdio server between them.
"""

import asyncio
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from doorkeep.cluster import open_cluster
from doorkeep.config.settings import load_settings
from doorkeep.host import Host
from support.cluster import Services, manage_workers
from support.project import Probe

RUN_COUNT = int(sys.argv[1]) if len(sys.argv) > 1 else 300
CONCURRENCY = 40
ROUND_COUNT = 3
LATENCY_SAMPLE_COUNT = 15


class BenchmarkProject:
    """Has the attributes of `support.project.Project` that `manage_workers` uses."""

    def __init__(self, parent_directory, **config):
        self.directory = Path(tempfile.mkdtemp(dir=parent_directory))
        self.cwd = self.directory
        self.config_path = self.directory / "config.yaml"
        (self.directory / "script.yaml").write_text(json.dumps([{"tool": "probe__write"}, "Done."]))
        servers = {"probe": Probe(self.directory / "probe").build_entry(rules=[{"allow": "write"}])}
        self.config_path.write_text(json.dumps({"model": "script:script.yaml", "servers": servers, **config}))
        self.settings = load_settings(self.config_path, self.cwd)


async def time_runs(run_task, run_count):
    semaphore = asyncio.Semaphore(CONCURRENCY)

    async def run_limited_task():
        async with semaphore:
            result = await run_task()
            assert result.output == "Done."

    start_time = time.perf_counter()
    await asyncio.gather(*(run_limited_task() for _ in range(run_count)))
    return time.perf_counter() - start_time


async def measure_throughput(label, run_task):
    await time_runs(run_task, CONCURRENCY)  # Warm-up.
    rates = [RUN_COUNT / await time_runs(run_task, RUN_COUNT) for _ in range(ROUND_COUNT)]
    latency = statistics.median([await time_runs(run_task, 1) for _ in range(LATENCY_SAMPLE_COUNT)])
    print(
        f"{label:12} {statistics.median(rates):6.1f} runs/s ({min(rates):.1f} to {max(rates):.1f})"
        f"   single run {latency * 1000:5.0f} ms   load {os.getloadavg()[0]:.1f}"
    )


async def measure_in_process(project):
    async with Host(project.settings) as host:
        await measure_throughput("in-process", lambda: host.run("Write."))


async def measure_cluster(project, worker_count):
    settings = project.settings
    async with open_cluster(settings) as (store, dispatcher), Host(settings, store=store, start_servers=False) as host:

        async def run_task():
            session_id = await host.submit("Write.")
            await dispatcher.start(session_id)
            return await dispatcher.result(session_id)

        with manage_workers(project) as start_worker:
            for _ in range(worker_count):
                start_worker().wait_until_ready()
            await measure_throughput("1 worker" if worker_count == 1 else f"{worker_count} workers", run_task)


def main(directory):
    os.environ["DOORKEEP_HOME"] = str(Path(directory, "home"))
    print(f"{RUN_COUNT} runs, concurrency {CONCURRENCY}, {os.cpu_count()} cores, initial load {os.getloadavg()[0]:.1f}")
    asyncio.run(measure_in_process(BenchmarkProject(directory)))
    with Services() as services:
        for worker_count in (1, 2):
            project = BenchmarkProject(directory, cluster=services.create_cluster_config())
            asyncio.run(measure_cluster(project, worker_count))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        main(temp_directory)
