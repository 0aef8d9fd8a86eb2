import json
import os
import subprocess
import sys

import httpx2
import mcp
import pytest
from click.testing import CliRunner
from mcp.client.streamable_http import streamable_http_client

from doorkeep_servers import Options, build_server, preview_call
from doorkeep_servers.cli import main
from doorkeep_servers.credentials import MASK


def test_imports_are_lazy_and_build_does_not_configure_logging():
    code = """
import logging, pathlib, sys, doorkeep_servers.sandbox, doorkeep_servers.files.search
assert not {"mcp", "pydantic", "doorkeep"} & sys.modules.keys()
for name in ("files", "shell", "memory"):
    doorkeep_servers.build_server(name, doorkeep_servers.Options(pathlib.Path()))
assert not logging.root.handlers
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_invalid_root_or_server_name_raises_error(root):
    with pytest.raises(ValueError, match="files, shell, web, memory"):
        build_server("file", Options(root))
    with pytest.raises(ValueError, match="protected"):
        build_server("files", Options(root, protected=(root.parent,)))
    result = CliRunner().invoke(main, ["files", "--root", str(root / "typo")])
    assert result.exit_code == 2 and "typo is not a directory" in result.output


def test_preview_never_raises(root):
    assert preview_call("nothing", Options(root), "write_file", {}) is None
    assert preview_call("files", Options(root), "read_file", {"path": "a"}) is None
    assert "will fail" in preview_call("files", Options(root), "write_file", {"path": 1})


@pytest.mark.parametrize("name", ["files", "shell", "memory"])
async def test_schemas_are_compact_and_reject_extra_properties(create_server, name):
    for tool in (await create_server(name).list_tools()).values():
        text = json.dumps(tool.input_schema)
        assert tool.input_schema["additionalProperties"] is False
        assert "title" not in text and "null" not in text
        assert len(text + tool.description) < 400


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_stdio_transport_preserves_non_ascii_text(server_command, root, mode):
    (root / os.fsdecode(b"caf\xe9")).touch()
    parameters = mcp.StdioServerParameters(command=server_command[0], args=[*server_command[1:], "files"], cwd=root)
    async with mcp.Client(parameters, mode=mode) as client:
        await client.call_tool("write_file", {"path": "a.txt", "content": "größe"})
        assert (await client.call_tool("search_files", {"regex": "ö"})).content[0].text == "a.txt:1:größe"
        assert (await client.call_tool("list_files", {})).content[0].text == "a.txt\ncaf?"
        assert client.server_capabilities.resources is None


@pytest.mark.parametrize(
    ("name", "tool", "arguments"),
    [
        ("files", "read_file", {"path": ".git/config"}),
        ("files", "search_files", {"regex": "url", "path": ".git/config"}),
        ("shell", "run_command", {"command": "cat .git/config"}),
    ],
)
async def test_standalone_server_masks_credentials(server_command, root, create_file, home, name, tool, arguments):
    create_file(".git/config", "url = https://bob:hunter2@git.corp.io/a.git")
    argv = [*server_command[1:], name]
    env = {"DOORKEEP_HOME": str(home)}
    async with mcp.Client(mcp.StdioServerParameters(command=server_command[0], args=argv, cwd=root, env=env)) as client:
        result = await client.call_tool(tool, arguments)
    assert f"https://bob:{MASK}@git.corp.io/a.git" in result.content[0].text


async def test_http_transport_requires_bearer_token(server_command, monkeypatch):
    monkeypatch.delenv("DOORKEEP_TOKEN", raising=False)
    with subprocess.Popen([*server_command, "memory", "--http"], stderr=subprocess.PIPE, text=True) as server:
        try:
            url, token = (server.stderr.readline().split()[1] for _ in range(2))
            assert url.startswith("http://127.0.0.1:")
            async with httpx2.AsyncClient(trust_env=False, timeout=30) as http:
                for headers in ({}, {"Authorization": "Bearer wrong"}):
                    assert (await http.post(url, json={}, headers=headers)).status_code == 401
                http.headers["Authorization"] = f"Bearer {token}"
                assert (await http.post(url, json={}, headers={"Origin": "http://other.test"})).status_code == 403
                async with mcp.Client(streamable_http_client(url, http_client=http)) as client:
                    assert (await client.call_tool("remember", {"text": "a"})).content[0].text == "Saved as note 1."
        finally:
            server.terminate()


async def test_standalone_server_protects_state_directory(server_command, home):
    argv = [*server_command[1:], "files"]
    env = {"DOORKEEP_HOME": str(home)}
    async with mcp.Client(mcp.StdioServerParameters(command=server_command[0], args=argv, cwd=home, env=env)) as client:
        assert (await client.call_tool("write_file", {"path": "state/trust.db", "content": ""})).is_error
    assert not (home / "state").exists()
