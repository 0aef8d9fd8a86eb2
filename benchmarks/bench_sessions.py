"""Measures listing 10,000 sessions, showing one with 5,000 entries, the chat's start-up, and long streamed answers.

Every measurement runs the real command. The chat runs in a pseudo-terminal.
"""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from doorkeep.config import directories
from doorkeep.journal.entries import DecisionEntry, EndEntry, ReplyEntry, ResultEntry, SetupEntry, TaskEntry
from doorkeep.journal.store import SqliteStore
from doorkeep.messages import Message, Text, ToolResult, ToolUse, Usage
from support.endpoint import Endpoint, RawResponse
from support.project import COMMAND, Project
from support.screen import PseudoTerminal
from support.streams import encode_events

SAMPLE_COUNT = 7
SESSION_COUNT = 10_000
LONG_SESSION_RUN_COUNT = 1000
SHORT_ANSWER_SIZE = 100_000
LONG_ANSWER_SIZE = 1_000_000
DELTA_SIZE = 16
COMMAND_LINES = ["--version", "sessions", "sessions --json", "show long", "show long --json", "sessions search 777"]
ANSWER_FRAGMENTS = {
    "mixed": "## Part\n\nSome **words** and `code`, as in any answer.\n\n- one\n- two\n\n```python\nx = f(1)\n```\n\n",
    "one code block": "value = compute(first, second)  # why\n",
    "one paragraph": "some *words* that go on ",
}


def build_run_entries(run_index):
    tool_use = ToolUse(f"call_{run_index}", "files__read_file", {"path": f"notes/{run_index}.txt"})
    reason = "a read-only tool of the trusted server files"
    return [
        TaskEntry((Text(f"Read note {run_index}.", "typed"),)),
        ReplyEntry(Message("assistant", (Text("I will read it."), tool_use)), "tool_use", Usage(900, 40), 0.001),
        DecisionEntry(tool_use.id, "files", "read_file", "allow", "read-only tool", reason),
        ResultEntry(ToolResult(tool_use.id, "A line of the note, of a usual length.\n" * 25), "ok", 0.01),
        EndEntry("done", output="Read."),
    ]


async def populate_store():
    store = SqliteStore(directories.get_state_directory())
    for index in range(SESSION_COUNT - 1):
        await store.append_entries(f"{index:012x}", 0, [SetupEntry("/work"), *build_run_entries(index)])
    long_session_entries = [SetupEntry("/work")]
    for index in range(LONG_SESSION_RUN_COUNT):
        long_session_entries += build_run_entries(index)
    await store.append_entries("long", 0, long_session_entries)
    await store.close()


def start_chat(project):
    return PseudoTerminal("--config", project.config_path, cwd=project.cwd, env={"TERM": "xterm", "NO_COLOR": ""})


def time_command(command_line):
    start_time = time.perf_counter()
    subprocess.run([*COMMAND, *command_line.split()], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start_time


def time_chat_start(project):
    """Return the seconds until the prompt, and the highest echo latency of a key during the remaining start-up."""
    start_time = time.perf_counter()
    with start_chat(project) as screen:
        screen.wait_for_output(">")
        prompt_seconds = time.perf_counter() - start_time
        echo_latencies = []
        while "/help" not in screen.text:
            unique_character = chr(0x4E00 + len(echo_latencies))
            key_time = time.perf_counter()
            screen.send_keys(f"\x15{unique_character}")  # Ctrl-U clears the previous character.
            screen.wait_for_output(unique_character)
            echo_latencies.append(time.perf_counter() - key_time)
            time.sleep(0.05)
        return prompt_seconds, max(echo_latencies)


def build_streamed_answer(answer_kind, size):
    fragment = ANSWER_FRAGMENTS[answer_kind]
    text = fragment * (size // len(fragment))
    if answer_kind == "one code block":
        text = "```python\n" + text
    events = []
    for offset in range(0, len(text), DELTA_SIZE):
        events.append({"choices": [{"delta": {"content": text[offset : offset + DELTA_SIZE]}}]})
    events.append({"choices": [{"delta": {}, "finish_reason": "stop"}]})
    return RawResponse(encode_events(*events))


def time_answer(project, answer_kind, size):
    project.add_replies("Ready.", build_streamed_answer(answer_kind, size))
    with start_chat(project) as screen:
        screen.wait_for_output(">")
        screen.send_keys("Warm up.\r/model\r")
        screen.wait_for_output("The model is")
        start_time = time.perf_counter()
        screen.send_keys("Continue.\r/quit\r")
        assert screen.wait_for_exit() == 0
        assert len(screen.text) > size
        return time.perf_counter() - start_time


def print_measurement(label, seconds, note=""):
    print(f"{label:40} {seconds:6.2f} s  {note}", flush=True)


def measure_commands():
    durations = {command_line: [] for command_line in COMMAND_LINES}
    for _ in range(SAMPLE_COUNT):
        for command_line in COMMAND_LINES:
            durations[command_line].append(time_command(command_line))
    startup_seconds = statistics.median(durations["--version"])
    for command_line, samples in durations.items():
        seconds = statistics.median(samples)
        print_measurement(command_line, seconds, f"{seconds - startup_seconds:.2f} s beyond start-up")


def measure_chat(project):
    samples = [time_chat_start(project) for _ in range(SAMPLE_COUNT)]
    prompt_durations, echo_latencies = zip(*samples, strict=True)
    print_measurement("time to the chat's prompt", statistics.median(prompt_durations))
    print_measurement("highest key echo latency at start-up", statistics.median(echo_latencies))
    for answer_kind in ANSWER_FRAGMENTS:
        short_seconds = time_answer(project, answer_kind, SHORT_ANSWER_SIZE)
        long_seconds = time_answer(project, answer_kind, LONG_ANSWER_SIZE)
        note = f"{long_seconds / short_seconds:.1f} times the {short_seconds:.2f} s of 100 KB"
        print_measurement(f"1 MB answer, {answer_kind}", long_seconds, note)


def main(directory):
    os.environ["DOORKEEP_HOME"] = str(directory)
    asyncio.run(populate_store())
    measure_commands()
    with Endpoint() as endpoint:
        measure_chat(Project(directory, endpoint))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        main(Path(temp_directory))
