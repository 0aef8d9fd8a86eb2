"""`doorkeep serve`."""

import os
lazy import ipaddress
lazy import secrets
lazy import socket

import click

from doorkeep.cli.options import POSITIVE_INTEGER, config_option, log_option, model_name_option, verbose_option
from doorkeep.cli.ui.output import print_status, print_warning
from doorkeep.errors import UsageError
lazy from doorkeep.calls import ApprovalRequest
lazy from doorkeep.cli.hosts import open_dispatcher
lazy from doorkeep.cli.settings import load_cli_settings
lazy from doorkeep.cli.signals import run_interruptibly
lazy from doorkeep.cli.ui.formatting import format_request
lazy from doorkeep.models.lookup import resolve_model
lazy from doorkeep.web.api import Api
lazy from doorkeep.web.run_manager import PartialReplies, RunManager
lazy from doorkeep.web.serving import serve_api

_MIN_TOKEN_LENGTH = 16


@click.command("serve")
@config_option
@model_name_option
@click.option("--port", type=click.IntRange(0, 65535), default=8765, show_default=True, help="0 selects a free port.")
@click.option("--host", "address", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--allow-host", "host_names", multiple=True, metavar="NAME", help="Another host name that clients use.")
@click.option("--max-runs", type=POSITIVE_INTEGER, default=16, show_default=True, help="Concurrent runs.")
@verbose_option
@log_option
def start_server(
    config: str | None,
    model: str | None,
    port: int,
    address: str,
    host_names: tuple[str, ...],
    max_runs: int,
    verbose: bool,
) -> None:
    """Serve the approvals page and the HTTP API. The token is DOORKEEP_TOKEN, or a printed one."""
    settings = load_cli_settings(config)
    configured_token = _read_configured_token()
    token = configured_token or secrets.token_urlsafe(32)
    settings.secrets.add_value(token)
    if model:  # Report an invalid --model at start-up, not at the first task.
        resolve_model(model, settings.config.models, settings.variables, settings.cwd)
    listener = _create_listener(address, port)
    bound_address, bound_port = listener.getsockname()[:2]
    if not ipaddress.ip_address(bound_address).is_loopback:
        print_warning("Other machines can connect, and plain HTTP exposes the token. Use a TLS reverse proxy.")
    partial_replies = PartialReplies()

    async def serve_requests() -> None:
        async with open_dispatcher(settings, verbose, partial_replies.handle_event) as (host, dispatcher):
            run_manager = RunManager(host, dispatcher, partial_replies, max_runs, print_warning)
            api = Api(run_manager, model, _format_plain_request)
            url_host = f"[{bound_address}]" if ":" in bound_address else bound_address
            print_status(f"URL: http://{url_host}:{bound_port}/")
            if not configured_token:
                print_status(f"Token: {token}")
            await serve_api(api, listener, token, {address, bound_address, *host_names})

    run_interruptibly(serve_requests)


def _read_configured_token() -> str:
    """Return DOORKEEP_TOKEN, or an empty string if it is not set."""
    token = os.environ.get("DOORKEEP_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise UsageError("DOORKEEP_TOKEN is sent in an HTTP header, so it may contain only printable ASCII.")
    if 0 < len(token) < _MIN_TOKEN_LENGTH:
        print_warning("DOORKEEP_TOKEN is short enough to guess. Unset it to get a random token.")
    return token


def _create_listener(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        listener = socket.create_server((address, port), family=family)
    except OSError as error:
        raise UsageError(
            f"Cannot listen on {address} port {port}: {error.strerror}. Choose another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _format_plain_request(request: ApprovalRequest) -> list[str]:
    return [click.unstyle(line) for line in format_request(request)]
