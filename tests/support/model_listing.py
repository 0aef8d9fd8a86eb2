"""A mock of Ollama's API and of an OpenAI-compatible endpoint's model list."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class ModelListHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.authorization_headers.append(self.headers["Authorization"])
        responses = {
            "/api/tags": {"models": [{"name": "embedder:1"}, {"name": "caller:8b"}]},
            "/api/ps": {"models": [{"name": name, "context_length": 8192} for name in self.server.loaded_models]},
            "/v1/models": {"data": [{"id": "plain", "supported_parameters": []}, {"id": "big", "max_model_len": 9000}]},
        }
        self.send_json(responses[self.path])

    def do_POST(self):
        request_body = self.rfile.read(int(self.headers["Content-Length"]))
        model = json.loads(request_body)["model"]
        if self.path == "/api/generate":
            self.server.loaded_models.append(model)
        capabilities = ["tools"] if model == "caller:8b" else []
        self.send_json({"capabilities": capabilities, "model_info": {"x.context_length": 10**6}})

    def send_json(self, response_body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(response_body if self.server.is_ollama else "something else").encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def listing_server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), ModelListHandler) as server:
        server.loaded_models = []
        server.authorization_headers = []
        server.is_ollama = True
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()
