"""Runs `FaultyServer` for a test on one transport: stdio, http, json (HTTP without streams) or sse."""

import itertools
import json
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import anyio

from support.faulty_server import DropRequestError, FaultyServer, encode_message
from support.project import Probe, define_tool, is_running, wait_until

CONNECTION_MODES = ["legacy-stdio", "modern-stdio", "legacy-http", "modern-http", "legacy-sse"]
TOOLS = [define_tool("read", read_only=True), define_tool("write")]


async def wait_until_async(condition):
    """Like `wait_until`, without blocking the event loop."""
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.01)


class Peer(Probe):
    def __init__(self, directory, connection_mode, **config):
        self.directory = directory
        self.port = 0
        self._http_server = None
        self.protocol, self.transport = connection_mode.split("-")
        directory.mkdir()
        self.write_config(**config)
        self.start_listening()

    def write_config(self, tools=TOOLS, **config):
        temp_path = self.directory / "server.json.tmp"
        temp_path.write_text(json.dumps({"protocol": self.protocol, "tools": tools, **config}))
        temp_path.replace(self.directory / "server.json")

    def build_entry(self, **settings):
        if self.transport != "stdio":
            return {"url": f"http://127.0.0.1:{self.port}/mcp", "trust": "trusted", **settings}
        args = ["-S", str(Path(__file__).with_name("faulty_server.py")), str(self.directory)]
        return {"command": sys.executable, "args": args, "trust": "trusted", **settings}

    def get_received_messages(self, method):
        return [message for message in self.read_log("received") if message.get("method") == method]

    @property
    def pids(self):
        return [pid for start in self.read_log("starts") for pid in start["pids"]]

    def start_listening(self):
        if self.transport != "stdio":
            self._http_server = _HttpServer(self)
            self.port = self._http_server.server_port
            threading.Thread(target=self._http_server.serve_forever, args=(0.005,), daemon=True).start()

    def stop_listening(self):
        if http := self._http_server:
            self._http_server = None
            http.shutdown()
            http.server_close()
            http.shutdown_event.set()
            for connection in http.connections:
                _shut_down_socket(connection)

    def restart(self):
        """Simulate a crash. An HTTP server listens again; a stdio server is restarted by the host."""
        self.stop_listening()
        for start in self.read_log("starts")[-1:]:
            pid = start["pids"][0]
            if is_running(pid):
                os.kill(pid, signal.SIGKILL)
                wait_until(lambda pid=pid: not is_running(pid))
        self.start_listening()


def _is_response(message):
    return isinstance(message, bytes) or "method" not in message


def _shut_down_socket(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class _HttpServer(ThreadingHTTPServer):
    request_queue_size = 64
    session_numbers = itertools.count(1)

    def __init__(self, peer):
        super().__init__(("127.0.0.1", peer.port), _Handler)
        self.peer = peer
        self.faulty_server = FaultyServer(peer.directory)
        self.sessions = {}
        self.connections = []
        self.shutdown_event = threading.Event()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.append(self.connection)
        with suppress(OSError):
            super().handle()

    def begin_response(self, status, content_type=None, session_id=None):
        self.send_response(status)
        for name, value in {"Content-Type": content_type, "Mcp-Session-Id": session_id, "Connection": "close"}.items():
            if value:
                self.send_header(name, value)
        self.end_headers()

    def send_event(self, message):
        self.wfile.write(b"data: " + encode_message(message) + b"\n\n")

    def do_GET(self):
        if self.server.peer.transport != "sse":
            return self.begin_response(405)
        post_path = f"/post/{next(self.server.session_numbers)}"
        self.server.sessions[post_path] = self
        self.begin_response(200, "text/event-stream")
        self.wfile.write(f"event: endpoint\ndata: {post_path}\n\n".encode())
        self.rfile.read()

    def do_DELETE(self):
        if "DELETE" in self.server.faulty_server.config.get("ignores", ()):
            self.server.shutdown_event.wait()
        self.begin_response(200)

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        server = self.server
        session_id = self.headers.get("mcp-session-id")
        server.faulty_server.append_log("headers", {name.lower(): value for name, value in self.headers.items()})
        if status := server.faulty_server.config.get("status"):
            return self.begin_response(status)
        if server.peer.transport == "sse":
            return self.handle_sse_post(message)
        if message.get("method") == "initialize":
            session_id = str(next(server.session_numbers))
            server.sessions[session_id] = self
        if session_id and session_id not in server.sessions:
            return self.begin_response(404)
        self.dispatch_message(message, session_id)

    def dispatch_message(self, message, session_id):
        uses_json = self.server.peer.transport == "json"
        sent_messages = []

        def send_message(outgoing_message):
            if not sent_messages:
                self.begin_response(200, "application/json" if uses_json else "text/event-stream", session_id)
            sent_messages.append(outgoing_message)
            if uses_json:
                self.wfile.write(encode_message(outgoing_message))
            else:
                self.send_event(outgoing_message)

        try:
            self.server.faulty_server.handle_message(message, send_message)
        except DropRequestError as error:
            if error.http_status:
                return self.send_http_error(message, error.http_status, error.error)
            return _shut_down_socket(self.connection)
        if "method" not in message or "id" not in message:
            self.begin_response(202)
        elif not any(map(_is_response, sent_messages)):
            self.rfile.read()  # Blocks until the client disconnects.
            self.server.faulty_server.append_log("abandoned", message)

    def send_http_error(self, request, status, error):
        self.begin_response(status, "application/json" if error else None)
        if error:
            self.wfile.write(encode_message({"id": request["id"], "error": error}))

    def handle_sse_post(self, message):
        stream = self.server.sessions.get(self.path)
        if not stream:
            return self.begin_response(405 if self.path == "/mcp" else 404)

        def handle_message():
            try:
                self.server.faulty_server.handle_message(message, stream.send_event)
            except DropRequestError, OSError:
                _shut_down_socket(stream.connection)

        fault = message.get("params", {}).get("arguments", {}).get("fault")
        if isinstance(fault, int):
            with suppress(DropRequestError):
                self.server.faulty_server.handle_message(message, stream.send_event)
            return self.begin_response(fault)
        threading.Thread(target=handle_message, daemon=True).start()
        self.begin_response(202)

    def log_message(self, *_):
        pass
