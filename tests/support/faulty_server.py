"""An MCP server, of a legacy or modern protocol version, that injects faults on request.

It does not use the SDK, which would reject invalid messages and is slow to import. As a script it serves stdio,
configured by `server.json` in the directory that is its argument. `support.faulty_peer` serves it over HTTP.
The arguments of a call select its faults: see `FaultyServer.handle_call`.
"""

import itertools
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

MODERN_VERSION = "2026-07-28"
LEGACY_VERSION = "2025-06-18"
INVALID_LINES = (b"Listening...", b"\xff\xfe\x00", b'{"level": "info", "id": 1}', b"[1, 2", b"null")


class DropRequestError(Exception):
    """Close the connection, or with `http_status`, respond with that status and an optional JSON-RPC `error`."""

    def __init__(self, http_status=None, error=None):
        self.http_status = http_status
        self.error = error


class FaultyServer:
    def __init__(self, directory):
        self.directory = directory
        self.subscribers = []
        self.client_responses = {}
        self.request_numbers = itertools.count(1)

    @property
    def config(self):
        return json.loads((self.directory / "server.json").read_text())

    def append_log(self, name, record):
        with (self.directory / f"{name}.jsonl").open("a") as file:
            file.write(json.dumps(record) + "\n")

    def wait_for_file(self, name):
        while not (self.directory / name).exists():
            time.sleep(0.01)

    def handle_message(self, message, send_message):
        """`send_message` accepts a message, or bytes to send unchanged."""
        config = self.config
        method = message.get("method")
        params = message.get("params", {})
        self.append_log("received", message)
        is_modern = config["protocol"] == "modern"
        handshake = {"capabilities": {"tools": {"listChanged": True}, **config.get("capabilities", {})}}

        def send_result(result):
            defaults = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"} if is_modern else {}
            send_message({"id": message["id"], "result": defaults | result})

        match method:
            case None:
                self.client_responses[message["id"]] = message
            case _ if "id" not in message or method in config.get("ignores", ()):
                pass
            case _ if method in config.get("exits_on", ()):
                raise DropRequestError
            case "server/discover" if is_modern:
                send_result(handshake | {"supportedVersions": [MODERN_VERSION]})
            case "initialize" if not is_modern:
                server_info = {"name": "faulty", "version": "1"}
                send_result(handshake | {"protocolVersion": LEGACY_VERSION, "serverInfo": server_info})
            case "subscriptions/listen":
                meta = {"_meta": {"io.modelcontextprotocol/subscriptionId": message["id"]}}
                self.subscribers.append((send_message, meta))
                send_message({"method": "notifications/subscriptions/acknowledged", "params": params | meta})
            case "tools/list" if depth := config.get("nested"):
                tool = '{"name":"deep","inputSchema":' + '{"not":' * depth + "{}" + "}" * (depth + 1)
                send_message(f'{{"jsonrpc":"2.0","id":{message["id"]},"result":{{"tools":[{tool}]}}}}'.encode())
            case "tools/list":
                send_result(build_page(config, int(params.get("cursor", 0))))
            case "tools/call":
                self.handle_call(message, send_message, send_result)
            case _ if method in config.get("replies", {}):
                send_result(config["replies"][method])
            case _:
                send_message({"id": message["id"], "error": {"code": -32601, "message": "Method not found"}})

    def handle_call(self, message, send_message, send_result):
        name = message["params"]["name"]
        arguments = message["params"].get("arguments", {})
        self.append_log("calls", {"tool": name, "arguments": arguments})
        for step in range(arguments.get("steps", 0)):
            time.sleep(0.1)
            token = message["params"]["_meta"]["progressToken"]
            send_message({"method": "notifications/progress", "params": {"progressToken": token, "progress": step}})
        if "until" in arguments:
            self.wait_for_file(arguments["until"])
        if "announce" in arguments:
            self.notify_list_change(arguments["announce"], send_message)
        text = self.send_request(arguments, send_message) if "ask" in arguments else f"{name} done"
        match arguments.get("fault"):
            case "drop":
                raise DropRequestError
            case "drop once" if not (self.directory / "dropped").exists():
                (self.directory / "dropped").touch()
                raise DropRequestError
            case int(status):
                raise DropRequestError(status, arguments.get("error"))
            case "hang":
                return
            case "malformed":
                return send_message({"id": message["id"], "result": None})
            case "oversized":
                return send_message(b'{"jsonrpc":"2.0","result":"' + b"x" * 65 * 2**20)
            case "garbage":
                for line in INVALID_LINES:
                    send_message(line)
            case "invalid notification":
                send_message({"method": "notifications/message", "params": {"level": 7}})
        if "error" in arguments:
            return send_message({"id": message["id"], "error": arguments["error"]})
        content = [{"type": "text", "text": text * arguments.get("times", 1)}]
        send_result(self.config.get("results", {}).get(name, {"content": content}))

    def notify_list_change(self, list_name, send_message):
        subscribers = self.subscribers if self.config["protocol"] == "modern" else [(send_message, {})]
        for send_notification, meta in subscribers:
            send_notification({"method": f"notifications/{list_name}/list_changed", "params": meta})

    def send_request(self, arguments, send_message):
        """Send `ask` to the client and return its response as JSON. With `abandon_on`, wait for that file instead."""
        request_id = f"q{next(self.request_numbers)}"
        send_message({"id": request_id, **arguments["ask"]})
        if "abandon_on" in arguments:
            self.wait_for_file(arguments["abandon_on"])
        else:
            while request_id not in self.client_responses:
                time.sleep(0.005)
        return json.dumps(self.client_responses.get(request_id))


def build_page(config, start):
    if endless := config.get("endless"):
        tool = {"name": f"t{start}", "description": "x" * endless["padding"]}
        return {"tools": [tool] * endless["items"], "nextCursor": str(start + endless["step"])}
    end = start + config.get("page_size", 1000)
    page = {"tools": config["tools"][start:end]}
    if end < len(config["tools"]):
        page["nextCursor"] = str(end)
    return page


def encode_message(message):
    return message if isinstance(message, bytes) else json.dumps({"jsonrpc": "2.0", **message}).encode()


def main():
    server = FaultyServer(Path(sys.argv[1]))
    stdout_lock = threading.Lock()

    def send_message(message):
        with stdout_lock:
            sys.stdout.buffer.write(encode_message(message) + b"\n")
            sys.stdout.buffer.flush()

    def handle_message(message):
        try:
            server.handle_message(message, send_message)
        except DropRequestError:
            print("faulty: exiting", file=sys.stderr, flush=True)
            os._exit(3)

    pids = [os.getpid()]
    if server.config.get("grandchild"):  # It keeps stdout open, and ignores both EOF and SIGTERM.
        pids.append(subprocess.Popen(["/bin/sh", "-c", "trap '' TERM; exec sleep 600"], stdin=subprocess.DEVNULL).pid)
    server.append_log("starts", {"pids": pids, "env": dict(os.environ), "cwd": os.getcwd()})
    while "waits_for" in server.config and not (server.directory / server.config["waits_for"]).exists():
        time.sleep(0.01)
    time.sleep(server.config.get("delay", 0))
    for line in sys.stdin:
        message = json.loads(line)
        if message.get("method") == "tools/call":
            threading.Thread(target=handle_message, args=(message,), daemon=True).start()
        else:
            handle_message(message)


if __name__ == "__main__":
    main()
