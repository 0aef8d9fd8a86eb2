import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import mcp
import pytest

from doorkeep_servers import Options, build_server, preview_call
from doorkeep_servers.sandbox import get_unavailable_reason


class BundledServer:
    """A bundled server, called through a real client."""

    def __init__(self, name, options):
        self.name = name
        self.options = options

    async def call_tool(self, tool, **arguments):
        return await self._call_and_check_status(tool, arguments, expects_error=False)

    async def call_failing_tool(self, tool, **arguments):
        return await self._call_and_check_status(tool, arguments, expects_error=True)

    async def list_tools(self):
        async with mcp.Client(build_server(self.name, self.options)) as client:
            return {tool.name: tool for tool in (await client.list_tools()).tools}

    def preview_call(self, tool, **arguments):
        return preview_call(self.name, self.options, tool, arguments)

    async def _call_and_check_status(self, tool, arguments, expects_error):
        async with mcp.Client(build_server(self.name, self.options)) as client:
            result = await client.call_tool(tool, arguments)
        [block] = result.content
        assert result.is_error == expects_error, block.text
        assert result.structured_content is None
        return block.text


@pytest.fixture
def root(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def outside_file(tmp_path):
    (tmp_path / "outside.txt").write_text("private text")
    return tmp_path / "outside.txt"


@pytest.fixture
def create_file(root):
    def create_file(name, content=""):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return root / name

    return create_file


@pytest.fixture
def create_server(root):
    return lambda name, **options: BundledServer(name, Options(root, **options))


@pytest.fixture
def files(create_server):
    return create_server("files")


@pytest.fixture
def server_command():
    return [sys.executable, "-c", "from doorkeep_servers.cli import main; main()"]


@pytest.fixture
def bubblewrap():
    if reason := get_unavailable_reason():
        pytest.skip(reason)


@pytest.fixture
def http_server():
    """A loopback server. `pages` maps a path to (status, headers, body), and `requests` records (host, path)."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append((self.headers["Host"], self.path))
            status, headers, body = server.pages.get(self.path, (404, {}, b""))
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.pages = {"/": (200, {}, b"hello")}
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        yield server
        server.shutdown()
