"""What a release stored opens in every later one. Never edit a sample: add a directory for a new version."""

import json
import os
import shutil
import sqlite3
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from doorkeep import DoorkeepError, Host
from doorkeep.config.layer import build_layer
from doorkeep.config.reading import parse_document
from doorkeep.config.settings import load_settings
from doorkeep.tools.mcp.oauth import OAuthLogin
from doorkeep.trust.consent import has_consent
from doorkeep.trust.store import TrustStore
from support.decisions import get_changes
from support.endpoint import call_reply

ENTRY_TYPES = "setup tasked noted replied spent decided answered finished loaded compacted ended"


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*")), ids=lambda directory: directory.name)
def sample(request, project, home, monkeypatch):
    """In the test's home, with the server that it was written with on PATH."""
    shutil.copytree(request.param, home, dirs_exist_ok=True)
    entry = project.probe.build_entry()
    (server := project.directory / "sample-server").write_text(
        f"#!/bin/sh\nexec {entry['command']} {' '.join(entry['args'])}"
    )
    server.chmod(0o700)
    monkeypatch.setenv("PATH", str(project.directory), prepend=os.pathsep)
    project.configure({"probe": {"command": "sample-server"}, "notes": {"bundled": "memory"}})
    return json.loads((home / "about.json").read_text())


async def test_stored_session_loads_completely_and_resumes(project, sample):
    project.add_replies(call_reply("read_result", {"call": "first", "offset": 990}), "Done.")
    async with project.create_host(model="main") as host:
        assert [(summary.session, summary.status, summary.title) for summary in await host.sessions()] == [
            ("sample", "paused", "Read it.")
        ]
        assert {entry.type for entry in await host.transcript("sample")} == set(ENTRY_TYPES.split())
        assert (await host.deny("sample", "second")).output == "Done."
    assert "Read it." in str(project.endpoint.requests[0]) and "A summary." in str(project.endpoint.requests[0])
    assert "plum plum \n[end]" in project.get_tool_results()[-1]


async def test_stored_pins_still_apply(project, sample):
    async with project.create_host() as host:
        await host.tools()
        assert get_changes(host) == {}
    project.probe.write_config([{"name": "read"}])
    with pytest.raises(DoorkeepError, match=r"read \(changed\)"):
        await project.run()


async def test_stored_grant_and_consent_still_apply(project, sample, home):
    cwd = Path(sample["cwd"])
    layer = build_layer(parse_document((home / "project.yaml").read_text(), cwd / "doorkeep.yaml"), is_project=True)
    with closing(TrustStore(home / "state")) as store:
        assert has_consent(layer, store)
    project.configure({"probe": {"command": "sample-server", "start": "lazy"}})
    async with Host(replace(load_settings(project.config_path), cwd=cwd)) as host:
        assert [(await host.explain(f"probe.{tool}")).verdict for tool in ("read", "write")] == ["allow", "ask"]
    assert project.probe.read_log("starts") == []  # Its tool list came from the server cache.


async def test_stored_lock_file_notes_and_login_load(project, sample, home, monkeypatch):
    servers = {"probe": {"command": "sample-server"}, "notes": {"bundled": "memory"}}
    async with Host.from_config({"lock": str(home / "doorkeep.lock"), "servers": servers}) as host:
        assert "The gate code is plum." in (await host.call("notes.recall", {"query": "gate"})).text
        assert get_changes(host) == {}
    settings = load_settings({"servers": {"wiki": {"url": sample["login_url"]}}})
    monkeypatch.setattr(time, "time", lambda: sample["written_at"])
    auth = await OAuthLogin("wiki", settings.servers["wiki"], settings.secrets).get_auth()
    assert (await auth.get_tokens()).access_token


@pytest.mark.parametrize("name", ["sessions.db", "trust.db", "servers.db"])
def test_newer_format_version_is_rejected_unmodified(project, sample, home, name):
    with closing(sqlite3.connect(file := home / "state" / name)) as database:
        database.execute("PRAGMA user_version = 999")
    before = file.read_bytes()
    process = project.run_command("run", "Go.", "--config", project.config_path)
    assert (process.returncode, "newer doorkeep" in process.stderr, file.read_bytes()) == (1, True, before)
