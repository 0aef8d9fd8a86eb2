"""The parameters that every host script receives in argv, and the code that runs the tasks."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager

_job = json.loads(sys.argv[1])
URL = _job["url"]
SERVERS = _job["servers"]
TASKS = [f"Do task {index}." for index in range(_job["runs"])]
SYSTEM_PROMPT = "Use the tools."
MAX_STEPS = 1000
text_deltas = []  # Each host script appends the text deltas that it receives.


async def run_tasks(run_task):
    answers = await asyncio.gather(*map(run_task, TASKS))
    print("\n".join(answers), flush=True)
    assert len("".join(text_deltas)) == len("".join(answers)), "The text deltas and the answers differ in length."


@asynccontextmanager
async def open_servers(servers):
    """Start `servers` concurrently, for the libraries that would start them sequentially."""
    await asyncio.gather(*(server.__aenter__() for server in servers))
    yield servers
    await asyncio.gather(*(server.__aexit__(None, None, None) for server in servers))
