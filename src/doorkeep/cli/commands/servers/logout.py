"""`doorkeep servers logout`."""

import click

from doorkeep.cli.options import config_option
lazy from doorkeep.cli.settings import load_cli_settings
lazy from doorkeep.cli.signals import run_interruptibly
lazy from doorkeep.cli.ui.terminal import Terminal
lazy from doorkeep.server_login import log_out

_OUTCOME_MESSAGES = {
    "revoked": "Logged out of {name}. The tokens are revoked.",
    "deleted": "Logged out of {name}. The tokens are deleted locally, but not revoked: revoke them in your account.",
    "not_logged_in": "There is no stored login to {name}.",
}


@click.command("logout")
@click.argument("name")
@config_option
def log_out_of_server(name: str, config: str | None) -> None:
    """Revoke and delete a server's tokens."""
    settings = load_cli_settings(config)
    terminal = Terminal.detect_terminal()
    reviewer = terminal.ask_review if terminal else None
    outcome = run_interruptibly(lambda: log_out(settings, name, reviewer=reviewer))
    click.echo(_OUTCOME_MESSAGES[outcome].format(name=name))
