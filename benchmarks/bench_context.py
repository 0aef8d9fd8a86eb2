"""Measures a 1,000-step run in a 32k context window, and a search for one line in a 20 MB tool result."""

import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import anyio

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.endpoint import Endpoint, call_reply, error_reply, text_reply
from support.project import Project, define_tool

CONTEXT_WINDOW = 32_000
STEP_COUNT = 1000
FILLER_LINE_COUNT = 257_000


async def measure_long_run(project):
    """The endpoint counts three characters of JSON per token, and rejects a request over `CONTEXT_WINDOW`."""
    step_token_counts = []
    summary_token_counts = []

    def generate_reply(request):
        token_count = len(json.dumps(request)) // 3
        if token_count > CONTEXT_WINDOW:
            return error_reply(400, "Overflow")
        if "tools" not in request:
            summary_token_counts.append(token_count)
            return text_reply("Read many records. " * 100, usage=(token_count, 400))
        step_token_counts.append(token_count)
        step = len(step_token_counts)
        if step >= STEP_COUNT:
            return text_reply("Done.", usage=(token_count, 1))
        result_size = 100_000 if step % 100 == 0 else 200 + step * 7919 % 6000
        return call_reply("probe__read", {"reply": f"{step:04} ", "times": result_size // 5}, usage=(token_count, 20))

    project.endpoint.replies = generate_reply
    limits = {"max_steps": STEP_COUNT, "max_tokens": 10**8}
    project.configure_trusted(model={"context_window": CONTEXT_WINDOW}, limits=limits)
    result = await project.run()
    assert result.status == "done", result
    peak_fraction = max(step_token_counts) / CONTEXT_WINDOW
    print(f"{result.steps} steps; the largest request used {peak_fraction:.0%} of the context window")
    print(f"{len(summary_token_counts)} summaries")


async def measure_large_result(project):
    filler = "Nothing of note happened on this line.\n" * FILLER_LINE_COUNT
    text = f"{filler}The vault code is 73914.\n{filler}"
    tool_result = {"content": [{"type": "text", "text": text}]}
    project.probe.write_config([define_tool("read", read_only=True)], results={"read": tool_result})
    replies = [call_reply("probe__read", id="big"), call_reply("read_result", {"call": "big", "search": "vault code"})]

    def generate_reply(request):
        return replies.pop(0) if replies else request["messages"][-1]["content"]

    project.endpoint.replies = generate_reply
    start_time = time.perf_counter()
    result = await project.run()
    elapsed_seconds = time.perf_counter() - start_time
    match = re.search(r"vault code is \d+", result.output or "")
    assert match, result
    print(f"{len(text) / 1e6:.0f} MB: found {match[0]!r} in {elapsed_seconds:.1f} s")


async def main(directory):
    os.environ["DOORKEEP_HOME"] = str(directory / "home")
    with Endpoint() as endpoint:
        project = Project(directory, endpoint)
        await measure_long_run(project)
        await measure_large_result(project)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        anyio.run(main, Path(temp_directory))
