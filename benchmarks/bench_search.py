"""Measures tool search over twelve public servers: its hit rate, its latency, and the size of the first request.

Requires the servers of `make test-servers` on PATH. It scores needs/tuning.jsonl, or with --held-out
needs/held_out.jsonl, which must never be used for tuning.
"""

import argparse
import json
import os
import re
import sqlite3
import statistics
import sys
import tempfile
import time
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path

import anyio

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from doorkeep.calls import Tool
from doorkeep.tools.search import ToolIndex
from real.test_servers import NO_TELEMETRY_ENV, list_public_servers
from support.endpoint import Endpoint
from support.project import Project

SERVER_NAMES_IN_NEEDS = {"chrome": "chrome-devtools", "thinking": "sequential-thinking"}
QUERY_FIELDS = ("words", "user")
LARGE_INDEX_SIZE = 5000


def measure_cpu_time(function, *arguments):
    """Return the result and the thread's CPU time in milliseconds, which excludes the load of other processes."""
    start_time = time.thread_time()
    result = function(*arguments)
    return result, (time.thread_time() - start_time) * 1000


def rank_with_fts5(tools, queries):
    """Yield the baseline ranking for each query: SQLite's BM25 over names and descriptions."""
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE VIRTUAL TABLE tools USING fts5(name, description, tokenize=porter)")
        database.executemany("INSERT INTO tools VALUES (?, ?)", [(tool.label, tool.description) for tool in tools])
        for query in queries:
            expression = " OR ".join(f'"{token}"' for token in re.findall(r"\w+", query))
            yield [name for (name,) in database.execute("SELECT name FROM tools(?) ORDER BY rank", [expression])]


def compute_hit_rate(needs, rankings, top_count):
    hit_count = 0
    for need, ranking in zip(needs, rankings, strict=True):
        if set(need["tools"]) & set(ranking[:top_count]):
            hit_count += 1
    return hit_count / len(needs)


def measure_accuracy(tools, needs):
    expected_labels = set().union(*(need["tools"] for need in needs))
    if missing_labels := expected_labels - {tool.label for tool in tools}:
        print(f"{len(missing_labels)} expected tools are not listed by any server, and cannot be found")
    index, build_ms = measure_cpu_time(ToolIndex, tools)
    print(f"{len(needs)} needs, {len(tools)} tools, indexed in {build_ms:.0f} ms")
    for field in QUERY_FIELDS:
        queries = [need[field] for need in needs]
        rankings = [[tool.label for tool in index.search_tools(query, 10)] for query in queries]
        hit_rates = {top_count: compute_hit_rate(needs, rankings, top_count) for top_count in (1, 5, 10)}
        baseline_rate = compute_hit_rate(needs, rank_with_fts5(tools, queries), 5)
        print(
            f"{field}: top 1 {hit_rates[1]:.0%}, top 5 {hit_rates[5]:.0%} (plain FTS5 {baseline_rate:.0%}), "
            f"top 10 {hit_rates[10]:.0%}"
        )


def measure_latency(tools, needs):
    tool_copies = []
    for position, tool in enumerate(islice(cycle(tools), LARGE_INDEX_SIZE)):
        tool_copies.append(Tool(f"{tool.server}-{position // len(tools)}", tool.name, tool.definition))
    index, build_ms = measure_cpu_time(ToolIndex, tool_copies)
    print(f"{LARGE_INDEX_SIZE} tools, indexed in {build_ms:.0f} ms")

    queries_by_kind = {field: [need[field] for need in needs] for field in QUERY_FIELDS}
    messages = queries_by_kind["user"]
    queries_by_kind["long"] = [" ".join(messages[offset:] + messages[:offset]) for offset in range(len(messages))]
    for kind, queries in queries_by_kind.items():
        durations_ms = [measure_cpu_time(index.search, query)[1] for query in queries]
        print(f"{kind}: search latency median {statistics.median(durations_ms):.1f} ms, max {max(durations_ms):.1f} ms")


def build_server_entries(project):
    environment = NO_TELEMETRY_ENV | {name: value for name, value in os.environ.items() if name.startswith("UV_")}
    entries = {}
    for name, server in list_public_servers(project).items():
        overrides = {"env": environment | server.entry.get("env", {}), "start_timeout": 300}
        entries[SERVER_NAMES_IN_NEEDS.get(name, name)] = server.entry | overrides
    return entries


async def measure_request_sizes(project, needs, tool_search):
    """Print the size of the first model request for the needs' messages, and return all tools."""
    os.environ["DOORKEEP_HOME"] = str(project.directory / f"home-{tool_search}")
    servers = build_server_entries(project)
    project.configure(servers, {"context_window": 128_000}, tool_search=tool_search)
    sizes_kb = []
    async with project.create_host() as host:
        tools = await host.tools(lambda notice: print(notice.text, file=sys.stderr))
        failed_servers = set(servers) - {tool.server for tool in tools}
        assert not failed_servers, f"These servers listed no tools: {failed_servers}"
        for need in needs:
            result = await host.run(need["user"])
            assert (result.status, result.steps) == ("done", 1), result
            sizes_kb.append(len(project.endpoint.bodies[-1]) / 1000)
    median_kb = statistics.median(sizes_kb)
    print(f"first request, tool_search {tool_search}: median {median_kb:.1f} KB, max {max(sizes_kb):.1f} KB")
    return tools


async def main(directory, needs):
    with Endpoint(lambda _: "Done.") as endpoint:
        project = Project(directory, endpoint)
        tools = await measure_request_sizes(project, needs, "auto")
        await measure_request_sizes(project, needs, "off")
    measure_accuracy(tools, needs)
    measure_latency(tools, needs)


def load_needs(*, is_held_out):
    path = Path(__file__).with_name("needs") / ("held_out.jsonl" if is_held_out else "tuning.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--held-out", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        anyio.run(main, Path(temp_directory), load_needs(is_held_out=options.held_out))
