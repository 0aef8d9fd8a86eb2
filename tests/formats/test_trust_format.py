"""Golden tests of grants, pins, consents and the server cache. Every digest was computed by release 0.1.0."""

import json
import os
import shlex
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from doorkeep import Answer
from doorkeep.config.launch import describe_launch
from doorkeep.config.settings import load_settings
from support.endpoint import call_reply

SAMPLE_DIRECTORY = Path(__file__).with_name("v1")
SERVERS = {
    "command": {"command": "./server.py", "args": ["-v"], "cwd": "/usr", "env": {"MODE": "a"}, "roots": ["/usr"]},
    "sandboxed": {"command": "server", "sandbox": {"network": True}},
    "remote": {"url": "https://mcp.example/mcp", "headers": {"X-Team": "a"}},
    "files": {"bundled": "files", "root": "/usr", "allow_secrets": True},
    "shell": {"bundled": "shell", "root": "/usr", "network": True},
    "web": {"bundled": "web", "allow_private": True},
    "memory": {"bundled": "memory", "database": "/srv/notes.db"},
}
IDENTITIES = {
    "command": "1e487974b34befd825e9ecc58214ddab1c6006202e68f98a364104876bad00d3",
    "sandboxed": "fe4ebaee62060d3d44d27c0985eafc72a81c96e7fde717dd8a83291d46218775",
    "remote": "fedc951d63296456fea4370f8e271cff3a7c5dbadc259dc6703d26a7cc791559",
    "files": "7677b1dff74ddc525a4683535da2682c10cb792f7127401ddadbb9ef39f1c46d",
    "shell": "2697008cea4268dcaab79f4afaf2c8c32ec1c89c18645718eb11d8ff3b2fb966",
    "web": "2a79f5c01b4d4dfc76fdb2a3c0a99d11e9bfecdcb15192fcdf1153ac65d51959",
    "memory": "610166416a12e363a75c3f1cbd3f1526920151b31edd55913ab4555ff444db03",
}
PROBE_IDENTITY = "a9dfcf20b62f9bd7ff199da5259d3a3fff0d4efaa5af6b328275e3bd1d970af9"
LISTING = (
    '{"tools": {"read": {"name": "read", "description": "A tool.", "inputSchema": {"type": "object"}, '
    '"annotations": {"readOnlyHint": true}}, "write": {"name": "write", "description": "A tool.", '
    '"inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": false}}}, "instructions": ""}'
)
GRANT = {
    "project": "/srv/example",
    "server": "probe",
    "identity": "i",
    "scope": "value",
    "label": "A label.",
    "tool": "write",
    "definition": "d",
    "when": {"path": {"equals": "a"}},
    "only": ["path"],
    "arguments": "a",
    "launch": "sample-server",
}


@pytest.fixture
def sample_server(project, monkeypatch):
    """The probe, as a command whose launch identity contains no temporary path."""
    entry = project.probe.build_entry()
    executable = project.config_path.with_name("sample-server")
    executable.write_text(f"#!/bin/sh\nexec {shlex.join([entry['command'], *entry['args']])}")
    executable.chmod(0o700)
    monkeypatch.setenv("PATH", str(executable.parent), prepend=os.pathsep)
    return {"probe": {"command": "sample-server"}}


def execute_sql(database_path, statement, *parameters):
    with closing(sqlite3.connect(database_path, autocommit=True)) as connection:
        return connection.execute(statement, parameters).fetchall()


def store_grant(home, grant):
    shutil.copytree(SAMPLE_DIRECTORY / "state", home / "state")
    execute_sql(home / "state/trust.db", "UPDATE grants SET granted = ?", json.dumps(grant))


def test_launch_identities_match_release():
    settings = load_settings({"servers": SERVERS}, Path("/usr"))
    assert {name: describe_launch(server, settings).identity for name, server in settings.servers.items()} == IDENTITIES


def test_consent_digest_matches_release(project, home, sample_server):
    shutil.copy(SAMPLE_DIRECTORY / "project.yaml", project.cwd / "doorkeep.yaml")
    assert project.run_command("trust", "--yes").returncode == 0
    expected = "cb4bf85d24bdfe0b6eaeaac0ba31b171072945d763a92bd22d1ebf9c2de0284d"
    assert execute_sql(home / "state/trust.db", "SELECT digest FROM consents") == [(expected,)]


def test_grant_id_and_json_output_match_release(project, home):
    store_grant(home, GRANT)
    assert project.run_command("grants", "--json").stdout == json.dumps([{"id": "0b2b2878", **GRANT}]) + "\n"


def test_grant_with_unknown_key_is_rejected(project, home):
    store_grant(home, GRANT | {"expires": 1})
    process = project.run_command("grants")
    assert process.returncode == 1
    assert "written by a newer doorkeep" in process.stderr


async def test_stored_grant_pin_and_server_cache_match_golden_json(project, home, sample_server):
    async def approve_tool(request):
        return Answer(True, "tool")

    project.configure(sample_server)
    project.add_replies(call_reply("probe__read"), "Done.")
    async with project.create_host(approver=approve_tool) as host:
        await host.run("Read it.")
    expected_grant = (
        f'{{"project": "{project.cwd}", "server": "probe", "identity": "{PROBE_IDENTITY}", "scope": "tool", '
        '"label": "probe.read, with any arguments", "tool": "read", '
        '"definition": "9055b9ab71dc810c06adc0c8621a1d79db544ab9a710ccd09e0fb24d0132b37e", '
        '"when": null, "only": null, "arguments": null, "launch": "sample-server"}'
    )
    expected_cache = f'{{"way": "legacy", "listing": {LISTING}, "has_resources": false}}'
    assert execute_sql(home / "state/trust.db", "SELECT granted FROM grants") == [(expected_grant,)]
    assert execute_sql(home / "state/trust.db", "SELECT * FROM pins") == [(PROBE_IDENTITY, LISTING)]
    assert execute_sql(home / "state/servers.db", "SELECT * FROM servers") == [(PROBE_IDENTITY, expected_cache)]


def test_lock_file_matches_golden_json(project):
    lock_path = project.cwd / "doorkeep.lock"
    project.configure(lock=str(lock_path))
    assert project.run_command("trust", "probe", "--yes", "--config", project.config_path).returncode == 0
    expected = {"servers": {"probe": json.loads(LISTING)}, "version": 1}
    assert lock_path.read_text() == json.dumps(expected, indent=2, sort_keys=True) + "\n"
