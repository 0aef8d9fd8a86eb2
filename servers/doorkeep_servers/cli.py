"""The `doorkeep-server NAME` command, which serves a bundled server to any MCP client."""

import os
import secrets
import socket
from pathlib import Path
from typing import Any

import anyio
import click

from doorkeep_servers import SERVER_NAMES, Options, build_server
from doorkeep_servers.credentials import mask_credentials
from doorkeep_servers.paths import get_state_directory
from doorkeep_servers.sandbox import get_unavailable_reason
lazy from doorkeep_servers.serving import serve_http, serve_stdio

PATH_TYPE = click.Path(path_type=Path)


@click.command()
@click.argument("name", type=click.Choice(SERVER_NAMES))
@click.option("--root", type=PATH_TYPE, default=".", help="files, shell: the root directory.  [default: .]")
@click.option("--protect", "protected", type=PATH_TYPE, multiple=True, help="files, shell: never modify this path.")
@click.option("--read-only", is_flag=True, help="Offer only the read-only tools.")
@click.option("--allow-secrets", is_flag=True, help="files, shell: use .env and key files, and mask no credentials.")
@click.option("--network", is_flag=True, help="shell: allow network access.")
@click.option("--allow-private", is_flag=True, help="web: fetch loopback and private addresses.")
@click.option("--database", type=PATH_TYPE, help="memory: the SQLite database for the notes.")
@click.option("--http", is_flag=True, help="Serve HTTP on loopback. The token is DOORKEEP_TOKEN, or is generated.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="The port for --http.  [default: any unused]")
def main(name: str, http: bool, port: int, protected: tuple[Path, ...], **options: Any) -> None:
    """Serve one of doorkeep's bundled MCP servers, on stdio or HTTP."""
    mask_secrets = str if options["allow_secrets"] else mask_credentials
    server_options = Options(protected=(*protected, get_state_directory()), mask_secrets=mask_secrets, **options)
    try:
        server = build_server(name, server_options)
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    if name == "shell" and (reason := get_unavailable_reason()):
        click.echo(f"Commands will run UNCONFINED. {reason}", err=True)
    if http:
        listener = _open_listener(port)
        click.echo(f"URL: http://127.0.0.1:{listener.getsockname()[1]}/mcp", err=True)
        serve_http(server, listener, _obtain_token())
    else:
        anyio.run(serve_stdio, server)


def _open_listener(port: int) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", port))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio does not set it on this socket.
    except OSError as error:
        raise click.ClickException(f"Cannot listen on port {port}: {error.strerror}. Choose another --port.") from error
    return listener


def _obtain_token() -> str:
    """Return DOORKEEP_TOKEN. If it is unset, generate a token and print it."""
    token = os.environ.get("DOORKEEP_TOKEN")
    if not token:
        token = secrets.token_urlsafe(32)
        click.echo(f"Token: {token}", err=True)
    return token
