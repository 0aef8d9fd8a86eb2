"""OAuth login and logout for a configured remote server."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Literal

import httpx2

from doorkeep.calls import Reviewer
from doorkeep.config.servers import Server
from doorkeep.config.settings import Settings
from doorkeep.configured_servers import select_servers
from doorkeep.errors import ServerError, UsageError
from doorkeep.host import Host
from doorkeep.text import format_suggestion, to_single_line
from doorkeep.tools.mcp.http import has_static_credentials
from doorkeep.tools.mcp.oauth import OAuthLogin

type TokenStorage = Literal["encrypted", "unencrypted", "not_stored"]  # Client credentials store no tokens.
type LogoutOutcome = Literal["revoked", "deleted", "not_logged_in"]  # `deleted`: removed locally, but not revoked.


async def log_in(
    settings: Settings,
    name: str,
    open_browser: Callable[[str], Awaitable[object]],
    *,
    use_keychain: bool = True,
    reviewer: Reviewer | None = None,
) -> TokenStorage:
    """Log in to the server `name`, and return how its tokens are stored.

    `open_browser` receives the URL of a local listener that redirects to the authorization page.
    `reviewer` is asked if the project's file has not been accepted.
    """
    server = _get_remote_server(settings, name)
    if has_static_credentials(server):
        raise UsageError(
            f"{server.origin}: {name} has an Authorization header or a password in its URL, "
            "which is sent instead of OAuth tokens. Remove it before logging in."
        )
    await _require_project_consent(settings, reviewer)
    login = OAuthLogin(name, server, settings.secrets)
    try:
        await login.log_in(open_browser, keychain=use_keychain)
    except ServerError as error:
        raise ServerError(f"Not logged in to {name}: {error}.") from None
    if login.uses_client_credentials:
        return "not_stored"
    return "encrypted" if login.credential_store.get_key_name() else "unencrypted"


async def log_out(settings: Settings, name: str, *, reviewer: Reviewer | None = None) -> LogoutOutcome:
    """Delete the stored tokens of the server `name`, and revoke them if its authorization server supports that."""
    server = _get_remote_server(settings, name)
    await _require_project_consent(settings, reviewer)
    login = OAuthLogin(name, server, settings.secrets)
    if not login.credential_store.has_login():
        return "not_logged_in"
    return "revoked" if await login.log_out() else "deleted"


async def fetch_authorization_url(listener_url: str) -> str:
    """Return the page that `listener_url` redirects to, for a browser on another machine."""
    async with _create_listener_client() as client:
        response = await client.get(listener_url)
    return response.headers["location"]


async def submit_redirect_url(listener_url: str, redirect_url: str) -> bool:
    """Complete a login from the final URL of a browser on another machine. Return whether the listener accepted it.

    Only the path and query of `redirect_url` are used: the request always goes to the host of `listener_url`.
    """
    if "://" not in redirect_url:
        redirect_url = f"http://{redirect_url}"
    with suppress(httpx2.InvalidURL, ValueError):
        callback_url = httpx2.URL(listener_url).copy_with(raw_path=httpx2.URL(redirect_url).raw_path)
        async with _create_listener_client() as client:
            response = await client.get(callback_url)
        return response.is_success
    return False


def _create_listener_client() -> httpx2.AsyncClient:
    return httpx2.AsyncClient(trust_env=False, timeout=None)


def _get_remote_server(settings: Settings, name: str) -> Server:
    servers = settings.config.servers
    if name not in servers:
        raise UsageError(f"There is no server named '{to_single_line(name)}'.{format_suggestion(name, servers)}")
    if not servers[name].url:
        raise UsageError(f"{name} runs on this machine. Only a server with a `url` supports OAuth login.")
    return servers[name]


async def _require_project_consent(settings: Settings, reviewer: Reviewer | None) -> None:
    """Opening a host checks the consent. This host has no servers, so nothing is started."""
    async with Host(select_servers(settings, ()), reviewer=reviewer, save=False):
        pass
