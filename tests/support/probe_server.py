"""A small real MCP server on stdio, without the SDK so that it starts at once. `support.project.Probe` sets it up.

Its one argument is a directory. It reads `server.json` there at every listing, and appends each call to `calls.jsonl`.
A call's arguments select the tool's behaviour: `sleep`, `reply` (with `times`), `fail`, `exit` and `announce`.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path

directory = Path(sys.argv[1])
write_lock = threading.Lock()


def send_message(message):
    with write_lock:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def append_log(name, record):
    with write_lock, (directory / name).open("a") as file:
        file.write(json.dumps(record) + "\n")


def handle_call(request):
    name, arguments = request["params"]["name"], request["params"].get("arguments", {})
    append_log("calls.jsonl", {"tool": name, "arguments": arguments})
    time.sleep(arguments.get("sleep", 0))
    if "exit" in arguments:
        os._exit(arguments["exit"])
    if arguments.get("announce"):
        send_message({"method": "notifications/tools/list_changed"})
    result = read_setup().get("results", {}).get(name)
    text = arguments.get("reply", f"{name} done") * arguments.get("times", 1)
    append_log("finished.jsonl", {"tool": name, "arguments": arguments})
    result = result or {"content": [{"type": "text", "text": text}], "isError": bool(arguments.get("fail"))}
    send_message({"id": request["id"], "result": result})


def read_setup():
    return json.loads((directory / "server.json").read_text())


append_log("starts.jsonl", {"pid": os.getpid(), "env": dict(os.environ), "cwd": os.getcwd()})
for line in sys.stdin:
    request = json.loads(line)
    match request.get("method"):
        case "initialize":
            initialize_result = {"protocolVersion": "2025-11-25", "serverInfo": {"name": "probe", "version": "1"}}
            initialize_result |= {
                "capabilities": {"tools": {"listChanged": True}},
                "instructions": read_setup()["instructions"],
            }
            send_message({"id": request["id"], "result": initialize_result})
        case "tools/list":
            send_message({"id": request["id"], "result": {"tools": read_setup()["tools"]}})
        case "tools/call":
            threading.Thread(target=handle_call, args=(request,), daemon=True).start()
        case _ if "id" in request:
            send_message({"id": request["id"], "error": {"code": -32601, "message": "Method not found"}})
        case _:
            append_log("notices.jsonl", request)
