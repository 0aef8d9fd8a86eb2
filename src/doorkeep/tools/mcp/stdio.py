"""The stdio transport. The host manages the child process and the framing; the SDK implements the protocol."""

import json
import math
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import ByteReceiveStream, Process
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from pydantic_core import from_json
lazy import mcp_types as mcp
lazy from mcp.shared.message import SessionMessage

from doorkeep.tools.mcp.transport import MAX_MESSAGE_BYTES, TOO_LARGE, UNREADABLE, Fault, McpTransport
from doorkeep_servers.processes import open_child_process, wait_for_exit

type LineCallback = Callable[[str], None]

_CLOSED_STREAM_ERRORS = (anyio.ClosedResourceError, anyio.BrokenResourceError, OSError)
_MAX_LOG_LINE_BYTES = 64 * 1024
_EXIT_TIMEOUT = 1.0  # Seconds for a server to exit after its stdin is closed.
_POLL_SECONDS = 0.2


@asynccontextmanager
async def open_stdio_transport(
    argv: Sequence[str], env: Mapping[str, str], cwd: Path, on_stderr: LineCallback
) -> AsyncIterator[McpTransport]:
    """Spawn the process before the SDK is imported, so that the process's start overlaps with that import."""
    # A Python server that builds a definition from a set would otherwise differ from its pins at every start.
    env = {"PYTHONHASHSEED": "0", **env}
    async with open_child_process(argv, env=env, cwd=cwd) as process, anyio.create_task_group() as task_group:
        assert process.stdin and process.stderr
        transport = McpTransport(is_stdio=True)
        transport.is_alive = lambda: process.returncode is None and transport.fault is None
        stderr_closed = anyio.Event()
        transport.sdk_transport = _open_message_streams(process, transport, on_stderr, stderr_closed)
        task_group.start_soon(_read_stderr, process.stderr, on_stderr, stderr_closed)
        yield transport
        with suppress(*_CLOSED_STREAM_ERRORS), anyio.move_on_after(_EXIT_TIMEOUT):
            await process.stdin.aclose()
            await wait_for_exit(process, _EXIT_TIMEOUT)
        task_group.cancel_scope.cancel()


async def _read_stderr(stderr: ByteReceiveStream, on_line: LineCallback, stderr_closed: anyio.Event) -> None:
    partial_line = b""
    with suppress(*_CLOSED_STREAM_ERRORS):
        async for chunk in stderr:
            *lines, partial_line = (partial_line + chunk).split(b"\n")
            partial_line = partial_line[:_MAX_LOG_LINE_BYTES]
            for line in lines:
                on_line(line.decode(errors="replace").rstrip())
    if partial_line:
        on_line(partial_line.decode(errors="replace"))
    stderr_closed.set()


@asynccontextmanager
async def _open_message_streams(
    process: Process, transport: McpTransport, on_log_line: LineCallback, stderr_closed: anyio.Event
) -> AsyncIterator[tuple[Any, Any]]:
    async def receive_until_closed() -> None:
        with incoming_writer:  # Closing this stream fails the calls in flight.
            transport.fault = await _receive_messages(process, incoming_writer, on_log_line)
            with anyio.move_on_after(_POLL_SECONDS):
                await stderr_closed.wait()
        transport.closed.set()

    incoming_writer, incoming_reader = anyio.create_memory_object_stream[Any]()
    outgoing_writer, outgoing_reader = anyio.create_memory_object_stream[Any](16)
    with incoming_writer, incoming_reader, outgoing_writer, outgoing_reader:
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(receive_until_closed)
            task_group.start_soon(_send_messages, process, outgoing_reader)
            yield incoming_reader, outgoing_writer
            task_group.cancel_scope.cancel()


async def _send_messages(process: Process, outgoing_reader: MemoryObjectReceiveStream[Any]) -> None:
    assert process.stdin
    async for envelope in outgoing_reader:
        with suppress(*_CLOSED_STREAM_ERRORS):  # `_receive_messages` reports the process's exit.
            line = envelope.message.model_dump_json(by_alias=True, exclude_unset=True)
            await process.stdin.send(line.encode() + b"\n")


async def _receive_messages(
    process: Process, incoming_writer: MemoryObjectSendStream[Any], on_log_line: LineCallback
) -> Fault:
    """Forward messages until the server exits or must be terminated. Return the reason."""
    assert process.stdout
    fault = None

    async def cancel_after_exit() -> None:  # A grandchild process may keep stdout open.
        await wait_for_exit(process, math.inf, _POLL_SECONDS)
        await anyio.sleep(_POLL_SECONDS)
        task_group.cancel_scope.cancel()

    async with anyio.create_task_group() as task_group:
        task_group.start_soon(cancel_after_exit)
        with suppress(*_CLOSED_STREAM_ERRORS):
            fault = await _forward_lines(process.stdout, incoming_writer, on_log_line)
        task_group.cancel_scope.cancel()
    if fault:
        return fault
    if await wait_for_exit(process, _POLL_SECONDS):
        return Fault(f"the process exited with code {process.returncode}")
    return Fault("the process closed its stdout")


async def _forward_lines(
    stdout: ByteReceiveStream, incoming_writer: MemoryObjectSendStream[Any], on_log_line: LineCallback
) -> Fault | None:
    buffer = bytearray()
    async for chunk in stdout:
        first_fragment, *later_fragments = chunk.split(b"\n")
        buffer += first_fragment
        if len(buffer) > MAX_MESSAGE_BYTES:
            return TOO_LARGE
        for fragment in later_fragments:
            line = bytes(buffer)
            buffer = bytearray(fragment)
            try:
                await incoming_writer.send(SessionMessage(_parse_message(line)))
            except RecursionError:
                return UNREADABLE
            except ValueError:  # Many servers log to stdout.
                on_log_line(line[:_MAX_LOG_LINE_BYTES].decode(errors="replace").rstrip())
            del line  # It may be tens of megabytes.
    return None


def _parse_message(line: bytes) -> Any:
    with suppress(ValueError):  # `validate_json` would copy the text for each message type that it tries.
        return mcp.jsonrpc_message_adapter.validate_python(from_json(line), by_name=False)
    # JavaScript servers truncate text inside surrogate pairs. Deep nesting is accepted here; the listing rejects it.
    text = json.dumps(json.loads(line.decode("utf-8-sig", "replace")), ensure_ascii=False)
    message = json.loads(text.encode(errors="replace"))
    with suppress(ValueError):
        return mcp.jsonrpc_message_adapter.validate_python(message, by_name=False)
    if not isinstance(message, dict) or "jsonrpc" not in message or "method" in message:
        raise ValueError("The line is not a JSON-RPC message.")
    # A malformed response still completes its request, with an error.
    error = {"code": mcp.PARSE_ERROR, "message": UNREADABLE.message}
    return mcp.JSONRPCError.model_validate({"jsonrpc": "2.0", "id": message.get("id"), "error": error})
