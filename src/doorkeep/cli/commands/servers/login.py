"""`doorkeep servers login`."""

from functools import partial
lazy import threading
lazy import webbrowser

import click

from doorkeep.cli.options import config_option
from doorkeep.text import to_single_line
lazy from doorkeep.cli.settings import load_cli_settings
lazy from doorkeep.cli.signals import run_interruptibly
lazy from doorkeep.cli.ui.terminal import Terminal
lazy from doorkeep.server_login import fetch_authorization_url, log_in, submit_redirect_url

_STORAGE_MESSAGES = {
    "encrypted": "Logged in to {name}. The tokens are encrypted with a key in the system keychain.",
    "unencrypted": "Logged in to {name}. With no keychain, the tokens are unencrypted, in a file only you can read.",
    "not_stored": "The client credentials of {name} work. Runs get their own tokens, so nothing is stored.",
}


@click.command("login")
@click.argument("name")
@click.option("--no-browser", is_flag=True, help="Only print the authorization URL.")
@click.option("--no-keychain", is_flag=True, help="Store new tokens unencrypted, in a file that only you can read.")
@config_option
def log_in_to_server(name: str, no_browser: bool, no_keychain: bool, config: str | None) -> None:
    """Log in to a server with OAuth."""
    settings = load_cli_settings(config)
    terminal = Terminal.detect_terminal()
    reviewer = terminal.ask_review if terminal else None
    open_browser = partial(_prompt_for_authorization, terminal or Terminal(), use_browser=not no_browser)
    token_storage = run_interruptibly(
        lambda: log_in(settings, name, open_browser, use_keychain=not no_keychain, reviewer=reviewer)
    )
    click.echo(_STORAGE_MESSAGES[token_storage].format(name=name))


async def _prompt_for_authorization(terminal: Terminal, listener_url: str, *, use_browser: bool) -> None:
    """The browser is given `listener_url`, which is local, so no text from the server reaches its command line."""
    authorization_url = await fetch_authorization_url(listener_url)
    terminal.show_lines(["Log in at this address:", "", to_single_line(authorization_url), ""])
    terminal.show_lines(["A browser on another machine ends on a page that does not load. Copy that page's address."])
    if use_browser:  # `webbrowser.open` blocks until some browsers exit.
        threading.Thread(target=webbrowser.open, args=(listener_url,), daemon=True).start()
    try:
        while True:
            redirect_url = await terminal.ask_line("Waiting for the browser, or paste the address here:")
            if redirect_url is None or await submit_redirect_url(listener_url, redirect_url):
                return
            terminal.show_lines(
                ["That is not the redirect URL of this login. The URL starts with http:// and contains `state=`."]
            )
    finally:
        click.echo(err=True)  # Ends the prompt's line.
