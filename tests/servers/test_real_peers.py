"""Public servers inside the sandbox, and the TypeScript SDK's client against the bundled servers."""

import json
import shutil
import subprocess
from pathlib import Path

import mcp
import pytest

from doorkeep_servers.processes import get_safe_environment
from doorkeep_servers.sandbox import confine_command
from support.public_servers import RESOLUTION_CUTOFF

pytestmark = pytest.mark.real_servers

FILESYSTEM_PACKAGE = "@modelcontextprotocol/server-filesystem@2026.8.31"
GIT_PACKAGE_ARGUMENTS = ["--with", "gitpython==3.2.1", "mcp-server-git==2026.10.19"]  # GitPython 3.3 requires git 2.52.


@pytest.fixture
def connect_sandboxed(bubblewrap, root):
    def connect_sandboxed(command, *, read=(), write=(), network=False):
        env = get_safe_environment() | RESOLUTION_CUTOFF
        argv, env = confine_command(command, cwd=root, env=env, read=read, write=write, network=network)
        return mcp.Client(mcp.StdioServerParameters(command=argv[0], args=argv[1:], env=env), mode="legacy")

    return connect_sandboxed


@pytest.mark.parametrize(
    ("command", "network"),
    [
        (["mcp-server-filesystem"], False),
        (["npx", "-y", FILESYSTEM_PACKAGE], False),
        (["npx", "-y", FILESYSTEM_PACKAGE], True),
    ],
)
async def test_filesystem_server_is_confined_to_listed_paths(
    connect_sandboxed, create_file, root, tmp_path, outside_file, command, network
):
    source = create_file("in/a.txt", "text")
    output_directory = create_file("out/keep").parent
    # The server itself allows the whole test directory, so only the sandbox can deny access.
    async with connect_sandboxed(
        [*command, str(tmp_path)], read=[source.parent], write=[output_directory], network=network
    ) as client:
        assert (await client.call_tool("read_text_file", {"path": str(source)})).content[0].text == "text"
        assert "ENOENT" in (await client.call_tool("read_text_file", {"path": str(outside_file)})).content[0].text
        for path in (output_directory / "new", source, outside_file, root / "new"):
            await client.call_tool("write_file", {"path": str(path), "content": "changed"})
    assert (output_directory / "new").read_text() == "changed"
    assert (source.read_text(), outside_file.read_text()) == ("text", "private text")
    assert not (root / "new").exists()


@pytest.mark.parametrize(
    ("command", "network"),
    [(["mcp-server-git"], False), (["uvx", *GIT_PACKAGE_ARGUMENTS], False), (["uvx", *GIT_PACKAGE_ARGUMENTS], True)],
)
async def test_git_server_is_confined_to_one_repository(
    connect_sandboxed, create_file, root, tmp_path, command, network
):
    create_file("a.txt")
    for directory in (root, tmp_path / "other"):
        subprocess.run(["git", "init", "-q", directory], check=True)
    async with connect_sandboxed(command, write=[root], network=network) as client:
        assert not (await client.call_tool("git_add", {"repo_path": str(root), "files": ["a.txt"]})).is_error
        assert (await client.call_tool("git_status", {"repo_path": str(tmp_path / "other")})).is_error
    assert subprocess.check_output(["git", "ls-files"], cwd=root) == b"a.txt\n"


@pytest.mark.parametrize("network", [False, True])
async def test_server_connection_requires_network_option(connect_sandboxed, http_server, network):
    async with connect_sandboxed(["mcp-server-everything"], network=network) as client:
        result = await client.call_tool("gzip-file-as-resource", {"data": http_server.url})
    assert (not result.is_error, bool(http_server.requests)) == (network, network), result


CLIENT_SCRIPT = """
const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { StdioClientTransport } = require("@modelcontextprotocol/sdk/client/stdio.js");
const [[command, ...args], call] = JSON.parse(process.argv[1]);
(async () => {
  const client = new Client({ name: "test", version: "1" });
  await client.connect(new StdioClientTransport({ command, args }));
  console.log(JSON.stringify([(await client.listTools()).tools, await client.callTool(call)]));
  await client.close();
})();
"""


@pytest.mark.parametrize("name", ["files", "shell", "web", "memory"])
def test_typescript_client_lists_and_calls_tools(server_command, create_file, root, http_server, name):
    create_file("a.txt", "hello")
    tool, arguments, expected = {
        "files": ("read_file", {"path": "a.txt"}, "1\thello"),
        "shell": ("run_command", {"command": "cat a.txt"}, "hello"),
        "web": ("fetch", {"url": http_server.url}, "hello"),
        "memory": ("remember", {"text": "hello"}, "Saved as note 1."),
    }[name]
    command = [*server_command, name, "--allow-private", "--database", "notes.db"]
    client_input = json.dumps([command, {"name": tool, "arguments": arguments}])
    env = get_safe_environment() | {"NODE_PATH": str(Path(shutil.which("mcp-server-filesystem")).parents[1])}
    tools, result = json.loads(
        subprocess.check_output(["node", "-e", CLIENT_SCRIPT, client_input], cwd=root, env=env, timeout=60)
    )
    assert tool in [definition["name"] for definition in tools]
    assert result["content"] == [{"type": "text", "text": expected}]
