import json
import os
import socket
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

import anyio
import httpx2
import keyring
import keyring.backends.fail
import keyring.backends.null
import pytest

from doorkeep.config.secrets import MASK
from doorkeep.config.settings import load_settings
from doorkeep.errors import ServerError, StoreError, UsageError
from doorkeep.tools.mcp import credential_store
from doorkeep.tools.mcp.oauth import OAuthLogin
from support.endpoint import Endpoint, call_reply, text_reply
from support.oauth_server import Keychain, OAuthServer
from support.project import COMMAND, wait_until
from support.screen import PseudoTerminal

LOGIN_COMMAND = "doorkeep servers login wiki"


@pytest.fixture(autouse=True)
def keychain_path(tmp_path, monkeypatch):
    """Replace the system keychain with a file, in this process and in child processes."""
    monkeypatch.setenv("TEST_KEYCHAIN", str(tmp_path / "keychain.json"))
    monkeypatch.setenv("PYTHON_KEYRING_BACKEND", "support.oauth_server.Keychain")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.setattr(keyring.core, "_keyring_backend", Keychain())
    return tmp_path / "keychain.json"


@pytest.fixture(autouse=True)
def opened_url_path(tmp_path, monkeypatch):
    """The file to which the fake browser writes the URL that it receives."""
    program = tmp_path / "browser"
    program.write_text('#!/bin/sh\necho "$@" > "$0.new" && mv "$0.new" "$0.opened"\n')
    program.chmod(0o700)
    monkeypatch.setenv("BROWSER", str(program))
    return tmp_path / "browser.opened"


@pytest.fixture
def oauth_server(project):
    with OAuthServer() as oauth_server:
        oauth_server.configure = lambda **entry: project.configure(
            {"wiki": {"url": oauth_server.url, "trust": "trusted", **entry}}
        )
        oauth_server.configure()
        yield oauth_server


async def open_url(url):
    async with httpx2.AsyncClient(follow_redirects=True, trust_env=False) as client:
        await client.get(url)


def create_login(project):
    settings = load_settings(project.config_path)
    return OAuthLogin("wiki", settings.servers["wiki"], settings.secrets)


async def log_in(project, **options):
    await create_login(project).log_in(open_url, **options)


async def call_tool(project, tool="echo"):
    """Call `tool` from a new host. Return the result's text, or the message of a `ServerError`."""
    try:
        async with project.create_host() as host:
            return (await host.call(f"wiki.{tool}")).text
    except ServerError as error:
        return str(error)


def read_stored_bytes(home):
    return b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())


def test_login_opens_browser_and_logout_revokes_tokens(project, oauth_server, opened_url_path, keychain_path, home):
    anonymous_call = project.run_command("call", "wiki.echo", "--config", project.config_path)
    assert anonymous_call.returncode == 1 and LOGIN_COMMAND in anonymous_call.stderr
    assert not opened_url_path.exists() and not keychain_path.exists()

    with PseudoTerminal("servers", "login", "wiki", "--config", project.config_path, cwd=project.cwd) as terminal:
        terminal.wait_for_output(f"{oauth_server.issuer}/authorize")
        wait_until(opened_url_path.exists)
        assert oauth_server.issuer not in opened_url_path.read_text()
        anyio.run(open_url, opened_url_path.read_text().strip())
        terminal.wait_for_output("Logged in to wiki. The tokens are encrypted")
        assert terminal.wait_for_exit() == 0
    assert anyio.run(call_tool, project) == f"got Bearer {MASK}"
    assert not any(
        token.encode() in read_stored_bytes(home) or token in terminal.text for token in oauth_server.issued_tokens
    )
    assert {stat.S_IMODE(path.stat().st_mode) for path in (home / "state").glob("logins/**/*")} == {0o600, 0o700}

    assert "are revoked" in project.run_command("servers", "logout", "wiki", "--config", project.config_path).stdout
    assert not oauth_server.refresh_tokens and json.loads(keychain_path.read_text()) == {}
    assert LOGIN_COMMAND in anyio.run(call_tool, project)


def test_login_without_browser_accepts_pasted_redirect_url(project, oauth_server, opened_url_path):
    with PseudoTerminal(
        "servers", "login", "wiki", "--no-browser", "--config", project.config_path, cwd=project.cwd
    ) as terminal:
        redirect_url = httpx2.get(terminal.wait_for_output(r"(http://\S+/authorize\S+)\n")[1], trust_env=False).headers[
            "location"
        ]
        for invalid_input in ("", "what? \x01[", redirect_url.replace("state=", "state=x")):
            terminal.wait_for_output("paste the address here:")
            terminal.send_keys(invalid_input + "\n")
            terminal.wait_for_output("That is not the redirect URL")
        terminal.wait_for_output("paste the address here:")
        terminal.send_keys(redirect_url.removeprefix("http://") + "\n")
        assert terminal.wait_for_exit() == 0
    assert not opened_url_path.exists()
    assert anyio.run(call_tool, project).startswith("got")


def test_interrupted_login_stores_nothing(project, oauth_server, keychain_path, home):
    with PseudoTerminal(
        "servers", "login", "wiki", "--no-browser", "--config", project.config_path, cwd=project.cwd
    ) as terminal:
        terminal.wait_for_output("paste the address here:")
        terminal.send_keys("\x03")
        assert terminal.wait_for_exit() == 130
    assert not list((home / "state/logins").iterdir()) and json.loads(keychain_path.read_text()) == {}


def test_login_requires_project_consent(project, oauth_server):
    project.config_path.rename(project.cwd / "doorkeep.yaml")
    process = project.run_command("servers", "login", "wiki")
    assert process.returncode == 2 and "doorkeep trust" in process.stderr
    assert not oauth_server.authorization_headers


async def test_denied_login_keeps_previous_tokens(project, oauth_server):
    await log_in(project)
    oauth_server.denies_authorization = True
    with pytest.raises(ServerError, match="access_denied"):
        await log_in(project)
    assert (await call_tool(project)).startswith("got")


@pytest.mark.parametrize(
    "endpoint", ["file:///tmp/page", "javascript:alert(1)", "http://127.0.0.1$(id)/a", "http://127.0.0.1/\x1b[2J"]
)
async def test_non_http_authorization_url_is_rejected(project, oauth_server, endpoint):
    oauth_server.metadata["authorization_endpoint"] = endpoint
    with pytest.raises(ServerError, match="http or https"):
        await create_login(project).log_in(pytest.fail)


async def test_shell_characters_in_authorization_url_are_encoded(project, oauth_server):
    oauth_server.metadata["authorization_endpoint"] = f"{oauth_server.issuer}/authorize/$(id);`id`|'\""
    authorization_urls = []

    async def record_and_open_url(start_url):
        async with httpx2.AsyncClient(trust_env=False) as client:
            authorization_urls.append((await client.get(start_url)).headers["location"])
        await open_url(start_url)

    await create_login(project).log_in(record_and_open_url)
    assert not set(authorization_urls[0]) & set("$();`|'\"")


@pytest.mark.parametrize("path", ["/mcp", "/sse"])
async def test_concurrent_calls_share_one_refresh_and_new_token_is_masked(project, oauth_server, path):
    oauth_server.configure(url=oauth_server.issuer + path, transport="sse" if path == "/sse" else "http")
    assert LOGIN_COMMAND in await call_tool(project)
    await log_in(project)
    async with project.create_host() as host:
        await host.tools()
        oauth_server.access_tokens.clear()
        async with anyio.create_task_group() as calls:
            for _ in range(5):
                calls.start_soon(host.call, "wiki.echo")
        project.add_replies(call_reply("wiki__echo"), text_reply("Done."))
        assert (await host.run("Go.")).status == "done"
        assert all(host.settings.secrets.mask_text(token) == MASK for token in oauth_server.issued_tokens)
    assert oauth_server.grant_types == ["authorization_code", "refresh_token"] and len(oauth_server.calls) == 6
    assert f"got Bearer {MASK}" in project.get_tool_results()[0]


async def test_two_processes_share_one_refresh(project, oauth_server):
    await log_in(project)
    oauth_server.access_tokens.clear()
    oauth_server.on_unauthorized = threading.Barrier(2, timeout=60).wait
    argv = [*COMMAND, "call", "wiki.echo", "--config", project.config_path]
    processes = [subprocess.Popen(argv), subprocess.Popen(argv)]
    assert [process.wait(90) for process in processes] == [0, 0]
    assert oauth_server.grant_types == ["authorization_code", "refresh_token"]


async def test_expired_token_is_not_sent(project, oauth_server, monkeypatch):
    await log_in(project)
    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + oauth_server.token_lifetime)
    assert (await call_tool(project)).startswith("got")
    assert f"Bearer {oauth_server.issued_tokens[0]}" not in oauth_server.authorization_headers


async def test_authorization_server_outage_keeps_login(project, oauth_server, monkeypatch):
    await log_in(project)
    oauth_server.access_tokens.clear()
    oauth_server.is_unavailable = True
    assert "HTTP 503. Try again later" in await call_tool(project)
    oauth_server.is_unavailable = False
    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + 600)
    assert (await call_tool(project)).startswith("got")


async def test_running_host_detects_revoked_and_new_login(project, oauth_server):
    await log_in(project)
    async with project.create_host() as host:
        await host.tools()
        oauth_server.access_tokens.clear()
        oauth_server.refresh_tokens.clear()
        assert LOGIN_COMMAND in (await host.call("wiki.echo")).text
        await create_login(project).log_out()
        await log_in(project)
        assert (await host.call("wiki.echo")).outcome == "ok"


@pytest.mark.parametrize("path", ["/mcp", "/sse"])
async def test_next_login_requests_missing_scope(project, oauth_server, path):
    oauth_server.configure(url=oauth_server.issuer + path, transport="sse" if path == "/sse" else "http")
    await log_in(project)
    async with project.create_host() as host:
        result = await host.call("wiki.write")
        assert result.outcome == "error" and "(write)" in result.text and LOGIN_COMMAND in result.text
        await log_in(project)
        assert (await host.call("wiki.write")).outcome == "ok"
    assert [request["scope"] for request in oauth_server.authorizations] == [
        "read",
        "read write",
    ] and oauth_server.calls == ["write"]


async def test_tokens_are_bound_to_url_and_configured_header_takes_precedence(project, oauth_server):
    await log_in(project)
    oauth_server.configure(url=f"{oauth_server.issuer}/other")
    assert LOGIN_COMMAND in await call_tool(project)
    oauth_server.configure(headers={"authorization": "Bearer mine"})
    oauth_server.access_tokens["mine"] = "read"
    assert await call_tool(project) == "got Bearer mine"
    assert set(oauth_server.authorization_headers) == {None, "Bearer mine"}
    result = project.run_command("servers", "login", "wiki", "--config", project.config_path)
    assert result.returncode == 2 and "Authorization header" in result.stderr


async def test_loopback_requests_bypass_proxy(project, oauth_server, monkeypatch):
    with Endpoint() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        await log_in(project)
        oauth_server.access_tokens.clear()  # Forces a token refresh as well.
        assert await call_tool(project) == f"got Bearer {MASK}"
    assert proxy.connections == 0


def test_server_without_login_does_not_import_keyring(project, oauth_server):
    oauth_server.access_tokens[""] = "read"
    argv = [sys.executable, "-X", "importtime", *COMMAND[1:], "call", "wiki.echo", "--config", project.config_path]
    process = subprocess.run(argv, capture_output=True, text=True)
    assert process.stdout == "got None\n"
    assert "keyring" not in process.stderr and "doorkeep.tools.mcp.oauth" not in process.stderr


@pytest.mark.parametrize("secret", [None, "registered-secret"])
async def test_preregistered_client_logs_in(project, oauth_server, secret):
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        redirect_uri = f"http://127.0.0.1:{free_socket.getsockname()[1]}/callback"
    oauth_server.metadata["registration_endpoint"] = None
    with pytest.raises(ServerError, match="`client_id`"):
        await log_in(project)
    client = {"client_id": "registered", "client_secret": secret, "issuer": oauth_server.issuer} if secret else {}
    oauth_server.configure(
        oauth={"client_id": "public", "redirect_uri": redirect_uri, "scopes": "read write", **client}
    )
    await log_in(project)
    oauth_server.access_tokens.clear()
    assert (await call_tool(project, "write")).startswith("got")
    assert oauth_server.authorizations[0]["redirect_uri"] == redirect_uri


async def test_client_credentials_need_no_login_and_require_issuer(project, oauth_server, keychain_path):
    client = {"grant": "client_credentials", "client_id": "registered", "client_secret": "registered-secret"}
    oauth_server.configure(oauth=client)
    assert f"registered the client with {oauth_server.issuer}" in await call_tool(project)
    assert not oauth_server.grant_types
    oauth_server.configure(oauth=client | {"issuer": oauth_server.issuer, "scopes": ["read"]})
    assert await call_tool(project) == f"got Bearer {MASK}"
    assert oauth_server.grant_types == ["client_credentials"] and not keychain_path.exists()
    oauth_server.clients["registered"] = "another"
    with pytest.raises(ServerError, match="invalid_client"):
        await log_in(project)


@pytest.mark.parametrize("backend", [keyring.backends.fail.Keyring, keyring.backends.null.Keyring])
async def test_login_persists_without_keychain(project, oauth_server, keychain_path, backend):
    keyring.set_keyring(backend())
    await log_in(project)
    keyring.set_keyring(Keychain())
    assert (await call_tool(project)).startswith("got") and not keychain_path.exists()


@pytest.mark.parametrize("keychain_state", ["locked", "unresponsive", "missing"])
async def test_unavailable_keychain_preserves_stored_login(
    project, oauth_server, keychain_path, home, monkeypatch, keychain_state
):
    await log_in(project)
    original_bytes = read_stored_bytes(home / "state/logins")
    with monkeypatch.context() as patch:
        patch.setattr(credential_store, "KEYCHAIN_TIMEOUT", 0.1)
        if keychain_state == "missing":
            patch.setattr(keyring.core, "_keyring_backend", keyring.backends.fail.Keyring())
        keychain_path.with_name(keychain_state).touch()
        assert "its stored login is intact, but the system keychain" in await call_tool(project)
        with pytest.raises(ServerError, match="servers logout wiki"):
            await log_in(project)
    assert read_stored_bytes(home / "state/logins") == original_bytes
    keychain_path.with_name(keychain_state).unlink()
    assert (await call_tool(project)).startswith("got")


async def test_locked_keychain_allows_logout_and_unencrypted_login(project, oauth_server, keychain_path):
    await log_in(project)
    keychain_path.with_name("locked").touch()
    assert await create_login(project).log_out() is False
    with pytest.raises(StoreError, match="--no-keychain"):
        await log_in(project)
    await log_in(project, keychain=False)
    assert (await call_tool(project)).startswith("got")


async def test_newer_record_is_preserved_and_corrupt_record_is_removable(project, oauth_server, home):
    await log_in(project)
    (record_path,) = home.rglob("login.json")
    record_path.write_text('{"version": 2}')
    assert "newer doorkeep" in await call_tool(project)
    with pytest.raises(StoreError, match="newer doorkeep"):
        await create_login(project).log_out()
    record_path.write_text("{")
    assert "servers logout wiki" in await call_tool(project)
    await create_login(project).log_out()
    assert not record_path.parent.exists()


@pytest.mark.parametrize(
    ("oauth", "expected_message"),
    [
        ({"grant": "client_credentials"}, "needs `client_id` and `client_secret`"),
        ({"client_secret": "hidden-words"}, "set its `client_id`"),
        ({"client_id": "me", "redirect_uri": "https://example.com/callback"}, "on this machine"),
        ({"client_metadata_url": "http://example.com/me.json"}, "https://"),
    ],
)
def test_invalid_oauth_entry_is_rejected(oauth, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        load_settings({"servers": {"wiki": {"url": "http://127.0.0.1:1/mcp", "oauth": oauth}}})
