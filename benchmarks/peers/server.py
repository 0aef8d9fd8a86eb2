"""A minimal stdio MCP server for both protocol versions: server.py SERVER_NAME TOOL_COUNT START_SECONDS."""

import json
import sys
import threading
import time

SERVER_NAME = sys.argv[1]
TOOL_COUNT = int(sys.argv[2])
START_SECONDS = float(sys.argv[3])
RESULT_LINE = b"Sixty-four bytes of plain text, as a file or a page would hold.\\n"
INPUT_SCHEMA = {
    "type": "object",
    "properties": {
        "key": {"type": "string", "description": "The record's key."},
        "size": {"type": "integer", "minimum": 0, "description": "How many bytes to give back."},
        "wait": {"type": "number", "description": "How many seconds to take."},
    },
    "required": ["key", "size", "wait"],
}
OPERATIONS = ["read", "write", *(f"other{index}" for index in range(TOOL_COUNT - 2))]
TOOLS = [
    {
        "name": f"{SERVER_NAME}_{operation}",
        "description": f"Give the record with this key from shelf {index}, cut to a size. Keys are case-sensitive.",
        "inputSchema": INPUT_SCHEMA,
        "annotations": {"readOnlyHint": operation != "write"},
    }
    for index, operation in enumerate(OPERATIONS)
]
SERVER_INFO = {"name": SERVER_NAME, "version": "1"}
CACHE_FIELDS = {"resultType": "complete", "ttlMs": 3_600_000, "cacheScope": "private"}
RESULT_BY_METHOD = {
    "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": SERVER_INFO},
    "server/discover": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}, **CACHE_FIELDS},
    "tools/list": {"tools": TOOLS, **CACHE_FIELDS},
    "ping": {},
}
stdout_lock = threading.Lock()


def write_chunks(*chunks):
    with stdout_lock:
        sys.stdout.buffer.writelines(chunks)
        sys.stdout.buffer.flush()


def send_call_result(request_id, key, size):
    template = b'{"jsonrpc":"2.0","id":%b,"result":{"resultType":"complete","content":[{"type":"text","text":"[%b]'
    prefix = template % (json.dumps(request_id).encode(), key.encode())
    # The text is written in chunks, so that this process uses less memory than any host.
    chunk_count, remaining_line_count = divmod(size // 64, 1000)
    chunks = [RESULT_LINE * 1000] * chunk_count
    write_chunks(prefix, *chunks, RESULT_LINE * remaining_line_count, b'"}]}}\n')


def handle_call(request_id, key, size, wait):
    if wait:
        threading.Timer(wait, send_call_result, [request_id, key, size]).start()
    else:
        send_call_result(request_id, key, size)


def handle_request(request_id, method):
    response = {"jsonrpc": "2.0", "id": request_id}
    if method in RESULT_BY_METHOD:
        response["result"] = RESULT_BY_METHOD[method]
    else:
        response["error"] = {"code": -32601, "message": "Method not found"}
    write_chunks(json.dumps(response).encode(), b"\n")


time.sleep(START_SECONDS)
for line in sys.stdin.buffer:
    request = json.loads(line)
    if request["method"] == "tools/call":
        handle_call(request["id"], **request["params"]["arguments"])
    elif "id" in request:
        handle_request(request["id"], request["method"])
