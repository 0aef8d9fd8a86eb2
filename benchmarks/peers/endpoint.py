"""The workloads, and a chat-completions endpoint that serves them. It parses requests only after the measurement."""

import asyncio
import json
import re
import time
from dataclasses import dataclass
from itertools import batched


@dataclass(frozen=True)
class Workload:
    title: str
    server_count: int = 1
    start_seconds: float = 0
    tool_count: int = 5  # Per server.
    run_count: int = 1  # All runs are concurrent.
    step_count: int = 0  # The number of steps with calls. One more step returns the answer.
    calls_per_step: int = 1
    operation: str = "read"
    result_size: int = 2048  # In bytes.
    call_latency: float = 0  # In seconds.
    model_latency: float = 0  # In seconds.
    word_count: int = 3  # Each word of the answer is a separate event.
    events_per_chunk: int = 200  # Per chunk of the HTTP body.

    @property
    def answer_words(self):
        return [f"w{index}," for index in range(self.word_count)]

    def list_call_keys(self, run_index, step_index):
        return [f"r{run_index}s{step_index}c{call_index}" for call_index in range(self.calls_per_step)]


def encode_event(delta, finish_reason=None, **fields):
    choices = [{"index": 0, "delta": delta, "finish_reason": finish_reason}] if delta is not None else []
    chunk = {"id": "reply", "object": "chat.completion.chunk", "created": 1, "model": "bench", "choices": choices}
    return b"data: %b\n\n" % json.dumps(chunk | fields, separators=(",", ":")).encode()


def encode_response(deltas, finish_reason, events_per_chunk):
    usage = {"prompt_tokens": 10, "completion_tokens": 10, "total_tokens": 20}
    events = [
        encode_event({"role": "assistant"}),
        *map(encode_event, deltas),
        encode_event({}, finish_reason),
        encode_event(None, usage=usage),
        b"data: [DONE]\n\n",
    ]
    chunks = [b"".join(batch) for batch in batched(events, events_per_chunk, strict=False)]
    headers = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
    return headers + b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in [*chunks, b""])


class Endpoint:
    def __init__(self, workload):
        self.workload = workload
        answer_deltas = [{"content": word} for word in workload.answer_words]
        self.final_response = encode_response(answer_deltas, "stop", workload.events_per_chunk)
        self.first_request_time = None
        self.tool_name = None
        self.request_count = 0
        self.request_bytes = 0
        self.next_step_by_run = {}
        self.final_request_by_run = {}

    async def handle_connection(self, reader, writer):
        try:
            while True:
                headers = await reader.readuntil(b"\r\n\r\n")
                if self.first_request_time is None:
                    self.first_request_time = time.monotonic()
                content_length = int(re.search(rb"(?i)content-length: (\d+)", headers)[1])
                body = await reader.readexactly(content_length)
                await asyncio.sleep(self.workload.model_latency)
                writer.write(self.build_response(body))
        except asyncio.IncompleteReadError, ConnectionError:
            writer.close()

    def build_response(self, body):
        workload = self.workload
        self.request_count += 1
        self.request_bytes += len(body)
        run_index = int(re.search(rb"Do task (\d+)", body)[1])
        step_index = self.next_step_by_run.get(run_index, 0)
        self.next_step_by_run[run_index] = step_index + 1
        if step_index >= workload.step_count:
            self.final_request_by_run[run_index] = body
            return self.final_response

        if self.tool_name is None:  # Each host adds a different prefix to the tool's name.
            self.tool_name = re.search(rb'"([\w-]*s0_%b)"' % workload.operation.encode(), body)[1].decode()
        deltas = []
        for index, key in enumerate(workload.list_call_keys(run_index, step_index)):
            arguments = json.dumps({"key": key, "size": workload.result_size, "wait": workload.call_latency})
            function = {"name": self.tool_name, "arguments": arguments}
            deltas.append(
                {"tool_calls": [{"index": index, "id": f"call_{key}", "type": "function", "function": function}]}
            )
        return encode_response(deltas, "tool_calls", workload.events_per_chunk)

    def verify_runs(self, stdout):
        """Assert that each run streamed, offered every tool, sent its own results, and printed the complete answer."""
        workload = self.workload
        expected_count = workload.run_count * (workload.step_count + 1)
        assert self.request_count == expected_count, f"Expected {expected_count} requests, got {self.request_count}."
        answer = "".join(workload.answer_words)
        assert stdout.count(answer) == workload.run_count, f"Unexpected stdout: {stdout[:200]!r}"
        for run_index in range(workload.run_count):
            self.verify_final_request(run_index)

    def verify_final_request(self, run_index):
        workload = self.workload
        request = json.loads(self.final_request_by_run[run_index])
        assert request["stream"], "The request does not set `stream`."
        tools = [tool for tool in request["tools"] if re.search(r"s\d+_", tool["function"]["name"])]
        expected_tool_count = workload.server_count * workload.tool_count
        assert len(tools) == expected_tool_count, f"Expected {expected_tool_count} tools, got {len(tools)}."

        results = [str(message["content"]) for message in request["messages"] if message["role"] == "tool"]
        keys = []
        for step_index in range(workload.step_count):
            keys += workload.list_call_keys(run_index, step_index)
        assert len(results) == len(keys), f"Expected {len(keys)} results, got {len(results)}."
        for key, result in zip(keys, results, strict=True):
            assert f"[{key}]" in result, f"The result of call {key} lacks its key: {result[:200]!r}"
            assert len(result) >= min(workload.result_size, 8000), f"The result of call {key} has length {len(result)}."
