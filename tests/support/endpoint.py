"""A mock model endpoint on loopback. It returns a list of replies, in the API that the request path selects.

    with Endpoint([call_reply("files__read_file", {"path": "a"}), text_reply("Done.")]) as endpoint:
        ...  # endpoint.url, endpoint.requests, endpoint.headers

A reply is a string, the result of a `*_reply` function, or a function that maps the request body to one of those.
A function passed instead of the list handles every request.
"""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.streams import EVENTS, Call, Turn, encode_events


@dataclass
class RawResponse:
    """Sends `chunks` verbatim. `termination` is "end" (the response), "drop" (the connection) or "hang"."""

    chunks: object  # Any iterable of bytes.
    status: int = 200
    headers: dict = field(default_factory=lambda: {"Content-Type": "text/event-stream"})
    termination: str = "end"


@dataclass
class IncompleteReply:
    turn: Turn
    termination: str


def text_reply(text, **options):
    """Options: thinking="...", finish="length", usage=(input, output) or a dict or None, delay=seconds."""
    return Turn(text, **options)


def call_reply(name, arguments=None, *, id=None, extra=None, **options):
    """Build a reply with one call. String `arguments` are sent verbatim. `options` are fields of `Turn`."""
    return Turn(calls=(Call(name, arguments, id, extra),), **options)


def multi_call_reply(*call_specs, **options):
    """Build a reply with several calls. Each spec is a `call_reply` result or a (name, arguments) tuple."""
    calls = [spec.calls[0] if isinstance(spec, Turn) else Call(*spec) for spec in call_specs]
    return Turn(calls=tuple(calls), **options)


def error_reply(status, message="Something went wrong", headers=None):
    """Build an HTTP error response. A `message` that is not a string is used as the entire body."""
    body = {"error": {"message": message}} if isinstance(message, str) else message
    return RawResponse([json.dumps(body).encode()], status, {"Content-Type": "application/json", **(headers or {})})


def truncated_reply(reply="This reply never", *, clean=False):
    """Omit the terminal events of `reply` and drop the connection, or end the response normally if `clean`."""
    return IncompleteReply(_normalize_reply(reply), "end" if clean else "drop")


def stalled_reply(reply=""):
    """Omit the terminal events of `reply` and block until the endpoint closes."""
    return IncompleteReply(_normalize_reply(reply), "hang")


def _normalize_reply(reply):
    return text_reply(reply) if isinstance(reply, str) else reply


class Endpoint:
    def __init__(self, replies=()):
        self.replies = replies if callable(replies) else list(replies)
        self.requests = []  # The parsed request bodies.
        self.bodies = []  # The raw request bodies.
        self.headers = []  # Each request's headers, with lower-case names.
        self.paths = []
        self.connections = 0
        self.closing = threading.Event()
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.endpoint = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    def build_response(self, path, headers, body):
        request = json.loads(body)
        with self._lock:
            request_index = len(self.requests)
            self.bodies.append(body)
            self.headers.append(headers)
            self.paths.append(path)
            self.requests.append(request)
        reply = self._select_reply(request_index, request)
        if isinstance(reply, RawResponse):
            return reply
        turn = reply.turn if isinstance(reply, IncompleteReply) else reply
        self.closing.wait(turn.delay)
        api = path.partition("?")[0].rpartition("/")[2].replace("completions", "chat")
        call_ids = [
            f"call_{request_index + 1}_{call_number}" if call.id is None else call.id
            for call_number, call in enumerate(turn.calls, 1)
        ]
        events = list(EVENTS[api](turn, call_ids))
        if isinstance(reply, IncompleteReply):
            terminal_event_count = {"chat": 3 if turn.usage else 2, "messages": 2, "responses": 1}[api]
            return RawResponse(encode_events(*events[:-terminal_event_count]), termination=reply.termination)
        return RawResponse(encode_events(*events))

    def _select_reply(self, request_index, request):
        if callable(self.replies):
            reply = self.replies
        elif request_index < len(self.replies):
            reply = self.replies[request_index]
        else:
            reply = error_reply(400, f"The test endpoint has no reply {request_index + 1}")
        if callable(reply):
            reply = reply(request)
        return _normalize_reply(reply)


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.endpoint.connections += 1
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        endpoint = self.server.endpoint
        headers = {name.lower(): value for name, value in self.headers.items()}
        reply = endpoint.build_response(self.path, headers, self.rfile.read(int(headers["content-length"])))
        self.send_response(reply.status)
        for name, value in {**reply.headers, "Transfer-Encoding": "chunked"}.items():
            self.send_header(name, value)
        self.end_headers()
        for chunk in filter(None, reply.chunks):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        if reply.termination == "end":
            self.wfile.write(b"0\r\n\r\n")
            return
        if reply.termination == "hang":
            endpoint.closing.wait()
        self.close_connection = True

    def log_message(self, *_):
        pass
