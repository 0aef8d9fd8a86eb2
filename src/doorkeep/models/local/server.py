"""The child job that runs the llama.cpp server."""

import json
from contextlib import closing
from http.client import HTTPConnection
from typing import Any

import xllamacpp

from doorkeep.models.local.child import Notify

_running_servers: list[object] = []  # A server stops when it is garbage-collected.


def run_job(job: dict[str, Any], notify: Notify) -> tuple[str, int]:
    """Load the model, and return the server's address and context window."""
    params = xllamacpp.CommonParams()
    params.model.path = job["path"]
    params.chat_template = job["template"]  # If empty, the GGUF file's template is used.
    params.use_jinja = True
    params.enable_reasoning = 0
    params.n_ctx = job["context_window"]
    params.n_parallel = 1
    params.cache_ram_mib = 1024  # The prompt cache for other conversations. The default is 8 GB.
    params.hostnames = ["127.0.0.1"]
    params.port = 0
    params.api_keys = [job["api_key"]]
    params.ui = False
    params.endpoint_slots = False
    params.verbosity = 2  # Warnings and errors. Level 3 logs the last characters of the API key.
    server = xllamacpp.Server(params)
    _running_servers.append(server)

    # llama.cpp limits the context window to the length that the model was trained with.
    with closing(HTTPConnection(server.listening_address.removeprefix("http://"))) as connection:
        connection.request("GET", "/props", headers={"Authorization": f"Bearer {job['api_key']}"})
        context_window = json.load(connection.getresponse())["default_generation_settings"]["n_ctx"]
    return server.listening_address, min(context_window, job["context_window"])
