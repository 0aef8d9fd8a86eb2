"""An MCP server that requires OAuth and its authorization server on one loopback port, and a file-backed keychain."""

import base64
import hashlib
import json
import os
import queue
import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

from keyring.backend import KeyringBackend
from keyring.errors import KeyringLocked

from support.project import define_tool


class Keychain(KeyringBackend):
    """Stores passwords in the file TEST_KEYCHAIN. A sibling file named `locked` or `unresponsive` sets that state."""

    priority = 1

    def _read_passwords(self):
        self._path = Path(os.environ["TEST_KEYCHAIN"])
        if self._path.with_name("unresponsive").exists():
            threading.Event().wait()
        if self._path.with_name("locked").exists():
            raise KeyringLocked
        return json.loads(self._path.read_text()) if self._path.exists() else {}

    def get_password(self, service, username):
        return self._read_passwords().get(username)

    def set_password(self, service, username, password):
        content = self._read_passwords() | {username: password}
        self._path.write_text(json.dumps(content))

    def delete_password(self, service, username):
        content = {name: value for name, value in self._read_passwords().items() if name != username}
        self._path.write_text(json.dumps(content))


class OAuthServer(ThreadingHTTPServer):
    """`echo` returns the caller's token, and `write` needs the scope of that name. Refresh tokens are single-use."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.issuer = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.issuer}/mcp"
        self.metadata = {}  # Overrides for the authorization server's metadata.
        self.clients = {"registered": "registered-secret", "public": None}
        self.access_tokens = {}
        self.refresh_tokens = {}
        self.codes = {}
        self.issued_tokens = []
        self.grant_types = []
        self.authorizations = []
        self.authorization_headers = []
        self.calls = []
        self.token_lifetime = 3600
        self.denies_authorization = False
        self.is_unavailable = False
        self.on_unauthorized = lambda: None
        self.streams = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        for stream in self.streams:
            stream.put(None)
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # The client has disconnected.


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_json(self, status, body=None, headers=()):
        content = b"" if body is None else json.dumps(body).encode()
        self.send_response(status)
        default_headers = {"Content-Type": "application/json", "Content-Length": len(content)}
        for name, value in (default_headers | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def do_GET(self):
        server = self.server
        _, _, path, query, _ = urlsplit(self.path)
        if resource := path.partition("/.well-known/oauth-protected-resource")[2]:
            metadata = {"authorization_servers": [server.issuer], "scopes_supported": ["read"]}
            self.send_json(200, {"resource": server.issuer + resource, **metadata})
        elif path == "/.well-known/oauth-authorization-server":
            paths = {"authorization": "authorize", "token": "token", "registration": "register", "revocation": "revoke"}
            endpoints = {f"{name}_endpoint": f"{server.issuer}/{path}" for name, path in paths.items()}
            metadata = {"issuer": server.issuer, "code_challenge_methods_supported": ["S256"]}
            metadata["token_endpoint_auth_methods_supported"] = ["none", "client_secret_post"]
            self.send_json(200, metadata | endpoints | server.metadata)
        elif path.startswith("/authorize"):
            authorization_request = dict(parse_qsl(query))
            code = secrets.token_hex(8)
            server.authorizations.append(authorization_request)
            server.codes[code] = authorization_request
            response = {"state": authorization_request["state"]} | (
                {"error": "access_denied"} if server.denies_authorization else {"code": code}
            )
            self.send_json(302, headers={"Location": f"{authorization_request['redirect_uri']}?{urlencode(response)}"})
        elif path != "/sse":
            self.send_json(405)
        elif self.authorize_request("read"):
            stream = queue.Queue()
            server.streams.append(stream)
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
            self.wfile.write(b"event: endpoint\ndata: /messages\n\n")
            while message := stream.get():
                self.wfile.write(f"event: message\ndata: {json.dumps(message)}\n\n".encode())

    def do_POST(self):
        server = self.server
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        if self.path == "/register":
            client_id = secrets.token_hex(4)
            server.clients[client_id] = None
            self.send_json(201, json.loads(body) | {"client_id": client_id, "token_endpoint_auth_method": "none"})
        elif self.path == "/token":
            self.send_json(*self.issue_tokens(dict(parse_qsl(body))))
        elif self.path == "/revoke":
            for tokens in (server.access_tokens, server.refresh_tokens):
                tokens.pop(dict(parse_qsl(body))["token"], None)
            self.send_json(200)
        else:
            self.handle_mcp_request(json.loads(body))

    def issue_tokens(self, form):
        server = self.server
        server.grant_types.append(form["grant_type"])
        if server.is_unavailable:
            return 503, None
        if server.clients.get(form.get("client_id"), "unknown") != form.get("client_secret"):
            return 401, {"error": "invalid_client"}
        if form["grant_type"] == "authorization_code":
            authorization_request = server.codes.pop(form["code"])
            code_challenge = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest()).rstrip(
                b"="
            )
            scope = (
                authorization_request["scope"]
                if code_challenge.decode() == authorization_request["code_challenge"]
                else None
            )
        elif "refresh_token" in form:
            scope = server.refresh_tokens.pop(form["refresh_token"], None)
        else:
            scope = form["scope"]
        if not scope:
            return 400, {"error": "invalid_grant"}
        access_token = f"access-{secrets.token_hex(8)}"
        refresh_token = f"refresh-{secrets.token_hex(8)}"
        server.access_tokens[access_token] = scope
        server.refresh_tokens[refresh_token] = scope
        server.issued_tokens += [access_token, refresh_token]
        tokens = {"access_token": access_token, "refresh_token": refresh_token, "token_type": "Bearer"}
        return 200, tokens | {"expires_in": server.token_lifetime, "scope": scope}

    def authorize_request(self, scope):
        self.server.authorization_headers.append(self.headers["Authorization"])
        granted_scopes = self.server.access_tokens.get(self.headers.get("Authorization", "").removeprefix("Bearer "))
        if granted_scopes is None:
            self.server.on_unauthorized()
            self.send_json(401, headers={"WWW-Authenticate": "Bearer"})
        elif scope not in granted_scopes.split():
            self.send_json(403, headers={"WWW-Authenticate": f'Bearer error="insufficient_scope", scope="{scope}"'})
        return scope in (granted_scopes or "").split()

    def handle_mcp_request(self, request):
        tool = request.get("params", {}).get("name")
        if not self.authorize_request("write" if tool == "write" else "read"):
            return
        match request["method"]:
            case "initialize":
                handshake = {"protocolVersion": "2025-11-25", "serverInfo": {"name": "oauth", "version": "1"}}
                response = {"result": handshake | {"capabilities": {"tools": {}}}}
            case "tools/list":
                response = {"result": {"tools": [define_tool("echo", read_only=True), define_tool("write")]}}
            case "tools/call":
                self.server.calls.append(tool)
                response = {"result": {"content": [{"type": "text", "text": f"got {self.headers['Authorization']}"}]}}
            case _:
                response = {"error": {"code": -32601, "message": "Method not found"}}
        if "id" not in request:
            return self.send_json(202)
        message = {"jsonrpc": "2.0", "id": request["id"], **response}
        if self.path == "/messages":
            self.server.streams[-1].put(message)
            return self.send_json(202)
        self.send_json(200, message)
